"""Frozen DTensors over other ranks than a tensor-parallel group, which are not sharded. They are saved whole."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from .._base.errors import ZeroError, warn_once
from .._base.modes import internal
from .._comm.communicator import Communicator
from .._grads.local_shard import LocalShard
from .._grads.registry import ShardRegistry
from .._storage.layout import lay_out
from . import format


def local_shard(name: str, tensor: DTensor, comm: Communicator, registry: ShardRegistry) -> LocalShard:
    """This rank's share of the whole value, in CPU memory. All ranks call it."""
    with torch.no_grad(), internal():
        whole = tensor.full_tensor().cpu().contiguous()
        if len(set(comm.exchange((tuple(whole.shape), format.tensor_checksum(whole))))) > 1:
            raise ZeroError(
                f"{name} is a DTensor whose full_tensor() differs between ranks, and a checkpoint holds one value for "
                "it. Put it on a mesh of all the ranks, with the same values in each replica."
            )
        layout = lay_out([whole], comm.shards.rank, comm.shards.world)[0]
        shard = LocalShard(registry, layout, whole.dtype, tensor.device)
        shard.local = layout.local_part(whole).clone()
    return shard


def laid_out_like(current: Any, name: str, saved: Any) -> Any:
    """What `load_state_dict` can copy into the model's `current` value. It does not communicate."""
    if isinstance(saved, DTensor):  # Earlier releases pickled rank 0's DTensor, which holds only its own shard.
        if saved.to_local().shape != saved.shape:
            warn_once(f"this checkpoint holds only rank 0's shard of the DTensor {name}, so the model keeps its own.")
            return current
        saved = saved.to_local()
    if not isinstance(current, DTensor) or not isinstance(saved, Tensor):
        return saved
    with torch.no_grad():
        local = distribute_tensor(saved.clone(), current.device_mesh, current.placements, src_data_rank=None)
        return local.clone()  # A view would keep the whole value alive.
