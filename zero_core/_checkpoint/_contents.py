"""Puts models and optimizers into a checkpoint by parameter name, and takes them out again after checking the fit."""

import itertools
import json
import os
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch
from .._errors import ZeroError
from .._layout import lay_out
from .._optimizer import CONVERTED
from .._optimizer_kinds import Sharding
from .._pieces import Piece
from .._runtime import Runtime
from .._sharded import Sharded
from .._slots import SLOTS
from . import _format
from ._read import Files, Stored
from ._write import together, wait_for_saves, write

_BLOCK = 2**22  # elements that a fingerprint takes at a time


class _WeightPiece(Piece):
    """Read when it is written out, so that a save never holds a second copy of the masters."""

    param: Tensor

    def values(self) -> Tensor:
        with _torch.internal():
            slot = SLOTS.get(id(self.param))
            if slot is not None and slot.bucket is not None and not slot.departed():
                slot.bucket.writes.keep() if slot.bucket.unit else None
                return slot.exact_piece().to(self.device, self.dtype)
            return self.place.flattened(self.param.data)[self.place.mine].to(self.dtype)

    raw = values


def _weight_piece(runtime: Runtime, param: Tensor) -> Piece:
    with _torch.internal():
        slot = SLOTS.get(id(param))
        if slot is not None and slot.bucket is not None and not slot.departed():
            place, dtype = slot.place, torch.promote_types(slot.master.dtype, slot.stored)
        else:  # every rank has it whole, and writes its share
            place, dtype = lay_out([param], runtime.wire.shards.rank, runtime.wire.shards.world)[0], param.dtype
        piece = _WeightPiece(runtime, place, dtype, param.device)
    piece.param = param
    return piece


def _fingerprint(piece: Piece) -> int:
    """Adds up over pieces, so it is the same in any layout, and for any float dtype that holds the same values."""
    values, total = piece.values(), torch.zeros((), dtype=torch.int64, device=piece.device)
    for start in range(0, values.numel(), _BLOCK):
        block = values[start : start + _BLOCK]
        bits = (block.float().view(torch.int32) if block.is_floating_point() else block).long()
        positions = torch.arange(len(block), device=block.device) + (piece.place.mine.start + start)
        mixed = (positions + 1) * 0x2545F4914F6CDD1D
        total += (bits * ((mixed ^ (mixed >> 29)) | 1)).sum()
    return int(total)


def _fingerprints(runtime: Runtime, tensors: dict[str, Tensor]) -> dict[str, int]:
    mine = [_fingerprint(_weight_piece(runtime, tensor)) for tensor in tensors.values()]
    return {name: sum(parts) % 2**64 for name, parts in zip(tensors, zip(*runtime.wire.shards.exchange(mine)))}


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")  # from torch.compile


def _names(optimizer: Optimizer, models: Sequence[nn.Module]) -> tuple[list[str], dict[str, Tensor]]:
    """The optimizer's parameters' names, and those parameters that are in none of the models."""
    known: dict[Tensor, str] = {}
    for number, model in enumerate(models):
        for name, param in model.named_parameters():
            known.setdefault(param, f"model{number}:{plain_name(name)}" if number else plain_name(name))
    params = [param for group in optimizer.param_groups for param in group["params"]]
    loose = {f"loose:{index}": param for index, param in enumerate(p for p in params if p not in known)}
    known |= {param: name for name, param in loose.items()}
    return [known[param] for param in params], loose


