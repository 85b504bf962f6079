"""A flat buffer of parameters that are gathered and reduced together."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

import zero_kernels

from . import _host, _stand_in, _torch
from ._collectives import Pending
from ._coordinator import Phase
from ._layout import lay_out, length, with_gaps
from ._slots import Slot
from ._streams import Lane, Mark
from ._writes import WriteTracker, judged, reconciled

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
        self.writes = WriteTracker(self)
        self.rounded: Tensor | None = None  # fingerprints of this rank's weights while they were its rounded masters
        self.gradient_memory = {slot: _host.Reusable() for slot in slots if self.offloaded}
        self.landed: Mark | None = None  # the end of the last copy into that memory
        self.fetched: Tensor | None = None  # the streamed shard as `flat` got it, to tell whether it was written to

        wire, values = runtime.wire, dict(exact_values(slots))
        places = lay_out([values[slot] for slot in slots], wire.shards.rank, wire.shards.world)
        self.numel = places[0].shard_numel * wire.shards.world
        self.own = slice(wire.shards.rank * places[0].shard_numel, (wire.shards.rank + 1) * places[0].shard_numel)
        self._whole_runs = with_gaps((slice(p.offset, p.offset + p.numel) for p in places), self.numel)
        self._local_runs = with_gaps((place.local for place in places), length(self.own))
        edges = [*(place.offset for place in places), self.numel]
        self._words = [(stop - start) * self.dtype.itemsize // 8 for start, stop in itertools.pairwise(edges)]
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
            for slot, stand_in in zip(slots, _stand_in.make(slots, [p.shape for p in places], self.dtype, self.device)):
                slot.stand_in = stand_in
        for slot, place in zip(slots, places):
            slot.param.__class__ = slot.cls
            slot.bucket, slot.place, slot.storage = self, place, None
            slot.original = slot.loaded = None
            slot.trainable = self.trainable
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
            self.fetched = None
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
            self.fetched = self.flat[self.own].clone() if self.streamed else None

    def pieces_of(self, shard: Tensor) -> list[Tensor]:
        """Each slot's part of a tensor that is laid out like the shard. They have version counters of their own."""
        views = shard.unsafe_split_with_sizes([size for _, size in self._local_runs])
        return [view for view, (index, _) in zip(views, self._local_runs) if index is not None]

    def words_by_slot(self, flat: Tensor) -> Sequence[Tensor]:
        """Each slot's part of a tensor that is laid out like `flat`, with the padding after it, as 64-bit words."""
        return flat.view(torch.int64).unsafe_split_with_sizes(self._words)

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

    def take_in_assignments(self) -> None:
        for slot in self.slots if self.exposed else ():
            if not slot.at_home():
                slot.come_home()

    def wait(self) -> None:
        if self.pending is not None:
            self.pending.wait()
            self.pending = None
            if self._refilled:
                self.writes.refilled()

    def share(self, keep: bool) -> Tensor:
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
            self._hold(flat)
        else:
            self.wait()
        return flat

    def _hold(self, flat: Tensor) -> None:
        self.flat, self.lane = flat, self.lane if self.lane.is_current() else Lane(self.device)

    def _fill(self, own: Tensor, keep: bool) -> None:
        if not keep or self.writes.shard.dtype == self.dtype:
            own.copy_(self.writes.shard)
        else:  # backward seldom exposes the weights
            self.rounded = zero_kernels.round_(own, self._shard, fingerprint=_torch.backward_id() == -1)

    def _stream_in(self, flat: Tensor, keep: bool) -> Pending:
        link, fetched = self.runtime.offload(self.device).inward, torch.empty_like(flat[self.own])
        with link.after(Mark(self.device)):
            link.copy(flat[self.own], link.copy(fetched, self.shard))
            gather = self.runtime.wire.shards.all_gather_(flat)
        self.fetched, copied = fetched if keep else self.fetched, link.last

        def finish() -> Tensor:
            copied.synchronize()  # the host, because it may write to the shard next
            return gather.wait()

        return Pending(finish)

    # Requests that the coordinator has every rank carry out.

    def gather(self) -> None:
        if not self.writes.watching:
            self.writes.keep()
        self.share(keep=self.wanted and not self.writes.diverged)
        if self.wanted and self.flat is None:
            self._hold(self.writes.restore())

    def take_first_replicas(self) -> None:
        """On a mesh each replica has owners of its own, so their choices among differing writes would differ too."""
        if (replicas := self.runtime.wire.replicas) is not None:
            self.wait()
            for shard in (self.shard,) if self.master is None else (self.shard, self.master):
                replicas.broadcast_(shard)
            self.rounded = None
            if self.unit is None:
                self.share(keep=True)
                self.wait()

    def reduce(self, wide: bool) -> None:
        self.runtime.gradients.launch(self, wide)

    def gather_exact(self, with_loaded: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """The whole masters, the weights as this rank has them, and the masters with what `load_state_dict` set."""
        if self.unit is not None and not self.writes.watching:
            self.writes.keep()
        master = self.shard if self.master is None else self.master
        weights = masters = self._gathered(master)
        if self.unit is not None and self.writes.shard is not master:
            weights = self._gathered(self.writes.shard)
        if self.unit is None or self.writes.diverged:
            weights = self.writes.own_weights
        if not with_loaded:
            return masters, weights, None
        loaded = master.clone()
        for slot in self.slots:
            if slot.loaded is not None:
                loaded[slot.place.local] = slot.loaded
        return masters, weights, self._gathered(loaded)

    def _gathered(self, shard: Tensor) -> Tensor:
        flat = torch.empty(self.numel, dtype=shard.dtype, device=self.device)
        flat[self.own] = shard
        return self.runtime.wire.shards.all_gather_(flat).wait()


def exact_values(slots: Iterable[Slot]) -> Iterator[tuple[Slot, Tensor]]:
    """Whole values at master precision, bucket by bucket. One rank alone may ask; a value may alias its parameter."""
    by_bucket: dict[Bucket | None, list[Slot]] = defaultdict(list)
    for slot in slots:
        by_bucket[slot.bucket].append(slot)
    while by_bucket:  # lets go of each bucket, in case the caller is emptying it
        members = by_bucket.pop(bucket := next(iter(by_bucket)))
        flat = None if bucket is None else _exact_flat(bucket)
        for slot in members:
            if flat is not None and slot.at_home():
                yield slot, slot.place.in_bucket(flat)
                continue
            exact, current = slot.original if flat is None else slot.place.in_bucket(flat), slot.param.data
            if exact is not None and exact.shape == current.shape:
                yield slot, reconciled(exact.to(current.device), current, bucket.dtype if bucket else None)
            else:
                yield slot, current


def _exact_flat(bucket: Bucket) -> Tensor | None:
    """None if the parameters themselves hold every bit."""
    if bucket.unit is None and bucket.master is None:
        return None
    bucket.writes.commit()
    with_loaded = any(slot.loaded is not None for slot in bucket.slots)
    masters, weights, loaded = bucket.runtime.coordinator.call(Phase.READ, bucket, "gather_exact", with_loaded)
    exact = reconciled(masters, weights)
    for slot in bucket.slots:
        span = slice(slot.place.offset, slot.place.offset + slot.place.numel)
        if not slot.at_home():  # what it left in the bucket no longer counts
            exact[span] = masters[span] if slot.loaded is None else loaded[span]
        elif slot.loaded is not None:
            exact[span] = judged(masters[span], loaded[span], weights[span].to(bucket.dtype))
    return exact
