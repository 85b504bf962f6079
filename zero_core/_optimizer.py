"""Converts an optimizer in place: its `step()` agrees with the other ranks, updates the shards and shares them."""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import zero_kernels

from . import _host, _torch
from ._buckets import Bucket
from ._collectives import Pending
from ._diagnosis import describe
from ._errors import ZeroError, announce
from ._model import ShardedModel
from ._optimizer_kinds import Sharding, sharding_of
from ._optimizer_state import OptimizerState
from ._slots import SLOTS, Slot
from ._updates import Item, Loan, Work, can_fuse, fused_adam

CONVERTED: weakref.WeakValueDictionary[int, "ShardedOptimizer"] = weakref.WeakValueDictionary()  # by id()


class ShardedOptimizer:
    on_loan = 0  # while parameters are lent, optimizers that wrap or extend one another run as plain ones

    def __init__(self, optimizer: Optimizer, model: ShardedModel) -> None:
        self.optimizer, self.runtime = optimizer, model.runtime
        self.models: list[ShardedModel] = []
        sharding = sharding_of(optimizer, self.runtime.wire.world)
        self.state = OptimizerState(optimizer, sharding or Sharding.REPLICATED, self.runtime)
        self._label = f"step() of {type(optimizer).__name__} #{self.state.id}"
        self._loan: Loan | None = None
        self._guests: dict[Slot, tuple[Tensor, Tensor]] = {}
        self.caught_in: FrameType | None = None  # the first step() of an optimizer that was never added
        self._patched = "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")
        self._bare_step = _torch.bare_step(optimizer)
        self._undo = _torch.replace_step(optimizer, self.step)
        self.state.install(self._undo)
        vars(optimizer)["add_param_group"] = self._add_param_group
        self._undo.callback(vars(optimizer).pop, "add_param_group")
        CONVERTED[id(optimizer)] = self
        if sharding is None and self.runtime.wire.world > 1 and self.runtime.wire.rank == 0:
            announce(
                f"{type(optimizer).__name__} is not a known optimizer, so every rank keeps all its state and updates "
                'all weights. To shard it, set optimizer.zero_sharding = "elementwise" if it treats each element on '
                'its own, or "tensorwise" if it treats each tensor on its own.'
            )

    def params(self) -> list[Tensor]:
        return [param for _, param in self.state.members()]

    def describe(self) -> str:
        name = type(self.optimizer).__name__
        if not can_fuse(self.state) or self._patched:
            return f"{name} by its own code ({self.state.sharding})"
        devices = {param.device for param in self.params()}
        if any(model.config.offload_optimizer for model in self.models):
            devices.add(torch.device("cpu"))
        return f"{name} by {' and '.join(sorted({zero_kernels.describe(device) for device in devices}))}"

    def join(self, model: ShardedModel) -> None:
        """All ranks call it."""
        if model.runtime is not self.runtime:
            raise ZeroError("An optimizer cannot span models on different process groups. Give each model its own.")
        if model not in self.models:
            self.models.append(model)
            model.optimizers[self] = None
        model.refresh(search=True)
        with _torch.internal():
            for param in self.params():
                if (slot := SLOTS.get(id(param))) and slot.trainable:
                    self.state.shard(slot)

    def leave(self, model: ShardedModel, plain_state: bool, device: torch.device | None) -> None:
        """Without `plain_state` the state stays in pieces until it is read or stepped. All ranks call it."""
        self.models.remove(model)
        del model.optimizers[self]
        if plain_state:
            self._make_plain({slot.param for slot in model.slots} if self.models else set(self.params()), device)

    def _make_plain(self, params: set[Tensor], device: torch.device | None = None) -> None:
        with _torch.internal():
            self.state.make_whole(params, device)
        if not self.models:
            self._undo.close()
            del CONVERTED[id(self.optimizer)]

    def _add_param_group(self, group: dict) -> None:
        type(self.optimizer).add_param_group(self.optimizer, group)
        if self.models:
            self.runtime.gradients.settle()
            for model in self._models_of(self.params()):
                model.refresh(search=True)

    # The step

    def step(self, *args: Any, **kwargs: Any) -> Any:
        self.recover()
        if ShardedOptimizer.on_loan:
            return self._bare_step(*args, **kwargs)
        if not self.models and not self._rejoin():
            self._make_plain(set(self.params()))
            return self._bare_step(*args, **kwargs)
        args, kwargs, loss = self.take_closure(args, kwargs)
        work = self.agree()
        with _host.all_threads(any(bucket.offloaded for bucket in work)), _torch.profiled("update"):
            return self._update(work, loss, args, kwargs)

    def _update(self, work: Work, loss: Any, args: tuple, kwargs: dict) -> Any:
        all_fp32 = all(item.slot.master.dtype == torch.float32 for items in work.values() for item in items[:1])
        if all_fp32 and can_fuse(self.state) and not self._patched:
            with _torch.internal():
                self._share(work, fused_adam(self.state, work) if work else ())
            return loss
        self.lend(work)
        try:
            result = self._bare_step(*args, **kwargs)
        except BaseException:
            self.take_back(updated=False)
            raise
        self.take_back()
        return result

    def recover(self) -> None:
        """Ends the loan of a caught step that raised, for which no hook runs."""
        if self.caught_in and not any(frame is self.caught_in for frame, _ in traceback.walk_stack(None)):
            self.caught_in = None
            self.take_back(updated=False)

    def _rejoin(self) -> bool:
        """Its model was sharded again without it."""
        for model in self._models_of(self.params()):
            self.join(model)
        return bool(self.models)

    def take_closure(self, args: tuple, kwargs: dict) -> tuple[tuple, dict, Any]:
        """A closure needs the model, so it cannot run while the parameters are lent."""
        positional = bool(args) and callable(args[0])
        closure, loss = args[0] if positional else kwargs.get("closure"), None
        if closure is None:
            return args, kwargs, None
        if self.state.sharding is Sharding.REPLICATED:  # it may call it several times, at weights of its choice
            stand_in: Callable = functools.partial(self._between_loans, closure)
        else:
            with torch.enable_grad():
                loss = closure()
            stand_in = lambda: loss  # noqa: E731
        return ((stand_in, *args[1:]), kwargs, loss) if positional else (args, kwargs | {"closure": stand_in}, loss)

    def _between_loans(self, closure: Callable, *args: Any, **kwargs: Any) -> Any:
        self.take_back()
        loss = closure(*args, **kwargs)
        self.lend(self.agree())
        return loss

    def _models_of(self, params: Iterable[Tensor]) -> list[ShardedModel]:
        owners = (slot.owner for param in params if (slot := SLOTS.get(id(param))))
        return list(dict.fromkeys((*self.models, *owners)))

    def _members(self) -> list[tuple[dict, Slot]]:
        try:
            return [(group, SLOTS[id(param)]) for group, param in self.state.members()]
        except KeyError:  # put into a group's list directly
            self.models[0].scan(search=True)
            return [(group, SLOTS[id(param)]) for group, param in self.state.members()]

    def agree(self) -> Work:
        """Waits for the other ranks, and returns what they all are to update."""
        runtime, members = self.runtime, self._members()
        runtime.gradients.settle(self._models_of([slot.param for _, slot in members]))
        runtime.coordinator.meet(self._label)
        with _torch.internal():
            members = [member for member in members if member[1].trainable]
            slots = [slot for _, slot in members]
            if len(set(slots)) < len(slots):
                twice = next(slot.name for slot in slots if slots.count(slot) > 1)
                raise ZeroError(
                    f"{twice} is in the optimizer twice. List a tied parameter once, as model.parameters() does."
                )
            self._require_same_groups(members)
            grads = runtime.gradients.checked(slots)
            self._guests = self.models[0].bring_home(slots)
            work: Work = {}
            for (group, slot), grad in zip(members, grads):
                if grad is not None or self.state.sharding is Sharding.REPLICATED:
                    assert slot.bucket is not None
                    self.state.shard(slot)
                    work.setdefault(slot.bucket, []).append(Item(slot, group, grad))
        return work

    def _require_same_groups(self, members: list[tuple[dict, Slot]]) -> None:
        if self.runtime.wire.world == 1:
            return
        rates = [group.get("lr") for group in self.optimizer.param_groups]
        sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        summary = f"groups of {sizes} tensors, lr {[None if isinstance(lr, Tensor) else lr for lr in rates]}"
        reports = self.runtime.wire.exchange((summary, hash(tuple(slot.id for _, slot in members))))
        if len(set(reports)) > 1:
            raise ZeroError(
                f"The ranks' optimizers differ ({describe([summary for summary, _ in reports])}). They need the same "
                "parameters in the same order, and the same learning rates: step schedulers on every rank, and "
                "average a metric over the ranks before it drives one."
            )

    def lend(self, work: Work) -> None:
        with _torch.internal():
            self._loan = Loan(self.state, work)
        ShardedOptimizer.on_loan += 1

    def take_back(self, updated: bool = True) -> None:
        if (loan := self._loan) is not None:
            self._loan = None
            ShardedOptimizer.on_loan -= 1
            with _torch.internal():
                self._share(loan.work, loan.collect()) if updated else loan.end()

    def _share(self, work: Work, updates: Iterable[list[Bucket]]) -> None:
        """Gathers new weights wherever a rank holds old ones. Afterwards a rank alone may use those."""
        held = {bucket.id for bucket in work if bucket.unit and bucket.flat is not None}
        if any(bucket.unit for bucket in work):
            held = held.union(*self.runtime.wire.exchange(held))
        gathers: list[Pending | Bucket] = []
        for buckets in updates:
            if resident := [flat for bucket in buckets if bucket.unit is None and (flat := bucket.flat) is not None]:
                gathers.append(self.runtime.wire.shards.all_gather_(*resident))
            for bucket in buckets:
                if bucket.id in held:
                    bucket.share(keep=bucket.flat is not None)
        for pending in [*gathers, *work]:
            pending.wait()
        while self._guests:  # back to the memory that the user gave them
            slot, (guest, updated) = self._guests.popitem()
            slot.param.__class__, slot.data = slot.cls, None
            slot.param.data = guest.copy_(updated)
        torch.autograd.graph.increment_version([s.param for items in work.values() for s, _, grad in items if grad])


