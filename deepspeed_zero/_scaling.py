"""Takes the loss scale out of each gradient as it arrives, so that `.grad` is always the true gradient.

Gradients that add up in one model may come from backwards with different scales: from its own engine's, from a native
`loss.backward()`, which has none, or from another engine's, as in a GAN.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from zero_core import adapter
from zero_core.adapter import deepspeed_files


class _RunningBackward:
    """There is one for the process, because a backward may cross the models of several engines."""

    def __init__(self) -> None:
        self.scale: float | None = None  # by which its loss was multiplied; None if no engine did that
        self.by_engine = False  # whether `engine.backward` runs it, which has seen to the accumulation steps


_running = _RunningBackward()
_SCALES = WeakIdKeyDictionary()  # by parameter, the `GradientScale` of its newest engine


def loss_scale_of(param: Tensor) -> float:
    return _SCALES[param].current if param in _SCALES else 1.0


class GradientScale:
    def __init__(self, scaler: deepspeed_files.LossScaler | None, model: nn.Module) -> None:
        self.scaler = scaler
        self.was_used = False  # for a gradient since the last step; a script may have a scaler of its own instead
        self._divisors: dict[int, int] = {}  # by the id of each backward that has come through the engine's output
        _SCALES.update(dict.fromkeys(model.parameters(), self))

    @property
    def current(self) -> float:
        return 1.0 if self.scaler is None else self.scaler.get_scale()

    @contextlib.contextmanager
    def engine_backward(self) -> Iterator[float]:
        """Gives the factor for the loss."""
        before = _running.scale, _running.by_engine
        _running.scale = scale = self.current
        _running.by_engine = True
        try:
            yield scale
        finally:
            _running.scale, _running.by_engine = before

    def scaled(self, loss: Tensor) -> Tensor:
        """For a native backward."""
        scale = self.current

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

        for tensor in _tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(begin)

    def factor(self) -> float:
        """For a gradient that is arriving at a parameter."""
        self.was_used |= _running.scale is not None
        divisor = max(self._divisors.values()) if self._divisors and not _running.by_engine else 1
        return 1 / ((_running.scale or 1.0) * divisor)


def _tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Mapping | list | tuple):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors_in(part)
    elif dataclasses.is_dataclass(output):
        yield from _tensors_in([getattr(output, field.name, None) for field in dataclasses.fields(output)])
