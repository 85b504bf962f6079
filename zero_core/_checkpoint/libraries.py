"""What a checkpoint notes of the models of transformers and PEFT, so that `export` can write folders for them.

They are known by their methods, since the core imports neither.
"""

import json
from typing import Any

from torch import nn

from .names import plain_name

_OF_ADAPTERS = ("lora_", "modules_to_save", "original_module", "trainable_tokens_")  # in the names of their tensors


def library_configs(model: nn.Module) -> list[dict[str, Any]]:
    """One for each outermost such module."""
    found: list[dict[str, Any]] = []
    for name, module in model.named_modules():
        prefix = plain_name(f"{name}." if name else "")
        if any(prefix.startswith(other["prefix"]) for other in found) or not hasattr(type(module), "save_pretrained"):
            continue
        is_wrapper = hasattr(type(module), "get_base_model")
        if _has_adapters(module):
            adapters: Any = module.peft_config
            configs = {key: json.dumps(config.to_dict(), default=_jsonable) for key, config in adapters.items()}
            embeddings = _embeddings_to_keep(module)
            found.append({"prefix": prefix, "adapters": configs, "wrapped": is_wrapper, "embeddings": embeddings})
        elif not is_wrapper and hasattr(getattr(module, "config", None), "to_json_string"):
            config = json.loads(module.config.to_json_string()) | {"architectures": [type(module).__name__]}
            found.append({"prefix": prefix, "files": {"config.json": json.dumps(config, indent=2)}})
            if (generation := getattr(module, "generation_config", None)) is not None:
                found[-1]["files"]["generation_config.json"] = generation.to_json_string()
    return found


def _jsonable(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


def _has_adapters(module: nn.Module) -> bool:
    """`merge_and_unload` leaves their configs behind."""
    if not isinstance(configs := getattr(module, "peft_config", None), dict):
        return False
    return any(config.is_prompt_learning for config in configs.values()) or any(map(_is_adapted, module.modules()))


def _is_adapted(layer: nn.Module) -> bool:
    return hasattr(type(layer), "get_base_layer")


def _embeddings_to_keep(model: Any) -> list[str]:
    """PEFT saves the base's embeddings beside an adapter if they have been resized, or have an adapter themselves."""
    if not hasattr(model, "get_output_embeddings"):
        return []
    try:
        layers = {model.get_input_embeddings(), model.get_output_embeddings()}
    except NotImplementedError:
        return []
    is_resized = _is_resized(model.config)
    kept = [
        (name, layer) for name, layer in model.named_modules() if layer in layers and (is_resized or _is_adapted(layer))
    ]
    names = (name for path, layer in kept for name, _ in layer.named_parameters(path))
    return [plain_name(name) for name in names if not any(part in name for part in _OF_ADAPTERS)]


def _is_resized(config: Any) -> bool:
    if not getattr(config, "name_or_path", None):
        return False
    try:
        published = type(config).from_pretrained(config.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return False
    sizes = [getattr(each.get_text_config(), "vocab_size", None) for each in (config, published)]
    return sizes[0] != sizes[1]
