"""Spares an offloaded update the copy of new state back to CPU memory, which is what it would wait for longest.

The device computes the new weights from its copy of the state, and drops that. The CPU makes the same update to the
originals after `step()` has returned, while the next forward leaves it idle. The two kernels agree bit for bit.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch

import zero_kernels
from zero_kernels import AdamSegment

from .._params.bucket import Bucket
from .._storage import deferred, layout

_FIRST_SHARE = 0.25  # of the elements, until a step has shown how many the CPU gets through in time
_GROWTH = 1.25
_THREADS_SHARE = 0.75  # The rest are for the program, which is launching the forward.


class LateUpdate:
    """One for each device."""

    def __init__(self) -> None:
        self._segments: dict[Bucket, list[AdamSegment]] = {}
        self._tasks: list[deferred.Task] = []
        self._limit: float | None = None  # how many elements this step may leave to the CPU
        self._taken = 0

    @property
    def has_room(self) -> bool:
        return self._limit is not None and self._taken < self._limit

    def begin_step(self, numel: int) -> None:
        """It takes on less if the program has had to wait for the last step's share, and otherwise more."""
        deferred.wait_for_all()
        if self._limit is None:
            self._limit = numel * _FIRST_SHARE
        elif any(task.was_late for task in self._tasks):
            self._limit = self._taken / 2
        else:
            self._limit = max(self._limit, self._taken * _GROWTH, layout.BATCH)
        self._tasks, self._taken = [], 0
        self._segments.clear()  # of a step that was interrupted, after which a checkpoint may have been loaded

    def add(self, bucket: Bucket, segments: list[AdamSegment]) -> None:
        """The device has updated these weights, which the program had not written to. The rest is in CPU memory."""
        self._segments.setdefault(bucket, []).extend(each._replace(weight=each.master) for each in segments)
        self._taken += sum(len(each.master) for each in segments)

    def start(self) -> None:
        """Once the device has read the state. The last buckets come first, since backward needs them first."""
        threads = max(int(torch.get_num_threads() * _THREADS_SHARE), 1)
        executor = ThreadPoolExecutor(1, "plain_zero_late_update")
        while self._segments:
            _, segments = self._segments.popitem()
            tensors = [
                tensor for each in segments for tensor in (each.master, each.grad, each.exp_avg, each.exp_avg_sq)
            ]
            update = functools.partial(zero_kernels.adam_, segments, threads)
            self._tasks.append(deferred.Task(executor, update, tensors))
        executor.shutdown(wait=False)
