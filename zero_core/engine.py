"""`shard`, and the engine that it returns."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _admission, _estimate, _memory, _optimizer, _step_hooks, _torch
from ._buckets import exact_values
from ._checkpoint._contents import Checkpoint, Snapshot
from ._errors import ZeroError, announce
from ._model import MODELS, ShardedModel, note_registration
from ._optimizer_kinds import sharding_of
from ._runtime import Runtime, known_runtimes, runtime_for
from ._slots import SLOTS
from .config import ZeroConfig


def shard(
    model: nn.Module,
    *optimizers: Optimizer,
    config: ZeroConfig | None = None,
    init: Callable[[nn.Module], Any] | None = None,
    **settings: Any,
) -> "Engine":
    """Shards `model` and its `optimizers` in place. Every rank calls it; all start from rank 0's values.

    `settings` are fields of `ZeroConfig` and override `config`. `init` gives values to a model on the meta device;
    by default its modules' own initialisers do.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"shard() takes the model first, then its optimizers; got {type(model).__name__}.")
    if not isinstance(config, ZeroConfig | None):
        raise TypeError(f"`config` must be a ZeroConfig, not {type(config).__name__}.")
    config = (config or ZeroConfig()).replace(**settings)
    _admission.check(model, config)
    device = _target_device(model, config)
    runtime = runtime_for(config, device or next(model.parameters(), torch.empty(0)).device)
    runtime.wire.set_timeout(config.timeout)
    for optimizer in optimizers:  # refuse before anything changes
        sharding_of(optimizer, runtime.wire.world)
    _require_one_mesh(model, runtime)
    _check_offload(model, config, runtime.wire.shards.world, optimizers)

    owner = ShardedModel(model, config, runtime, device)
    # Optimizer state that was loaded under an earlier engine still waits for its optimizer.
    earlier = (slot.owner for param in model.parameters() if (slot := SLOTS.get(id(param))))
    owner.on_new_optimizer = next((old.on_new_optimizer for old in earlier if old.on_new_optimizer), None)
    owner.attach(_predecessors(owner), init)
    _update_global_hooks(needed=True)
    engine = Engine(owner)
    converted = [_optimizer.convert(optimizer, owner) for optimizer in optimizers]
    runtime.gradients.settle([owner])  # a rank would clip gradients that are still plain without the others
    _announce(owner, converted)
    return engine


