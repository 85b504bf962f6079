"""A flat buffer of parameters that are gathered and reduced together."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ._collectives import Pending
from ._layout import lay_out
from ._slots import Slot

if TYPE_CHECKING:
    from ._runtime import Runtime
    from ._window import Unit


class Kind(NamedTuple):
    """What the parameters of a bucket have in common."""

    device: torch.device
    dtype: torch.dtype  # of the weights that the model computes with
    master_dtype: torch.dtype  # the same as `dtype` if there is no separate master
    trainable: bool
    unit: "Unit | None"  # None for weights that stay gathered


class Bucket:
    """`shard` is this rank's part of the weights. It is a view of `flat` unless the bucket belongs to a unit."""

    def __init__(self, runtime: "Runtime", kind: Kind, slots: list[Slot]) -> None:
        """Moves the parameters in, with rank 0's values. All ranks call it, inside `_torch.internal()`."""
        self.runtime, self.slots = runtime, slots
        self.id = runtime.coordinator.register(self)
        self.device, self.dtype, _, self.trainable, self.unit = kind
        self.exposed = False  # whether users can have written to `flat`
        self.wanted = False  # whether this rank, not another, asked for the next gather
        self.pending: Pending | None = None

        wire, values = runtime.wire, [slot.exact() for slot in slots]
        places = lay_out(values, wire.rank, wire.world)
        self.numel = places[0].shard_numel * wire.world
        self.own = slice(wire.rank * places[0].shard_numel, (wire.rank + 1) * places[0].shard_numel)
        exact = torch.zeros(self.numel, dtype=kind.master_dtype, device=self.device)
        for place in places:
            place.in_bucket(exact).copy_(values.pop(0))
        wire.broadcast_(exact)

        self.master: Tensor | None = None
        if kind.master_dtype != self.dtype:  # a frozen master is only there to be saved, so it need not be near
            self.master = exact[self.own].to(self.device if self.trainable else "cpu", copy=True)
        self.flat: Tensor | None = None
        if self.unit is None:
            self.flat = exact.to(self.dtype)
        else:
            self.shard = exact[self.own].to(self.dtype, copy=True)
            self.stand_in = exact.new_full((), torch.nan if self.dtype.is_floating_point else 0, dtype=self.dtype)
        for slot, place in zip(slots, places):
            slot.param.__class__ = slot.cls
            slot.bucket, slot.place, slot.storage = self, place, None
        self._cut()

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def _cut(self) -> None:
        if self.unit is None:
            assert self.flat is not None
            self.shard = self.flat[self.own]
        for slot in self.slots:
            slot.weight = self.shard[slot.place.local]
            slot.master = slot.weight if self.master is None else self.master[slot.place.local]

    def reallocate(self) -> None:
        """Moves the weights to new memory, leaving the old to whoever holds it."""
        assert self.flat is not None
        bound = [slot for slot in self.slots if slot.at_home() and slot.alias() is slot.param.untyped_storage()]
        self.flat = self.flat.clone()
        self._cut()
        for slot in self.slots:
            slot.storage = None
        for slot in bound:
            slot.bind()

    def write_back(self) -> None:
        """Keeps what was written to gathered stage-3 weights. Nothing tells whether anything was."""
        if self.unit is not None and self.exposed:
            assert self.flat is not None
            self.shard.copy_(self.flat[self.own])

    def wait(self) -> None:
        if self.pending is not None:
            self.pending.wait()
            self.pending = None

    def share(self, keep: bool) -> None:
        """Launches the gather of all ranks' shards into `flat`; unless `keep`, only for the others' sake."""
        self.wait()
        flat = self.flat if keep and self.flat is not None else self.shard.new_empty(self.numel)
        if self.unit is not None:
            flat[self.own] = self.shard
        self.pending = self.runtime.wire.all_gather_(flat)
        if keep:
            self.flat = flat
        else:
            self.wait()

    # Requests that the coordinator has every rank carry out.

    def gather(self) -> None:
        self.write_back()
        self.share(self.wanted)

    def reduce(self, wide: bool) -> None:
        self.runtime.gradients.launch(self, wide)
