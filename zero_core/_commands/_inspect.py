"""`plain-zero inspect`: verifies a checkpoint, and says who saved it and what it holds."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._checkpoint import trees
from .._checkpoint.export import models_in, optimizers_in
from .._checkpoint.locate import open_files
from .._checkpoint.read import Files


def report(path: str, contents: bool, trusted: bool) -> Iterator[str]:
    files = open_files(path)
    files.verify(contents=contents)
    shared = trees.as_lightnings(files.tree(all_lazy=True, trusted=trusted))
    sizes = files.sizes()
    yield f"{files.describe()}, saved by {files.ranks} rank{'' if files.ranks == 1 else 's'}"
    if isinstance(files, Files) or trees.is_lightnings(shared["state"]):
        yield f"from {_saver_of(shared['state'])}"
    yield f"{len(sizes)} files, {sum(sizes) / 2**20:,.1f} MiB, {'checksums' if contents else 'sizes'} right"
    models = models_in(shared)
    for name, notes in shared["models"].items():
        if name in models:
            yield from _model(name, models[name], notes)
        else:
            yield f"model {name}: left to the script's own save hook"
    for name, saved in optimizers_in(shared["state"]):
        yield _optimizer(name, saved)
    if isinstance(shared["state"], dict):
        yield f"entries: {', '.join(map(str, shared['state']))}"


def _saver_of(tree: Any) -> str:
    """Each has its own entries, but for Fabric, whose entries are the script's."""
    keys = set(tree) if isinstance(tree, dict) else set()
    if trees.is_lightnings(tree):
        return "Lightning's Trainer"
    if trees.is_deepspeeds(tree):
        return "save_checkpoint of DeepSpeed's API"
    if keys == {"models", "optimizers", "extra"}:
        return "engine.save"
    if keys == {"models", "optimizers", "scheduler"}:
        return "the Trainer of transformers"
    if keys >= {"models", "optimizers", "registered objects"}:
        return "Accelerate's save_state"
    return "fabric.save"


def _model(name: str, state: dict, notes: dict) -> Iterator[str]:
    tensors = {value for value in state.values() if isinstance(value, Tensor)}  # A set counts tied weights once.
    counts: Counter[str] = Counter()
    for tensor in tensors:
        counts[str(tensor.dtype).removeprefix("torch.")] += tensor.numel()
    by_dtype = ", ".join(f"{count:,} {dtype}" for dtype, count in counts.most_common())
    yield f"model {name}: {by_dtype or 'no'} values"
    if notes["adapter_only"] and notes["base"]:
        yield f"  trained weights only: leaves out {len(notes['base'])} frozen tensors"
    for library in notes["libraries"]:
        what = f"PEFT adapters {', '.join(library['adapters'])}" if "adapters" in library else "a transformers model"
        if prefix := library["prefix"].rstrip("."):
            what += f" under {prefix}"
        yield f"  {what}"


def _optimizer(name: str, saved: dict) -> str:
    if "unreadable" in saved:
        return f"optimizer {name}: cannot be loaded, because the checkpoint {saved['unreadable']}"
    kind = saved["class"] or "of a class that DeepSpeed does not record"
    steps = [float(state["step"]) for state in saved["state"].values() if isinstance(state, dict) and "step" in state]
    total = sum(len(group["params"]) for group in saved["param_groups"])
    progress = f", at step {max(steps):g}" if steps else ""
    return f"optimizer {name}: {kind}, state for {len(saved['state'])} of {total} tensors{progress}"
