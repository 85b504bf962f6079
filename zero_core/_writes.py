"""What the program writes to weights between two steps.

`.data` bumps no version counter, so only comparing values finds every write. A write is judged when the master is next
needed (step, save, detach), not when it happens. Where the 16-bit weight then equals the rounded master, the master
stands, so that a swap and its undoing cost nothing.

Resident weights wait for that moment where they are. Those of a stage-3 unit are freed, so `WriteTracker` keeps what
was written to them:

    all ranks wrote the same     each keeps its own piece, beside the master if that is wider
    this rank wrote alone        it keeps the whole bucket, in CPU memory while released, and reads that back
    through `.data` in forward   each rank keeps its own piece at once, since asking would make the CPU wait for the GPU
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

import zero_kernels

from . import _torch
from ._coordinator import Phase

if TYPE_CHECKING:
    from ._buckets import Bucket


def reconciled(master: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The master, except where the weight is not its rounding: there the user has written to the weight."""
    if master is weight:
        return master
    weight = weight.to(master.device)
    return torch.where(master.to(dtype or weight.dtype) == weight, master, weight)


def judged(master: Tensor, loaded: Tensor | None, weight: Tensor) -> Tensor:
    """Like `reconciled`, with the full-precision values that `load_state_dict` has put into the weight since."""
    if loaded is None:
        return reconciled(master, weight)
    loaded, weight = loaded.to(master.device), weight.to(master.device)
    still_loaded = loaded.to(weight.dtype) == weight
    if not still_loaded.all() and master.to(weight.dtype).equal(weight):  # the old weights were put back
        return master
    return torch.where(still_loaded, loaded, reconciled(master, weight))


class WriteTracker:
    """For one bucket of a stage-3 unit. Call its methods inside `_torch.internal()`."""

    def __init__(self, bucket: "Bucket") -> None:
        self.bucket = bucket
        self.id = bucket.runtime.coordinator.register(self)
        self.diverged = False  # this rank's weights are not what a gather would give
        self.released: Tensor | None = None  # those weights, while the bucket is released
        self.rewritten: Tensor | None = None  # a 16-bit shard that all ranks wrote, if the shard itself is the master
        self._seen: Tensor | None = None  # fingerprints of this rank's weights at the last look; None if not watched
        self._shared: Tensor | None = None  # those of the weights that the other ranks have, while diverged
        self._asked = False  # whether the ranks have compared the weights of `_seen`
        self._versions: int | None = None  # the sum of the version counters when a forward got the weights

    @property
    def watching(self) -> bool:
        return self._seen is not None

    @property
    def shard(self) -> Tensor:
        """This rank's part of what a gather gives."""
        return self.bucket.shard if self.rewritten is None else self.rewritten

    @property
    def own_weights(self) -> Tensor:
        """The whole bucket as this rank has written it."""
        weights = self.bucket.flat if self.released is None else self.released
        assert weights is not None
        return weights

    # While the bucket is gathered

    def before_forward(self) -> None:
        if self._versions is None:
            self._versions = self._sum_of_versions()

    def watch(self) -> None:
        """Goes before the weights are given to code outside their module's forward."""
        if self._seen is None:
            self.keep()
        if self._seen is None:
            self._seen = self._fingerprints()

    def refilled(self) -> None:
        """A gather has overwritten the weights."""
        self._versions = None
        if self._seen is not None:
            self._seen = self._fingerprints()

    def commit(self) -> None:
        """Finds out whether all ranks wrote the same, if this one has written. One rank alone may call it."""
        if self._seen is not None or self._versions is not None:
            self._look()
            if self.diverged and not self._asked:
                self.bucket.runtime.coordinator.call(Phase.WRITE, self, "compare")

    def keep(self) -> None:
        """Makes sure that no write is lost if the weights are freed now. It does not communicate."""
        self._look()
        if self._seen is None and self.bucket.exposed:
            self._take_own_part(self.own_weights)

    def release(self) -> None:
        self._versions = None
        if self.diverged:
            self.released = self.own_weights.cpu()
        else:
            self._seen = None

    def restore(self) -> Tensor:
        """The weights of a diverged bucket, back on its device."""
        weights, self.released = self.own_weights.to(self.bucket.device), None
        return weights

    def compare(self) -> None:
        """A request. If every rank has written the same, each needs to keep only its own piece."""
        self._look()
        self._asked = self.diverged
        mine = None if self._seen is None else zero_kernels.fingerprints(self._seen).tolist()
        if all(theirs == mine for theirs in self.bucket.runtime.wire.exchange(mine)) and mine is not None:
            bucket = self.bucket
            if self.rewritten is None and bucket.shard.dtype != bucket.dtype:
                self.rewritten = torch.empty_like(bucket.shard, dtype=bucket.dtype)
            self._take_own_part(self.own_weights)
            self._rejoin()

    # When the master is needed

    def settle(self) -> None:
        """Each shard's owner takes its own values into the shard. All ranks call it."""
        bucket = self.bucket
        if self.diverged or bucket.exposed:
            self._take_own_part(self.own_weights)
            self._rejoin()
            self.refilled()
        if self.rewritten is not None:
            zero_kernels.absorb_(bucket.shard, self.rewritten)
            self.rewritten = bucket.rounded = None

    def load_piece(self, span: slice, values: Tensor) -> None:
        """Sets a part of the shard from a checkpoint, as every rank is doing."""
        self.bucket.shard[span] = values
        if self.rewritten is not None:
            self.rewritten[span] = values
        self._shared = None

    def _rejoin(self) -> None:
        self.diverged, self.released, self._shared = False, None, None
        if self.bucket.flat is None:
            self._seen = None

    def _look(self) -> None:
        """Notices a write since the last look."""
        bucket = self.bucket
        if bucket.flat is None or (self._seen is None and self._versions in (None, self._sum_of_versions())):
            return
        bucket.wait()
        bucket.take_in_assignments()
        before, self._seen = self._seen, self._fingerprints()
        if before is not None and before.equal(self._seen):
            return
        if not self.diverged:
            self._shared = before
        self.diverged = self._shared is None or not self._shared.equal(self._seen)
        self._asked = False

    def _take_own_part(self, weights: Tensor) -> None:
        bucket = self.bucket
        bucket.wait()
        own = weights[bucket.own]
        if self.rewritten is not None:
            self.rewritten.copy_(own)
        elif bucket.fetched is not None:  # comparing on the device is quicker than copying to CPU memory
            if not bucket.fetched.view(torch.int64).equal(own.view(torch.int64)):
                bucket.shard.copy_(bucket.fetched.copy_(own))
        elif bucket.shard.dtype == bucket.dtype:
            bucket.shard.copy_(own)
        else:
            zero_kernels.absorb_(bucket.shard, own.to(bucket.device), bucket.rounded)

    def _fingerprints(self) -> Tensor:
        return zero_kernels.fingerprints(self.own_weights)

    def _sum_of_versions(self) -> int:
        return sum([_torch.version(slot.param) for slot in self.bucket.slots])
