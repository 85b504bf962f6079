"""Tensors that tensor parallelism has split. A checkpoint holds each of them whole, so it does not depend on the mesh.

A rank's shard of a slice is scattered over the whole tensor. So the ranks put each together, one at a time, and then
each keeps an equal run of its elements to write.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._base.errors import ZeroError
from .._base.modes import internal
from .._comm.coordinator import Coordinator
from .._comm.requests import Phase
from .._grads.local_shard import LocalShard
from .._grads.registry import ShardRegistry
from .._params.param import ZeroParam
from .._storage.layout import ParamLayout, dense_stride, lay_out
from . import weights
from .read import Stored


class SplitName(NamedTuple):
    """How one rank names such a tensor to the others."""

    zparam_id: int
    state_key: tuple  # in the registry; empty for the weight


class Slices:
    def __init__(self, coordinator: Coordinator, registry: ShardRegistry) -> None:
        self.id = coordinator.register(self)
        self._coordinator = coordinator
        self._comm = coordinator.comm
        self.registry = registry

    def request_whole(self, name: SplitName) -> Tensor:
        """One rank alone may ask."""
        return self._coordinator.request(Phase.READ, self.whole, *name)

    def request_weight(self, zparam: ZeroParam) -> Tensor:
        return self.request_whole(SplitName(zparam.id, ()))

    def whole(self, zparam_id: int, state_key: tuple) -> Tensor:
        """A request. A weight comes at master precision."""
        zparam = self._coordinator.find(zparam_id)
        zparam.model.wake()
        shard = self.registry.find(state_key) if state_key else self._weight_shard(zparam)
        if shard is None:
            raise ZeroError(f"Rank {self._comm.rank} lacks optimizer state for {zparam.name} that another rank has.")
        return zparam.split.join(self.registry.whole_of(shard))

    def _weight_shard(self, zparam: ZeroParam) -> LocalShard:
        share, shards = weights.own_share(zparam, self._comm), self._comm.shards
        is_in_bucket = zparam.bucket is not None and share.span == zparam.layout.owned and not zparam.no_longer_fits()
        layout = zparam.layout if is_in_bucket else lay_out([zparam.param], shards.rank, shards.world)[0]
        shard = LocalShard(self.registry, layout, exact_dtype(zparam), zparam.param.device)
        shard.local = share.values()
        return shard

    def share(self, name: SplitName) -> tuple[slice, Tensor]:
        """This rank's elements of it, in CPU memory. All ranks call it."""
        whole = self.whole(*name).contiguous()
        span = layout_of(whole, self._comm.rank, self._comm.world).owned
        return span, whole.view(-1)[span].to("cpu", copy=True)


class LazySplit(LocalShard):
    """Stands for one in the tree that is being saved. To make it needs no other rank."""

    def __init__(self, slices: Slices, zparam: ZeroParam, state: LocalShard | None) -> None:
        with internal():
            dtype = exact_dtype(zparam) if state is None else state.dtype
            super().__init__(slices.registry, layout_of(zparam.public, 0, 1), dtype, zparam.param.device)
        self.name = SplitName(zparam.id, () if state is None else state.key or ())
        self._slices = slices
        self._copy: Tensor | None = None

    def whole(self) -> Tensor:
        return self._slices.request_whole(self.name).contiguous()

    def lasting_copy(self) -> Tensor:
        if self._copy is None:
            self._copy = self.whole()
        return self._copy


def exact_dtype(zparam: ZeroParam) -> torch.dtype:
    if zparam.bucket is None or zparam.no_longer_fits():
        return zparam.param.dtype
    return torch.promote_types(zparam.master.dtype, zparam.stored_dtype)


def layout_of(whole: Tensor, rank: int, world: int) -> ParamLayout:
    return lay_out([torch.empty(whole.shape, device="meta")], rank, world)[0]


def slice_of(zparam: ZeroParam, saved: Tensor) -> Tensor:
    """What to load into the local parameter. One that is still on disk stays there until it is needed."""
    split = zparam.split
    assert split is not None
    if not zparam.is_split:
        return saved
    with internal():
        if not isinstance(saved, Stored):
            return split.cut(saved)
        shape = zparam.param.shape

    def read(span: slice) -> Tensor:
        with internal():
            return split.cut(saved.whole()).reshape(-1)[span].to("cpu", copy=True)

    return Stored.of(saved.key, shape, dense_stride(torch.empty(shape, device="meta")), saved.dtype, read)
