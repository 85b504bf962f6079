"""Turns a checkpoint into files for the plain world, in one process, holding one output file or tensor at a time."""

import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from .._base import torch_tensors
from .._base.errors import ZeroError
from . import format, trees
from .folder import new_token
from .locate import open_files
from .names import plain_name, some
from .optimizers import by_position
from .published_names import as_published
from .read import reading


class _Choice(NamedTuple):
    """One thing that `--model` can name."""

    state: dict[str, Any]  # the state dict of the saved module that it is in
    library: dict[str, Any]  # its prefix there, and the files or adapters that transformers or PEFT need
    frozen: list[str]  # the weights that an adapter-only checkpoint leaves out


def export(
    checkpoint: str | os.PathLike,
    out: str | os.PathLike,
    *,
    model: str | None = None,
    dtype: torch.dtype | str | None = None,
    file_mb: float = 500,
    trust: bool = False,
) -> list[str]:
    """Does what `plain-zero export` does, in this process alone. Returns what the user should know about the result.

    `out` is a new folder for transformers or PEFT, or a new file that ends in .ckpt for Lightning. `model` chooses
    among several, `dtype` casts the weights, and with `trust` the checkpoint's files can run code.
    """
    chosen = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if chosen not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"`dtype` must be None, torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}.")
    if not isinstance(file_mb, int | float) or not 0 < file_mb < math.inf:
        raise ValueError(f"`file_mb` must be a number above 0, not {file_mb!r}.")
    return _export(checkpoint, format.as_path(out), model, chosen, file_mb * 2**20, trust)  # type: ignore[arg-type]


