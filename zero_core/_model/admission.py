"""Models and settings that cannot be sharded, refused before anything about them changes."""

import itertools
from collections.abc import Container

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._base import torch_modules, torch_optim, torch_tensors
from .._base.errors import ZeroError, warn_once
from .._comm.communicator import Communicator
from .._optim.agreement import steps_in_backward_refusal
from .._params import init_shards
from .._params.param import PARAMS
from .._stage3.units import find_units
from .._storage.layout import dense_stride
from ..config import ZeroConfig
from .dtensors import can_link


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
            if not isinstance(tensor, DTensor):
                refuse_unusual(name, tensor)
            if config.param_dtype not in (None, tensor.dtype) and torch_optim.steps_in_backward(tensor):
                raise ZeroError(steps_in_backward_refusal(name))
    find_units(model, config)  # This checks the names in `units`.
    _refuse_shared_memory(model)


def check_dtensors(model: nn.Module, config: ZeroConfig, comm: Communicator) -> None:
    dtensors = {name: param for name, param in model.named_parameters() if isinstance(param, DTensor)}
    for name, param in dtensors.items():
        if param.requires_grad and not can_link(param, comm):
            refuse_unusual(name, param)
    is_part_of_mesh = isinstance(config.device_mesh, DeviceMesh) and config.device_mesh.size() < comm.world
    if comm.slices is not None and is_part_of_mesh and not dtensors:
        warn_once(
            "this model has no DTensors, so it is taken to be the same along the mesh's other dimensions, and starts "
            'from rank 0\'s values. If you split it by hand, pass process_group=mesh["dp"].get_group() instead.'
        )


def check_ignored_by_ddp(model: nn.Module, trained: Container[Tensor], comm: Communicator) -> None:
    ignored = torch_modules.ignored_by_ddp(model) if comm.world > 1 else ()
    for name, param in model.named_parameters() if ignored else ():
        if name in ignored and param in trained:
            raise ZeroError(
                f"{name} is in _ddp_params_and_buffers_to_ignore, so under DDP each rank would train its own, but "
                "plain-zero makes one of them all. Put it into a module and an optimizer that you do not shard, or "
                "take it off that list."
            )


def is_unusual(param: Tensor) -> bool:
    """Such a parameter is left as it is, which is fine while it is frozen."""
    return torch_tensors.is_wrapper(param) or param.layout != torch.strided


def refuse_unusual(name: str, param: Tensor) -> None:
    if isinstance(param, DTensor) and param.is_meta:
        raise ZeroError(f"{name} is a DTensor on the meta device. Call to_empty() and give it values before shard().")
    if isinstance(param, DTensor):
        raise ZeroError(
            f"{name} is a trainable DTensor with the placements {param.placements} over the ranks "
            f"{param.device_mesh.mesh.tolist()}, which are not a tensor-parallel group of device_mesh. Pass the "
            'data-parallel part of its mesh, as in device_mesh=mesh["dp"]. Do not apply FSDP as well.'
        )
    if is_unusual(param):
        raise ZeroError(
            f"{name} is a trainable {type(param).__name__} without dense memory of its own, which plain-zero cannot "
            "shard. Freeze it, or train a plain nn.Parameter."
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
