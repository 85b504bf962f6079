"""Presents one of DeepSpeed's checkpoints as the tree that our own `save_checkpoint` writes.

models       one state dict, with the masters in place of the 16-bit weights
optimizers   at most one, for `optimizers.fitted`
extra        the client state
deepspeed    the counters, "lr_scheduler", "loss_scaler", "ds_config" and "ds_version"
"""

import contextlib
import copy
import functools
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._base import progress, torch_tensors
from ..._base.errors import ZeroError, warn_once
from .. import format, pickles
from ..read import Stored
from . import folder, partitions
from .zero_state import ZeroState

_PROGRESS = "global_steps global_samples skipped_steps dp_world_size lr_scheduler ds_config ds_version".split()
_DEEPSPEEDS_KEYS = {  # Any other key of a model file is client state.
    *_PROGRESS,
    *"module optimizer buffer_names param_shapes frozen_param_shapes frozen_param_fragments shared_params".split(),
    *"data_sampler random_ltd mp_world_size checkpoint_parallel_dimensions universal_checkpoint_info".split(),
    *"sparse_tensor_module_names csr_tensor_module_names".split(),
}
_OLD_LIGHTNING_PREFIX = "_forward_module."  # Before 2.1 Lightning gave DeepSpeed a wrapper round the module.


