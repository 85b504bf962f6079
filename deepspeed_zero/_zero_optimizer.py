"""The optimizer that `initialize` returns. As in DeepSpeed, its `step` unscales, clips, updates and zeroes."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zero_core import ZeroError, adapter

from ._config import DeepSpeedConfig
from ._logging import log_dist
from ._scaling import GradientScale


class _LossScalerView:
    """What scripts read from `optimizer.loss_scaler`."""

    def __init__(self, scale: GradientScale) -> None:
        self._scale = scale

    @property
    def cur_scale(self) -> float:
        return self._scale.current

    loss_scale = cur_scale


class ZeroOptimizer(Optimizer):
    """It derives from Optimizer only so that torch's schedulers and GradScaler take it. `optimizer` does the work."""

    _step_supports_amp_scaling = False  # Otherwise a GradScaler would leave the unscaling to the inner optimizer.

    def __init__(self, optimizer: Optimizer, module: nn.Module, config: DeepSpeedConfig, scale: GradientScale) -> None:
        self.optimizer = optimizer
        self.clip_grad = config.gradient_clipping
        self.overflow = False  # whether the last step was skipped
        self.loss_scaler = _LossScalerView(scale)
        self._global_grad_norm: Tensor | None = None
        self._module = module
        self._stage = config.zero_optimization_stage
        self._skips_overflow = _skips_overflow(config)
        self._scale = scale
        self._accumulated: dict[Tensor, Tensor] = {}  # the gradients of the earlier micro-steps

    def __getattr__(self, name: str) -> Any:
        """This gives `param_groups`, `state`, `defaults` and the hooks."""
        if name == "optimizer":  # A copy that is being made does not have it yet.
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("param_groups", "state", "defaults"):
            setattr(self.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"ZeroOptimizer({self.optimizer!r})"

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    @property
    def cur_scale(self) -> float:
        return self._scale.current

    loss_scale = cur_scale

    @property
    def dynamic_loss_scale(self) -> bool:
        return self._scale.scaler is not None and not self._scale.scaler.fixed_scale

    def refresh_fp32_params(self) -> None:
        """Nothing is left to do: what a script writes to the weights reaches the masters by itself."""

    _restore_from_bit16_weights = refresh_fp32_params

    def _params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    # Between the micro-steps of one update

    def keep_accumulated(self) -> None:
        """DeepSpeed accumulates out of the reach of `zero_grad`, so its scripts may call that at each micro-step."""
        if self._stage > 0:
            self._accumulated = {param: param.grad for param in self._params() if param.grad is not None}

    def restore_accumulated(self) -> None:
        for param, grad in self._accumulated.items():
            if param.grad is None:
                param.grad = grad

    def forget_accumulated(self) -> None:
        self._accumulated = {}

    @property
    def is_accumulating(self) -> bool:
        return bool(self._accumulated)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not (self.is_accumulating and self._stage == 2):  # At its other stages, this one does reach them.
            self._zero(set_to_none)

    def _zero(self, set_to_none: bool = True) -> None:
        self.forget_accumulated()
        self.optimizer.zero_grad(set_to_none)
        self._scale.reset()

    # The update

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = None if closure is None else torch.enable_grad()(closure)()
        self.restore_accumulated()
        scale, uses_scaler = self._agreed_scale()
        grads = [param.grad for param in self._params() if param.grad is not None]
        norm = self._global_grad_norm = nn.utils.get_total_norm(grads) / scale
        self.overflow = self._skips_overflow and not bool(norm.isfinite())
        if self.overflow:
            log_dist(
                f"The gradients overflowed at loss scale {scale:g}, so this step is skipped.", [0], logging.WARNING
            )
        else:
            self._unscale_and_clip(grads, norm, scale)
            self.optimizer.step()
        self._zero()
        if uses_scaler and self._scale.scaler is not None:
            self._scale.scaler.record(self.overflow)
        return loss

    def _agreed_scale(self) -> tuple[float, bool]:
        """A rank that ran no backward learns it here from the others, and gets its shards of their gradients."""
        own = None if self._scale.of_gradients is None else (self._scale.of_gradients, self._scale.uses_scaler)
        scales = set(filter(None, adapter.meet(self._module, "step() of a DeepSpeed engine", own)))
        if len({scale for scale, _ in scales}) > 1:
            raise ZeroError(
                "Some ranks began this step with engine.backward(), which scales the loss, and others with a native "
                "backward(), which does not. Use the same on every rank."
            )
        return max(scales, default=(1.0, False))

    def _unscale_and_clip(self, grads: list[Tensor], norm: Tensor, scale: float) -> None:
        if not grads or not (self.clip_grad or scale != 1):
            return
        factor = (self.clip_grad / (norm + 1e-6)).clamp(max=1) if self.clip_grad else torch.ones_like(norm)
        torch._foreach_mul_(grads, factor / scale)


def _skips_overflow(config: DeepSpeedConfig) -> bool:
    """Whether DeepSpeed skips a step whose gradients are infinite or NaN."""
    stage, dtype = config.zero_optimization_stage, config.zero.param_dtype
    if dtype == torch.bfloat16 and stage in (1, 2):
        return bool(config.value("bf16.check_grad_overflow", True))
    return stage > 0 or dtype == torch.bfloat16 or config.zero.sections.precision == "fp16"
