"""A bucket: parameters that lie in one flat buffer, and are gathered and reduced together."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from .._base import torch_tensors
from .._base.errors import DiskError
from .._comm.communicator import Pending
from .._comm.coordinator import Coordinator
from .._comm.requests import Phase
from .._storage import disk, machine
from .._storage.flat_weights import FlatWeights
from .._storage.gather_buffers import GatherBuffers
from .._storage.layout import BucketLayout, ParamLayout, length
from .._storage.offload_store import OffloadStore
from .._storage.streams import ComputeStream, CopyStream, Event
from .split import even_numel
from .writes import WriteTracker

_promoted = functools.cache(torch.promote_types)


class BucketKind(NamedTuple):
    """What the parameters of a bucket have in common."""

    device: torch.device
    dtype: torch.dtype  # of the weights that the model computes with
    master_dtype: torch.dtype  # the same as `dtype` if there is no separate master
    trainable: bool
    unit: Any  # the stage-3 unit that gathers and releases it; None for weights that stay resident
    offloaded: bool  # The masters, gradients and optimizer state are in CPU memory or on disk.
    streamed: bool  # So is the shard of the weights, at stage 3.
    pieces: int  # Above 1, its parameters are this rank's slices of tensors that tensor parallelism has split.

    @property
    def sum_dtype(self) -> torch.dtype:
        """That of a sum of gradients."""
        return _promoted(self.dtype, torch.float32)


class Member(Protocol):
    """What a bucket needs of a `ZeroParam`."""

    param: Any
    public: Any
    model: Any
    layout: ParamLayout

    def is_in_bucket(self) -> bool: ...
    def take_in_assignment(self, force: bool = False) -> None: ...


M = TypeVar("M", bound=Member)


class Bucket(Generic[M]):
    """Call its methods inside `internal()`."""

    def __init__(
        self,
        kind: BucketKind,
        members: list[M],
        values: list[Tensor],
        alike: bool,
        coordinator: Coordinator,
        on_reduce: Callable[["Bucket[M]", bool, float], None],
        store: OffloadStore,
        copy_stream: CopyStream | None,
    ) -> None:
        """Takes rank 0's `values`, and empties that list. All ranks call it. A streamed one needs `copy_stream`.

        `alike` says that every rank has the same values.
        """
        self.comm = comm = coordinator.comm if kind.pieces == 1 else coordinator.comm.same_slice
        self.id = coordinator.register(self)
        self.kind = kind
        self.members = members
        self.layout = BucketLayout(values, comm.shards.rank, comm.shards.world)
        numel = self.layout.numel if kind.pieces == 1 else sum(even_numel(member.public) for member in members)
        self.nbytes = numel * kind.dtype.itemsize  # The ranks plan by it, so it is the same on all.
        self.weights = FlatWeights(self.layout, kind.dtype, kind.device, resident=kind.unit is None)
        self.writes = WriteTracker(self.weights, self, coordinator, comm)
        self.store = store
        self._coordinator = coordinator
        self._on_reduce = on_reduce
        self._copy_stream = copy_stream
        self._gather: _Gather | None = None
        self._wanted: _Wanted | None = None  # if this rank itself has asked for the gather that comes next

        exact = self._own_part_of(values) if alike and not self.weights.resident else self._of_rank_0(values, alike)
        self.weights.fill(exact, kind.trainable, kind.offloaded, kind.streamed, store)

    def _of_rank_0(self, values: list[Tensor], alike: bool) -> Tensor:
        comm = self.comm
        exact = torch.zeros(self.layout.numel, dtype=self.kind.master_dtype, device=self.kind.device)
        for layout in reversed(self.layout.params):
            value = values.pop()
            if comm.rank == 0 or alike or comm.groups.simulated:
                layout.view_in(exact).copy_(value)
        if not alike:
            comm.broadcast_(exact)
        return exact

    def _own_part_of(self, values: list[Tensor]) -> Tensor:
        own = torch.zeros(length(self.layout.own), dtype=self.kind.master_dtype, device=self.kind.device)
        for layout in reversed(self.layout.params):
            own[layout.in_shard] = layout.local_part(values.pop())
        return own

    @property
    def model(self) -> Any:
        return self.members[0].model

    def zeros_like_master(self, master: Tensor) -> Tensor:
        """For optimizer state."""
        if self.kind.offloaded:
            return self.store.zeros(len(master), master.dtype, self.kind.device)
        return torch.zeros_like(master)

    def copy_like_master(self, values: Tensor, master: Tensor) -> Tensor:
        """For optimizer state."""
        if self.kind.offloaded:
            return self.store.copy_of(values, master.dtype, self.kind.device)
        return torch.empty_like(master).copy_(values)

    def take_in_assignments(self) -> None:
        if self.weights.exposed:
            for member in self.members:
                if not member.is_in_bucket():
                    member.take_in_assignment()

    def sum_of_versions(self) -> int:
        return torch_tensors.sum_of_versions([member.public for member in self.members])

    # Gathering

    def fetch(self, phase: Phase, buffers: GatherBuffers | None) -> None:
        """Asks the other ranks for their shards. `wait` then gives the weights to the current stream."""
        self.writes.commit()
        self._wanted = _Wanted(buffers)
        try:
            self._coordinator.request(phase, self.gather)
        finally:
            self._wanted = None
        if self.kind.streamed and (error := disk.take_error()):
            self._coordinator.request(Phase.READ, self.fail, f"Rank {self._coordinator.comm.rank}: {error}")

    def fail(self, error: str) -> None:
        """A request. The other ranks may have been sent NaNs for weights, and must not return a result."""
        raise DiskError(f"{error} No weight has changed. Zero the gradients before you go on.")

    def gather(self) -> None:
        """A request."""
        self.model.wake()
        if not self.writes.watching:
            self.writes.keep()
        if self._wanted is not None and not self.writes.diverged:
            self.launch_gather(keep=True, buffers=self._wanted.buffers)
            if self.writes.watching:  # The program holds an alias, and a write to it must not race with a prefetch.
                self.wait()
        else:
            self.launch_gather(keep=False)
        if self._wanted is not None and not self.weights.is_gathered:
            self._hold(self.writes.restore())

    def launch_gather(self, keep: bool, buffers: GatherBuffers | None = None) -> Tensor:
        """All ranks call it. Unless this one is to `keep` the result as its weights, that is complete on return."""
        self.wait()
        weights, shards = self.weights, self._coordinator.comm.shards
        if keep and weights.is_gathered:
            flat = weights.gathered
        else:
            flat = weights.new_flat() if buffers is None else buffers.take(self.layout.numel, weights.dtype)
        if self.kind.streamed:
            pending = self._stream_in(flat, keep)
        else:
            if not keep:
                flat[self.layout.own] = self.writes.shard
            elif not weights.resident:
                self.writes.fill(flat[self.layout.own])
            pending = shards.all_gather_(flat)
        self._gather = _Gather(pending, keep)
        if keep:
            self._hold(flat)
        else:
            self.wait()
        return flat

    def wait(self) -> None:
        if (gather := self._gather) is not None:
            gather.pending.wait()
            self._gather = None
            if gather.kept:
                self.writes.after_gather()

    def _hold(self, flat: Tensor) -> None:
        self.weights.flat = flat
        if not self.weights.stream.is_current():
            self.weights.stream = ComputeStream(self.kind.device)

    def _stream_in(self, flat: Tensor, keep: bool) -> Pending:
        stream, own = self._copy_stream, flat[self.layout.own]
        assert stream is not None
        fetched = torch.empty_like(own)
        with stream.after(Event(self.kind.device)):
            stream.copy(own, disk.fetch_(fetched, self.weights.shard, stream))
            gather = self._coordinator.comm.shards.all_gather_(flat)
        copied = stream.last
        if keep:
            self.writes.fetched = fetched

        def finish() -> Tensor:
            copied.synchronize()  # The CPU waits too, because it may write to the shard next.
            return gather.wait()

        return Pending(finish)

    def open_own_shard(self) -> None:
        """Gives a released bucket a `flat` to write to, of which only this rank's shard will be read."""
        if not self.weights.is_gathered:
            self.weights.flat = flat = self.weights.new_flat()
            flat[self.layout.own] = self.weights.shard

    def release(self) -> None:
        """Frees the gathered weights of a stage-3 bucket."""
        self.writes.before_release()
        self.weights.flat = None
        self.weights.exposed = False
        self.note_freed()

    def note_freed(self) -> None:
        """Goes after a buffer of the bucket's size has been freed."""
        if self.store.memory_is_short and self.kind.device.type == "cpu":
            machine.note_freed(self.nbytes)

    def take_first_replicas_values(self) -> None:
        """On a mesh each replica has owners of its own, so their choices among differing writes would differ too."""
        if (replicas := self.comm.replicas) is not None:
            self.wait()
            replicas.broadcast_(self.weights.shard)
            if self.weights.master is not None:
                replicas.broadcast_(self.weights.master)
            self.writes.rounded = None
            if self.weights.resident:
                self.launch_gather(keep=True)
                self.wait()

    # Reducing

    def request_reduce(self, in_sum_dtype: bool, factor: float) -> None:
        self._coordinator.request(Phase.BACKWARD, self.reduce, in_sum_dtype, factor)

    def reduce(self, in_sum_dtype: bool, factor: float) -> None:
        """A request. Calls `GradReducer.launch`, which `Placer` has passed in.

        Requests of one phase are ordered by their target, so gathers and reductions both target the bucket.
        """
        self.model.wake()
        self._on_reduce(self, in_sum_dtype, factor)

    # Reading at full precision

    def request_exact(self) -> "ExactBucket":
        """One rank alone may ask."""
        self.writes.commit()
        return self._coordinator.request(Phase.READ, self.gather_exact, bool(self.writes.loaded))

    def gather_exact(self, with_loaded: bool) -> "ExactBucket":
        """A request."""
        resident, master = self.weights.resident, self.weights.exact_shard
        if not resident and not self.writes.watching:
            self.writes.keep()
        weights = masters = self._gathered(master)
        if not resident and self.writes.shard is not master:
            weights = self._gathered(self.writes.shard)
        if resident or self.writes.diverged:
            weights = self.writes.own_weights
        if not with_loaded:
            return ExactBucket(masters, weights, masters)
        loaded = master.clone()
        for layout, values in self.writes.loaded.items():
            loaded[layout.in_shard] = values
        return ExactBucket(masters, weights, self._gathered(loaded))

    def _gathered(self, shard: Tensor) -> Tensor:
        flat = self.weights.new_flat(shard.dtype)
        comm = self._coordinator.comm
        with comm.raising_on_all("The weights could not be read") if self.store.folder else contextlib.nullcontext():
            disk.copy_(flat[self.layout.own], shard)
        return comm.shards.all_gather_(flat).wait()


class _Wanted(NamedTuple):
    buffers: GatherBuffers | None  # to take the memory from, in place of torch's allocator


class _Gather(NamedTuple):
    pending: Pending
    kept: bool  # whether it goes into this rank's own weights


class ExactBucket(NamedTuple):
    """Three tensors that are laid out like the flat bucket."""

    masters: Tensor
    weights: Tensor  # as this rank has written them
    loaded: Tensor  # the masters, with what `load_state_dict` has set since