class DeepSpeedFiles:
    """Has the methods of `read.Files`. It communicates with nobody.

    With `weights_alone`, the optimizer files may be absent below stage 3, where the model's file has 16-bit weights.
    """

    def __init__(self, path: Path, weights_alone: bool = False) -> None:
        self.folder = path
        self._tag = folder.TagFolder(path)
        self._weights_alone = weights_alone
        self.ranks = 0  # known once `tree` has been called

    @property
    def main_file(self) -> Path:
        return self._tag.model_file(0)

    def sizes(self) -> list[int]:
        return [file.stat().st_size for file in self._tag.files]

    def describe(self) -> str:
        return f"written by DeepSpeed {self._version}"

    def hold(self, tree: Any) -> None:
        """The tensors keep their files mapped."""

    def release(self) -> None:
        pass

    def verify(self, rank: int = 0, world: int = 1, contents: bool = True) -> None:
        """Checks this rank's share of the files that are there. `tree` finds out which are missing."""
        mine = sorted(self._tag.files, key=lambda file: "optim" in file.name)[rank::world]
        with progress.bar("Checking the files", sum(path.stat().st_size for path in mine)):
            for path in mine:
                folder.verify(path, contents)

    def tree(self, all_lazy: bool = False, trusted: bool = False) -> dict[str, Any]:
        read = functools.cache(functools.partial(_read, trusted=trusted))
        saved = read(self.main_file)
        with _naming(self.main_file):
            _refuse_model_parallel(self.main_file, saved)
            self.ranks, self._version = saved["dp_world_size"], saved.get("ds_version", "0.3")
            masters, optimizer, scaling = self._optimizer_side(saved, read)
            state, notes = self._module(saved, masters, read)
        tree = {
            "models": [state],
            "optimizers": [] if optimizer is None else [{"class": None, "loose": {}, "deepspeed": True} | optimizer],
            "extra": _client_state(saved),
            "deepspeed": _in_memory({key: saved.get(key) for key in _PROGRESS}) | {"loss_scaler": _scaler(scaling)},
        }
        return {"state": tree, "models": {"models/0": notes | {"libraries": _libraries(self.folder.parent)}}}

    def own(self, rank: int, trusted: bool) -> dict[str, Any]:
        """At stage 3 each rank has saved its own client state and buffers."""
        if not (rank and self._tag.has_model_file_for_each_rank and rank < self._partitions):
            return {"state": None, "buffers": {}}
        saved = _read(path := self._tag.model_file(rank), trusted)
        with _naming(path):
            buffers = {name: saved["module"][name] for name in saved["buffer_names"] if name in saved["module"]}
        return {"state": {"extra": _client_state(saved)}, "buffers": {"models/0": _in_memory(_unwrapped(buffers))}}

    def _optimizer_side(self, saved: dict, read: Any) -> tuple[dict[str, Stored], dict | None, dict]:
        """The masters, the optimizer, and the attributes of the loss scaler."""
        self._partitions = 1
        is_stage_3 = self._tag.has_model_file_for_each_rank
        has_plain_optimizer = isinstance(saved.get("optimizer"), dict) and not is_stage_3
        if not saved.get("param_shapes") and (has_plain_optimizer or not self._tag.has_optimizer_files):
            return {}, _at_stage_0(saved["optimizer"]) if has_plain_optimizer else None, saved.get("optimizer") or {}
        if self._weights_alone and not is_stage_3 and not self._tag.has_optimizer_files:
            warn_once(f"{self.folder} has no *_optim_states.pt, so the weights are loaded without their fp32 masters.")
            return {}, None, {}

        def of_rank(rank: int) -> tuple[Path, dict]:
            with _naming(path := self._tag.optimizer_file(rank)):
                return path, read(path)["optimizer_state_dict"]

        path, first = of_rank(0)
        with _naming(path):
            counts = first["partition_count"]
            counts = set(counts) if isinstance(counts, list) else {counts}
            if len(counts) > 1 or "ds_zero_partition_groups" in first:
                raise ZeroError(f"{path} is of an expert-parallel run, which plain-zero cannot read.")
            self._partitions = counts.pop()  # With MiCS that is fewer than the ranks.
            shapes = saved.get("param_shapes") or read(path)["param_shapes"]  # Old releases kept them there.
            shapes = [_unwrapped(each) for each in (shapes if isinstance(shapes, list) else [shapes])]
            zero = ZeroState([of_rank(rank) for rank in range(self._partitions)], shapes)
            return zero.masters(), zero.optimizer(), vars(first["loss_scaler"]) if "loss_scaler" in first else {}

    def _module(self, saved: dict, masters: dict[str, Stored], read: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The state dict, and the notes on it."""
        is_stage_3, module = self._tag.has_model_file_for_each_rank, _unwrapped(saved["module"])
        buffers = {name.removeprefix(_OLD_LIGHTNING_PREFIX) for name in saved.get("buffer_names") or ()}
        frozen = self._frozen_at_stage_3(saved, read) if is_stage_3 else {}
        weights = masters | frozen
        ties = _ties(module, weights)
        if is_stage_3:
            listed = _unwrapped(dict(saved.get("shared_params") or {}))
            ties |= {name: first.removeprefix(_OLD_LIGHTNING_PREFIX) for name, first in listed.items()}
        state, absent = copy.copy(module), []
        for name, value in module.items():
            source = name if name in weights else ties.get(name, name)
            if source in weights:
                state[name] = weights[source]
            elif name in buffers or not isinstance(value, Tensor):
                state[name] = _in_memory(value)
            elif is_stage_3 and value.shape == (0,):  # only the placeholder of a partitioned weight
                absent.append(name)
                del state[name]
            else:
                state[name] = weights[source] = partitions.lazy(name, value)
        # A hook may have renamed or dropped entries of the state dict.
        by_parameter = {name: value for name, value in (masters | frozen).items() if name not in state}
        state.update(by_parameter)
        trained = set(masters.values())
        return state, {
            "adapter_only": False,
            "base": {},
            "frozen": [n for n, value in state.items() if trained and type(value) is Stored and value not in trained],
            "absent": absent,
            "by_parameter": list(by_parameter),
            "may_lack_frozen": saved.get("frozen_param_shapes") is None,  # as after exclude_frozen_parameters
        }

    def _frozen_at_stage_3(self, saved: dict, read: Any) -> dict[str, Stored]:
        paths = [self._tag.model_file(rank) for rank in range(self._partitions)]
        if not (shapes := saved.get("frozen_param_shapes")):
            return {}
        found = {}
        for name, shape in shapes.items():
            parts, size = [], -(-torch.Size(shape).numel() // len(paths))
            for path in paths:
                with _naming(path):
                    parts.append(read(path)["frozen_param_fragments"][name].reshape(-1))
                if len(parts[-1]) != size:
                    raise format.corrupted(path, f"its part of {name} does not fit the shape {list(shape)}")
            found[name] = partitions.joined(name, shape, parts, size)
        return _unwrapped(found)


def read_small_file(path: Path, trusted: bool) -> Any:
    folder.verify(folder.existing(path), contents=True)
    return _in_memory(_read(path, trusted))


def _read(path: Path, trusted: bool) -> Any:
    with _naming(path):
        return pickles.load(path, trusted, mmap=True)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A file with the right checksums can still hold anything."""
    try:
        yield
    except (ZeroError, OSError, MemoryError):
        raise
    except Exception as error:
        how = f"it lacks {error}" if isinstance(error, KeyError) else f"{type(error).__name__}: {error}"
        raise ZeroError(
            f"{path} is corrupted, or was not written by DeepSpeed: {how}. Copy the checkpoint again, or use an "
            "earlier one."
        ) from error


def _refuse_model_parallel(path: Path, saved: dict) -> None:
    degrees = (saved.get("checkpoint_parallel_dimensions") or {"model": saved.get("mp_world_size", 1)}).values()
    if saved["module"] is None or max(degrees) > 1:
        raise ZeroError(f"{path} is of a pipeline- or tensor-parallel run, which plain-zero cannot read.")


def _unwrapped(by_name: dict[str, Any]) -> dict[str, Any]:
    if not any(name.startswith(_OLD_LIGHTNING_PREFIX) for name in by_name):
        return by_name
    return {name.removeprefix(_OLD_LIGHTNING_PREFIX): value for name, value in by_name.items()}


def _in_memory(tree: Any) -> Any:
    """What outlives the load must not depend on the file."""
    return format.map_leaves(lambda leaf, _: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, tree)


def _client_state(saved: dict) -> dict[str, Any]:
    return _in_memory({key: value for key, value in saved.items() if key not in _DEEPSPEEDS_KEYS})


def _ties(module: dict[str, Any], weights: dict[str, Stored]) -> dict[str, str]:
    """For each tied weight, its name in `weights`, or else its first. DeepSpeed's own list misses a module used twice.

    Tied weights share their storage in the file, and so do their placeholders at stage 3.
    """
    sharing = defaultdict(list)
    for name, value in module.items():
        if type(value) is Tensor and value.layout == torch.strided:
            sharing[torch_tensors.storage_id(value), value.storage_offset(), value.shape, value.stride()].append(name)
    ties: dict[str, str] = {}
    for names in sharing.values():
        known = [name for name in names if name in weights]
        if len(known) <= 1:
            ties |= dict.fromkeys(names, (known or names)[0])
    return ties


def _at_stage_0(saved: dict[str, Any]) -> dict[str, Any]:
    """There the optimizer is saved whole, and knows its parameters only by position. In 16 bits it has a wrapper."""

    def lazy(leaf: Any, path: str) -> Any:
        return partitions.lazy(path, leaf) if isinstance(leaf, Tensor) and leaf.ndim else _in_memory(leaf)

    inner = saved.get("optimizer_state_dict", saved)
    entry = {"state": format.map_leaves(lazy, inner["state"]), "param_groups": _in_memory(inner["param_groups"])}
    if "fp32_groups_flat" in saved:
        masters = [flat.detach() for flat in saved["fp32_groups_flat"]]
        return {"state": inner["state"], "param_groups": entry["param_groups"], "by_position": masters, "flat": True}
    masters = [partitions.lazy("master", master) for group in saved.get("fp32_groups", ()) for master in group]
    return entry | {"by_position": masters}


def _scaler(saved: dict[str, Any]) -> dict[str, Any] | None:
    """The state of DeepSpeed's loss scaler, for `LossScaler` or torch's GradScaler. None if the loss was not scaled."""
    is_dynamic = "last_overflow_iter" in saved
    if not is_dynamic and saved.get("cur_scale", 1) == 1:
        return None
    window = saved.get("scale_window", 1000)
    state = {"scale": float(saved["cur_scale"]), "growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": window}
    # DeepSpeed counts neither the step that overflowed nor the one after it.
    good_steps = saved["cur_iter"] - saved["last_overflow_iter"] - 2 if is_dynamic else 0
    state["_growth_tracker"] = good_steps % window if good_steps >= 0 else -1
    return state | ({"hysteresis_left": saved["cur_hysteresis"]} if "cur_hysteresis" in saved else {})


def _libraries(folder: Path) -> list[dict[str, Any]]:
    """For `export`. The Trainer of transformers keeps the model's config beside DeepSpeed's tag."""
    if not (folder / "trainer_state.json").is_file():
        return []
    with _naming(adapter := folder / "adapter_config.json"):
        if adapter.is_file() and json.loads(text := adapter.read_text()):
            return [{"prefix": "", "adapters": {"default": text}, "wrapped": True}]
    files = {name: folder / name for name in ("config.json", "generation_config.json")}
    texts = {name: path.read_text() for name, path in files.items() if path.is_file()}
    return [{"prefix": "", "files": texts}] if "config.json" in texts else []
