"""The Adam update of offloaded buckets, which the CPU and the device share.

    device   state in ─► kernel ─► state out        several batches at a time, so that PCIe is busy both ways
    device   state in ─► kernel                     `LateUpdate` then brings the state in CPU memory up to date
    CPU      kernel ─► weights in                   weights that the program has written to go out first

The first row takes batches from the front, for which `StatePrefetcher` has fetched state. That leaves the way in to the
second, which starts where those end. The CPU takes them from the back, whose gradients reached it first. The two
kernels agree bit for bit, so no result shows where they met.

With an `offload_path` the CPU takes all batches, since a disk is slower than either kernel. Several threads then each
read, update and write a batch, piece by piece, so that the disk always has work.
"""

import functools
import itertools
from collections import OrderedDict, deque
from collections.abc import Generator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

import zero_kernels
from zero_kernels import AdamSegment

from .._base.executors import submit
from .._grads.grad_offload import GradOffload
from .._params import writes
from .._params.bucket import Bucket
from .._storage import device_memory, disk, layout
from .._storage.pinned import ReusableBlock
from .._storage.streams import CopyStream, CopyStreams, Event
from .late_update import LateUpdate
from .state_prefetcher import StatePrefetcher

_AHEAD = 3  # batches that wait for the CPU
_POLL = 0.002  # seconds between two looks at whether the device needs work
_DISK_THREADS = 4
_BUFFERS = 16  # for their weights, which stay until the copy to the device, behind the readers' copies, has read them
_DISK_BUFFERS = 7
_TENSORS = ("master", "weight", "grad", "exp_avg", "exp_avg_sq")

T = TypeVar("T")


@dataclass
class _Job:
    """The update of one bucket."""

    bucket: Bucket
    unwritten: bool  # The weights are known to be the rounded masters, so the CPU need not see them.
    gradients_arrived: Event | None
    batches_left: int = 0
    weights_ready: list[Event] = field(default_factory=list)
    device_took_any: bool = False
    written_back: list[tuple[Tensor, slice]] = field(default_factory=list)  # by the device


@dataclass(eq=False)
class _Batch:
    job: _Job
    spans: list[tuple[AdamSegment, slice]]

    def segments(self, factors: dict | None = None) -> list[AdamSegment]:
        """`factors` has a copy on the CPU for each."""
        parts = []
        for segment, span in self.spans:
            cut = {name: getattr(segment, name)[span] for name in _TENSORS}
            if segment.weight is segment.master:
                cut["weight"] = cut["master"]
            if factors is not None:
                cut["factor"] = factors.get(segment.factor)
            parts.append(segment._replace(**cut))
        return parts


@dataclass
class _Buffer:
    """Pinned memory for the weights of one of the CPU's batches."""

    block: ReusableBlock = field(default_factory=ReusableBlock)
    read: Event | None = None


class _CpuBatch(NamedTuple):
    job: _Job
    segments: list[AdamSegment]  # with the buffer in place of the device's weights
    device_weights: list[Tensor]
    ready: Event
    buffer: _Buffer