class Engine:
    """A handle on a sharded model. Training needs none of it: `loss.backward()` and `optimizer.step()` do the work."""

    def __init__(self, owner: ShardedModel) -> None:
        self._owner = owner

    @property
    def model(self) -> nn.Module:
        return self._owner.model

    @property
    def config(self) -> ZeroConfig:
        return self._owner.config

    @property
    def attached(self) -> bool:
        """False after `detach()`, or once a later `shard()` has taken the model over."""
        return bool(self._owner.id)

    @property
    def _attached(self) -> ShardedModel:
        if not self.attached:
            raise ZeroError(
                "This engine was detached, or its model was sharded again. Use the engine of the last shard()."
            )
        return self._owner

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Converts an optimizer in place. Every rank calls it."""
        known = id(optimizer) in _optimizer.CONVERTED
        _check_offload(self.model, self.config, self._attached.runtime.wire.shards.world, [optimizer])
        converted = _optimizer.convert(optimizer, self._attached)
        if not known and self._owner.runtime.wire.rank == 0:
            announce(converted.describe())

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """The same as `loss.backward()`."""
        loss.backward(*args, **kwargs)

    def step(self, *args: Any, **kwargs: Any) -> None:
        raise ZeroError("The engine does not step or count steps. Call optimizer.step() and optimizer.zero_grad().")

    def barrier(self) -> None:
        """Waits for all ranks while serving those that still need this one. Call it before collectives of your own."""
        self._owner.runtime.coordinator.meet("barrier()")

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Marks backwards that are not the step's last. Only with `hold_in_no_sync` do gradients stay local in it."""
        previous, self._owner.no_sync = self._owner.no_sync, True
        try:
            yield
        finally:
            self._owner.no_sync = previous

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """Keeps all stage-3 weights gathered, which is faster for many reads or for generation. Writes last."""
        owner = self._attached
        with owner.runtime.window.keeping(list(owner.units.values())) if owner.units else contextlib.nullcontext():
            yield

    def full_state_dict(self, rank0_only: bool = False) -> dict[str, Any]:
        """The model's state as plain CPU copies, at master precision. With `rank0_only` other ranks get `{}`."""
        keep = not rank0_only or self._owner.runtime.wire.rank == 0
        return self._whole_state(
            keep, lambda name: True, lambda slot, value: torch.promote_types(value.dtype, slot.stored)
        )

    def _whole_state(self, keep: bool, wanted: Callable[[str], bool], dtype_of: Callable) -> dict[str, Any]:
        state = self.model.state_dict(keep_vars=True)
        for name in [name for name in state if not wanted(name)]:
            del state[name]
        tensors = dict.fromkeys(value for value in state.values() if isinstance(value, Tensor))  # ties stay ties
        with _torch.internal():
            for slot, value in exact_values(SLOTS[id(tensor)] for tensor in tensors if id(tensor) in SLOTS):
                dtype = dtype_of(slot, value) if slot.bucket and not slot.departed() else None
                tensors[slot.param] = value.to("cpu", dtype, copy=True) if keep else None
            for name, value in state.items() if keep else ():
                if isinstance(value, Tensor):
                    state[name] = value.detach().to("cpu", copy=True) if tensors[value] is None else tensors[value]
        return state if keep else {}

    def save(
        self,
        folder: str | os.PathLike,
        *others: "Engine",
        extra: Any = None,
        adapter_only: bool = False,
        asynchronous: bool = False,
    ) -> Future[None]:
        """Saves the model and its optimizers, and those of `others`, atomically. One rank alone may call it.

        `extra` is the lowest caller's own data, which `load` returns.
        `adapter_only` leaves out weights that were never trainable.
        With `asynchronous` it returns once the state is in host memory; the future's `result()` waits for the rest.
        """
        models, optimizers = self._with(others)
        snapshot = Snapshot(self._owner.runtime)
        tree = {
            "models": [snapshot.model(model, f"models/{i}", adapter_only) for i, model in enumerate(models)],
            "optimizers": [snapshot.optimizer(optimizer, models) for optimizer in optimizers],
            "extra": extra,
        }
        return snapshot.save(folder, tree, asynchronous=asynchronous)

    def load(
        self, folder: str | os.PathLike, *others: "Engine", optimizers: bool = True, weights_only: bool = True
    ) -> Any:
        """Loads what `save` wrote, in any layout, and returns its `extra`. Every rank calls it.

        Everything is checked before anything changes. The state of an optimizer that has not been added yet waits
        for it; `optimizers=False` loads the weights alone.
        `weights_only` is as in `torch.load`: without it, the files can run code.
        """
        models, live = self._with(others)
        checkpoint = Checkpoint(self._owner.runtime, folder, trusted=not weights_only)
        tree = checkpoint.state
        if not (isinstance(tree, dict) and {"models", "optimizers"} <= tree.keys()):
            raise checkpoint.mismatch("was saved through Lightning. Load it there, or use `plain-zero export`.")
        if len(tree["models"]) != len(models):
            raise checkpoint.mismatch(f"holds {len(tree['models'])} models. Pass the same engines as to save().")
        for index, (model, state) in enumerate(zip(models, tree["models"])):
            checkpoint.check_model(model, state, f"models/{index}")
        matched = checkpoint.match_optimizers(live, tree["optimizers"], models) if optimizers else []
        for index, (model, state) in enumerate(zip(models, tree["models"])):
            checkpoint.load_model(model, state, f"models/{index}")
        checkpoint.load_optimizers(live, matched, models)
        return tree.get("extra")

    def _with(self, others: tuple["Engine", ...]) -> tuple[list[nn.Module], list[Optimizer]]:
        if not all(isinstance(other, Engine) for other in others):
            raise TypeError("After the folder come other engines. Data of your own goes in `extra=`.")
        owners = [engine._attached for engine in (self, *others)]
        if any(owner.runtime is not self._owner.runtime for owner in owners):
            raise ZeroError("Models on different process groups cannot share a checkpoint. Save each on its own.")
        optimizers = dict.fromkeys(converted.optimizer for owner in owners for converted in owner.live_optimizers())
        return [owner.model for owner in owners], list(optimizers)

    def memory(self) -> _memory.Memory:
        """This rank's bytes, by kind and device."""
        return _memory.measure(self._attached)

    def detach(self, device: torch.device | str | None = None, *, optimizer_state: bool = True) -> None:
        """Makes the model and its optimizers plain again, whole on every rank and on `device`. Every rank calls it.

        With `optimizer_state=False` that state stays sharded until it is read or the optimizer steps.
        """
        if self.attached:
            runtime = self._owner.runtime
            runtime.gradients.settle([self._owner], refresh=False)  # a rank may have cast or moved its own copy
            runtime.coordinator.meet("detach()")
            self._owner.close(set(), optimizer_state, None if device is None else torch.device(device))
            self._owner.on_new_optimizer = None
            _update_global_hooks(needed=any(owner.id for owner in MODELS))


