"""A flat buffer of parameters that are gathered and reduced together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

import zero_kernels

from . import _host, _torch
from ._collectives import Pending
from ._coordinator import Phase
from ._layout import lay_out, length, with_gaps
from ._slots import Slot, reconciled
from ._streams import Lane, Mark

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
    offloaded: bool  # the masters, gradients and optimizer state are in host memory
    streamed: bool  # so is the shard, of a bucket in a unit


class Bucket:
    """`shard` is this rank's part of the weights. It is a view of `flat` unless the bucket belongs to a unit.

    A trainable bucket of a unit keeps no 16-bit shard: its `shard` is the master, and each gather rounds it. Not so
    an offloaded one, whose master is separate in any dtype unless the shard is in host memory too.
    """

    def __init__(self, runtime: "Runtime", kind: Kind, slots: list[Slot]) -> None:
        """Moves the parameters in, with rank 0's values. All ranks call it, inside `_torch.internal()`."""
        self.runtime, self.slots = runtime, slots
        self.id = runtime.coordinator.register(self)
        self.device, self.dtype, _, self.trainable, self.unit, self.offloaded, self.streamed = kind
        self.sum_dtype = torch.promote_types(self.dtype, torch.float32) if self.trainable else self.dtype
        self.exposed = False  # whether users can have written to `flat`
        self.wanted = False  # whether this rank, not another, asked for the next gather
        self.pending: Pending | None = None
        self._refilled = False  # whether that gather goes into `flat`
        self.lane = Lane(self.device)  # on which `flat` was last gathered
        self.digest: Tensor | None = None  # of `flat` as all ranks have it, while this one may be ahead in writing
        self.rounded: Tensor | None = None  # fingerprints of this rank's weights while they were its rounded masters
        self.gradient_memory = {slot: _host.Reusable() for slot in slots if self.offloaded}
        self.landed: Mark | None = None  # the end of the last copy into that memory
        self._fetched: Tensor | None = None  # the streamed shard as `flat` got it, to tell whether it was written to

        wire, values = runtime.wire, dict(exact_values(slots))
        places = lay_out([values[slot] for slot in slots], wire.shards.rank, wire.shards.world)
        self.numel = places[0].shard_numel * wire.shards.world
        self.own = slice(wire.shards.rank * places[0].shard_numel, (wire.shards.rank + 1) * places[0].shard_numel)
        self._whole_runs = with_gaps((slice(p.offset, p.offset + p.numel) for p in places), self.numel)
        self._local_runs = with_gaps((place.local for place in places), length(self.own))
        exact = torch.zeros(self.numel, dtype=kind.master_dtype, device=self.device)
        for slot, place in zip(slots, places):
            value = values.pop(slot)
            if wire.rank == 0 or wire.simulated:
                place.in_bucket(exact).copy_(value)
        wire.broadcast_(exact)

        self.master: Tensor | None = None
        shard_dtype = kind.master_dtype if self.trainable and self.unit and not self.offloaded else self.dtype
        if self.offloaded and not (self.streamed and kind.master_dtype == shard_dtype):
            self.master = self._in_host_memory(exact[self.own])
        elif kind.master_dtype != shard_dtype:  # a frozen master is only there to be saved, so it need not be near
            self.master = exact[self.own].to(self.device if self.trainable else "cpu", copy=True)
        self._flat: Tensor | torch.UntypedStorage | None = None
        if self.unit is None:
            self.flat = exact.to(self.dtype)
        else:
            shard = exact[self.own].to(shard_dtype, copy=True)
            self._shard = self._in_host_memory(shard) if self.streamed else shard
            nan = exact.new_full((), torch.nan if self.dtype.is_floating_point else 0, dtype=self.dtype)
        for slot, place in zip(slots, places):
            slot.param.__class__ = slot.cls
            slot.bucket, slot.place, slot.storage, slot.original = self, place, None, None
            slot.trainable = self.trainable
            if self.unit is not None:
                slot.stand_in = nan.expand(place.shape)
        self._cut()

    def _in_host_memory(self, values: Tensor) -> Tensor:
        return _host.zeros(len(values), values.dtype, self.device).copy_(values)

    def new_state(self, slot: Slot) -> Tensor:
        """Zeros like the slot's master."""
        like = slot.master
        return _host.zeros(len(like), like.dtype, self.device) if self.offloaded else torch.zeros_like(like)

    @property
    def flat(self) -> Tensor | None:
        if isinstance(self._flat, torch.UntypedStorage):
            return torch.empty(0, dtype=self.dtype, device=self.device).set_(self._flat)
        return self._flat

    @flat.setter
    def flat(self, flat: Tensor | None) -> None:
        # Resident weights are kept as bare memory. Their parameters have storages of their own over it, so a tool
        # that adds up the storages of all live tensors would otherwise count them twice.
        self._flat = flat.untyped_storage() if flat is not None and self.unit is None else flat
        if flat is None:
            self._fetched = self.digest = None
            self.rounded = self.rounded if self.offloaded else None

    @property
    def shard(self) -> Tensor:
        return self._shard if self.unit is not None else self.flat[self.own]  # type: ignore[index]

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def new_flat(self) -> Tensor:
        return torch.empty(self.numel, dtype=self.dtype, device=self.device)

    def open_own_part(self) -> None:
        """Gives a released bucket a `flat` to write to, of which only this rank's part will be read."""
        if self.flat is None:
            self.flat = self.new_flat()
            self.flat[self.own] = self.shard
            self._fetched = self.flat[self.own].clone() if self.streamed else None

    def pieces_of(self, shard: Tensor) -> list[Tensor]:
        """Each slot's part of a tensor that is laid out like the shard. They have version counters of their own."""
        views = shard.unsafe_split_with_sizes([size for _, size in self._local_runs])
        return [view for view, (index, _) in zip(views, self._local_runs) if index is not None]

    def joined(self, wholes: list[Tensor | None], dtype: torch.dtype) -> Tensor:
        """A tensor that is laid out like `flat`, from one of each slot's shape. None stands for zeros."""
        like = next((whole for whole in wholes if whole is not None), None)
        if like is None:
            return torch.zeros(self.numel, dtype=dtype, device=self.device)
        for index, slot in enumerate(self.slots):
            if (whole := wholes[index]) is not None and not (slot.place.row_major and whole.shape == slot.place.shape):
                wholes[index] = slot.place.flattened(whole)
        parts = [None if index is None else wholes[index] for index, _ in self._whole_runs]
        if gaps := {at: self._whole_runs[at][1] for at, part in enumerate(parts) if part is None}:
            zeros = like.new_zeros(max(gaps.values()))
            for at, size in gaps.items():
                parts[at] = zeros[:size]
        return _torch.concatenated(parts).to(dtype)  # type: ignore[arg-type]

    def _cut(self) -> None:
        for slot, weight in zip(self.slots, self.pieces_of(self.shard)):
            slot.cut(weight)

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
        """Keeps what was written to gathered stage-3 weights. Only comparing tells whether anything was."""
        if self.unit is not None and self.exposed:
            assert self.flat is not None
            self._renew_digest()
            if self._fetched is not None:
                self.wait()
                if not self._fetched.view(torch.int64).equal(self.flat[self.own].view(torch.int64)):
                    self.shard.copy_(self._fetched.copy_(self.flat[self.own]))
            elif self.shard.dtype == self.dtype:
                self.shard.copy_(self.flat[self.own])
            else:
                zero_kernels.absorb_(self.shard, self.flat[self.own], self.rounded)

    def take_in_assignments(self) -> None:
        for slot in self.slots if self.exposed else ():
            if not slot.at_home():
                slot.come_home()

    def hold_writes(self) -> None:
        """From now on other ranks, which may lag, are served the old values until `commit`."""
        if self.digest is None and self.runtime.wire.world > 1:
            self.digest = self._digest()

    def commit(self) -> None:
        """If the weights were written to, waits for the other ranks to get that far. One rank alone may call it."""
        if self.digest is not None:
            with _torch.internal():
                self.take_in_assignments()
                if not self.digest.equal(self._digest()):
                    self.runtime.coordinator.call(Phase.WRITE, self, "keep_writes")

    def _digest(self) -> Tensor:
        """A write that this misses is still kept, only without the wait."""
        return self.flat.view(torch.int64).sum()  # type: ignore[union-attr]

    def _renew_digest(self) -> None:
        if self.digest is not None:
            self.digest = self._digest()

    def wait(self) -> None:
        if self.pending is not None:
            self.pending.wait()
            self.pending = None
            if self._refilled:
                self._renew_digest()

    def share(self, keep: bool) -> None:
        """Launches the gather of all ranks' shards into `flat`; unless `keep`, only for the others' sake."""
        self.wait()
        flat = self.flat if keep and self.flat is not None else self.new_flat()
        if self.streamed:
            self.pending = self._stream_in(flat, keep)
        else:
            if self.unit is not None:
                self._fill(flat[self.own], keep)
            self.pending = self.runtime.wire.shards.all_gather_(flat)
        self._refilled = keep
        if keep:
            self.flat, self.lane = flat, self.lane if self.lane.is_current() else Lane(self.device)
        else:
            self.wait()

    def _fill(self, own: Tensor, keep: bool) -> None:
        if not keep or self._shard.dtype == self.dtype:
            own.copy_(self._shard)
        else:  # backward seldom exposes the weights
            self.rounded = zero_kernels.round_(own, self._shard, fingerprint=_torch.backward_id() == -1)

    def _stream_in(self, flat: Tensor, keep: bool) -> Pending:
        link, fetched = self.runtime.offload(self.device).inward, torch.empty_like(flat[self.own])
        with link.after(Mark(self.device)):
            link.copy(flat[self.own], link.copy(fetched, self.shard))
            gather = self.runtime.wire.shards.all_gather_(flat)
        self._fetched, copied = fetched if keep else self._fetched, link.last

        def finish() -> Tensor:
            copied.synchronize()  # the host, because it may write to the shard next
            return gather.wait()

        return Pending(finish)

    # Requests that the coordinator has every rank carry out.

    def gather(self) -> None:
        if self.digest is None or self.wanted:
            self.write_back()
        self.share(self.wanted)

    def keep_writes(self) -> None:
        self.take_in_assignments()
        self.write_back()

    def reduce(self, wide: bool) -> None:
        self.runtime.gradients.launch(self, wide)

    def gather_exact(self) -> Tensor:
        if self.digest is None:
            self.write_back()
        shard = self.shard if self.master is None else self.master
        flat = torch.empty(self.numel, dtype=shard.dtype, device=self.device)
        flat[self.own] = shard if self.unit is None or self.master is None else reconciled(shard, self.shard)
        self.runtime.wire.shards.all_gather_(flat).wait()
        # Resident weights count as this rank has them: another may be further on, and have written to its own.
        return flat if self.unit is not None else reconciled(flat, self.flat)  # type: ignore[arg-type]


def exact_values(slots: Iterable[Slot]) -> Iterator[tuple[Slot, Tensor]]:
    """Whole values at master precision, bucket by bucket. One rank alone may ask; a value may alias its parameter."""
    by_bucket: dict[Bucket | None, list[Slot]] = defaultdict(list)
    for slot in slots:
        by_bucket[slot.bucket].append(slot)
    while by_bucket:  # lets go of each bucket, in case the caller is emptying it
        members = by_bucket.pop(bucket := next(iter(by_bucket)))
        flat = None
        if bucket is not None and (bucket.unit is not None or bucket.master is not None):
            bucket.commit()
            flat = bucket.runtime.coordinator.call(Phase.READ, bucket, "gather_exact")
        for slot in members:
            exact, current = slot.original if flat is None else slot.place.in_bucket(flat), slot.param.data
            if flat is not None and slot.at_home():
                yield slot, slot.place.in_bucket(flat)
            elif exact is not None and exact.shape == current.shape:
                yield slot, reconciled(exact.to(current.device), current, bucket.dtype if bucket else None)
            else:
                yield slot, current
