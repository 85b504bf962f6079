"""Turns a checkpoint into files for the plain world, in one process, holding one output file or tensor at a time."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from .. import _torch
from .._errors import ZeroError
from .._layout import split_by_size
from . import _format
from ._contents import by_position
from ._folder import new_token
from ._names import plain_name, some
from ._read import Files


def export(
    folder: Path, out: Path, model: str | None, dtype: torch.dtype | None, file_bytes: float, trusted: bool
) -> list[str]:
    """`out` appears whole or not at all. Returns what the user should know about it."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise ZeroError(f"{out} exists already. Name a new file or folder, or remove that one.")
    files = Files(folder)
    files.verify()
    shared = files.tree(all_lazy=True, trusted=trusted)
    partial = out.with_name(f".{out.name}.partial-{new_token()}")
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        if out.suffix == ".ckpt":
            _write_ckpt(shared, partial, dtype)
            lacks_base = any(notes["adapter_only"] and notes["base"] for notes in shared["models"].values())
            remarks = ["It leaves out the frozen weights: load it with strict=False."] * lacks_base
        else:
            remarks = _write_folder(shared, partial, model, dtype, file_bytes)
        os.replace(partial, out)
        return remarks
    finally:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)


def models_in(shared: dict) -> dict[str, dict[str, Any]]:
    """State dicts by their paths in the tree."""
    found = {}
    for path in shared["models"]:
        node = shared["state"]
        for step in path.split("/"):
            listed = isinstance(node, list) and int(step) < len(node)
            node = node[int(step)] if listed else node.get(step) if isinstance(node, dict) else None
        if node is not None:  # a hook may have taken it out
            found[path] = {plain_name(name): value for name, value in node.items()}
    return found


def _dtype_of(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype and tensor.is_floating_point() else tensor.dtype


def _write_folder(
    shared: dict, out: Path, model: str | None, dtype: torch.dtype | None, file_bytes: float
) -> list[str]:
    choices = {}
    for path, state in models_in(shared).items():
        notes = shared["models"][path]
        for library in notes["libraries"] or [{"prefix": "", "files": {}}]:
            name = path if len(notes["libraries"]) < 2 else f"{path}/{library['prefix'].rstrip('.')}"
            choices[name] = (state, library, notes["adapter_only"] and notes["base"])
        choices[f"{path}/."] = (state, {"prefix": "", "files": {}}, notes["adapter_only"] and notes["base"])
    if not choices:
        raise ZeroError("This checkpoint holds no model. Save the module itself, not its state_dict().")
    listed = [name for name in choices if not name.endswith("/.")]
    if model is None and len(listed) == 1:
        model = listed[0]
    if model not in choices:
        raise ZeroError(f"Choose a model with --model. This checkpoint has: {', '.join(listed)}.")
    state, library, base = choices[model]
    prefix = library["prefix"]
    tensors = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix) and isinstance(v, Tensor)}
    if "adapters" in library:
        written: set[Tensor] = set()
        for adapter, config in library["adapters"].items():
            target = out if adapter == "default" or len(library["adapters"]) == 1 else out / Path(adapter).name
            written |= _write_adapter(target, adapter, json.loads(config), tensors, library["wrapped"], dtype)
        return _left_out(shared, model, state, written)
    if library["files"] and any(name.startswith(prefix) for name in base or ()):
        raise ZeroError(
            "This checkpoint leaves out the frozen weights, so from_pretrained() could not use it. "
            f"Export what it has with --model {model.partition('/.')[0]}/. and load that with strict=False."
        )
    if library["files"]:  # transformers ties them again itself
        tensors = {name: value for value, name in {value: name for name, value in reversed(tensors.items())}.items()}
    out.mkdir()
    for name, text in library["files"].items():
        if name == "config.json":
            stored = dtype or next(t.dtype for t in tensors.values() if t.is_floating_point())
            text = json.dumps(json.loads(text) | {"dtype": str(stored).removeprefix("torch.")}, indent=2)
        (out / Path(name).name).write_text(text)
    sizes = {name: value.numel() * _dtype_of(value, dtype).itemsize for name, value in tensors.items()}
    runs = split_by_size(sizes.items(), file_bytes)
    index: dict[str, str] = {}
    for number, run in enumerate(runs, 1):
        file = "model.safetensors" if len(runs) == 1 else f"model-{number:05d}-of-{len(runs):05d}.safetensors"
        _save({name: tensors[name] for name in run}, out / file, dtype)
        index |= dict.fromkeys(run, file)
    if len(runs) > 1:
        content = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": index}
        (out / "model.safetensors.index.json").write_text(json.dumps(content, indent=2))
    return _left_out(shared, model, state, set(tensors.values()))