def _export(
    folder: str | os.PathLike, out: Path, model: str | None, dtype: torch.dtype | None, file_bytes: float, trusted: bool
) -> list[str]:
    """`out` appears whole or not at all. Returns what the user should know about it."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise ZeroError(f"{out} exists already. Name a new file or folder, or remove that one.")
    files = open_files(folder)
    files.verify()
    shared = trees.as_lightnings(files.tree(all_lazy=True, trusted=trusted))
    partial = out.with_name(f".{out.name}.partial-{new_token()}")
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        if out.suffix == ".ckpt":
            _write_ckpt(shared, partial, dtype)
            remarks = []
            if any(notes["adapter_only"] and notes["base"] for notes in shared["models"].values()):
                remarks.append("It leaves out the frozen weights: load it with strict=False.")
        else:
            remarks = _write_folder(shared, partial, model, dtype, file_bytes)
        if absent := [name for notes in shared["models"].values() for name in notes.get("absent", ())]:
            remarks.append(f"DeepSpeed saved no values under these names, so they are not in it: {some(absent)}.")
        os.replace(partial, out)
        return remarks
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        else:
            partial.unlink(missing_ok=True)


def models_in(shared: dict) -> dict[str, dict[str, Any]]:
    """State dicts by their paths in the tree."""
    found = {}
    for path in shared["models"]:
        node = shared["state"]
        for step in path.split("/"):
            if isinstance(node, dict):
                node = node.get(step)
            elif isinstance(node, list) and int(step) < len(node):
                node = node[int(step)]
            else:
                node = None
        if node is not None:  # A framework's hook may have removed the model before the save.
            found[path] = {plain_name(name): value for name, value in node.items()}
    return found


def _dtype_of(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype and tensor.is_floating_point() else tensor.dtype


def _choices(shared: dict) -> dict[str, _Choice]:
    """Each transformers or PEFT model by its name, and each whole saved module as "PATH/."."""
    whole_module = {"prefix": "", "files": {}}
    choices = {}
    for path, state in models_in(shared).items():
        notes = shared["models"][path]
        frozen = list(notes["base"]) if notes["adapter_only"] else []
        libraries = notes["libraries"] or [whole_module]
        for library in libraries:
            name = path if len(libraries) == 1 else f"{path}/{library['prefix'].rstrip('.')}"
            choices[name] = _Choice(state, library, frozen)
        choices[f"{path}/."] = _Choice(state, whole_module, frozen)
    return choices


def _write_folder(
    shared: dict, out: Path, model: str | None, dtype: torch.dtype | None, file_bytes: float
) -> list[str]:
    choices = _choices(shared)
    if not choices:
        raise ZeroError("This checkpoint holds no model. Save the module itself, not its state_dict().")
    listed = [name for name in choices if not name.endswith("/.")]
    if model is None and len(listed) == 1:
        model = listed[0]
    if model not in choices:
        raise ZeroError(f"Choose a model with --model. This checkpoint has: {', '.join(listed)}.")
    state, library, frozen = choices[model]
    prefix = library["prefix"]
    tensors = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix) and isinstance(v, Tensor)}
    if "adapters" in library:
        written: set[Tensor] = set()
        for adapter, config in library["adapters"].items():
            target = out if adapter == "default" or len(library["adapters"]) == 1 else out / Path(adapter).name
            written |= _write_adapter(target, adapter, json.loads(config), tensors, library, dtype)
        remarks = _left_out(shared, model, state, written)
        if absent := [name for name in library.get("embeddings", ()) if name not in tensors]:
            remarks.append(f"PEFT would save these too, but the checkpoint leaves out frozen weights: {some(absent)}.")
        return remarks
    if library["files"] and any(name.startswith(prefix) for name in frozen):
        raise ZeroError(
            "This checkpoint leaves out the frozen weights, so from_pretrained() could not use it. "
            f"Export what it has with --model {model.partition('/.')[0]}/. and load that with strict=False."
        )
    if library["files"]:  # transformers ties the weights again when it loads them.
        tensors = _without_tied_copies(tensors)
    out.mkdir()
    for name, text in library["files"].items():
        if name == "config.json":
            stored = dtype or next(t.dtype for t in tensors.values() if t.is_floating_point())
            text = json.dumps(json.loads(text) | {"dtype": str(stored).removeprefix("torch.")}, indent=2)
        (out / Path(name).name).write_text(text)
    remarks = _left_out(shared, model, state, set(tensors.values()))
    if "config.json" in library["files"]:
        try:
            tensors = as_published(tensors, library["files"]["config.json"])
        except Exception as error:  # transformers is missing, or of a version that cannot build this model.
            remarks.append(
                "The weights have the names that they were trained under. For those that save_pretrained() gives a "
                f"mixture of experts, export where transformers can build the model ({error!r:.200})."
            )
    with reading("Exporting", tensors):
        _write_weights(tensors, out, dtype, file_bytes)
    return remarks


def _without_tied_copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    first_names: dict[Tensor, str] = {}
    for name, tensor in tensors.items():
        first_names.setdefault(tensor, name)
    return {name: tensor for tensor, name in first_names.items()}


def _write_weights(tensors: dict[str, Tensor], out: Path, dtype: torch.dtype | None, file_bytes: float) -> None:
    # Importing this is slow, and training never needs it.
    from huggingface_hub import split_state_dict_into_shards_factory

    # The tensors are still on disk and have no storage to measure, so their sizes come from their shapes.
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.numel() * _dtype_of(tensor, dtype).itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=file_bytes,  # type: ignore[arg-type]
    )
    for file, names in split.filename_to_tensors.items():
        _save({name: tensors[name] for name in names}, out / file, dtype)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _left_out(shared: dict, model: str, state: dict[str, Any], written: set[Tensor]) -> list[str]:
    path = next(path for path in shared["models"] if f"{model}/".startswith(f"{path}/"))
    trained = {str(name).rpartition(":")[2] for _, saved in optimizers_in(shared["state"]) for name in saved["state"]}
    names = [name for name, value in state.items() if name in trained and value not in written]
    if not names:
        return []
    return [f"These were trained too, and are not in it: {some(names)}. --model {path}/. exports all."]


def optimizers_in(tree: Any, path: str = "") -> Iterator[tuple[str, dict]]:
    if isinstance(tree, dict) and {"class", "param_groups", "state"} <= tree.keys():
        yield path.removeprefix("/"), tree
    elif isinstance(tree, dict):
        for key, value in tree.items():
            yield from optimizers_in(value, f"{path}/{key}")
    elif isinstance(tree, list):
        for index, value in enumerate(tree):
            yield from optimizers_in(value, f"{path}/{index}")


def _save(tensors: dict[str, Tensor], path: Path, dtype: torch.dtype | None) -> None:
    dense = {name: value.clone().to(_dtype_of(value, dtype)).contiguous() for name, value in tensors.items()}
    save_file(dense, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask.


def _write_adapter(
    out: Path, adapter: str, config: dict, tensors: dict[str, Tensor], library: dict, dtype: torch.dtype | None
) -> set[Tensor]:
    """PEFT's files name a tensor as the wrapped model does, less the adapter's name."""
    if config["peft_type"] != "LORA":
        raise ZeroError(
            f"Only LoRA adapters can be exported, and {adapter!r} is {config['peft_type']}. "
            "Load the checkpoint into the model and call save_pretrained()."
        )
    name = re.escape(adapter)
    bias_suffix = {"all": ".bias", "lora_only": ".base_layer.bias"}.get(config.get("bias", ""))
    chosen = {}
    for key, value in tensors.items():
        short = re.sub(rf"\.modules_to_save\.{name}(?=\.)", "", key)
        short = re.sub(rf"(\.lora_magnitude_vector)\.{name}\.weight$", r"\1", short)
        short = re.sub(rf"(\.(?:lora_\w+|trainable_tokens_delta))\.{name}(?=\.|$)", r"\1", short)
        belongs_to_adapter = short != key
        is_trained_bias = bias_suffix and key.endswith(bias_suffix) and not re.search(r"\.(lora_|modules_to_save)", key)
        if belongs_to_adapter or is_trained_bias or key in library.get("embeddings", ()):
            chosen[short if library["wrapped"] else f"base_model.model.{short}"] = value
    if not chosen:
        raise ZeroError(
            f"The checkpoint has no weights of the adapter {adapter!r}, as after merge_and_unload(). Export all of the "
            "model's tensors with --model NAME/. instead; `plain-zero inspect` lists the names."
        )
    out.mkdir(parents=True, exist_ok=True)
    (out / "adapter_config.json").write_text(json.dumps(config | {"inference_mode": True}, indent=2))
    _save(chosen, out / "adapter_model.safetensors", dtype)
    return set(chosen.values())


def _plain_optimizer(saved: dict[str, Any], model_names: list[str]) -> dict[str, Any] | None:
    """None for state from DeepSpeed that only a live optimizer could make sense of."""
    if "unreadable" in saved or saved.get("flat"):
        return None
    groups = [group["params"] for group in saved["param_groups"]]
    if saved["class"] is None and "by_position" not in saved:  # DeepSpeed may have shuffled each group.
        order = {name: position for position, name in enumerate(model_names)}
        groups = [sorted(names, key=order.__getitem__) for names in groups]
    return by_position(saved, [name for names in groups for name in names])


def _write_ckpt(shared: dict, out: Path, dtype: torch.dtype | None) -> None:
    """Has torch lay out the file with holes for the tensors, and fills those in one by one."""
    tree = shared["state"]
    if not trees.is_lightnings(tree):
        raise ZeroError("Only a checkpoint from Lightning's Trainer becomes a .ckpt. Name a folder to get safetensors.")
    if "optimizer_states" in tree:
        plain = [_plain_optimizer(saved, list(tree.get("state_dict", ()))) for saved in tree.pop("optimizer_states")]
        if None not in plain:  # Otherwise Lightning says at a resume that the file has only the weights.
            tree["optimizer_states"] = plain
    sources: dict[str, Tensor] = {}
    holes: dict[tuple[Tensor, torch.dtype], Tensor] = {}

    def hole(leaf: Any, path: str) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        sources[path] = leaf
        kind = _dtype_of(leaf, dtype if path.startswith("state_dict/") else None)
        # Nothing writes to the empty tensor, so it takes no memory. Tied weights share one, and so stay tied.
        return holes.setdefault((leaf, kind), torch.empty(leaf.shape, dtype=kind))

    outline = format.map_leaves(hole, tree)
    with torch.serialization.skip_data():
        torch.save(outline, out)
    with out.open("r+b") as file, reading("Exporting", sources):

        def fill(leaf: Any, path: str) -> None:
            if isinstance(leaf, Tensor) and leaf.numel():
                file.seek(torch_tensors.offset_in_file(leaf))
                file.write(sources[path].clone().to(leaf.dtype).reshape(-1).view(torch.uint8).numpy().data)

        format.map_leaves(fill, torch_tensors.load_outline(out))