class OffloadedUpdate:
    """One for each device."""

    def __init__(
        self, device: torch.device, streams: CopyStreams, gradients: GradOffload, prefetcher: StatePrefetcher
    ) -> None:
        self._device = device
        self._streams = streams
        self._gradients = gradients
        self._prefetcher = prefetcher
        kernels = zero_kernels.backend(device), zero_kernels.backend(torch.device("cpu"))
        self._device_helps = kernels == ("triton", "native")  # Only these two agree bit for bit.
        self._buffers = [_Buffer() for _ in range(_BUFFERS)]
        self._late = LateUpdate()

    def run(self, segments: dict[Bucket, list[AdamSegment]]) -> Generator[Bucket, None, None]:
        """Yields the buckets `from_both_ends`, each once the current stream can use its new weights."""
        self._late.begin_step(sum(len(segment.master) for each in segments.values() for segment in each))
        jobs = self._jobs(list(segments))
        self._prefetcher.drop_stale()
        on_disk = any(job.bucket.store.folder for job in jobs)
        size = layout.BATCH // 4 if on_disk else layout.BATCH  # There memory is short, and each buffer holds a batch.
        batches = OrderedDict.fromkeys(batch for job in jobs for batch in _batches(job, segments[job.bucket], size))
        buffers = itertools.cycle(self._buffers[: _DISK_BUFFERS if on_disk else None])
        start = Event(self._device)
        device_helps = self._device_helps and not on_disk
        for_readers = deque(filter(self._can_be_late, batches) if device_helps else ())
        threads, ahead = (_DISK_THREADS, _DISK_THREADS + 1) if on_disk else (1, _AHEAD)
        factors = {segment.factor for each in segments.values() for segment in each}
        cpu_factors = {factor: factor.cpu() for factor in factors if factor is not None}
        # A thread of its own keeps the CPU kernel going while this one feeds the device.
        cpu = ThreadPoolExecutor(threads, "plain_zero_update", self._start_thread, (torch.get_num_threads(),))
        on_cpu: deque[tuple[Future, _CpuBatch]] = deque()
        try:
            for job in from_both_ends(jobs):
                while job.batches_left:
                    device_helps = device_helps and self._feed_pipelines(batches, start)
                    if device_helps:
                        self._feed_readers(for_readers, batches, start, cpu_factors)
                    while batches and len(on_cpu) < ahead:
                        batch = self._prepare_for_cpu(batches.popitem()[0], next(buffers), start, cpu_factors)
                        on_cpu.append((submit(cpu, functools.partial(self._run_on_cpu, batch)), batch))
                    if on_cpu and futures.wait([on_cpu[0][0]], _POLL if device_helps else None).done:
                        future, batch = on_cpu.popleft()
                        future.result()
                        self._send_weights(batch)
                self._finish(job, updates_all=len(segments[job.bucket]) == len(job.bucket.members))
                yield job.bucket
        finally:  # Between steps anyone may read the state.
            cpu.shutdown()
            for stream in (*self._streams.pipelines, *self._streams.readers, self._prefetcher.stream):
                stream.last.synchronize()
            self._late.start()
            self._prefetcher.clear()
            for job in jobs:
                self._prefetcher.note_update(job.bucket, job.written_back, job.device_took_any)

    def _jobs(self, buckets: list[Bucket]) -> list[_Job]:
        # This asks about all buckets at once, since a later answer would queue behind the pipelines' copies.
        unwritten = writes.unwritten([bucket.writes for bucket in buckets])
        for bucket in buckets:
            bucket.writes.rounded = None
        return [_Job(bucket, known, self._gradients.arrived(bucket)) for bucket, known in zip(buckets, unwritten)]

    def _finish(self, job: _Job, updates_all: bool) -> None:
        for event in job.weights_ready:
            event.wait()
        if updates_all and self._device_helps and not job.bucket.kind.streamed:
            job.bucket.writes.note_rounded()

    # The device's part

    def _feed_pipelines(self, batches: OrderedDict[_Batch, None], start: Event) -> bool:
        """Gives each idle one a batch. False if the device has no room."""
        for stream in self._streams.pipelines:
            if batches and stream.last.reached():
                if not self._run_on_device(stream, next(iter(batches)), start, writes_back=True):
                    return False
                batches.popitem(last=False)
        return True

    def _can_be_late(self, batch: _Batch) -> bool:
        """The CPU will not see the weights, so those must be nothing but the rounded masters."""
        segment, span = batch.spans[0]
        return batch.job.unwritten and not self._prefetcher.has(batch.job.bucket, segment.exp_avg, span)

    def _feed_readers(
        self, candidates: deque[_Batch], batches: OrderedDict[_Batch, None], start: Event, cpu_factors: dict
    ) -> None:
        for stream in self._streams.readers:
            while candidates and candidates[0] not in batches:
                candidates.popleft()
            if candidates and self._late.has_room and stream.last.reached():
                batch = candidates.popleft()
                if self._run_on_device(stream, batch, start, writes_back=False):
                    self._late.add(batch.job.bucket, batch.segments(cpu_factors))
                    del batches[batch]
                else:
                    candidates.clear()

    def _run_on_device(self, stream: CopyStream, batch: _Batch, start: Event, writes_back: bool) -> bool:
        """False, with nothing changed, if the device has no room."""
        job, bucket, segments = batch.job, batch.job.bucket, batch.segments()
        has_master = bucket.weights.has_master
        on_cpu = [name for name in _TENSORS if name != "weight" or (bucket.kind.streamed and has_master)]

        def fetched(whole: AdamSegment, span: slice, name: str) -> Tensor:
            if (copy := self._prefetcher.take(bucket, getattr(whole, name), span, stream)) is not None:
                return copy
            if name == "grad" and job.gradients_arrived is not None:
                job.gradients_arrived.wait()
            return stream.fetch(getattr(whole, name)[span])

        with stream.after(start):
            try:
                copies: list[dict] = [{name: fetched(*span, name) for name in on_cpu} for span in batch.spans]
            except torch.OutOfMemoryError:
                device_memory.note_harmless_failure(self._device)
                return False
            on_device = [segment._replace(**copy) for segment, copy in zip(segments, copies)]
            zero_kernels.adam_(on_device if has_master else [each._replace(weight=each.master) for each in on_device])
            for original, updated in zip(segments, on_device) if writes_back else ():
                for name in on_cpu:
                    if name != "grad":
                        stream.copy(getattr(original, name), getattr(updated, name))
        job.batches_left -= 1
        job.weights_ready.append(stream.last)
        job.device_took_any = True
        if writes_back:
            # A master that is the shard itself has too many writers to be fetched ahead.
            names = ("exp_avg", "exp_avg_sq", "master") if has_master else ("exp_avg", "exp_avg_sq")
            job.written_back += [(getattr(segment, name), span) for segment, span in batch.spans for name in names]
        return True

    # The CPU's part

    def _prepare_for_cpu(self, batch: _Batch, buffer: _Buffer, start: Event, cpu_factors: dict) -> _CpuBatch:
        job, kind, stream = batch.job, batch.job.bucket.kind, self._streams.to_cpu
        segments = batch.segments(cpu_factors)
        weights = [] if kind.streamed else [segment.weight for segment in segments]
        with stream.after(start, buffer.read, job.gradients_arrived):
            if weights:
                sizes = [len(weight) for weight in weights]
                copies = buffer.block.take(sum(sizes), kind.dtype, self._device).split(sizes)
                segments = [each._replace(weight=copy, blank=job.unwritten) for each, copy in zip(segments, copies)]
                if not job.unwritten:
                    for copy, weight in zip(copies, weights):
                        stream.copy(copy, weight)
        return _CpuBatch(job, segments, weights, stream.last, buffer)

    def _start_thread(self, threads: int) -> None:
        torch.set_num_threads(threads)
        if self._device.type == "cuda":  # Otherwise a wait for an event could start a context on GPU 0.
            torch.cuda.set_device(self._device)

    def _run_on_cpu(self, batch: _CpuBatch) -> None:
        batch.ready.synchronize()
        in_memory = []
        for segment in batch.segments:
            if any(disk.holds(getattr(segment, name)) for name in _TENSORS):
                self._run_on_disk(segment)
            else:
                in_memory.append(segment)
        zero_kernels.adam_(in_memory)

    def _run_on_disk(self, segment: AdamSegment) -> None:
        names = [name for name in _TENSORS if name != "weight" or segment.weight is not segment.master]

        def update(*pieces: Tensor) -> None:
            tensors: dict = dict(zip(names, pieces))
            tensors.setdefault("weight", tensors["master"])
            zero_kernels.adam_([segment._replace(**tensors)])

        is_written = [name != "grad" for name in names]
        disk.update_([getattr(segment, name) for name in names], is_written, self._device, update)

    def _send_weights(self, batch: _CpuBatch) -> None:
        stream = self._streams.to_device
        with stream.after():
            for weight, segment in zip(batch.device_weights, batch.segments):
                stream.copy(weight, segment.weight)
        batch.buffer.read = stream.last
        batch.job.batches_left -= 1
        batch.job.weights_ready.append(stream.last)


def from_both_ends(items: list[T]) -> list[T]:
    """The first, the last, the second, and so on: the order in which the device and the CPU finish their buckets."""
    return [items[-1 - turn // 2] if turn % 2 else items[turn // 2] for turn in range(len(items))]


def _batches(job: _Job, segments: list[AdamSegment], size: int) -> list[_Batch]:
    spans = [(segment, span) for segment in segments for span in layout.batches(len(segment.master), size)]
    runs = layout.split_by_size((((segment, span), layout.length(span)) for segment, span in spans), size)
    job.batches_left = len(runs)
    return [_Batch(job, run) for run in runs]
