"""Converts an optimizer in place: its `step()` becomes the `Stepper`'s, and its state is sharded."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import zero_kernels

from .._base import torch_optim
from .._base.errors import ZeroError
from .._base.garbage import free_if_dropped
from .._base.modes import internal
from .._comm.communicator import Communicator
from .._comm.coordinator import Coordinator
from .._grads.gradients import Gradients
from .._params.model_params import ModelParams, models_of
from .._params.param import PARAMS
from .._storage.streams import refuse_capture
from . import other_methods
from .agreement import Agreed, Members
from .kinds import Sharding
from .master_swap import MasterParamSwap
from .state import OptimizerState
from .stepper import Stepper

CONVERTED: weakref.WeakValueDictionary[int, "ShardedOptimizer"] = weakref.WeakValueDictionary()  # by id()


class ShardedOptimizer:
    def __init__(
        self,
        state: OptimizerState,
        stepper: Stepper,
        models: list[ModelParams],
        coordinator: Coordinator,
        gradients: Gradients,
    ) -> None:
        optimizer = state.optimizer
        self.id = coordinator.register(self)
        self.state = state
        self.stepper = stepper
        self.models = models
        self._coordinator = coordinator
        self._gradients = gradients
        self.in_sharded_step = False  # as against the step of the optimizer's class, which `step_hooks` catches
        self.caught: Any = None  # a call of the latter that is under way
        self._is_patched = torch_optim.patched_step(optimizer) is not None
        self._calls_closure = False  # Its own code decides how often the ranks meet in one step.
        self.stepped_at = -1  # the reducer's serial at the last step
        self._undo = self._replace_step(optimizer)
        state.install(self._undo)
        other_methods.install(optimizer, self._undo)
        vars(optimizer)["add_param_group"] = self._add_param_group
        self._undo.callback(vars(optimizer).pop, "add_param_group")
        CONVERTED[id(optimizer)] = self

    @property
    def optimizer(self) -> Optimizer:
        return self.state.optimizer

    @property
    def comm(self) -> Communicator:
        return self._coordinator.comm

    @property
    def is_converted(self) -> bool:
        return CONVERTED.get(id(self.optimizer)) is self

    def params(self) -> list[Tensor]:
        return self.state.params()

    def describe(self) -> str:
        """For the log."""
        name = type(self.optimizer).__name__
        zparams = [PARAMS.get(id(param)) for param in self.params()]
        all_fp32 = all(zparam.master.dtype == torch.float32 for zparam in zparams if zparam and zparam.trainable)
        if self._is_patched or not all_fp32 or not self.stepper.fused.fits():
            return f"{name} by its own code ({self.state.sharding})"
        devices = {param.device for param in self.params()}
        if any(model.config.offload_optimizer for model in self.models):
            devices.add(torch.device("cpu"))
        return f"{name} by {' and '.join(sorted({zero_kernels.describe(device) for device in devices}))}"

    # Its models

    def add_model(self, model: ModelParams) -> None:
        """All ranks call it."""
        if not self._coordinator.knows(model):
            raise ZeroError("An optimizer cannot span models on different process groups. Give each model its own.")
        if model not in self.models:
            self.models.append(model)
            model.optimizers[self] = None
        model.refresh(search=True)
        with internal():
            for param in self.params():
                if (zparam := PARAMS.get(id(param))) and zparam.trainable:
                    self.state.shard(zparam)

    def remove_model(self, model: ModelParams, plain_state: bool, device: torch.device | None) -> None:
        """Without `plain_state` the state stays in shards until it is read or stepped. All ranks call it."""
        self.models.remove(model)
        del model.optimizers[self]
        if plain_state:
            self._make_plain({zparam.public for zparam in model.zparams} if self.models else set(self.params()), device)

    def rejoin_or_make_plain(self) -> bool:
        """Goes before a step. True if it has a sharded model, if only one that was sharded again without it."""
        if not self.models:
            for model in models_of(self.params()):
                self.add_model(model)
        if not self.models:
            self._make_plain(set(self.params()))
        return bool(self.models)

    def _make_plain(self, params: set[Tensor], device: torch.device | None = None) -> None:
        with internal():
            self.state.make_whole(params, device)
        if not self.models:
            self._undo.close()
            CONVERTED.pop(id(self.optimizer), None)

    def _models_of_params(self) -> list[ModelParams]:
        return list(dict.fromkeys((*self.models, *models_of(self.params()))))

    def _add_param_group(self, group: dict) -> None:
        type(self.optimizer).add_param_group(self.optimizer, group)
        if self.models:
            self._gradients.settle()
            for model in self._models_of_params():
                model.refresh(search=True)

    # The step

    def _replace_step(self, optimizer: Optimizer) -> contextlib.ExitStack:
        patched = torch_optim.patched_step(optimizer)
        if patched is not None and torch_optim.has_step_hooks(optimizer):
            return torch_optim.replace_step(optimizer, functools.partial(self._run_patched, patched))
        step = functools.partial(self._step, patched or torch_optim.bare_step(optimizer))
        with_hooks = torch_optim.with_step_hooks(optimizer, step)
        return torch_optim.replace_step(optimizer, functools.partial(self._run_sharded, with_hooks))

    def _run_sharded(self, step: Callable, /, *args: Any, **kwargs: Any) -> Any:
        outer, self.in_sharded_step = self.in_sharded_step, True
        try:
            return step(*args, **kwargs)
        finally:
            self.in_sharded_step = outer

    def _run_patched(self, patched: Callable, /, *args: Any, **kwargs: Any) -> Any:
        """The user's function sees the model as under DDP. Its call of the class's step is caught by `step_hooks`."""
        if not MasterParamSwap.open:
            self.rejoin_or_make_plain()
        try:
            return patched(*args, **kwargs)
        except Exception as error:
            if self.caught is not None:
                self.stepper.swap_out_masters(failure=error)
            raise

    def _step(self, original_step: Callable, /, *args: Any, **kwargs: Any) -> Any:
        self.recover()
        if MasterParamSwap.open or not self.rejoin_or_make_plain():
            return original_step(*args, **kwargs)
        args, kwargs, loss = self.take_closure(args, kwargs)
        with self._coordinator.turn:
            run_original_step = functools.partial(original_step, *args, **kwargs)
            return self.stepper.update(self.agree(), run_original_step, may_fuse=not self._is_patched, loss=loss)

    def take_closure(self, args: tuple, kwargs: dict) -> tuple[tuple, dict, Any]:
        """A closure runs the model, which it cannot while the masters are swapped in. Returns new arguments."""
        is_positional = bool(args) and callable(args[0])
        closure = args[0] if is_positional else kwargs.get("closure")
        if closure is None:
            return args, kwargs, None
        loss = None
        if self.state.sharding is Sharding.REPLICATED:  # It may call it several times, at weights of its choice.
            self._calls_closure = True
            stand_in: Callable = functools.partial(self._between_swaps, closure)
        else:
            with torch.enable_grad():
                loss = closure()
            stand_in = lambda: loss  # noqa: E731
        if is_positional:
            return (stand_in, *args[1:]), kwargs, loss
        return args, kwargs | {"closure": stand_in}, loss

    def _between_swaps(self, closure: Callable, *args: Any, **kwargs: Any) -> Any:
        self.stepper.swap_out_masters()
        loss = closure(*args, **kwargs)
        self.stepper.swap_in_masters(self.agree())
        return loss

    def agree(self) -> Agreed:
        """Completes the gradients, waits for the other ranks, and returns what they all are to update."""
        refuse_capture("the step()")
        other_methods.write_back()
        members = self._members()
        self._gradients.settle_for_meeting(dict.fromkeys([*self.models, *[zparam.model for _, zparam in members]]))
        notes = self.stepper.agreement.meet(members, joinable=0 if self._calls_closure else self.id)
        return self._agree(members, notes)

    def _agree(self, members: Members, notes: list[Any]) -> Agreed:
        if self.stepped_at < 0:  # Its state is about to be made. By now no old scheduler holds the one it replaces.
            free_if_dropped(param for other in CONVERTED.values() if other is not self for param in other.params())
        self.stepped_at = self._gradients.reducer.serial
        return self.stepper.agreement.agree(members, notes)

    def _members(self) -> Members:
        try:
            return [(group, PARAMS[id(param)]) for group, param in self.state.members()]
        except KeyError:  # The program has put a parameter into a group's list directly.
            self.models[0].scan(search=True)
            return [(group, PARAMS[id(param)]) for group, param in self.state.members()]

    def recover(self) -> None:
        """Cleans up after a caught step that raised, for which no hook runs."""
        if self.caught is not None and self.caught.has_ended():
            self.caught.close()
            self.stepper.cancel_swap()

    # On a rank that has run out of data

    def step_for_others(self, notes: list[Any]) -> None:
        """Its shards are still to be updated."""
        for model in self._models_of_params():
            model.scan()
        agreed = self._agree(self._members(), notes)
        self.stepper.update(agreed, torch_optim.bare_step(self.optimizer), may_fuse=not self._is_patched, loss=None)
        self.drop_used_gradients()

    def drop_used_gradients(self) -> None:
        """The ranks that go on will have zeroed theirs before their next backward."""
        if self.stepped_at == self._gradients.reducer.serial:
            for param in self.params():
                param.grad = None