def _left_out(shared: dict, model: str, state: dict[str, Any], written: set[Tensor]) -> list[str]:
    path = next(path for path in shared["models"] if f"{model}/".startswith(f"{path}/"))
    trained = {str(name).rpartition(":")[2] for _, saved in optimizers_in(shared["state"]) for name in saved["state"]}
    names = [name for name, value in state.items() if name in trained and value not in written]
    return [f"These were trained too, and are not in it: {some(names)}. --model {path}/. exports all."] * bool(names)


def optimizers_in(tree: Any, path: str = "") -> Iterator[tuple[str, dict]]:
    if isinstance(tree, dict) and {"class", "param_groups", "state"} <= tree.keys():
        yield path.removeprefix("/"), tree
    elif isinstance(tree, dict | list):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from optimizers_in(value, f"{path}/{key}")


def _save(tensors: dict[str, Tensor], path: Path, dtype: torch.dtype | None) -> None:
    dense = {name: value.clone().to(_dtype_of(value, dtype)).contiguous() for name, value in tensors.items()}
    save_file(dense, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def _write_adapter(
    out: Path, adapter: str, config: dict, tensors: dict[str, Tensor], wrapped: bool, dtype: torch.dtype | None
) -> set[Tensor]:
    """PEFT's files name a tensor as the wrapped model does, less the adapter's name."""
    if config["peft_type"] != "LORA":
        raise ZeroError(
            f"Only LoRA adapters can be exported, and {adapter!r} is {config['peft_type']}. "
            "Load the checkpoint into the model and call save_pretrained()."
        )
    name, chosen = re.escape(adapter), {}
    for key, value in tensors.items():
        short = re.sub(rf"\.modules_to_save\.{name}(?=\.)", "", key)
        short = re.sub(rf"(\.lora_magnitude_vector)\.{name}\.weight$", r"\1", short)
        short = re.sub(rf"(\.(?:lora_\w+|trainable_tokens_delta))\.{name}(?=\.|$)", r"\1", short)
        biases = {"all": ".bias", "lora_only": ".base_layer.bias"}.get(config.get("bias", ""))
        if short != key or (biases and key.endswith(biases) and not re.search(r"\.(lora_|modules_to_save)", key)):
            chosen[short if wrapped else f"base_model.model.{short}"] = value
    out.mkdir(parents=True, exist_ok=True)
    (out / "adapter_config.json").write_text(json.dumps(config | {"inference_mode": True}, indent=2))
    _save(chosen, out / "adapter_model.safetensors", dtype)
    return set(chosen.values())


def _write_ckpt(shared: dict, out: Path, dtype: torch.dtype | None) -> None:
    """Has torch lay out the file with holes for the tensors, and fills those in one by one."""
    tree = shared["state"]
    if not isinstance(tree, dict) or "pytorch-lightning_version" not in tree:
        raise ZeroError("Only a checkpoint from Lightning's Trainer becomes a .ckpt. Name a folder to get safetensors.")
    if "optimizer_states" in tree:
        names = [
            [name for group in saved["param_groups"] for name in group["params"]] for saved in tree["optimizer_states"]
        ]
        tree["optimizer_states"] = list(map(by_position, tree["optimizer_states"], names))
    sources: dict[str, Tensor] = {}
    holes: dict[tuple[Tensor, torch.dtype], Tensor] = {}

    def hole(leaf: Any, path: str) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        sources[path], kind = leaf, _dtype_of(leaf, dtype if path.startswith("state_dict/") else None)
        return holes.setdefault((leaf, kind), torch.empty(leaf.shape, dtype=kind))  # untouched, so it takes no memory

    outline = _format.map_leaves(hole, tree)
    with torch.serialization.skip_data():
        torch.save(outline, out)
    with out.open("r+b") as file:

        def fill(leaf: Any, path: str) -> None:
            if isinstance(leaf, Tensor) and leaf.numel():
                file.seek(_torch.offset_in_file(leaf))
                file.write(sources[path].clone().to(leaf.dtype).reshape(-1).view(torch.uint8).numpy().data)

        _format.map_leaves(fill, _torch.load_outline(out))