def convert(optimizer: Optimizer, model: ShardedModel) -> ShardedOptimizer:
    model.runtime.gradients.settle()
    model.runtime.coordinator.meet(f"add_optimizer() of {type(optimizer).__name__}")
    converted = CONVERTED.get(id(optimizer)) or ShardedOptimizer(optimizer, model)
    is_new = model not in converted.models
    converted.join(model)
    if is_new and model.on_new_optimizer is not None:
        model.on_new_optimizer(optimizer)
    return converted


# An optimizer that was never shown to the engine is converted when it first steps. That call is already on its way
# into the optimizer's own code, so these global hooks put a loan around it.


def before_any_step(optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
    if ShardedOptimizer.on_loan or id(optimizer) in CONVERTED:
        return None
    slots = (SLOTS.get(id(param)) for group in optimizer.param_groups for param in group["params"])
    if (slot := next((slot for slot in slots if slot and slot.trainable), None)) is None:
        return None
    converted = convert(optimizer, slot.owner)
    rest, kwargs, _ = converted.take_closure(args[1:], kwargs)
    converted.lend(converted.agree())
    converted.caught_in = sys._getframe(1)
    return (args[0], *rest), kwargs


def after_any_step(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    converted = CONVERTED.get(id(optimizer))
    if converted is not None and converted.caught_in is sys._getframe(1):  # not that of a nested super().step()
        converted.caught_in = None
        converted.take_back()
