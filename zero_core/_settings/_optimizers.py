"""DeepSpeed's Adam, Lion, Adagrad and Lamb: its constructors, parameter groups and arithmetic, in torch's operations.

They work on any device, sharded or not. `_optim/kinds.py` says how each is sharded, and there the two Adams run by the
fused kernel in place of the code here.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

Group = dict[str, Any]


class TensorByTensor(Optimizer):
    """A subclass names its state in `_moments`, and has its formula in `_update`."""

    set_grad_none = True
    fp32_optimizer_states = False  # whether the state of a 16-bit parameter is fp32

    def _moments(self, group: Group) -> tuple[str, ...]:
        raise NotImplementedError

    def _update(self, group: Group, step: float, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> None:
        """Changes `weight` and `moments` in place. All are fp32 or wider, and `step` is 1 the first time."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self._step_param(group, param, param.grad.to_dense())
        return loss

    def _step_param(self, group: Group, param: Tensor, grad: Tensor) -> None:
        state, names = self.state[param], self._moments(group)
        wide = torch.promote_types(param.dtype, torch.float32)
        for name in names:
            if name not in state:
                state[name] = torch.zeros_like(param, dtype=wide if self.fp32_optimizer_states else None)
        step = float(state.get("step", 0)) + 1  # DeepSpeed's checkpoints have a number here, and torch's a tensor.
        state["step"] = torch.tensor(step, dtype=torch.float32, device="cpu")

        stored = [param, *(state[name] for name in names)]
        weight, *moments = widened = [tensor.to(wide) for tensor in stored]
        self._update(group, step, weight, grad.to(wide), moments)
        for tensor, result in zip(stored, widened):
            if result is not tensor:
                tensor.copy_(result)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        """torch pickles only the groups and their state, but some of DeepSpeed's options are attributes."""
        options = ("set_grad_none", "fp32_optimizer_states", "adam_w_mode", "eps_mode")
        return super().__getstate__() | {name: getattr(self, name) for name in options if hasattr(self, name)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loaded groups may be those of torch's optimizer, which has no `bias_correction`."""
        super().__setstate__(state)
        for group in self.param_groups:
            for name, value in self.defaults.items():
                group.setdefault(name, value)


def _refuse_amsgrad(optimizer: Optimizer, amsgrad: bool) -> None:
    if amsgrad:
        raise RuntimeError(f"{type(optimizer).__name__} has no AMSGrad. Use torch.optim.AdamW(amsgrad=True).")


def _update_averages(group: Group, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> None:
    beta1, beta2 = map(float, group["betas"])
    exp_avg.lerp_(grad, 1 - beta1)
    exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)


def _bias_corrections(group: Group, step: float) -> tuple[float, float]:
    beta1, beta2 = map(float, group["betas"])
    return (1 - beta1**step, 1 - beta2**step) if group["bias_correction"] else (1, 1)


def adam_update(
    group: Group, step: float, weight: Tensor, grad: Tensor, moments: list[Tensor], decoupled: bool
) -> None:
    exp_avg, exp_avg_sq = moments
    lr, decay = float(group["lr"]), group["weight_decay"]
    if decoupled:
        weight.mul_(1 - lr * decay)
    else:
        grad = grad.add(weight, alpha=decay)
    _update_averages(group, grad, exp_avg, exp_avg_sq)
    first, second = _bias_corrections(group, step)
    weight.addcdiv_(exp_avg, exp_avg_sq.sqrt().div_(math.sqrt(second)).add_(group["eps"]), value=-lr / first)


class _Adam(TensorByTensor):
    adam_w_mode: bool

    def _moments(self, group: Group) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def _update(self, group: Group, step: float, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> None:
        adam_update(group, step, weight, grad, moments, self.adam_w_mode)


class FusedAdam(_Adam):
    """AdamW, or Adam with `adam_w_mode=False`."""

    def __init__(
        self,
        params: Iterable,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        _refuse_amsgrad(self, amsgrad)
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay})
        self.adam_w_mode = bool(adam_w_mode)
        self.set_grad_none = set_grad_none


class DeepSpeedCPUAdam(_Adam):
    """The same update as `FusedAdam`. Where it runs depends on `offload_optimizer`, not on the class."""

    def __init__(
        self,
        model_params: Iterable,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        _refuse_amsgrad(self, amsgrad)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(model_params, defaults | {"bias_correction": bias_correction, "amsgrad": amsgrad})
        self.adam_w_mode = bool(adamw_mode)
        self.fp32_optimizer_states = fp32_optimizer_states


class _Lion(TensorByTensor):
    def _moments(self, group: Group) -> tuple[str, ...]:
        return ("exp_avg",)

    def _update(self, group: Group, step: float, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> None:
        (exp_avg,), lr = moments, float(group["lr"])
        beta1, beta2 = map(float, group["betas"])
        # As in Lion's paper, the sign of 0 is 0. DeepSpeed moves such a weight up on a GPU, and down on the CPU.
        direction = exp_avg.lerp(grad, 1 - beta1).sign_()
        weight.mul_(1 - lr * group["weight_decay"]).add_(direction, alpha=-lr)
        exp_avg.lerp_(grad, 1 - beta2)


class FusedLion(_Lion):
    def __init__(
        self,
        params: Iterable,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        self.set_grad_none = set_grad_none


class DeepSpeedCPULion(_Lion):
    def __init__(
        self,
        model_params: Iterable,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        self.fp32_optimizer_states = fp32_optimizer_states


class DeepSpeedCPUAdagrad(TensorByTensor):
    def __init__(
        self,
        model_params: Iterable,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0,
        amsgrad: bool = False,  # DeepSpeed stores it, and never reads it.
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, {"lr": lr, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad})
        self.fp32_optimizer_states = fp32_optimizer_states

    def _moments(self, group: Group) -> tuple[str, ...]:
        return ("exp_avg_sq",)

    def _update(self, group: Group, step: float, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> None:
        (squares,) = moments
        grad = grad.add(weight, alpha=group["weight_decay"])
        squares.addcmul_(grad, grad)
        weight.addcdiv_(grad, squares.sqrt().add_(group["eps"]), value=-float(group["lr"]))


class FusedLamb(TensorByTensor):
    """Adam's direction, scaled for each tensor by its *trust ratio*: the weight's norm over the direction's."""

    def __init__(
        self,
        params: Iterable,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        _refuse_amsgrad(self, amsgrad)
        if max_grad_norm > 0:  # DeepSpeed's own fails in the first step.
            raise ValueError("FusedLamb does not clip. Remove max_grad_norm, and set gradient_clipping in the config.")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        limits = {"max_grad_norm": max_grad_norm, "max_coeff": max_coeff, "min_coeff": min_coeff}
        super().__init__(params, defaults | {"weight_decay": weight_decay} | limits)
        self.eps_mode = 0 if eps_inside_sqrt else 1
        self.lamb_coeffs: list[Tensor] = []

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        self.lamb_coeffs = []
        return super().step(closure)

    def get_lamb_coeffs(self) -> list[float]:
        """The last step's trust ratios, of the tensors that this rank updated."""
        return [ratio.item() for ratio in self.lamb_coeffs]

    def _moments(self, group: Group) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def _update(self, group: Group, step: float, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> None:
        exp_avg, exp_avg_sq = moments
        _update_averages(group, grad, exp_avg, exp_avg_sq)
        root = (exp_avg_sq + group["eps"]).sqrt_() if self.eps_mode == 0 else exp_avg_sq.sqrt().add_(group["eps"])
        direction = (exp_avg / root).add_(weight, alpha=group["weight_decay"])

        weight_norm, direction_norm = weight.norm(), direction.norm()
        ratio = (weight_norm / direction_norm).clamp_max_(group["max_coeff"]).clamp_min_(group["min_coeff"])
        ratio = torch.where((weight_norm == 0) | (direction_norm == 0), 1.0, ratio)
        self.lamb_coeffs.append(ratio)

        # Unlike the paper, DeepSpeed corrects the bias in the step size, after it has taken the ratio.
        first, second = _bias_corrections(group, step)
        weight.addcmul_(direction, ratio, value=-float(group["lr"]) * math.sqrt(second) / first)
