"""DeepSpeed's loss scaling behind the interface of torch's GradScaler, which the frameworks drive."""

from typing import Any

import torch

from .._base.errors import ZeroError

_LARGEST_SCALE = 2.0**127  # The scale is kept in fp32.


class LossScaler(torch.amp.GradScaler):
    """Takes the keys of a DeepSpeed config's fp16 section, with DeepSpeed's defaults.

    A step that overflows is always skipped. The scale halves at the `hysteresis`-th overflow and at each one after
    it. That count starts again when the scale grows, or with `consecutive_hysteresis` at each good step.
    """

    def __init__(
        self,
        device: str,
        loss_scale: float = 0,
        initial_scale_power: int = 16,
        loss_scale_window: int = 1000,
        hysteresis: int = 2,
        consecutive_hysteresis: bool = False,
        min_loss_scale: float = 1,
    ) -> None:
        super().__init__(device, float(loss_scale or 2**initial_scale_power), growth_interval=loss_scale_window)
        self.fixed_scale = float(loss_scale)  # Zero means that the scale is dynamic.
        self.min_scale = float(min_loss_scale)
        self.hysteresis = hysteresis
        self.consecutive_hysteresis = consecutive_hysteresis
        self._hysteresis_left = hysteresis
        self._good_steps = -1  # DeepSpeed does not count the first step, nor the first after an overflow.

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        if new_scale is None and self.is_enabled():
            # GradScaler has no public way to ask about an overflow, but its own rule lowers the scale after one.
            scale = self.get_scale()
            super().update()
            new_scale = self._next_scale(scale, overflowed=self.get_scale() < scale)
        super().update(new_scale)

    def record(self, overflowed: bool) -> None:
        """In place of `update`, for a loop that unscales and looks for an overflow by itself."""
        self.scale(torch.ones((), device="cpu"))  # GradScaler cannot be updated before its first use.
        super().update(self._next_scale(self.get_scale(), overflowed))

    def _next_scale(self, scale: float, overflowed: bool) -> float:
        if self.fixed_scale:
            return self.fixed_scale
        return self._after_overflow(scale) if overflowed else self._after_step(scale)

    def _after_overflow(self, scale: float) -> float:
        self._good_steps = -1
        if self._hysteresis_left > 1:
            self._hysteresis_left -= 1
            return scale
        if scale <= torch.tensor(self.min_scale, dtype=torch.float32).item():
            raise ZeroError(
                f"The gradients are infinite or NaN at a loss scale of {scale:g}, and fp16.min_loss_scale "
                f"({self.min_scale:g}) allows no lower one. Check the loss and the data for NaN, lower the learning "
                "rate or min_loss_scale, or use bf16."
            )
        return max(scale / 2, self.min_scale)

    def _after_step(self, scale: float) -> float:
        self._good_steps += 1
        grows = self._good_steps >= self.get_growth_interval()
        if grows or self.consecutive_hysteresis:
            self._hysteresis_left = self.hysteresis
        if not grows:
            return scale
        self._good_steps = 0
        return min(scale * 2, _LARGEST_SCALE)

    def state_dict(self) -> dict[str, Any]:
        """GradScaler's keys and one more, so that either class loads what the other saved."""
        if not self.is_enabled():
            return {}
        return super().state_dict() | {"_growth_tracker": self._good_steps, "hysteresis_left": self._hysteresis_left}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the scale and the counts. The settings stay those of the config."""
        if not self.is_enabled() or not state_dict:
            return super().load_state_dict(state_dict)
        super().load_state_dict(super().state_dict() | {"scale": self.fixed_scale or state_dict["scale"]})
        self._good_steps = state_dict["_growth_tracker"]
        self._hysteresis_left = min(state_dict.get("hysteresis_left", self.hysteresis), self.hysteresis)
