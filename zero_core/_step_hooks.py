"""Catches a call of the optimizer class's own `step`, which goes round the one that conversion puts on the instance.

That is the first step of an optimizer that was never shown to the engine, and every step of one that the user has
patched. The call is already on its way into the optimizer's code, so hooks put a loan around it.
"""

import sys
import traceback
from types import FrameType

from torch.optim import Optimizer

from . import _torch
from ._optimizer import CONVERTED, ShardedOptimizer, convert
from ._slots import SLOTS
from ._updates import Loan


class _CaughtStep:
    """Its hooks run inside the user's, which so see the whole model. A nested `super().step()` has another frame."""

    def __init__(self, converted: ShardedOptimizer, frame: FrameType) -> None:
        self._converted, self.frame = converted, frame
        self._hooks = _torch.hook_closest_to_step(converted.optimizer, self._lend, self._take_back)

    def _lend(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        if sys._getframe(1) is not self.frame:
            return None
        rest, kwargs, _ = self._converted.take_closure(args[1:], kwargs)
        self._converted.lend(self._converted.agree())
        return (args[0], *rest), kwargs

    def _take_back(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        if sys._getframe(1) is self.frame:
            self._converted.take_back()

    def has_ended(self) -> bool:
        return not any(frame is self.frame for frame, _ in traceback.walk_stack(sys._getframe()))

    def close(self) -> None:
        self._hooks.close()
        self._converted.caught = None


def before_any_step(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    converted = CONVERTED.get(id(optimizer))
    if converted is not None:
        converted.recover()
    if Loan.open or (converted is not None and (converted.in_own_step or not converted.is_sharded())):
        return
    if converted is None:
        slots = (SLOTS.get(id(param)) for group in optimizer.param_groups for param in group["params"])
        if (slot := next((slot for slot in slots if slot and slot.trainable), None)) is None:
            return
        converted = convert(optimizer, slot.owner)
    converted.caught = _CaughtStep(converted, sys._getframe(1))


def after_any_step(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    converted = CONVERTED.get(id(optimizer))
    if converted is not None and converted.caught is not None and converted.caught.frame is sys._getframe(1):
        converted.caught.close()
