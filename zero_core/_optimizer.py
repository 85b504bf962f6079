"""Converts an optimizer in place: its `step()` agrees with the other ranks, updates the shards and shares them."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import zero_kernels

from . import _host, _optimizer_methods, _torch
from ._errors import ZeroError, announce
from ._model import ShardedModel
from ._optimizer_kinds import Sharding, sharding_of
from ._optimizer_state import OptimizerState
from ._runtime import Runtime
from ._slots import SLOTS, Slot
from ._step import StepProtocol
from ._updates import Loan, Work, can_fuse, fused_adam, fused_order, together

CONVERTED: weakref.WeakValueDictionary[int, "ShardedOptimizer"] = weakref.WeakValueDictionary()  # by id()


class ShardedOptimizer:
    def __init__(self, optimizer: Optimizer, model: ShardedModel) -> None:
        self.optimizer, self.runtime = optimizer, model.runtime
        self.id = self.runtime.coordinator.register(self)
        self.models: list[ShardedModel] = []
        sharding = sharding_of(optimizer, self.runtime.wire.world)
        self.state = OptimizerState(optimizer, sharding or Sharding.REPLICATED, self.runtime)
        self._protocol = StepProtocol(self.state, self.models, self.id)
        self._loan: Loan | None = None
        self.in_own_step = False  # as against that of the optimizer's class, which `_step_hooks` catches
        self.caught: Any = None  # a call of the latter that is under way
        self._patched = _torch.patched_step(optimizer)
        self._bare_step = _torch.bare_step(optimizer)
        self._step_with_hooks = _torch.with_step_hooks(optimizer, self._step)
        if self._patched is not None and _torch.has_step_hooks(optimizer):
            self._undo = _torch.replace_step(optimizer, self._patched_step)
        else:
            self._bare_step = self._patched or self._bare_step
            self._undo = _torch.replace_step(optimizer, self._own_step)
        self.state.install(self._undo)
        _optimizer_methods.install(optimizer, self._undo)
        vars(optimizer)["add_param_group"] = self._add_param_group
        self._undo.callback(vars(optimizer).pop, "add_param_group")
        CONVERTED[id(optimizer)] = self
        self.runtime.optimizers.add(self)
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
            CONVERTED.pop(id(self.optimizer), None)
            self.runtime.optimizers.discard(self)

    def _add_param_group(self, group: dict) -> None:
        type(self.optimizer).add_param_group(self.optimizer, group)
        if self.models:
            self.runtime.gradients.settle()
            for model in self._models_of(self.params()):
                model.refresh(search=True)

    # The step

    def _own_step(self, *args: Any, **kwargs: Any) -> Any:
        outer, self.in_own_step = self.in_own_step, True
        try:
            return self._step_with_hooks(*args, **kwargs)
        finally:
            self.in_own_step = outer

    def _patched_step(self, *args: Any, **kwargs: Any) -> Any:
        """The user's function sees the model as under DDP. Its call of the class's step is caught by `_step_hooks`."""
        assert self._patched is not None
        if not Loan.open:
            self.is_sharded()
        try:
            return self._patched(*args, **kwargs)
        except Exception as error:
            if self.caught is not None:
                self.take_back(failure=error)
            raise

    def is_sharded(self) -> bool:
        """If none of its models is any more, its state is made whole, and it is a plain optimizer again."""
        if self.models or self._rejoin():
            return True
        self._make_plain(set(self.params()))
        return False

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        self.recover()
        if Loan.open or not self.is_sharded():
            return self._bare_step(*args, **kwargs)
        args, kwargs, loss = self.take_closure(args, kwargs)
        with self.runtime.coordinator.turn:
            return self._update(self.agree(), loss, args, kwargs)

    def step_for_others(self, notes: list[Any]) -> None:
        """On a rank that has run out of data: its shards are still to be updated."""
        self._update(self._protocol.agreed_work(self._members(), notes), None, (), {})
        self.drop_used_gradients()

    def drop_used_gradients(self) -> None:
        """As the ranks that go on will have done before their next backward."""
        if self._protocol.has_used_gradients():
            for param in self.params():
                param.grad = None

    def _update(self, work: Work, loss: Any, args: tuple, kwargs: dict) -> Any:
        all_fp32 = all(item.slot.master.dtype == torch.float32 for items in work.values() for item in items[:1])
        with _host.all_threads(any(bucket.offloaded for bucket in work)), _torch.profiled("update"):
            if all_fp32 and can_fuse(self.state) and not self._patched:
                with _torch.internal():
                    self._protocol.make_adam_state(work)
                    self._protocol.share(work, fused_adam(self.state, work), lambda: fused_order(work))
                return loss
            try:
                self.lend(work)
                result = self._bare_step(*args, **kwargs)
            except Exception as error:
                self.take_back(failure=error)
                raise
            except BaseException:
                self.cancel_loan()
                raise
            self.take_back()
            return result

    def recover(self) -> None:
        """Ends the loan of a caught step that raised, for which no hook runs."""
        if self.caught is not None and self.caught.has_ended():
            self.caught.close()
            self.cancel_loan()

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
            self._protocol.calls_closure = True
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
        _optimizer_methods.write_back()
        members = self._members()
        self.runtime.gradients.settle(self._models_of([slot.param for _, slot in members]))
        return self._protocol.agreed_work(members, self._protocol.meet(members))

    def lend(self, work: Work) -> None:
        self._loan = Loan(self.state, work)
        Loan.open += 1
        with _torch.internal():
            self._loan.start()

    def take_back(self, failure: Exception | None = None) -> None:
        """Ends the loan and shares the new weights. After a `failure` too, or the others would wait for it."""
        loan = self._loan
        if loan is None or not (loan.started or self.state.sharding is Sharding.ELEMENTWISE):
            self.cancel_loan()  # the others are in the middle of collectives that this rank cannot take up again
            return
        self._loan = None
        Loan.open -= 1
        with _torch.internal():
            self._protocol.hyperparameters.after_step()
            self._protocol.share(loan.work, loan.collect(), lambda: list(together(loan.work)), failure)

    def cancel_loan(self) -> None:
        if (loan := self._loan) is not None:
            self._loan = None
            Loan.open -= 1
            with _torch.internal():
                loan.end()


def convert(optimizer: Optimizer, model: ShardedModel) -> ShardedOptimizer:
    model.runtime.gradients.settle()
    model.runtime.coordinator.meet(f"add_optimizer() of {type(optimizer).__name__}")
    converted = CONVERTED.get(id(optimizer)) or ShardedOptimizer(optimizer, model)
    is_new = model not in converted.models
    converted.join(model)
    if is_new and model.on_new_optimizer is not None:
        model.on_new_optimizer(optimizer)
    return converted


def join_until_all_run_out(runtime: Runtime, note: Any) -> Any:
    """For a rank that has run out of data. It returns the `note` of the rank that went on for longest."""
    steps_for_others = 0

    def take_part(optimizer: ShardedOptimizer, notes: list[Any]) -> None:
        nonlocal steps_for_others
        steps_for_others += 1
        optimizer.step_for_others(notes)

    runtime.gradients.settle()
    for optimizer in runtime.optimizers:
        optimizer.drop_used_gradients()
    runtime.coordinator.join(take_part)
    counts = runtime.wire.exchange(steps_for_others)
    return runtime.wire.send_to_all(note, counts.index(min(counts)))
