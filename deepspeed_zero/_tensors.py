"""`deepspeed.utils`: a parameter's master, gradient and optimizer state, and the marks for leaf modules.

One rank alone may call the `get_full` functions. Every rank calls those that set.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zero_core import ZeroError, adapter

from ._scaling import loss_scale_of

__all__ = [
    "get_z3_leaf_modules", "safe_get_full_fp32_param", "safe_get_full_grad",
    "safe_get_full_optimizer_state", "safe_get_local_fp32_param", "safe_get_local_grad",
    "safe_get_local_optimizer_state", "safe_set_full_fp32_param", "safe_set_full_grad", "safe_set_full_optimizer_state",
    "safe_set_local_fp32_param", "safe_set_local_grad", "safe_set_local_optimizer_state",
    "safe_update_full_grad_vectorized", "set_z3_leaf_module", "set_z3_leaf_modules", "set_z3_leaf_modules_by_name",
    "set_z3_leaf_modules_by_suffix", "unset_z3_leaf_modules", "z3_leaf_module",
]  # fmt: skip

# Whole tensors


def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    return adapter.master_of(param).float()


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    adapter.set_master(param, value.reshape(param.shape))


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Under fp16 it has the loss scale, as in DeepSpeed."""
    return None if param.grad is None else param.grad.to(torch.float32) * loss_scale_of(param)


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    value = value.detach().reshape(param.shape).to(param.device, torch.float32) / loss_scale_of(param)
    if param.grad is None:
        param.grad = value.to(param.dtype)
    else:
        param.grad.copy_(value)


def safe_update_full_grad_vectorized(param_list: Iterable[Tensor], update_func: Callable) -> None:
    for param in param_list:
        if (grad := safe_get_full_grad(param)) is not None:
            safe_set_full_grad(param, update_func(grad, param))


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """None before the parameter's first update."""
    value = adapter.optimizer_state_of(param).get(optim_state_key)
    return value.to(param.device, copy=True) if isinstance(value, Tensor) else value


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    if optim_state_key not in adapter.optimizer_state_of(param):
        raise ZeroError(
            f"The optimizer has no {optim_state_key!r} for this parameter. It gets its state at its first step."
        )
    adapter.set_optimizer_state(param, optim_state_key, value.reshape(param.shape))


# A rank's own part. Scripts may compute on where it lies, so these cut where DeepSpeed's stage 3 does.


def _own_part(whole: Tensor | None) -> Tensor | None:
    if whole is None:
        return None
    padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % dist.get_world_size()))
    return padded.view(dist.get_world_size(), -1)[dist.get_rank()].clone()


def _joined(param: Tensor, own_part: Tensor) -> Tensor:
    return adapter.of_every_rank(param, own_part).flatten()[: param.numel()]


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    return _own_part(safe_get_full_fp32_param(param))


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    return _own_part(safe_get_full_grad(param))


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    return _own_part(safe_get_full_optimizer_state(param, optim_state_key))


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    safe_set_full_fp32_param(param, _joined(param, value))


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    safe_set_full_grad(param, _joined(param, value))


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    safe_set_full_optimizer_state(param, _joined(param, value), optim_state_key)


# Leaf modules. DeepSpeed needs them where ranks run different children. Here the marks are only kept, for scripts that
# check them.


def z3_leaf_module(model: nn.Module) -> bool:
    return vars(model).get("_z3_leaf", False)


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if z3_leaf_module(module)]


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    vars(model)["_z3_leaf"] = flag


def _mark(modules: Iterable[nn.Module], flag: bool) -> list[nn.Module]:
    modules = list(modules)
    for module in modules:
        set_z3_leaf_module(module, flag)
    return modules


def _of_classes(model: nn.Module, classes: Sequence[type | str]) -> list[nn.Module]:
    def matches(module: nn.Module) -> bool:
        names = type(module).__name__, f"{type(module).__module__}.{type(module).__qualname__}"
        return any(each in names if isinstance(each, str) else isinstance(module, each) for each in classes)

    return [module for module in model.modules() if matches(module)]


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark(_of_classes(model, leaf_module_classes), True)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark(_of_classes(model, leaf_module_classes), False)


def set_z3_leaf_modules_by_name(
    model: nn.Module, module_names: Sequence[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    """Returns the modules, and the names that none has."""
    found = dict(model.named_modules())
    missing = [name for name in module_names if name not in found]
    return _mark((found[name] for name in module_names if name in found), flag), missing


def set_z3_leaf_modules_by_suffix(
    model: nn.Module, module_name_suffixes: Sequence[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    found = {name: module for name, module in model.named_modules() if name.endswith(tuple(module_name_suffixes))}
    missing = [suffix for suffix in module_name_suffixes if not any(name.endswith(suffix) for name in found)]
    return _mark(found.values(), flag), missing
