"""Sends reduced gradients to CPU memory or disk during backward. The device takes their sums and norms on the way."""

import itertools
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

import zero_kernels

from .._params.bucket import Bucket
from .._storage import deferred, disk, layout
from .._storage.pinned import ReusableBlock
from .._storage.streams import CopyStream, Event
from .local_shard import GradShard, Offloaded

_LEAVING = 5  # buckets of gradients on their way out, which is how far the CPU may run ahead of the device in backward


class Prefetcher(Protocol):
    """What this needs of the `StatePrefetcher`, which uses backward's time and memory to prepare the update."""

    def before_gradients_leave(self, bucket: Bucket, nbytes: int) -> bool: ...
    def keep_gradient(self, bucket: Bucket, original: Tensor, span: slice, values: Tensor, filled: Event) -> None: ...


@dataclass
class _Destination:
    blocks: list[ReusableBlock]  # one for each parameter; they outlast zeroing, because pinning is slow
    arrived: Event | None = None  # the end of the last copy into them


class GradOffload:
    """One for each device."""

    def __init__(self, device: torch.device, streams: list[CopyStream], prefetcher: Prefetcher) -> None:
        self._device = device
        self._streams = itertools.cycle(streams)
        self._prefetcher = prefetcher
        self._leaving: deque[Event] = deque()
        self._destinations: weakref.WeakKeyDictionary[Bucket, _Destination] = weakref.WeakKeyDictionary()

    def arrived(self, bucket: Bucket) -> Event | None:
        """When the bucket's gradients will be in CPU memory."""
        return self._destinations[bucket].arrived if bucket in self._destinations else None

    def memory_of(self, bucket: Bucket) -> list[Tensor | None]:
        return [each.block for each in self._destinations[bucket].blocks] if bucket in self._destinations else []

    def forget(self, bucket: Bucket) -> None:
        """Frees the memory that was kept for its next gradients."""
        self._destinations.pop(bucket, None)

    def add(
        self, bucket: Bucket, mean: Tensor, shards: list[GradShard], first_dtype: torch.dtype, factor: Tensor | None
    ) -> None:
        """Adds this rank's part of a reduced bucket, times `factor`, to its local shards."""
        if bucket not in self._destinations:
            self._destinations[bucket] = _Destination([ReusableBlock(bucket.store.zeros) for _ in shards])
        destination, stream = self._destinations[bucket], next(self._streams)
        while len(self._leaving) >= _LEAVING:  # They would pile up whenever PCIe is slower than backward.
            self._leaving.popleft().synchronize()
        for block in destination.blocks:  # The last step's update may still be reading them.
            deferred.wait_for(block.block)
        all_first = all(shard.local is None for shard in shards)
        if all_first:
            mean = mean.to(first_dtype)
        stays_too = self._prefetcher.before_gradients_leave(bucket, mean.nbytes if all_first else 0)

        with stream.after(Event(self._device), destination.arrived):
            parts = bucket.layout.split_shard(stream.keep(mean))
            totals = [_total(shard, part, first_dtype, factor, stream) for shard, part in zip(shards, parts)]
            norms = zero_kernels.norms(totals, [None] * len(totals)).split(1)
            measured = Event(self._device)
            for shard, total, block in zip(shards, totals, destination.blocks):
                shard.factor = factor if shard.local is None else None  # A sum has had it applied.
                shard.local = None  # The block can be used again only once nothing holds it.
                shard.local = block.take(len(total), total.dtype, self._device)
                disk.wait_for(shard.local)  # An earlier gradient may still be on its way there.
                # It goes in batches, because a read of the clip factor has to wait for the copy that is under way.
                for span in layout.batches(len(total)):
                    disk.store_(shard.local[span], total[span], stream)
                    if stays_too:
                        self._prefetcher.keep_gradient(bucket, shard.local, span, total[span], measured)
        bucket.note_freed()
        destination.arrived = stream.last
        self._leaving.append(stream.last)
        for shard, norm in zip(shards, norms):
            shard.offloaded = Offloaded(stream.last, norm, measured)


def _total(
    shard: GradShard, part: Tensor, first_dtype: torch.dtype, factor: Tensor | None, stream: CopyStream
) -> Tensor:
    if shard.local is None:
        return part.to(first_dtype)
    if disk.holds(shard.local):
        total = disk.fetch_(torch.empty_like(shard.local, device=stream.device), shard.local, stream).to(shard.dtype)
    else:
        total = stream.fetch(shard.local).to(shard.dtype)
    if shard.factor is not None:
        total.mul_(stream.keep(shard.factor))
    return total.add_(part) if factor is None else total.addcmul_(part, stream.keep(factor))
