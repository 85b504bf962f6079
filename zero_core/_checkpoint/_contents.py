"""Puts models and optimizers into a checkpoint by parameter name, and takes them out again after checking the fit."""

import copy
import json
import os
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .. import _torch
from .._errors import ZeroError
from .._model import ShardedModel
from .._optimizer import CONVERTED
from .._optimizer_kinds import Sharding
from .._runtime import Runtime
from .._sharded import Sharded
from .._slots import SLOTS
from . import _dtensors, _format, _unsharded
from ._late_optimizers import WaitingState, hyperparameters
from ._names import parameter_names, plain_name, saved_names, some
from ._read import Files, Stored
from ._weights import WeightPiece
from ._write import together


def _owners(runtime: Runtime, models: Sequence[nn.Module]) -> list[ShardedModel]:
    """A model may be wrapped, as by torch.compile."""
    modules = {id(module) for model in models for module in model.modules()}
    return [owner for owner in runtime.models if id(owner.model) in modules]


class Snapshot:
    """Builds one checkpoint. One rank alone may; what the methods return is lazy until `save`."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._notes: dict[str, dict] = {}
        self._buffers: dict[str, dict[str, Tensor]] = {}
        self._weights: dict[Tensor, Sharded] = {}
        self._last_read: dict = {}
        self._models: list[nn.Module] = []
        runtime.window.commit()
        runtime.window.release_all()

    def _weight(self, name: str, param: Tensor) -> Sharded:
        if param not in self._weights:
            if isinstance(param, DTensor):
                self.runtime.coordinator.meet("saving a model that has DTensors")
                piece = _dtensors.gather_piece(self.runtime, name, param)
                self.runtime.ledger.enter(piece, self.runtime.saver.id, next(self.runtime.saver.serial))
            else:
                piece = WeightPiece(self.runtime, param, self._last_read)
            self._weights[param] = Sharded.over(piece, piece.dtype)
        return self._weights[param]

    def model(self, model: nn.Module, path: str, adapter_only: bool = False) -> dict[str, Any]:
        """Its state dict. `path` is where that will be in the saved tree, as in "models/0"."""
        self._models.append(model)
        state, base = model.state_dict(keep_vars=True), {}
        buffers = {buffer for buffer in model.buffers() if not isinstance(buffer, DTensor)}
        scales = tuple(f"{name}." for name, param in model.named_parameters() if "quant_state" in vars(param))
        own = {name: value for name, value in state.items() if isinstance(value, Tensor) and value in buffers}
        for name, value in list(state.items()):
            if isinstance(value, DTensor):
                state[name] = self._weight(name, value)
            elif isinstance(value, nn.Parameter) and not _torch.is_wrapper(value):
                slot = SLOTS.get(id(value))
                if adapter_only and not (value.requires_grad or (slot and slot.trainable)):
                    base[plain_name(name)] = state.pop(name)
                else:
                    state[name] = self._weight(name, value)
            elif name.startswith(scales):  # bitsandbytes saves these but cannot load them, so they have to match
                base[plain_name(name)] = state.pop(name) if adapter_only else value
        self._notes[path] = {
            "adapter_only": adapter_only,
            "base": self.runtime.saver.fingerprints(base),
            "libraries": _library_configs(model),
        }
        self._buffers[path] = {plain_name(name): buffer for name, buffer in own.items()}
        return state

    def optimizer(self, optimizer: Optimizer, models: Sequence[nn.Module]) -> dict[str, Any]:
        """Its state dict, with names in place of positions."""
        converted, (names, loose) = CONVERTED.get(id(optimizer)), parameter_names(optimizer, models)
        saved = optimizer.state_dict() if converted is None else converted.state.lazy_state_dict()
        return saved | {
            "state": {names[key] if type(key) is int else key: state for key, state in saved["state"].items()},
            "param_groups": [
                group | {"params": [names[i] for i in group["params"]]} for group in saved["param_groups"]
            ],
            "class": type(optimizer).__name__,
            "built_with": hyperparameters(optimizer.defaults),
            "loose": {name: self._weight(name, param) for name, param in loose.items()},
        }

    def save(self, folder: str | os.PathLike, tree: Any, own: Any = None, asynchronous: bool = False) -> Future[None]:
        """`own` is saved for each rank that calls this, and comes back at the same world size."""
        shared = {"state": tree, "models": self._notes}
        saving = self.runtime.saver.save(_format.as_path(folder), shared, own, self._buffers, asynchronous)
        for owner in _owners(self.runtime, self._models):
            if isinstance(owner.on_new_optimizer, WaitingState):
                owner.on_new_optimizer.warn_of_save()
        return saving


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

    # These need no other rank, and no open checkpoint.
    refuse_deepspeed = staticmethod(_format.refuse_deepspeed)
    read_alone = staticmethod(_unsharded.read_alone)
    with_base = staticmethod(_unsharded.with_base)

    def __init__(self, runtime: Runtime, folder: str | os.PathLike, trusted: bool = False) -> None:
        self.runtime, self.folder, wire = runtime, _format.as_path(folder), runtime.wire
        runtime.gradients.settle()
        runtime.coordinator.meet("loading a checkpoint")
        runtime.saver.wait()  # only now, since the meeting may have served another rank's save
        runtime.window.release_all()
        with together(wire, "Nothing was loaded"):
            self.files = files = Files(self.folder)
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
        current = self.runtime.saver.fingerprints({name: mine[name] for name in base if name in mine})
        if changed := [name for name in current if current[name] != base[name]]:
            raise self.mismatch(
                f"leaves out frozen or quantised weights, and was trained on another base: {some(changed)} differ. "
                "Load the same base weights, at the same precision, first."
            )

    def load_model(self, model: nn.Module, state: dict[str, Any], path: str) -> None:
        mine = model.state_dict(keep_vars=True)
        saved = {plain_name(name): value for name, value in state.items()} | self._buffers.get(path, {})
        fitted = OrderedDict(
            (name, _dtensors.laid_out_like(value, name, saved[plain_name(name)]))
            for name, value in mine.items()
            if plain_name(name) in saved
        )
        fitted._metadata = getattr(state, "_metadata", getattr(mine, "_metadata", None))  # type: ignore[attr-defined]
        model.load_state_dict(fitted, strict=False)
        for owner in _owners(self.runtime, [model]):
            owner.on_new_optimizer = None  # Optimizer state from an earlier load does not belong to these weights.
        self.runtime.coordinator.meet("loading a checkpoint")

    def match_optimizers(
        self, optimizers: Sequence[Optimizer], saved: Sequence[dict[str, Any]], models: Sequence[nn.Module]
    ) -> list[dict[str, Any]]:
        """`saved` in the order of `optimizers`, which it must fit, followed by the entries that none of them takes."""
        if len(optimizers) > len(saved):
            raise self.mismatch(
                f"holds {len(saved)} optimizers, not {len(optimizers)}. Add the new ones after the load, or load the "
                "weights alone (optimizers=False)."
            )
        matched, rest = [], list(saved)
        for optimizer in optimizers:
            names = parameter_names(optimizer, models)[0]
            fitting = [i for i, entry in enumerate(rest) if not self.optimizer_misfit(optimizer, entry, models)]
            overlapping = [i for i, entry in enumerate(rest) if saved_names(entry).intersection(names)]
            matched.append(rest.pop((fitting or overlapping or [0])[0]))
            self.check_optimizer(optimizer, matched[-1], models)
        return matched + rest

    def load_optimizers(
        self, optimizers: Sequence[Optimizer], matched: list[dict[str, Any]], models: Sequence[nn.Module]
    ) -> None:
        """Loads what `match_optimizers` returned, after the models. The rest waits for optimizers that come later."""
        for optimizer, saved in zip(optimizers, matched):
            self.load_optimizer(optimizer, saved, models)
        if rest := matched[len(optimizers) :]:
            with together(self.runtime.wire, "The optimizers' state was not loaded"):
                self.files.hold(rest)
            emptied = copy.copy(self)  # It must not keep the rest of the checkpoint in memory.
            emptied.state, emptied.own, emptied._buffers = None, None, {}
            waiting = WaitingState(emptied, rest, models, optimizers)
            for owner in _owners(self.runtime, models):
                owner.on_new_optimizer = waiting

    def check_optimizer(self, optimizer: Optimizer, saved: dict[str, Any], models: Sequence[nn.Module]) -> None:
        if problem := self.optimizer_misfit(optimizer, saved, models):
            raise self.mismatch(f"{problem}. Build the optimizer as it was when saved, or load the weights alone.")

    def optimizer_misfit(self, optimizer: Optimizer, saved: dict[str, Any], models: Sequence[nn.Module]) -> str | None:
        if saved["class"] != type(optimizer).__name__:
            return f"holds the state of {saved['class']}, not of {type(optimizer).__name__}"
        if len(saved["param_groups"]) != len(optimizer.param_groups):
            counts = f"{len(saved['param_groups'])} parameter groups, not {len(optimizer.param_groups)}"
            return f"holds an optimizer with {counts}"
        names, loose = parameter_names(optimizer, models)
        for number, (group, old) in enumerate(zip(optimizer.param_groups, saved["param_groups"])):
            own, names = names[: len(group["params"])], names[len(group["params"]) :]
            resized = [name for name in own if name in loose and name in saved["loose"]]
            resized = [name for name in resized if saved["loose"][name].shape != loose[name].shape]
            if different := sorted({*own} ^ {*old["params"]}) or resized:
                return f"holds an optimizer whose group {number} differs in {some(different)}"
        converted = CONVERTED.get(id(optimizer))
        if converted is not None and converted.state.sharding is Sharding.ELEMENTWISE:
            for name, param in zip(parameter_names(optimizer, models)[0], converted.params()):
                for key, value in saved["state"].get(name, {}).items():
                    if isinstance(value, Stored) and value.shape != param.shape:
                        shapes = f"{list(value.shape)}, not {list(param.shape)}"
                        return f"holds an optimizer whose {key} for {name} has shape {shapes}"
        return None

    def load_optimizer(self, optimizer: Optimizer, saved: dict[str, Any], models: Sequence[nn.Module]) -> None:
        names, loose = parameter_names(optimizer, models)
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
    return {key: value for key, value in saved.items() if key not in ("class", "built_with", "loose")} | {
        "state": {index.get(name, name): state for name, state in saved["state"].items()},
        "param_groups": [
            group | {"params": sorted(index[n] for n in group["params"])} for group in saved["param_groups"]
        ],
    }
