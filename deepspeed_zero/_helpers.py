"""Small functions from around DeepSpeed's package that training scripts call."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from zero_core import ZeroConfig, adapter

__all__ = [
    "OnDevice", "clip_grad_norm_", "clone_tensors_for_torch_save", "estimate_zero2_model_states_mem_needs_all_cold",
    "estimate_zero2_model_states_mem_needs_all_live", "estimate_zero3_model_states_mem_needs_all_cold",
    "estimate_zero3_model_states_mem_needs_all_live", "instrument_w_nvtx", "is_moe_param", "move_to_device",
    "recursive_getattr", "recursive_setattr", "set_random_seed", "split_params_into_different_moe_groups_for_optimizer",
]  # fmt: skip


@contextlib.contextmanager
def OnDevice(dtype: torch.dtype, device: Any = "meta", enabled: bool = True) -> Iterator[None]:
    """New tensors in here get this device, and this dtype if they are floating-point ones."""
    with contextlib.ExitStack() as undo:
        if enabled:
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(dtype)
            undo.enter_context(torch.device(device))
        yield


def recursive_getattr(model: nn.Module, module_name: str) -> Any:
    return functools.reduce(getattr, module_name.split("."), model)


def recursive_setattr(model: nn.Module, module_name: str, module: Any) -> None:
    parent, _, name = module_name.rpartition(".")
    setattr(recursive_getattr(model, parent) if parent else model, name, module)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Goes into lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def move_to_device(item: Any, device: Any, criterion_func: Callable[[Tensor], bool] | None = None) -> Any:
    return map_tensors(lambda each: each if criterion_func and not criterion_func(each) else each.to(device), item)


def clone_tensors_for_torch_save(item: Any, device: Any = "cpu") -> Any:
    return map_tensors(lambda tensor: tensor.detach().to(device, copy=True), item)


def clip_grad_norm_(parameters: Any, max_norm: float, norm_type: float = 2, mpu: Any = None) -> Tensor:
    return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)


def instrument_w_nvtx(function: Callable) -> Callable:
    return function


def is_moe_param(param: Tensor) -> bool:
    """Whether it belongs to one of DeepSpeed's MoE layers, which cannot be built here."""
    return False


def split_params_into_different_moe_groups_for_optimizer(param_groups: Any, max_group_size: Any = None) -> list[dict]:
    return [param_groups] if isinstance(param_groups, dict) else list(param_groups)


def set_random_seed(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


# Scripts print these estimates before they train. The figures are plain-zero's.


def _print_estimate(
    stage: int, model: nn.Module, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    choices: dict[str, dict[str, Any]] = {"nothing": {}, "the optimizer": {"offload_optimizer": True}}
    if stage == 3:
        choices["the optimizer and the weights"] = {"offload_optimizer": True, "offload_params": True}
    print(f"GiB for 16-bit weights, gradients and Adam at stage {stage}, without activations:")
    for offloaded, settings in choices.items():
        config = ZeroConfig(stage=stage, param_dtype=torch.bfloat16, **settings)
        gib = {"device": 0.0, "cpu": 0.0}
        for (place, _), size in adapter.model_state(model, config, num_gpus_per_node * num_nodes).items():
            gib[place] += size / 2**30
        print(f"  {gib['device']:.2f} a GPU and {gib['cpu'] * num_gpus_per_node:.2f} a machine, offloading {offloaded}")


def _model_of_size(parameters: float) -> nn.Module:
    return nn.Linear(int(parameters), 1, bias=False, device="meta")


estimate_zero2_model_states_mem_needs_all_live = functools.partial(_print_estimate, 2)
estimate_zero3_model_states_mem_needs_all_live = functools.partial(_print_estimate, 3)


def estimate_zero2_model_states_mem_needs_all_cold(total_params: float, *args: Any, **kwargs: Any) -> None:
    _print_estimate(2, _model_of_size(total_params), *args, **kwargs)


def estimate_zero3_model_states_mem_needs_all_cold(
    total_params: float, largest_layer_params: float, *args: Any, **kwargs: Any
) -> None:
    _print_estimate(3, _model_of_size(total_params), *args, **kwargs)
