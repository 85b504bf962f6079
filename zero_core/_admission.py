"""Models and settings that cannot be sharded, refused before anything about them changes."""

import itertools

import torch
from torch import Tensor, nn

from . import _torch
from ._errors import ZeroError
from ._layout import dense_stride
from ._slots import SLOTS
from ._units import find_units
from .config import ZeroConfig


def check(model: nn.Module, config: ZeroConfig) -> None:
    if config.gradient_clipping or (config.gradient_accumulation_steps or 1) > 1:
        raise ZeroError(
            f"{config.source or 'The config'} sets gradient clipping or accumulation, which only a host (Lightning, "
            "Accelerate) applies. In a plain loop call clip_grad_norm_ and accumulate yourself, and pass "
            "gradient_clipping=None, gradient_accumulation_steps=None to shard()."
        )
    if any(isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) for module in model.modules()):
        raise ZeroError("plain-zero averages the gradients itself. Shard the model without its data-parallel wrapper.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ZeroError(f"{name} has no shape yet. Run one forward through the lazy modules before shard().")
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
            refuse_unusual(name, tensor)
            if config.param_dtype not in (None, tensor.dtype):
                refuse_step_in_backward(name, tensor)
    find_units(model, config)  # checks the names in `units`
    _refuse_shared_memory(model)


def is_unusual(param: Tensor) -> bool:
    """Such a parameter is left as it is, which is fine while it is frozen."""
    return _torch.is_wrapper(param) or param.layout != torch.strided


def refuse_unusual(name: str, param: Tensor) -> None:
    if is_unusual(param):
        raise ZeroError(
            f"{name} is a trainable {type(param).__name__} without dense memory of its own, which plain-zero cannot "
            "shard. Freeze it, or train a plain nn.Parameter. Do not combine with FSDP or tensor parallelism."
        )


def refuse_step_in_backward(name: str, param: Tensor) -> None:
    """For a parameter that is about to change its dtype or device, if only for one update."""
    if _torch.steps_in_backward(param):
        raise ZeroError(
            f"{name} is stepped by _apply_optimizer_in_backward, whose hook torch drops when the weight is cast or "
            "offloaded. Step its optimizer from param.register_post_accumulate_grad_hook, or after backward."
        )


def _refuse_shared_memory(model: nn.Module) -> None:
    """Two Parameter objects over the same memory would drift apart once each has its own place."""
    spans = []
    for name, param in model.named_parameters():
        fresh = id(param) not in SLOTS and not is_unusual(param) and not param.is_meta
        if fresh and param.numel() and param.stride() == dense_stride(param):
            spans.append((param.data_ptr(), param.data_ptr() + param.nbytes, name, param.requires_grad))
    for (_, end, first, trains), (start, _, second, also_trains) in itertools.pairwise(sorted(spans)):
        if start < end and (trains or also_trains):
            raise ZeroError(
                f"{first} and {second} are separate Parameters over the same memory, which sharding would untie. "
                "Tie them by using one Parameter in both places (b.weight = a.weight), or clone one."
            )