def _require_one_mesh(model: nn.Module, runtime: Runtime) -> None:
    """Models on the same ranks share one coordinator, and so one mesh."""

    def rivals() -> bool:
        return any(not params.issuperset(owner.model.parameters()) for other in others for owner in other.models)

    params = set(model.parameters())
    others = [r for r in known_runtimes() if r is not runtime and r.wire.parent is runtime.wire.parent]
    if rivals():
        for other in others:
            other.window.release_all()
        gc.collect()  # one that the user has dropped does not count
    if rivals():
        raise ZeroError(
            "Another sharded model on these ranks has a different device_mesh. Give all models the same one, or call "
            "detach() on the other engine first."
        )


def _check_offload(model: nn.Module, config: ZeroConfig, world: int, optimizers: Sequence[Optimizer]) -> None:
    if config.offload_optimizer and any(group.get("capturable") for o in optimizers for group in o.param_groups):
        raise ZeroError("An offloaded optimizer runs on the CPU, where it cannot be captured. Use capturable=False.")
    if config.offload_optimizer or config.offload_params:
        owners = {slot.owner for param in model.parameters() if (slot := SLOTS.get(id(param)))}
        held = sum(sizes.get("cpu", 0) for owner in owners for sizes in _memory.measure(owner).values())
        held += sum(param.nbytes for param in model.parameters() if param.is_cpu and id(param) not in SLOTS)
        _estimate.require_room(model, config, world, optimizers, held)


def _target_device(model: nn.Module, config: ZeroConfig) -> torch.device | None:
    """Where the model is to go; None if it is to stay."""
    devices = {param.device for param in model.parameters()}
    if config.device is not None:
        device = torch.device(config.device)
    elif real := [device for device in devices if device.type not in ("cpu", "meta")]:
        return real[0] if torch.device("meta") in devices else None
    elif dist.is_initialized() and "cpu" not in dist.get_backend_config(config.process_group):
        device = torch.device("cuda")
    elif torch.device("meta") in devices:
        gloo = dist.is_initialized() and "nccl" not in dist.get_backend_config(config.process_group)
        device = torch.device("cuda" if torch.cuda.is_available() and not gloo else "cpu")
    else:
        return None
    if device == torch.device("cuda") and not dist.is_initialized() and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.empty(0, device=device).device  # as tensors spell it: "cuda:0" for "cuda", "cpu" for "cpu:0"


def _predecessors(new: ShardedModel) -> list[ShardedModel]:
    """The engines that `new` replaces. One whose model has other parameters too stays, and keeps the shared ones."""
    params, found = set(new.model.parameters()), []
    slots = [slot for param in new.model.parameters() if (slot := SLOTS.get(id(param))) and not slot.loose]
    for old in dict.fromkeys(slot.owner for slot in slots):
        if not params.issuperset(old.model.parameters()):
            if (old.runtime, old.config.stage, old.config.param_dtype) != (
                new.runtime, new.config.stage, new.config.param_dtype,
            ):  # fmt: skip
                name = next(slot.name for slot in slots if slot.owner is old)
                raise ZeroError(
                    f"{name} also belongs to another sharded model, which has another stage, param_dtype or process "
                    "group. Use the same settings for both, or call detach() on the other engine first."
                )
        elif old.runtime is new.runtime:
            found.append(old)
        else:
            Engine(old).detach()
    return found


def _announce(owner: ShardedModel, optimizers: list[_optimizer.ShardedOptimizer]) -> None:
    wire, config = owner.runtime.wire, owner.config
    if wire.rank == 0:
        dtype = f", {str(config.param_dtype).removeprefix('torch.')} weights" if config.param_dtype else ""
        source = f", settings from {config.source}" if config.source else ""
        weights = "weights" if config.offload_optimizer else "only frozen weights (offload_optimizer is off)"
        away = " and ".join(["optimizer"] * config.offload_optimizer + [weights] * config.offload_params)
        offload = f", {away} offloaded" if away else ""
        ranks = f"{wire.world} rank{'s' * (wire.world > 1)}"
        ranks += f" ({wire.replicas.world} replicas)" if wire.replicas else ""
        parts = [f"stage {config.stage} on {ranks}{dtype}{offload}{source}"]
        parts += [optimizer.describe() for optimizer in optimizers]
        if unused := [name for name in ("optimizer", "scheduler", "scaler") if getattr(config.sections, name)]:
            parts.append(f"without a host, your loop makes its own {' and '.join(unused)}")
        announce("; ".join(parts))


_global_hooks: list[Any] = []


def _update_global_hooks(needed: bool) -> None:
    """They tell of new parameters and unknown optimizers, and are set only while a model is sharded."""
    if needed and not _global_hooks:
        _global_hooks.append(nn.modules.module.register_module_parameter_registration_hook(note_registration))
        _global_hooks.append(nn.modules.module.register_module_module_registration_hook(note_registration))
        _global_hooks.append(_torch.before_any_step(_step_hooks.before_any_step))
        _global_hooks.append(_torch.after_any_step(_step_hooks.after_any_step))
    while not needed and _global_hooks:
        _global_hooks.pop().remove()
