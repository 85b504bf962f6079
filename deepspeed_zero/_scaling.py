"""Keeps all the gradients that add up in one model at one loss scale, whichever backward brought them.

`engine.backward` multiplies the loss by its own engine's scale, and that is right for its own model. But a gradient may
also come from a native `loss.backward()`, which has no scale, or from another engine's backward, as in a GAN. Such a
gradient is converted as it arrives.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from zero_core import adapter
from zero_core.adapter import deepspeed_files

from ._helpers import map_tensors


class _RunningBackward:
    """There is one for the process, because a backward may cross the models of several engines."""

    def __init__(self) -> None:
        self.scale: float | None = None  # by which its loss was multiplied; None if no engine did that
        self.by_engine = False  # whether `engine.backward` runs it, which has seen to the accumulation steps


_running = _RunningBackward()


class GradientScale:
    def __init__(self, scaler: deepspeed_files.LossScaler | None) -> None:
        self.scaler = scaler
        self.of_gradients: float | None = None  # None until the first gradient since the last step
        self.uses_scaler = True  # False if that gradient came unscaled, as when the script has a scaler of its own
        self._divisors: dict[int, int] = {}  # by the id of each backward that has come through the engine's output

    @property
    def current(self) -> float:
        return 1.0 if self.scaler is None else self.scaler.get_scale()

    def _for_next_loss(self) -> float:
        return self.of_gradients or self.current

    def reset(self) -> None:
        """The gradients have been zeroed."""
        self.of_gradients = None
        self.uses_scaler = True

    @contextlib.contextmanager
    def engine_backward(self) -> Iterator[float]:
        """Gives the factor for the loss."""
        before = _running.scale, _running.by_engine
        _running.scale = scale = self._for_next_loss()
        _running.by_engine = True
        try:
            yield scale
        finally:
            _running.scale, _running.by_engine = before

    def scaled(self, loss: Tensor) -> Tensor:
        """For a native backward."""
        scale = self._for_next_loss()

        def begin(_: Tensor) -> None:
            _running.scale = scale
            adapter.at_end_of_backward(lambda: setattr(_running, "scale", None))

        loss = loss.float() * scale
        if loss.requires_grad:
            loss.register_hook(begin)
        return loss

    def before_forward(self) -> None:
        """A backward that raised has not reported its end."""
        if adapter.backward_id() == -1:
            self._divisors.clear()
            _running.scale = None

    def divide_native_backward(self, output: Any, divisor: int) -> None:
        """A native backward from `output` is divided by the accumulation steps, as in DeepSpeed.

        DeepSpeed divides the gradient of the output. Here it is those of the parameters, so that `autograd.grad` stays
        exact and an output that feeds another engine is not divided twice.
        """

        def begin(_: Tensor) -> None:
            backward = adapter.backward_id()
            if not _running.by_engine and backward not in self._divisors:
                self._divisors[backward] = divisor
                adapter.at_end_of_backward(lambda: self._divisors.pop(backward, None))

        map_tensors(lambda tensor: tensor.grad_fn and tensor.register_hook(begin), output)

    def factor(self) -> float:
        """For a gradient that is arriving at a parameter."""
        if self.of_gradients is None:
            self.uses_scaler = _running.scale is not None
            self.of_gradients = self.current if self.uses_scaler else 1.0
        factor = self.of_gradients / (_running.scale or 1.0)
        if self._divisors and not _running.by_engine:
            factor /= max(self._divisors.values())
        return factor
