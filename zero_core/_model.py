"""A sharded model: which parameters it has now, and how they come in and leave."""

import contextlib
import dataclasses
import gc
import weakref
from collections import Counter
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _hooks, _meta, _torch
from ._buckets import exact_values
from ._buffers import BufferBroadcast
from ._coordinator import Phase
from ._diagnosis import describe
from ._errors import ZeroError
from ._gradients import whole_gradient
from ._placement import cast_newcomers, place
from ._runtime import Runtime
from ._sharded import Sharded
from ._slots import SLOTS, Slot
from ._window import Unit
from .config import ZeroConfig

if TYPE_CHECKING:
    from ._optimizer import ShardedOptimizer

_SMALLEST_CPU_BUCKET = 2**20  # bytes
_SMALLEST_GPU_BUCKET = 2**24  # a smaller one costs more host time than it hides
MODELS: weakref.WeakSet["ShardedModel"] = weakref.WeakSet()


def note_registration(module: nn.Module, *_: Any) -> None:
    """A global hook for new parameters and submodules. It spares each step a search of the whole model."""
    for owner in MODELS:
        owner.grown |= id(module) in owner.module_ids


class ShardedModel:
    def __init__(self, model: nn.Module, config: ZeroConfig, runtime: Runtime, device: torch.device | None) -> None:
        self.model, self.config, self.runtime = model, config, runtime
        self.device = device  # None leaves each tensor where it is
        self.id = 0  # 0 before `attach` and after `close`
        self.slots: list[Slot] = []
        self.uncast: set[Slot] = set()  # the user has given these a dtype since
        self.units: dict[nn.Module, Unit] = {}
        self.optimizers: weakref.WeakKeyDictionary[ShardedOptimizer, None] = weakref.WeakKeyDictionary()
        self.on_new_optimizer: Callable[[Optimizer], None] | None = None  # all ranks call it, once it is converted
        self.no_sync = False
        self.has_scaler = False  # whether a GradScaler has unscaled its gradients
        self.casts_inputs = config.param_dtype is not None  # until the user casts the model
        self.scanned = False  # by a forward, since the last backward or step
        self.hooks = contextlib.ExitStack()
        self.buffers: BufferBroadcast | None = None
        self.module_ids: set[int] = set()
        self.grown = True
        MODELS.add(self)
        # Several buckets even for a small model, or nothing would overlap.
        size = sum(p.numel() * (config.param_dtype or p.dtype).itemsize for p in model.parameters() if p.requires_grad)
        on_gpu = device.type != "cpu" if device else any(not param.is_cpu for param in model.parameters())
        smallest = _SMALLEST_GPU_BUCKET if on_gpu else _SMALLEST_CPU_BUCKET
        self.bucket_bytes = min(config.bucket_mb * 2**20, max(size / 8, smallest))

    @property
    def holds_gradients(self) -> bool:
        hold = self.config.hold_in_no_sync
        return self.no_sync and (self.config.stage == 1 and not self.config.offload_optimizer if hold is None else hold)

    def live_optimizers(self) -> list["ShardedOptimizer"]:
        """The same on every rank: one that the user has dropped is gone, whenever Python would have noticed."""
        if self.optimizers:
            gc.collect()
        return list(self.optimizers)

    def attach(self, predecessors: list["ShardedModel"], init: Callable[[nn.Module], Any] | None) -> None:
        """Takes in the model, straight from the buckets of the engines that it replaces. All ranks call it."""
        runtime = self.runtime
        runtime.gradients.settle()
        runtime.fence.switch_on()
        runtime.coordinator.meet("shard()")
        runtime.window.release_all()
        starts_blank = self._agree_on_model()
        self.id = runtime.coordinator.register(self)
        params = dict(self.model.named_parameters())
        for old in predecessors:
            old.close(keep=set(params.values()), plain_state=False)
        blanks = _meta.poison(self.model, self.device or torch.device("cpu"))
        runtime.models.add(self)
        with _torch.internal():
            for name, param in params.items():
                slot = SLOTS.get(id(param))
                if slot is not None and (slot.loose or not slot.owner.id):
                    slot.owner.slots.remove(slot)
                    slot.owner, slot.name, slot.id, slot.loose = self, name, 0, False
                    self.slots.append(slot)
            _torch.map_buffers(self.model, lambda buffer: buffer.to(self.device))
            self._relayout(cast=not starts_blank)
            for buffer in self.model.buffers():
                runtime.wire.broadcast_(buffer)
        if starts_blank:
            _meta.initialise(self, blanks, init)
            if self.config.param_dtype is not None:  # only now, so that the masters get every bit
                with _torch.internal():
                    place(self, self.slots, {slot for slot in self.slots if slot.trainable})

    def _agree_on_model(self) -> bool:
        """Returns whether rank 0's model has tensors without values."""
        config, model = self.config, self.model
        settings = [
            f"{field.name}={getattr(config, field.name)!r}"
            for field in dataclasses.fields(config)
            if field.name not in ("process_group", "device_mesh", "device", "timeout", "source")
        ]
        settings.append(f"a device_mesh of {self.runtime.wire.shards.world} shards")
        tensors = [*model.named_parameters(), *model.named_buffers()]
        self._require_equal("settings", settings)
        self._require_equal("models", [f"{name} {list(t.shape)} {t.dtype}" for name, t in tensors])
        reports = self.runtime.wire.exchange(([name for name, t in tensors if t.is_meta], self.bucket_bytes))
        blank, self.bucket_bytes = reports[0]
        if blank and any(report[0] != blank for report in reports):
            raise ZeroError(
                "Rank 0's model is on the meta device, but not every other rank's is. Ranks start from rank 0's "
                "values: load the weights there, or build the model on the meta device everywhere."
            )
        return bool(blank)

    def _require_equal(self, what: str, lines: list[str]) -> None:
        reports = self.runtime.wire.exchange(lines)
        for index in range(max(map(len, reports))):
            found = [report[index] if index < len(report) else "nothing" for report in reports]
            if len(set(found)) > 1:
                raise ZeroError(
                    f"The ranks have different {what}. The first difference is: {describe(found)}. "
                    "Build and change the model, its settings and its optimizers alike on every rank."
                )

    # Following changes

    def scan(self, search: bool = False, skip: Container[Slot] = ()) -> bool:
        """Notices what the user did to the parameters, without communication. True if some need a new place."""
        stale = False
        with _torch.internal():
            if search or self.grown:
                self._search()
            for slot in self.slots:
                if slot in skip:
                    continue
                if slot.bucket is not None and not slot.at_home():
                    slot.come_home() if slot.bucket.flat is not None else slot.watch()
                    stale |= slot.departed()
                if not slot.id or (not slot.trainable and slot.wants_training()):
                    slot.watch()
                    stale = True
        return stale

    def _members(self) -> dict[Tensor, tuple[str, bool]]:
        """The parameters that it has now, with their names, and whether they are loose."""
        found: dict[Tensor, tuple[str, bool]] = {p: (name, False) for name, p in self.model.named_parameters()}
        for number, optimizer in enumerate(self.optimizers):
            for index, param in enumerate(optimizer.params()):
                found.setdefault(param, (f"optimizer{number}.param{index}", True))
        return found

    def _search(self) -> None:
        found, self.module_ids, self.grown = self._members(), set(map(id, self.model.modules())), False
        self.slots = [slot for slot in self.slots if slot.id or slot.bucket or slot.param in found]
        for param, (name, loose) in found.items():
            if (slot := SLOTS.get(id(param))) is None:
                self.slots.append(Slot(param, name, self, loose))  # type: ignore[arg-type]
            elif slot.owner is self and not loose:
                slot.name, slot.loose = name, False
        order = {param: index for index, param in enumerate(found)}  # ranks may have come upon them at different times
        self.slots.sort(key=lambda slot: (not slot.id, slot.id or order.get(slot.param, -1)))

    def before_forward(self) -> None:
        self.runtime.fence.start_of_forward()
        for optimizer in self.optimizers:
            optimizer.recover()
        for offload in self.runtime.offloads.values():
            offload.stock.clear(reopen=True)
        if self.scan() and self.config.param_dtype is not None:
            with _torch.internal():
                cast_newcomers(self)
                self.casts_inputs = any(slot.param.dtype == self.config.param_dtype for slot in self.slots)
        self.scanned = True

    def refresh(self, search: bool = False, skip: Container[Slot] = ()) -> None:
        """Gives new, unfrozen, resized or recast parameters a place. One rank alone may find that necessary."""
        self.scanned = False
        if self.id and self.scan(search, skip):
            self.runtime.coordinator.call(Phase.RELAYOUT, self, "_relayout")

    def _relayout(self, cast: bool = True) -> None:
        self._undo_lone_casts()
        self.runtime.gradients.publish()
        self.runtime.window.release_all()
        self.scan(search=True)
        changed = [slot for slot in self.slots if not slot.id or slot.departed()]
        self._require_equal("parameters", [f"{s.name} {list(s.param.shape)} {s.param.dtype}" for s in changed])
        fresh = {slot for slot in changed if not slot.id}
        for slot in self.slots:
            slot.id = slot.id or self.runtime.coordinator.register(slot)
        # requires_grad may differ between ranks, as when each runs another adapter.
        mine = [slot.id for slot in self.slots if slot.wants_training() and (slot in fresh or not slot.trainable)]
        if {slot.param for slot in self.slots if not slot.loose}.difference(self.model.parameters()):
            self.live_optimizers()  # one that was dropped must not keep a replaced layer alive
        members = self._members()
        reports = self.runtime.wire.exchange((mine, [slot.id for slot in self.slots if slot.param not in members]))
        wanted = {key for keys, _ in reports for key in keys}
        gone = set.intersection(*(set(keys) for _, keys in reports))  # replaced layers
        moving = {*changed, *(slot for slot in self.slots if slot.id in wanted or slot.id in gone)}
        moving |= {other for slot in moving if slot.bucket for other in slot.bucket.slots if other.owner is self}
        for slot, value in exact_values([slot for slot in self.slots if slot.id in gone]):
            self._restore(slot, value, None)
        self.slots = [slot for slot in self.slots if slot.id not in gone]
        trainable = {slot for slot in moving if (slot.trainable and slot not in fresh) or slot.id in wanted}
        place(self, [slot for slot in self.slots if slot in moving], trainable, cast)
        self.units = {module: unit for module, unit in self.units.items() if unit.buckets}
        self.hooks.close()
        self.hooks = _hooks.install(self)
        self.buffers = BufferBroadcast(self.model) if self.config.broadcast_buffers else None

    def _undo_lone_casts(self) -> None:
        """A cast to the stored dtype does nothing to an unsharded model, so a rank may make it without the rest."""
        cast = [s for s in self.slots if s.bucket and s.bucket.dtype != s.param.dtype == s.stored]
        everywhere = set.intersection(*map(set, self.runtime.wire.exchange([slot.id for slot in cast])))
        for slot in cast:
            if slot.id not in everywhere:
                assert slot.bucket is not None
                param, grad = slot.param, slot.param.grad
                slot.set_master(param.data)
                param.grad = None
                param.data = param.data.to(slot.bucket.dtype)
                grad = grad if grad is None or isinstance(grad, Sharded) else grad.to(param.dtype)
                param.grad = Sharded.over(grad.piece, param.dtype) if isinstance(grad, Sharded) else grad
                slot.watch()
                self.casts_inputs = True

    def bring_home(self, slots: list[Slot]) -> dict[Slot, tuple[Tensor, Tensor]]:
        """Makes the pieces current: takes in every write and every assignment to `param.data`.

        Returns the assigned tensors that the user still holds, each with the view of the bucket that it is to follow.
        """
        away = [slot for slot in slots if not slot.at_home()]
        for bucket in {slot.bucket for slot in slots if slot.bucket and slot.bucket.unit}:
            bucket.writes.settle()
        sharing = Counter(_torch.storage_id(slot.param) for slot in away)
        held = {slot for slot in away if slot.memory_is_held(sharing[_torch.storage_id(slot.param)])}
        guests = {slot: slot.param.data for slot in held}
        for slot in away:
            assert slot.bucket is not None
            slot.bucket.open_own_part()
            slot.come_home(force=True)
        views = {slot: (guest, slot.param.data) for slot, guest in guests.items()}
        for bucket in {slot.bucket for slot in away if slot.bucket and slot.bucket.unit}:
            bucket.writes.settle()
            if not bucket.unit.pins:  # type: ignore[union-attr]
                self.runtime.window.drop(bucket)
        for slot in slots:
            if slot.loaded is not None:
                slot.master.copy_(slot.exact_piece())
                slot.loaded = slot.bucket.rounded = None  # type: ignore[union-attr]
        return views

    # Leaving

    def close(self, keep: set[Tensor], plain_state: bool, device: torch.device | None = None) -> None:
        """Makes all parameters but `keep` plain again. All ranks call it."""
        self.runtime.window.unwind()
        for optimizer in self.live_optimizers():
            optimizer.leave(self, plain_state, device)
        self.hooks.close()
        with _torch.internal():
            for slot, value in exact_values(slot for slot in self.slots if slot.param not in keep):
                self._restore(slot, value, device)
            if device is not None:
                _torch.map_buffers(self.model, lambda buffer: buffer.to(device))
        self.slots, self.units, self.uncast, self.id = [s for s in self.slots if s.param in keep], {}, set(), 0
        self.runtime.models.discard(self)
        self.runtime.coordinator.forget_plans()
        for other in MODELS:  # it may share some of these parameters
            other.grown = True

    def _restore(self, slot: Slot, value: Tensor, device: torch.device | None) -> None:
        param, bucket = slot.param, slot.bucket
        grad = None if param.grad is None else whole_gradient(param.grad)
        slot.node = param.grad = None
        del SLOTS[id(param)]
        if slot.original is not None:
            slot.leave(value)
        elif bucket is not None:
            dtype = slot.stored if param.dtype == bucket.dtype else param.dtype
            slot.leave(value.to(device, dtype))
            self.runtime.window.forget(bucket)
            if param.is_floating_point() and param.grad_dtype is None and not _torch.has_hooks(param):
                with contextlib.suppress(RuntimeError):  # a graph still holds it; any gradient dtype is then accepted
                    _torch.renew(param, param.data)
        if device is not None and param.device != device and not param.is_meta:
            param.data = param.to(device).data
        param.grad = None if grad is None else grad.to(param.device, param.dtype)
