"""`deepspeed.comm`. Its collectives are those of torch.distributed."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from zero_core import ZeroError

from ._accelerator import get_accelerator

DEFAULT_PORT = 29500

_TORCHS = """P2POp ProcessGroup ReduceOp all_gather all_gather_coalesced all_gather_into_tensor all_gather_object
all_reduce all_reduce_coalesced all_to_all all_to_all_single barrier batch_isend_irecv broadcast broadcast_object_list
destroy_process_group gather get_backend get_rank get_world_size irecv is_available is_initialized isend
monitored_barrier new_group recv reduce reduce_scatter reduce_scatter_tensor scatter send""".split()
globals().update({name: getattr(dist, name) for name in _TORCHS})

__all__ = [
    "allgather_fn", "configure", "get_all_ranks_from_group", "get_global_rank", "get_local_rank", "get_world_group",
    "has_all_gather_into_tensor", "has_reduce_scatter_tensor", "inference_all_reduce", "init_distributed",
    "log_summary", "reduce_scatter_fn",
]  # fmt: skip
__all__ += _TORCHS

allgather_fn = dist.all_gather_into_tensor
reduce_scatter_fn = dist.reduce_scatter_tensor
inference_all_reduce = dist.all_reduce

# The variables of Open MPI, MPICH and Slurm that stand for RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE.
_LAUNCHERS = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
]


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = DEFAULT_PORT,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts the default process group, unless there is one. Without a launcher, this process is the only rank."""
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise ZeroError("dist_init_required is False, but there is no process group. Start one, or leave that out.")
    if auto_mpi_discovery and "RANK" not in os.environ:
        _discover_ranks(distributed_port)
    options: dict[str, Any] = {"init_method": init_method, "rank": rank, "world_size": world_size}
    if init_method is None and max(world_size, int(os.environ.get("WORLD_SIZE", 1))) == 1:
        options = {"store": dist.HashStore(), "rank": 0, "world_size": 1}  # so that it needs no free port
    accelerator = get_accelerator()
    accelerator.use_device_of(get_local_rank())
    dist.init_process_group(dist_backend or accelerator.communication_backend_name(), timeout=timeout, **options)
    os.environ.setdefault("RANK", str(dist.get_rank()))  # Scripts read these three afterwards.
    os.environ.setdefault("WORLD_SIZE", str(dist.get_world_size()))
    os.environ.setdefault("LOCAL_RANK", "0")


def _discover_ranks(port: int) -> None:
    for theirs in _LAUNCHERS:
        if all(name in os.environ for name in theirs[:3]):
            for ours, name in zip(("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"), theirs):
                if name in os.environ:
                    os.environ[ours] = os.environ[name]
            if os.environ["WORLD_SIZE"] in ("1", os.environ.get("LOCAL_WORLD_SIZE")):
                os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
            if "MASTER_ADDR" not in os.environ:
                raise ZeroError("The ranks may be on several machines. Set MASTER_ADDR to the name of rank 0's.")
            os.environ.setdefault("MASTER_PORT", str(port))
            return


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", 0)))


def get_world_group() -> Any:
    return dist.group.WORLD


def get_global_rank(group: Any = None, group_rank: int = 0) -> int:
    return dist.get_global_rank(group or get_world_group(), group_rank)


def get_all_ranks_from_group(group: Any = None) -> list[int]:
    return dist.get_process_group_ranks(group or get_world_group())


def has_all_gather_into_tensor() -> bool:
    return True


has_reduce_scatter_tensor = has_all_gather_into_tensor


def configure(*args: Any, **kwargs: Any) -> None:
    """In DeepSpeed this and `log_summary` time the collectives. Here torch.profiler does that."""


log_summary = configure
