"""Reads a checkpoint for a model that is not sharded. It communicates with nobody."""

import copy
import functools
import os
from typing import Any

import torch
from torch import Tensor, nn

from .._base.errors import ZeroError
from .._storage.layout import lay_out
from . import format, trees
from .export import models_in
from .locate import open_files
from .names import plain_name, some
from .read import Stored, reading


def read_alone(folder: str | os.PathLike, map_location: Any, trusted: bool) -> tuple[dict[str, Any], dict[str, int]]:
    """Lightning's dict as `torch.load` would give it, and the fingerprints of the weights that it leaves out.

    The optimizers' state stays on disk until it is used.
    """
    files = open_files(folder)
    files.verify()
    shared = trees.as_lightnings(files.tree(all_lazy=True, trusted=trusted))
    if not isinstance(shared["state"], dict) or "state_dict" not in shared["state"]:
        raise ZeroError(f"{folder} was not saved by Lightning's Trainer. Load it the way it was saved.")

    @functools.cache  # Tied weights stay tied.
    def read(tensor: Tensor) -> Tensor:
        return _moved(tensor.whole() if isinstance(tensor, Stored) else tensor, map_location)

    def load(leaf: Any, path: str) -> Any:
        return read(leaf) if isinstance(leaf, Tensor) and not path.startswith("optimizer_states/") else leaf

    notes = shared["models"].get("state_dict", {})
    with reading("Loading the weights", shared["state"]["state_dict"]):
        return format.map_leaves(load, shared["state"]), notes["base"] if notes.get("adapter_only") else {}


def read_weights(folder: str | os.PathLike, trusted: bool) -> tuple[dict[str, Tensor], set[str]]:
    """The tensors of the checkpoint's one model, of which the parameters are still on disk, and which are frozen."""
    files = open_files(folder)
    files.verify()
    shared = files.tree(trusted=trusted)
    if len(models := models_in(shared)) != 1:
        raise ZeroError(f"{files.folder} holds {len(models)} models. Choose one with `plain-zero export --model`.")
    ((path, state),) = models.items()
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    return tensors, set(map(plain_name, shared["models"][path].get("frozen", ())))


def _moved(tensor: Tensor, map_location: Any) -> Tensor:
    """Follows each form of `torch.load`'s argument. A checkpoint's tensors count as saved from the CPU."""
    if isinstance(map_location, dict):
        return tensor.to(map_location.get("cpu", "cpu"))
    if callable(map_location):
        probe = map_location(torch.UntypedStorage(1), "cpu")
        return tensor if probe is None else tensor.to(probe.device)
    return tensor if map_location is None else tensor.to(map_location)


def with_base(folder: str | os.PathLike, model: nn.Module, state: dict[str, Any], base: dict[str, int]) -> dict:
    """An adapter-only `state`, completed by the model's own frozen weights once they prove to be the saved ones."""
    own = {name: value for name, value in model.state_dict(keep_vars=True).items() if plain_name(name) in base}
    if changed := [name for name, value in own.items() if not _has_fingerprint(value, base[plain_name(name)])]:
        raise ZeroError(
            f"Nothing was loaded: {folder} leaves out the frozen weights, and was trained on another base: "
            f"{some(changed)} differ. Have the module's __init__ or configure_model load the same base weights."
        )
    completed = copy.copy(state)
    completed.update({name: value.detach() for name, value in own.items() if isinstance(value, nn.Parameter)})
    return completed


def _has_fingerprint(tensor: Tensor, expected: int) -> bool:
    values = lay_out([tensor], rank=0, world=1)[0].flattened(tensor.detach())
    # Under "bf16-true" or "16-true" the Trainer had rounded the base, which a new module has not.
    dtypes = (values.dtype, torch.bfloat16, torch.float16) if values.is_floating_point() else (values.dtype,)
    return any(format.fingerprint(values.to(dtype), 0) % 2**64 == expected for dtype in dtypes)
