"""The weights of a checkpoint are those of the lowest rank that asked for the save, the *lead*.

Usually every rank has the same, and writes its own shard. Where the lead has written to, cast or moved its own, it
sends them to the ranks that hold the masters, or writes them itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import zero_kernels

from .._base import torch_tensors
from .._base.modes import internal
from .._comm.communicator import Communicator
from .._comm.coordinator import Coordinator
from .._grads.local_shard import LocalShard
from .._grads.registry import ShardRegistry
from .._params.exact import exact_values
from .._params.param import PARAMS, ZeroParam
from .._storage.layout import ParamLayout, lay_out


class Share(NamedTuple):
    """What a rank writes of one tensor. The values are read late, so that a save holds no second copy of them."""

    span: slice
    values: Callable[[], Tensor]


class WeightName(NamedTuple):
    """How the lead names a weight to the other ranks."""

    zparam_id: int
    in_bucket: bool  # False if the lead holds it whole: it never had a bucket, or no longer fits it


class LazyWeight(LocalShard):
    """Stands for a parameter at master precision in the tree that is being saved. To make it needs no other rank."""

    def __init__(self, param: Tensor, coordinator: Coordinator, registry: ShardRegistry, last_read: dict) -> None:
        """`last_read` keeps the bucket that was last read through any weight of the same checkpoint."""
        zparam = PARAMS.get(id(param))
        self._param = param
        self._last_read = last_read
        self._copy: Tensor | None = None
        with internal():
            self._zparam = zparam if zparam and zparam.bucket and not zparam.no_longer_fits() else None
            if self._zparam is None:
                layout, dtype = _layout_of_whole(param, coordinator.comm), param.dtype
            else:
                layout = self._zparam.layout
                dtype = torch.promote_types(self._zparam.master.dtype, self._zparam.stored_dtype)
            super().__init__(registry, layout, dtype, param.device)
        is_known = zparam is not None and coordinator.knows(zparam)
        self.name = WeightName(zparam.id, self._zparam is not None) if zparam and is_known else None

    def whole(self) -> Tensor:
        if self._zparam is None or self._zparam.bucket is None:
            return self._param.detach().clone()
        if self._zparam not in self._last_read:
            self._last_read.clear()
            self._last_read.update(exact_values(self._zparam.bucket.members))
        return self._last_read[self._zparam].to(self.dtype, copy=True)

    def lasting_copy(self) -> Tensor:
        """A save hook may hand this weight to safetensors, which takes all addresses before it writes."""
        if self._copy is None:
            with internal():
                self._copy = self.whole()
        return self._copy

    def share_of_all(self) -> Share:
        """For a lead that writes the whole weight itself."""
        return Share(slice(0, self.layout.numel), lambda: self.layout.flattened(self.whole()))


def shares(names: list[WeightName], lead: int, coordinator: Coordinator) -> list[Share | None]:
    """This rank's share of each weight, or None where the lead is to write it all. All ranks call it."""
    comm, zparams = coordinator.comm, [coordinator.find(name.zparam_id) for name in names]
    for zparam in zparams:
        zparam.model.wake()
    alike = [True] * len(names)
    if comm.world > 1:
        digests = [_digest(zparam, name.in_bucket, comm.rank == lead) for zparam, name in zip(zparams, names)]
        alike = [len(set(by_rank)) == 1 for by_rank in zip(*comm.exchange(digests))]
    found: list[Share | None] = []
    for zparam, name, is_alike in zip(zparams, names, alike):
        if name.in_bucket:
            found.append(_share_in_bucket(zparam) if is_alike else _share_of_leads(zparam, lead, comm))
        else:
            found.append(_share_of_whole(zparam.param, comm) if is_alike else None)
    return found


def own_share(zparam: ZeroParam, comm: Communicator) -> Share:
    """Of the weight as all ranks have it."""
    if zparam.bucket is None or (zparam.no_longer_fits() and zparam.bucket.weights.resident):
        return _share_of_whole(zparam.param, comm)
    return _share_in_bucket(zparam)


def _digest(zparam: ZeroParam, in_bucket: bool, is_lead: bool) -> Any:
    """Equal on all ranks if they can write the lead's values from their own."""
    bucket, param = zparam.bucket, zparam.param
    if bucket is not None and not bucket.weights.resident:
        if in_bucket:  # The shards are the same for all, whatever the others have written alone.
            return is_lead and (bucket.writes.diverged or not zparam.is_in_bucket())
        if not zparam.no_longer_fits():
            return None
    data = lay_out([param], rank=0, world=1)[0].flattened(param.data).contiguous().view(torch.uint8)
    words = torch.nn.functional.pad(data, (0, 8 - len(data) % 8))
    return str(param.dtype), tuple(param.shape), int(zero_kernels.fingerprints(words).sum())


def _share_of_whole(param: Tensor, comm: Communicator) -> Share:
    layout = _layout_of_whole(param, comm)
    return Share(layout.owned, lambda: layout.local_part(param.data))


def _layout_of_whole(param: Tensor, comm: Communicator) -> ParamLayout:
    outline = torch.empty(param.shape, device="meta") if torch_tensors.is_marked(param) else param
    return lay_out([outline], comm.shards.rank, comm.shards.world)[0]


def _share_in_bucket(zparam: ZeroParam) -> Share:
    bucket, layout = zparam.home, zparam.layout
    if bucket.weights.resident:
        return Share(layout.owned, zparam.exact_local)
    if not bucket.writes.watching:
        bucket.writes.keep()
    return Share(layout.owned, lambda: zparam.exact_local(bucket.writes.shard[layout.in_shard]))


def _share_of_leads(zparam: ZeroParam, lead: int, comm: Communicator) -> Share:
    bucket, layout = zparam.home, zparam.layout
    elements = torch.empty(layout.numel, dtype=bucket.kind.dtype, device=bucket.kind.device)
    if comm.rank == lead:
        weight = layout.view_in(bucket.writes.own_weights) if zparam.is_in_bucket() else zparam.param
        elements.copy_(layout.flattened(weight))
    comm.broadcast_(elements, lead)
    local = elements[layout.owned].to("cpu", copy=True)
    return Share(layout.owned, lambda: zparam.exact_local(local))
