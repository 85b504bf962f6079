"""Models and settings that cannot be sharded, refused before anything about them changes."""

import itertools

import torch
from torch import Tensor, nn

from .._base import torch_optim, torch_tensors
from .._base.errors import ZeroError
from .._optim.agreement import steps_in_backward_refusal
from .._params import init_shards
from .._params.param import PARAMS
from .._stage3.units import find_units
from .._storage.layout import dense_stride
from ..config import ZeroConfig


def check(model: nn.Module, config: ZeroConfig) -> None:
    if config.gradient_clipping or (config.gradient_accumulation_steps or 1) > 1:
        raise ZeroError(
            f"{config.source or 'The config'} sets gradient clipping or accumulation, which only Lightning and "
            "Accelerate apply. In a plain loop call clip_grad_norm_ and accumulate yourself, and pass "
            "gradient_clipping=None, gradient_accumulation_steps=None to shard()."
        )
    if any(isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) for module in model.modules()):
        raise ZeroError("plain-zero averages the gradients itself. Shard the model without its data-parallel wrapper.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ZeroError(f"{name} has no shape yet. Run one forward through the lazy modules before shard().")
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
            refuse_unusual(name, tensor)
            if config.param_dtype not in (None, tensor.dtype) and torch_optim.steps_in_backward(tensor):
                raise ZeroError(steps_in_backward_refusal(name))
    find_units(model, config)  # This checks the names in `units`.
    _refuse_shared_memory(model)


def is_unusual(param: Tensor) -> bool:
    """Such a parameter is left as it is, which is fine while it is frozen."""
    return torch_tensors.is_wrapper(param) or param.layout != torch.strided


def refuse_unusual(name: str, param: Tensor) -> None:
    if is_unusual(param):
        raise ZeroError(
            f"{name} is a trainable {type(param).__name__} without dense memory of its own, which plain-zero cannot "
            "shard. Freeze it, or train a plain nn.Parameter. Do not combine with FSDP or tensor parallelism."
        )


def _refuse_shared_memory(model: nn.Module) -> None:
    """Two Parameter objects over the same memory would drift apart once each has its own place."""
    spans = []
    for name, param in model.named_parameters():
        fresh = id(param) not in PARAMS and not is_unusual(param) and not param.is_meta
        fresh = fresh and init_shards.keeper_of(param) is None
        if fresh and param.numel() and param.stride() == dense_stride(param):
            spans.append((param.data_ptr(), param.data_ptr() + param.nbytes, name, param.requires_grad))
    for (_, end, first, trains), (start, _, second, also_trains) in itertools.pairwise(sorted(spans)):
        if start < end and (trains or also_trains):
            raise ZeroError(
                f"{first} and {second} are separate Parameters over the same memory, which sharding would untie. "
                "Tie them by using one Parameter in both places (b.weight = a.weight), or clone one."
            )
