"""The optimizer that a DeepSpeed config calls "Muon": Muon for a model's hidden matrices, and Adam for the rest."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ._optimizers import Group, TensorByTensor, adam_update

_MUON_DEFAULTS = {"lr": 0.02, "momentum": 0.95, "weight_decay": 0, "ns_method": "gram"}
_ADAM_DEFAULTS = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10, "weight_decay": 0, "bias_correction": True}


class MuonWithAuxAdam(TensorByTensor):
    """Each parameter group says in `use_muon` which of the two updates it takes."""

    def __init__(self, param_groups: list[Group], adam_w_mode: bool = True) -> None:
        super().__init__(param_groups, {})
        # The two kinds of group have different defaults, but frameworks look here for the optimizer's rate.
        self.defaults = {name: self.param_groups[0][name] for name in ("lr", "weight_decay")}
        self.adam_w_mode = bool(adam_w_mode)

    def add_param_group(self, param_group: Group) -> None:
        if param_group.get("use_muon"):
            # A state dict knows parameters by their positions, so the order is DeepSpeed's.
            params = sorted(param_group["params"], key=lambda param: param.shape, reverse=True)
            super().add_param_group(_MUON_DEFAULTS | param_group | {"params": params})
        else:
            super().add_param_group(_ADAM_DEFAULTS | param_group | {"use_muon": False})

    def _moments(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["use_muon"] else ("exp_avg", "exp_avg_sq")

    def _update(self, group: Group, step: float, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> None:
        if not group["use_muon"]:
            adam_update(_ADAM_DEFAULTS | group, step, weight, grad, moments, self.adam_w_mode)
            return
        (momentum,), lr = moments, float(group["lr"])
        momentum.lerp_(grad, 1 - group["momentum"])
        nesterov = grad.lerp(momentum, group["momentum"])
        matrix = nesterov.flatten(1) if nesterov.ndim == 4 else nesterov  # A convolution's filters are its rows.
        rows, columns = matrix.shape[-2:]
        direction = _orthogonalised(matrix, _iteration_dtype(group["ns_method"], weight.device))
        weight.mul_(1 - lr * group["weight_decay"])
        weight.add_(direction.reshape(weight.shape), alpha=-lr * math.sqrt(max(rows / columns, 1)))


def _iteration_dtype(method: str, device: torch.device) -> torch.dtype:
    """DeepSpeed's two methods compute the same polynomial, and differ in their rounding."""
    if device.type == "cpu":  # Few CPUs multiply 16-bit matrices quickly.
        return torch.float32
    return torch.float16 if method == "gram" else torch.bfloat16


def _orthogonalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Five Newton-Schulz iterations, which bring each singular value near to 1. Leading dimensions are a batch."""
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    wide = matrix.mT if is_tall else matrix
    wide = (wide / (torch.linalg.matrix_norm(wide, keepdim=True) + 1e-7)).to(dtype)
    for _ in range(5):
        gram = wide @ wide.mT
        wide = 3.4445 * wide + (2.0315 * gram @ gram - 4.7750 * gram) @ wide
    return wide.mT if is_tall else wide


def muon_for(params: Iterable, models: Iterable[nn.Module], options: Mapping[str, Any]) -> MuonWithAuxAdam:
    """Splits each of the script's groups in two. A group's own values win over `options`, which are the config's."""
    names = {param: name.lower() for model in models for name, param in model.named_parameters()}

    def uses_muon(param: Any) -> bool:
        if param not in names:
            raise ValueError(
                "Muon chooses its matrices by their names in the model, but the optimizer was given a parameter "
                "that is in no model. Make it part of the model, and hand over both together."
            )
        return param.ndim >= 2 and "embed" not in names[param] and "lm_head" not in names[param]

    given = list(params)
    groups = [dict(group) for group in given if isinstance(group, Mapping)]
    if loose := [param for param in given if not isinstance(param, Mapping)]:
        groups.append({"params": loose})

    halves = []
    for index, group in enumerate(groups):
        members = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        trained = [param for param in members if param.requires_grad]
        prefix = group.get("name") or (f"group{index}" if len(groups) > 1 else None)
        for kind, defaults in (("muon", _MUON_DEFAULTS), ("adam", _ADAM_DEFAULTS)):
            values = {**options, "lr": options.get(f"{kind}_lr", options.get("lr", defaults["lr"]))} | group
            half = {name: values[name] for name in defaults.keys() - {"bias_correction"} if name in values}
            half["params"] = [param for param in trained if uses_muon(param) == (kind == "muon")]
            half |= {"use_muon": kind == "muon", "name": f"{prefix}-{kind}-params" if prefix else f"{kind}-params"}
            if half["params"]:
                halves.append(half)
    return MuonWithAuxAdam(halves, options.get("adam_w_mode", True))
