"""Catches a call of the optimizer class's own `step`, which goes round the one that conversion puts on the instance.

That is the first step of an optimizer that was never shown to the engine, and every step of one that the user has
patched. The call is already on its way into the optimizer's code, so hooks swap the masters in and out around it.
"""

import contextlib
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from types import FrameType

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .._base import torch_optim
from .._base.errors import warn_once
from .._params.model_params import ModelParams, attached_models
from .._params.param import PARAMS
from .master_swap import MasterParamSwap
from .sharded_optimizer import CONVERTED, ShardedOptimizer

_HAVE_STEPPED: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # while they were not converted


def install(convert: Callable[[Optimizer, ModelParams], ShardedOptimizer], undo: contextlib.ExitStack) -> None:
    """Sets hooks on all optimizers. Torch calls each from the frame of the step, by which they tell steps apart."""

    def before(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        converted = CONVERTED.get(id(optimizer))
        if converted is not None:
            converted.recover()
        if MasterParamSwap.open:
            return
        if converted is None:
            if (model := _trained_model(optimizer)) is None:
                return
            converted = convert(optimizer, model)
        elif converted.in_sharded_step or not converted.rejoin_or_make_plain():
            return
        converted.caught = _CaughtStep(converted, sys._getframe(1))

    def after(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        converted = CONVERTED.get(id(optimizer))
        if converted is not None and converted.caught is not None and converted.caught.frame is sys._getframe(1):
            converted.caught.close()

    undo.enter_context(torch_optim.before_any_step(before))
    undo.enter_context(torch_optim.after_any_step(after))


def _trained_model(optimizer: Optimizer) -> ModelParams | None:
    is_first_step = optimizer not in _HAVE_STEPPED
    _HAVE_STEPPED.add(optimizer)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    _find_in_models(params, is_first_step)
    for zparam in filter(None, (PARAMS.get(id(param)) for param in params)):
        if zparam.trainable or (not zparam.loose and zparam.wants_training()):
            return zparam.model
    if is_first_step and dist.is_initialized() and dist.get_world_size() > 1:
        _warn_of_wrappers(optimizer, {param for param in params if param.grad is not None})
    return None


def _find_in_models(params: list[Tensor], is_first_step: bool) -> None:
    """A forward finds new parameters too, but only if it passes one of our hooks. Other models stay asleep."""
    new = {param for param in params if (zparam := PARAMS.get(id(param))) is None or zparam.loose}
    for model in attached_models() if new else ():
        if (is_first_step or model.tree.has_changed) and not new.isdisjoint(model.module.parameters()):
            model.tree.has_changed = True
            model.scan()


def _warn_of_wrappers(optimizer: Optimizer, trained: set[Tensor]) -> None:
    """It is not converted, since one rank alone may be training a probe on a frozen model."""
    for model in attached_models():
        for wrapper in model.tree.wrappers:
            if name := next((name for name, param in wrapper.named_parameters() if param in trained), None):
                kind = type(wrapper).__name__
                warn_once(
                    f"{type(optimizer).__name__} trains {name} of a {kind} that was built around a sharded model, and "
                    "plain-zero does not average its gradient. Unless each rank is to train its own, call "
                    f"shard() on the {kind} and its optimizer."
                )
                return


class _CaughtStep:
    """Its hooks run inside the user's, which so see the whole model. A nested `super().step()` has another frame."""

    def __init__(self, converted: ShardedOptimizer, frame: FrameType) -> None:
        self._converted = converted
        self.frame = frame
        self._thread = threading.get_ident()
        self._hooks = torch_optim.hook_closest_to_step(converted.optimizer, self._swap_in, self._swap_out)

    def _swap_in(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        if sys._getframe(1) is not self.frame:
            return None
        converted = self._converted
        rest, kwargs, _ = converted.take_closure(args[1:], kwargs)
        converted.stepper.swap_in_masters(converted.agree())
        return (args[0], *rest), kwargs

    def _swap_out(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        if sys._getframe(1) is self.frame:
            self._converted.stepper.swap_out_masters()

    def has_ended(self) -> bool:
        """Another thread may ask, such as autograd's for a GPU while the step's closure runs backward."""
        top = sys._current_frames().get(self._thread)
        return top is None or not any(frame is self.frame for frame, _ in traceback.walk_stack(top))

    def close(self) -> None:
        self._hooks.close()
        self._converted.caught = None
