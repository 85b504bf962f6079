"""Tracks what the program writes to weights between two steps.

`.data` bumps no version counter, so only comparing values finds every write. A write is judged when the master is next
needed (step, save, detach), not when it happens. Where the 16-bit weight then equals the rounded master, the master
stands, so that a swap and its undoing cost nothing.

Resident weights wait for that moment where they are, and the update's kernel compares them as it goes. The weights of a
stage-3 bucket are freed after each use, so the tracker keeps what was written to them:

    all ranks wrote the same     each keeps its own shard, beside the master if that is wider
    this rank wrote alone        it has *diverged*: it keeps the whole bucket, in CPU memory while that is released
    through `.data` in forward   each takes its own shard into the master at once, since to ask would stall the GPU
"""

import weakref
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

import zero_kernels

from .._base import torch_autograd
from .._comm.communicator import Communicator
from .._comm.coordinator import Coordinator
from .._comm.requests import Phase
from .._storage import disk
from .._storage.flat_weights import FlatWeights
from .._storage.layout import OnDisk, ParamLayout


def reconciled(master: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The master, except where the weight is not its rounding to `dtype`: there the program has written."""
    if master is weight:
        return master
    weight = weight.to(master.device)
    return torch.where(master.to(dtype or weight.dtype) == weight, master, weight)


def judged(master: Tensor, loaded: Tensor, weight: Tensor) -> Tensor:
    """Like `reconciled`, for a weight that `load_state_dict` has since given the full-precision values `loaded`."""
    loaded, weight = loaded.to(master.device), weight.to(master.device)
    still_loaded = loaded.to(weight.dtype) == weight
    if not still_loaded.all() and master.to(weight.dtype).equal(weight):  # The old weights were put back.
        return master
    return torch.where(still_loaded, loaded, reconciled(master, weight))


class TrackedBucket(Protocol):
    def wait(self) -> None: ...
    def take_in_assignments(self) -> None: ...
    def sum_of_versions(self) -> int: ...


@dataclass
class _Divergence:
    shared: Tensor | None  # fingerprints of the weights that the other ranks have, if known
    compared: bool = False  # whether the ranks have found that they did not all write this
    released: Tensor | None = None  # this rank's weights, while the bucket is released


class WriteTracker:
    """One for each bucket. Call its methods inside `internal()`."""

    def __init__(
        self, weights: FlatWeights, bucket: TrackedBucket, coordinator: Coordinator, comm: Communicator
    ) -> None:
        """`comm` links the ranks that have the same weights."""
        self.id = coordinator.register(self)
        self._weights = weights
        # In a cycle, a bucket that its parameters have left would keep its memory until Python's next full collection.
        self._bucket: TrackedBucket = weakref.proxy(bucket)
        self._coordinator = coordinator
        self._comm = comm
        self.loaded: dict[ParamLayout, Tensor] = {}  # local shards from `load_state_dict`, until the step
        self.rounded: Tensor | None = None  # fingerprints of this rank's weights while they were its rounded masters
        self.fetched: Tensor | None = None  # a device's copy of a shard in CPU memory, as the last gather got it
        self.rewritten: Tensor | None = None  # a 16-bit shard that all ranks wrote, if the shard itself is the master
        self._divergence: _Divergence | None = None
        self._seen: Tensor | None = None  # fingerprints of this rank's weights at the last look; None if not watched
        self._versions: int | None = None  # the sum of the version counters when a forward got the weights

    @property
    def watching(self) -> bool:
        return self._seen is not None

    @property
    def diverged(self) -> bool:
        """Whether this rank's stage-3 weights are not what a gather would give."""
        return self._divergence is not None

    @property
    def shard(self) -> Tensor:
        """This rank's part of what a gather gives."""
        return self._weights.shard if self.rewritten is None else self.rewritten

    @property
    def own_weights(self) -> Tensor:
        """The whole bucket as this rank has written it."""
        if self._divergence is not None and self._divergence.released is not None:
            return self._divergence.released
        return self._weights.gathered

    # While a stage-3 bucket is gathered

    def fill(self, own: Tensor) -> None:
        """Copies this rank's shard into a flat bucket that it is going to use."""
        if self.shard.dtype == own.dtype:
            own.copy_(self.shard)
        else:  # Backward seldom exposes the weights, so there the fingerprints would be wasted.
            self.rounded = zero_kernels.round_(own, self.shard, fingerprint=not torch_autograd.in_backward())

    def after_gather(self) -> None:
        self._versions = None
        if self._seen is not None:
            self._seen = self._fingerprints()

    def before_forward(self) -> None:
        if self._versions is None:
            self._versions = self._bucket.sum_of_versions()

    def watch(self) -> None:
        """Goes before the weights are given to code outside a forward."""
        if self._seen is None:
            self.keep()
        if self._seen is None:
            self._seen = self._fingerprints()

    def commit(self) -> None:
        """If this rank has written, finds out whether all ranks wrote the same. One rank alone may call it."""
        if self._seen is not None or self._versions is not None:
            self._look()
            if self._divergence is not None and not self._divergence.compared:
                self._coordinator.request(Phase.WRITE, self.compare)

    def keep(self) -> None:
        """Makes sure that no write is lost if the weights are freed now. It does not communicate."""
        self._look()
        if self._seen is None and self._weights.exposed:
            self._take_own_shard()

    def before_release(self) -> None:
        self._versions = self.fetched = None
        if not self._weights.has_master:  # They were of the gathered weights. An offloaded bucket's are of its shard.
            self.rounded = None
        if self._divergence is None:
            self._seen = None
        else:
            self._divergence.released = self.own_weights.cpu()

    def restore(self) -> Tensor:
        """The weights of a diverged bucket, back on its device."""
        assert self._divergence is not None
        weights = self.own_weights.to(self._weights.device)
        self._divergence.released = None
        return weights

    def compare(self) -> None:
        """A request. If every rank has written the same, each needs to keep only its own shard."""
        self._look()
        if self._divergence is not None:
            self._divergence.compared = True
        mine = None if self._seen is None else zero_kernels.fingerprints(self._seen).tolist()
        by_rank = self._comm.exchange(mine)
        if mine is not None and all(theirs == mine for theirs in by_rank):
            if self.shard.dtype != self._weights.dtype:
                self.rewritten = torch.empty_like(self.shard, dtype=self._weights.dtype)
            self._take_own_shard()
            self._end_divergence()

    # When the master is needed

    def note_rounded(self) -> None:
        """The shard has just been rounded from the master."""
        self.rounded = zero_kernels.fingerprints(self.shard)

    def settle(self) -> None:
        """Each rank takes its own stage-3 weights into its shard, so the owner wins. All ranks call it."""
        if self._divergence is not None or self._weights.exposed:
            self._take_own_shard()
            self._end_divergence()
            self.after_gather()
        if self.rewritten is not None:
            zero_kernels.absorb_(self._weights.shard, self.rewritten)
            self.rewritten = self.rounded = None

    def exact_local(self, layout: ParamLayout, weight: Tensor) -> Tensor:
        """One parameter's local shard at master precision, given that of its weight."""
        master = self._weights.exact_shard[layout.in_shard]
        if self.loaded and layout in self.loaded:
            return judged(master, self.loaded[layout], weight.to(self._weights.dtype))
        return weight if master.is_set_to(weight) else reconciled(disk.in_memory(master), disk.in_memory(weight))

    def before_load(self, layout: ParamLayout, whole: Tensor) -> None:
        """Keeps the full precision of a value that is about to be copied into a parameter."""
        master = self._weights.exact_shard
        if master.dtype == self._weights.dtype:
            return
        self.loaded.pop(layout, None)
        if isinstance(whole, OnDisk):  # Every rank loads a checkpoint, and nobody undoes that.
            master[layout.in_shard] = layout.local_part(whole)
            self.rounded = None
        elif whole.itemsize > self._weights.dtype.itemsize:
            self.loaded[layout] = layout.local_part(whole).to("cpu", master.dtype, copy=True)

    def load_shard(self, layout: ParamLayout, whole: OnDisk) -> None:
        """Sets one stage-3 parameter's local shard from a checkpoint, as every rank is doing."""
        values = layout.local_part(whole)
        self._weights.shard[layout.in_shard] = values
        if self.rewritten is not None:
            self.rewritten[layout.in_shard] = values
        if self._divergence is not None:
            self._divergence.shared = None

    def _look(self) -> None:
        """Notices a write since the last look."""
        if not self._weights.is_gathered:
            return
        if self._seen is None and (self._versions is None or self._versions == self._bucket.sum_of_versions()):
            return
        self._bucket.wait()
        if self._seen is None:  # The versions have told. To take in an assignment asks to watch, so that comes first.
            self._seen, self._divergence = self._fingerprints(), _Divergence(shared=None)
        self._bucket.take_in_assignments()
        before, self._seen = self._seen, self._fingerprints()
        if before.equal(self._seen):
            return
        shared = before if self._divergence is None else self._divergence.shared
        is_undone = shared is not None and shared.equal(self._seen)
        self._divergence = None if is_undone else _Divergence(shared)

    def _end_divergence(self) -> None:
        self._divergence = None
        if not self._weights.is_gathered:
            self._seen = None

    def _take_own_shard(self) -> None:
        self._bucket.wait()
        own, shard = self.own_weights[self._weights.layout.own], self.shard
        if self.fetched is not None:  # To compare on the device is quicker than to copy to CPU memory.
            if not self.fetched.view(torch.int64).equal(own.view(torch.int64)):
                shard.copy_(self.fetched.copy_(own))
        elif shard.dtype == own.dtype:
            shard.copy_(own)
        else:
            zero_kernels.absorb_(shard, own.to(shard.device), self.rounded)

    def _fingerprints(self) -> Tensor:
        return zero_kernels.fingerprints(self.own_weights)


def unwritten(trackers: list[WriteTracker]) -> list[bool]:
    """For each, whether its shard is known still to be the rounded master. It waits for the device only once."""
    known = [tracker for tracker in trackers if tracker.rounded is not None]
    same = [zero_kernels.fingerprints(tracker.shard).eq(tracker.rounded).all() for tracker in known]  # type: ignore[arg-type]
    verdicts = dict(zip(known, torch.stack(same).tolist())) if known else {}
    return [verdicts.get(tracker, False) for tracker in trackers]
