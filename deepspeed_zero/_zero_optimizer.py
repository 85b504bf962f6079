"""The optimizer that `initialize` returns. As in DeepSpeed, its `step` clips, updates and zeroes."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zero_core import adapter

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

    @cur_scale.setter
    def cur_scale(self, value: float) -> None:
        if self._scale.scaler is not None:
            self._scale.scaler.load_state_dict(self._scale.scaler.state_dict() | {"scale": float(value)})

    @property
    def loss_scale(self) -> float:
        return self.cur_scale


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
        self._zeroed: dict[Tensor, Tensor] = {}  # those that the script has zeroed since the last pass

    def __getattr__(self, name: str) -> Any:
        """This gives `param_groups`, `state`, `defaults` and the hooks."""
        if name == "optimizer":  # A copy that is being made does not have it yet.
            raise AttributeError(name)
        if not hasattr(self.optimizer, name):
            inner = type(self.optimizer).__name__
            raise AttributeError(f"Neither plain-zero's ZeRO optimizer nor its {inner} has an attribute {name!r}.")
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

    def get_lr(self) -> float:
        return self.param_groups[0]["lr"]

    def set_lr(self, lr: float) -> None:
        for group in self.param_groups:
            group["lr"] = lr

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        """Everything goes, whatever the arguments name, and comes back at its next use."""
        if engine := adapter.engine_of(self._module):
            engine.sleep()

    def reload_states(self, non_blocking: bool = False) -> None:
        if engine := adapter.engine_of(self._module):
            engine.wake()

    def refresh_fp32_params(self) -> None:
        """Nothing is left to do: what a script writes to the weights reaches the masters by itself."""

    _restore_from_bit16_weights = refresh_fp32_params

    def _params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def _grads(self) -> dict[Tensor, Tensor]:
        return {param: grad for param in self._params() if (grad := param.grad) is not None}

    # DeepSpeed keeps gradients out of the reach of `zero_grad`, so its scripts may call that where it would do harm.

    def keep_accumulated(self) -> None:
        """After a micro-step that is not the last. If these are set to None, they are put back."""
        if self._stage > 0:
            self._accumulated = self._grads()

    def forget_accumulated(self) -> None:
        self._accumulated = {}

    def before_pass(self) -> None:
        self._zeroed = {}
        _put_back(self._accumulated)

    def spares_gradients(self) -> bool:
        """For a `zero_grad` that does nothing in DeepSpeed. False if this one may zero after all.

        That is so outside an accumulation, to clear what another model's backward has left. If `step` comes next, and
        not a new pass, the gradients are put back.
        """
        if not self._accumulated:
            self._zeroed |= self._grads()
        return bool(self._accumulated)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._stage != 2 or not self.spares_gradients():  # At its other stages, this one does reach them.
            self.forget_accumulated()
            self.optimizer.zero_grad(set_to_none or self._stage == 2)

    # The update

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = None if closure is None else torch.enable_grad()(closure)()
        _put_back(self._accumulated | self._zeroed)
        # A rank that ran no backward gets its shards of the others' gradients here.
        was_scaled = any(adapter.meet(self._module, "step() of a DeepSpeed engine", self._scale.was_used))
        grads = list(self._grads().values())
        norm = self._global_grad_norm = nn.utils.get_total_norm(grads)
        self.overflow = self._skips_overflow and not bool(norm.isfinite())
        if self.overflow:
            log_dist(f"The gradients overflowed at loss scale {self.cur_scale:g}: no update.", [0], logging.WARNING)
        else:
            if self.clip_grad > 0:
                nn.utils.clip_grads_with_norm_(self._params(), self.clip_grad, norm)
            self.optimizer.step()

        self.optimizer.zero_grad()
        self._accumulated, self._zeroed = {}, {}
        self._scale.was_used = False
        if was_scaled and self._scale.scaler is not None:
            self._scale.scaler.record(self.overflow)
        return loss


def _put_back(grads: dict[Tensor, Tensor]) -> None:
    for param, grad in grads.items():
        if param.grad is None:
            param.grad = grad


def _skips_overflow(config: DeepSpeedConfig) -> bool:
    """Whether DeepSpeed skips a step whose gradients are infinite or NaN."""
    stage, dtype = config.zero_optimization_stage, config.zero.param_dtype
    if dtype == torch.bfloat16 and stage in (1, 2):
        return bool(config.value("bf16.check_grad_overflow", True))
    return stage > 0 or dtype == torch.bfloat16 or config.zero.sections.precision == "fp16"