class Snapshot:
    """Builds one checkpoint. Every rank makes the same calls; what they return is lazy until `save`."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._notes: dict[str, dict] = {}
        self._buffers: dict[str, dict[str, Tensor]] = {}
        self._weights: dict[Tensor, Sharded] = {}
        self._kept: list[Any] = []  # rank 0 may save what another rank has dropped from its tree
        runtime.coordinator.meet("saving a checkpoint")
        runtime.window.release_all()
        self._id, self._serial = runtime.coordinator.register(self), itertools.count()

    def _lazy(self, piece: Piece) -> Sharded:
        self.runtime.ledger.enter(piece, self._id, next(self._serial))
        return Sharded.over(piece, piece.dtype)

    def _weight(self, param: Tensor) -> Sharded:
        if param not in self._weights:
            self._weights[param] = self._lazy(_weight_piece(self.runtime, param))
        return self._weights[param]

    def model(self, model: nn.Module, path: str, adapter_only: bool = False) -> dict[str, Any]:
        """Its state dict. `path` is where that will be in the saved tree, as in "models/0"."""
        state, base = model.state_dict(keep_vars=True), {}
        buffers = set(model.buffers())
        scales = tuple(f"{name}." for name, param in model.named_parameters() if "quant_state" in vars(param))
        own = {name: value for name, value in state.items() if isinstance(value, Tensor) and value in buffers}
        for name, value in list(state.items()):
            if isinstance(value, nn.Parameter) and not _torch.is_wrapper(value):
                slot = SLOTS.get(id(value))
                if adapter_only and not (value.requires_grad or (slot and slot.trainable)):
                    base[plain_name(name)] = state.pop(name)
                else:
                    state[name] = self._weight(value)
            elif name.startswith(scales):  # bitsandbytes saves these but cannot load them, so they have to match
                base[plain_name(name)] = state.pop(name) if adapter_only else value
        self._notes[path] = {
            "adapter_only": adapter_only,
            "base": _fingerprints(self.runtime, base),
            "libraries": _library_configs(model),
        }
        # Buffers such as BatchNorm's statistics drift apart between ranks.
        with _torch.internal():
            sums = [_format.tensor_checksum(buffer) for buffer in own.values()]
        first = self.runtime.wire.exchange(sums)[0]
        self._buffers[path] = {plain_name(n): own[n] for n, a, b in zip(own, sums, first) if a != b}
        return state

    def optimizer(self, optimizer: Optimizer, models: Sequence[nn.Module]) -> dict[str, Any]:
        """Its state dict, with names in place of positions."""
        converted, (names, loose) = CONVERTED.get(id(optimizer)), _names(optimizer, models)
        saved = optimizer.state_dict() if converted is None else converted.state.lazy_state_dict(self._lazy)
        self._kept.append(saved)
        return saved | {
            "state": {names[key] if type(key) is int else key: state for key, state in saved["state"].items()},
            "param_groups": [
                group | {"params": [names[i] for i in group["params"]]} for group in saved["param_groups"]
            ],
            "class": type(optimizer).__name__,
            "loose": {name: self._weight(param) for name, param in loose.items()},
        }

    def save(self, folder: str | os.PathLike, tree: Any, own: Any = None, asynchronous: bool = False) -> Future[None]:
        """`own` is saved for each rank, and comes back at the same world size."""
        shared, own = {"state": tree, "models": self._notes}, {"state": own, "buffers": self._buffers}
        return write(self.runtime, _format.as_path(folder), shared, own, asynchronous)


def _library_configs(model: nn.Module) -> list[dict[str, Any]]:
    """What `plain-zero export` needs to write folders for transformers and PEFT, for each outermost such module."""
    found: list[dict[str, Any]] = []
    for name, module in model.named_modules():
        prefix = plain_name(f"{name}." if name else "")
        if any(prefix.startswith(other["prefix"]) for other in found) or not hasattr(type(module), "save_pretrained"):
            continue
        if isinstance(adapters := getattr(module, "peft_config", None), dict):
            configs = {key: json.dumps(config.to_dict(), default=_jsonable) for key, config in adapters.items()}
            found.append({"prefix": prefix, "adapters": configs, "wrapped": hasattr(type(module), "get_base_model")})
        elif hasattr(getattr(module, "config", None), "to_json_string"):
            config = json.loads(module.config.to_json_string()) | {"architectures": [type(module).__name__]}
            found.append({"prefix": prefix, "files": {"config.json": json.dumps(config, indent=2)}})
            if (generation := getattr(module, "generation_config", None)) is not None:
                found[-1]["files"]["generation_config.json"] = generation.to_json_string()
    return found


def _jsonable(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


class Checkpoint:
    """A verified checkpoint. Opening it and `check_*` change nothing. Every rank makes the same calls."""

    def __init__(self, runtime: Runtime, folder: str | os.PathLike, trusted: bool = False) -> None:
        self.runtime, self.folder, wire = runtime, _format.as_path(folder), runtime.wire
        wait_for_saves(runtime)
        runtime.gradients.settle()
        runtime.coordinator.meet("loading a checkpoint")
        runtime.window.release_all()
        with together(wire, "Nothing was loaded"):
            files = Files(self.folder)
            files.verify(wire.rank, wire.world)
        with together(wire, "Nothing was loaded"):
            shared = files.tree(trusted=trusted)
            self.same_world = files.manifest["ranks"] == wire.world
            own = files.objects(f"rank{wire.rank}", trusted) if self.same_world else {"state": None, "buffers": {}}
        self.state, self.own, self._notes, self._buffers = (
            shared["state"],
            own["state"],
            shared["models"],
            own["buffers"],
        )

    def mismatch(self, problem: str) -> ZeroError:
        return ZeroError(f"Nothing was loaded: {self.folder} {problem}")

    def check_model(self, model: nn.Module, state: dict[str, Any], path: str, strict: bool = True) -> None:
        mine = {plain_name(name): value for name, value in model.state_dict(keep_vars=True).items()}
        saved, base = (
            {plain_name(name): value for name, value in state.items()},
            self._notes.get(path, {}).get("base", {}),
        )
        shapes = {name: list(value.shape) for name, value in mine.items() if isinstance(value, Tensor)}
        problems = {
            "it lacks": [name for name in mine if name not in saved and name not in base and strict],
            "the model lacks": [name for name in (*saved, *base) if name not in mine and strict],
            "the shapes differ for": [
                f"{name} (saved {list(value.shape)}, now {shapes[name]})"
                for name, value in saved.items()
                if name in shapes
                and name not in base
                and isinstance(value, Tensor)
                and list(value.shape) != shapes[name]
            ],
        }
        if found := [f"{problem} {some(names)}" for problem, names in problems.items() if names]:
            raise self.mismatch(f"is from another model: {'; '.join(found)}. Build the model as it was when saved.")
        current = _fingerprints(self.runtime, {name: mine[name] for name in base if name in mine})
        if changed := [name for name in current if current[name] != base[name]]:
            raise self.mismatch(
                f"leaves out frozen or quantised weights, and was trained on another base: {some(changed)} differ. "
                "Load the same base weights, at the same precision, first."
            )

    def load_model(self, model: nn.Module, state: dict[str, Any], path: str) -> None:
        mine = model.state_dict(keep_vars=True)
        saved = {plain_name(name): value for name, value in state.items()} | self._buffers.get(path, {})
        fitted = OrderedDict((name, saved[plain_name(name)]) for name in mine if plain_name(name) in saved)
        fitted._metadata = getattr(state, "_metadata", getattr(mine, "_metadata", None))  # type: ignore[attr-defined]
        model.load_state_dict(fitted, strict=False)
        self.runtime.coordinator.meet("loading a checkpoint")

    def check_optimizer(self, optimizer: Optimizer, saved: dict[str, Any], models: Sequence[nn.Module]) -> None:
        fix = "Build the optimizer as it was when saved, or load the weights alone."
        if saved["class"] != type(optimizer).__name__:
            raise self.mismatch(f"holds the state of {saved['class']}, not of {type(optimizer).__name__}. {fix}")
        if len(saved["param_groups"]) != len(optimizer.param_groups):
            counts = f"{len(saved['param_groups'])} parameter groups, not {len(optimizer.param_groups)}"
            raise self.mismatch(f"holds an optimizer with {counts}. {fix}")
        names, loose = _names(optimizer, models)
        for number, (group, old) in enumerate(zip(optimizer.param_groups, saved["param_groups"])):
            own, names = names[: len(group["params"])], names[len(group["params"]) :]
            resized = [name for name in own if name in loose and name in saved["loose"]]
            resized = [name for name in resized if saved["loose"][name].shape != loose[name].shape]
            if different := sorted({*own} ^ {*old["params"]}) or resized:
                raise self.mismatch(f"holds an optimizer whose group {number} differs in {some(different)}. {fix}")
        converted = CONVERTED.get(id(optimizer))
        if converted is not None and converted.state.sharding is Sharding.ELEMENTWISE:
            for name, param in zip(_names(optimizer, models)[0], converted.params()):
                for key, value in saved["state"].get(name, {}).items():
                    if isinstance(value, Stored) and value.shape != param.shape:
                        shapes = f"{list(value.shape)}, not {list(param.shape)}"
                        raise self.mismatch(f"holds an optimizer whose {key} for {name} has shape {shapes}. {fix}")

    def load_optimizer(self, optimizer: Optimizer, saved: dict[str, Any], models: Sequence[nn.Module]) -> None:
        names, loose = _names(optimizer, models)
        with torch.no_grad():
            for name, param in loose.items():
                if slot := SLOTS.get(id(param)):
                    slot.set_master(saved["loose"][name])
                param.copy_(saved["loose"][name])
        restored = by_position(saved, names)
        for group in restored["param_groups"]:
            group.pop("param_names", None)  # the optimizer keeps its own, which are in its own order
        optimizer.load_state_dict(restored)
        self.runtime.coordinator.meet("loading a checkpoint")


def by_position(saved: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """A plain optimizer state dict, for parameters in the order of `names`."""
    index = {name: position for position, name in enumerate(names)}
    return {key: value for key, value in saved.items() if key not in ("class", "loose")} | {
        "state": {index.get(name, name): state for name, state in saved["state"].items()},
        "param_groups": [
            group | {"params": sorted(index[n] for n in group["params"])} for group in saved["param_groups"]
        ],
    }


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
