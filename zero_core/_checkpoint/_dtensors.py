"""Frozen DTensors. A checkpoint holds their whole values like any other weight's, so it does not depend on the mesh."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from .. import _torch
from .._errors import ZeroError, warn_once
from .._layout import lay_out
from .._pieces import Piece
from .._runtime import Runtime
from . import _format


def gather_piece(runtime: Runtime, name: str, tensor: DTensor) -> Piece:
    """This rank's share of the whole value, in CPU memory. All ranks call it."""
    shards = runtime.wire.shards
    with torch.no_grad(), _torch.internal():
        whole = tensor.full_tensor().cpu().contiguous()
        if len(set(runtime.wire.exchange((tuple(whole.shape), _format.tensor_checksum(whole))))) > 1:
            raise ZeroError(
                f"{name} is a DTensor whose full_tensor() differs between ranks, and a checkpoint holds one value for "
                "it. Put it on a mesh of all the ranks, with the same values in each replica."
            )
        place = lay_out([whole], shards.rank, shards.world)[0]
        piece = Piece(runtime, place, whole.dtype, tensor.device)
        piece.local = place.flattened(whole)[place.mine].clone()
    return piece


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
