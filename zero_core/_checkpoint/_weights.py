"""The weights of a checkpoint are those of the lowest rank that asked for the save, the *lead*.

Usually every rank has the same, and writes its own piece. Where the lead has written, cast or moved its own, it sends
them to the ranks that hold the masters, or writes them itself.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

import zero_kernels

from .. import _torch
from .._buckets import exact_values
from .._layout import Place, lay_out
from .._pieces import Piece
from .._slots import SLOTS, Slot

if TYPE_CHECKING:
    from .._runtime import Runtime


class Share(NamedTuple):
    """What a rank writes of one tensor. The values are read late, so that a save holds no second copy of them."""

    span: slice
    values: Callable[[], Tensor]


class WeightPiece(Piece):
    """Stands for a parameter at master precision in the tree that is being saved. Making it needs no other rank."""

    def __init__(self, runtime: "Runtime", param: Tensor, read: dict[Slot, Tensor]) -> None:
        """`read` keeps the last bucket that was read through any piece of the same checkpoint."""
        slot = SLOTS.get(id(param))
        self.param, self._read = param, read
        self._copy: Tensor | None = None
        self.slot_id = slot.id if slot is not None and slot.owner.runtime is runtime else 0
        self.slot = slot if slot is not None and slot.bucket is not None and not slot.departed() else None
        with _torch.internal():
            if self.slot is None:
                super().__init__(runtime, _place_of_whole(param, runtime), param.dtype, param.device)
            else:
                dtype = torch.promote_types(self.slot.master.dtype, self.slot.stored)
                super().__init__(runtime, self.slot.place, dtype, param.device)

    def whole(self) -> Tensor:
        if self.slot is None or self.slot.bucket is None:
            return self.param.detach().clone()
        if self.slot not in self._read:
            self._read.clear()
            self._read.update(exact_values(self.slot.bucket.slots))
        return self._read[self.slot].to(self.dtype, copy=True)

    def lasting_copy(self) -> Tensor:
        """A save hook may hand this weight to safetensors, which takes all addresses before it writes."""
        if self._copy is None:
            with _torch.internal():
                self._copy = self.whole()
        return self._copy

    def share_of_all(self) -> Share:
        """For a lead that writes the whole weight itself."""
        return Share(slice(0, self.place.numel), lambda: self.place.flattened(self.whole()))


def shares(runtime: "Runtime", wanted: list[tuple[int, bool]], lead: int) -> list[Share | None]:
    """This rank's share of each weight, or None where the lead is to write it all. All ranks call it.

    `wanted` has each weight's slot id, and whether the lead holds it in a bucket.
    """
    wire, slots = runtime.wire, [runtime.coordinator.find(key) for key, _ in wanted]
    alike = [True] * len(slots)
    if wire.world > 1:
        marks = [_mark(slot, in_bucket, wire.rank == lead) for slot, (_, in_bucket) in zip(slots, wanted)]
        alike = [len(set(by_rank)) == 1 for by_rank in zip(*wire.exchange(marks))]
    found: list[Share | None] = []
    for slot, (_, in_bucket), same in zip(slots, wanted, alike):
        if in_bucket:
            found.append(Share(slot.place.mine, _own_piece(slot) if same else _leads_piece(slot, lead)))
        else:
            found.append(share_of_unsharded(slot.param, runtime) if same else None)
    return found


def own_share(slot: Slot) -> Share:
    """Of the weight as all ranks have it."""
    if slot.bucket is None or (slot.departed() and slot.bucket.unit is None):
        return share_of_unsharded(slot.param, slot.owner.runtime)
    return Share(slot.place.mine, _own_piece(slot))


def share_of_unsharded(param: Tensor, runtime: "Runtime") -> Share:
    place = _place_of_whole(param, runtime)
    return Share(place.mine, lambda: place.flattened(param.data)[place.mine])


def _place_of_whole(param: Tensor, runtime: "Runtime") -> Place:
    outline = torch.empty(param.shape, device="meta") if _torch.is_marked(param) else param
    return lay_out([outline], runtime.wire.shards.rank, runtime.wire.shards.world)[0]


def _mark(slot: Slot, in_bucket: bool, is_lead: bool) -> Any:
    """Equal on all ranks if they have the same values."""
    bucket, param = slot.bucket, slot.param
    if bucket is not None and bucket.unit is not None:
        if in_bucket:
            return is_lead and (bucket.writes.diverged or not slot.at_home())
        if not slot.departed():
            return None
    data = _place_of_whole(param, slot.owner.runtime).flattened(param.data).contiguous().view(torch.uint8)
    words = torch.nn.functional.pad(data, (0, 8 - len(data) % 8))
    return str(param.dtype), tuple(param.shape), int(zero_kernels.fingerprints(words).sum())


def _own_piece(slot: Slot) -> Callable[[], Tensor]:
    bucket = slot.bucket
    assert bucket is not None
    if bucket.unit is None:
        return slot.exact_piece
    if not bucket.writes.watching:
        bucket.writes.keep()
    return lambda: slot.exact_piece(bucket.writes.shard[slot.place.local])


def _leads_piece(slot: Slot, lead: int) -> Callable[[], Tensor]:
    bucket, place, wire = slot.bucket, slot.place, slot.owner.runtime.wire
    assert bucket is not None
    elements = torch.empty(place.numel, dtype=bucket.dtype, device=bucket.device)
    if wire.rank == lead:
        elements.copy_(place.flattened(place.in_bucket(bucket.writes.own_weights) if slot.at_home() else slot.param))
    wire.broadcast_(elements, lead)
    piece = elements[place.mine].to("cpu", copy=True)
    return lambda: slot.exact_piece(piece)
