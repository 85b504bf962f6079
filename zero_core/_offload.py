"""The traffic of offloaded buckets: gradients leave during backward, and the CPU and the device share the update.

    device lanes   state in ─► kernel ─► state out        several at a time, so PCIe is busy both ways
    CPU            kernel ─► weights in                   weights that were written to go out first

The device takes batches from the front, for which `_stock` has fetched state, and the CPU from the back, whose
gradients reached it first. The two kernels agree bit for bit, so where they meet never shows in a result.
"""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

import zero_kernels
from zero_kernels import AdamSegment

from ._buckets import Bucket
from ._host import Reusable
from ._layout import length, split_by_size
from ._pieces import Piece
from ._stock import Stock
from ._streams import Link, Mark

_BATCH = 2**24  # elements; a lane holds 14 to 20 bytes for each on the device
_LANES = 3
LANE_BYTES = 16 * _BATCH * _LANES
_LANDINGS = 5  # buckets of gradients on their way out, which is how far the host may run ahead in backward
_AHEAD = 3  # batches that wait for the CPU
_BUFFERS = 7  # for their weights, which stay until the link has taken them
_TENSORS = ("master", "weight", "grad", "exp_avg", "exp_avg_sq")

T = TypeVar("T")


@dataclass
class _Job:
    """The update of one bucket."""

    bucket: Bucket
    untouched: bool  # the weights are known to be the rounded masters, so the CPU need not see them
    left: int = 0  # batches
    marks: list[Mark] = field(default_factory=list)  # where its new weights arrive
    on_device: list[tuple[Tensor, slice]] = field(default_factory=list)


class _Batch(NamedTuple):
    job: _Job
    spans: list[tuple[AdamSegment, slice]]

    def segments(self) -> list[AdamSegment]:
        parts = []
        for segment, span in self.spans:
            cut = {name: getattr(segment, name)[span] for name in _TENSORS}
            if segment.weight is segment.master:
                cut["weight"] = cut["master"]
            parts.append(segment._replace(**cut))
        return parts


class _Claimed(NamedTuple):
    """A batch for the CPU, whose segments have host memory in place of `weights`."""

    job: _Job
    segments: list[AdamSegment]
    weights: list[Tensor]
    ready: Mark
    buffer: int


class Offload:
    """One for each device of a runtime."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.inward, self.outward = Link(device), Link(device)
        self.stock = Stock(device)
        self.lanes = [Link(device) for _ in range(_LANES)]
        kernels = zero_kernels.backend(device), zero_kernels.backend(torch.device("cpu"))
        self.device_helps = kernels == ("triton", "native")  # only these two agree bit for bit
        self._landing_lanes = itertools.cycle(self.lanes[:2])
        self._leaving: deque[Mark] = deque()
        self._buffers = [Reusable() for _ in range(_BUFFERS)]
        self._returned: list[Mark | None] = [None] * len(self._buffers)  # when each buffer has been read
        self._turns = itertools.cycle(range(len(self._buffers)))

    def land(self, bucket: Bucket, mean: Tensor, pieces: list[Piece], first_dtype: torch.dtype) -> None:
        """Adds a reduced shard to its pieces in host memory. The sums and the norms are taken on the device."""
        lane = next(self._landing_lanes)
        while len(self._leaving) >= _LANDINGS:  # or they would pile up whenever PCIe is slower than backward
            self._leaving.popleft().synchronize()
        all_first = all(piece.local is None for piece in pieces)
        mean = mean.to(first_dtype) if all_first else mean
        stays = self.stock.before_landing(bucket, mean.nbytes * all_first)
        with lane.after(Mark(self.device), bucket.landed):
            lane.keep(mean)
            parts = []
            for piece, part in zip(pieces, bucket.pieces_of(mean)):
                if piece.local is None:
                    parts.append(part.to(first_dtype))
                    continue
                total = lane.fetch(piece.local).to(piece.dtype)
                if piece.factor is not None:
                    total.mul_(lane.keep(piece.factor))
                parts.append(total.add_(part))
            norms, measured = zero_kernels.norms(parts, [None] * len(parts)).split(1), Mark(self.device)
            for slot, piece, part, norm in zip(bucket.slots, pieces, parts, norms):
                piece.local = piece.factor = None
                piece.local = bucket.gradient_memory[slot].take(len(part), part.dtype, self.device)
                piece.local_norm = norm, measured
                for span in _spans(part):  # reading the clip factor has to wait for the copy that is under way
                    lane.copy(piece.local[span], part[span])
                for span in _spans(part) if stays else ():
                    self.stock.keep_gradient(bucket, piece.local, span, part[span], measured)
        bucket.landed = lane.last
        self._leaving.append(lane.last)
        for piece in pieces:
            piece.landed = lane.last

    def update(self, updates: dict[Bucket, list[AdamSegment]]) -> Iterator[Bucket]:
        """Yields the buckets in an order that all ranks share, each once the current stream can use its new weights."""
        untouched = _untouched([bucket for bucket in updates if bucket.rounded is not None and not bucket.streamed])
        jobs = [_Job(bucket, bucket in untouched) for bucket in updates]
        for bucket in updates:
            bucket.rounded = None
        self.stock.drop_stale()
        batches = deque(batch for job in jobs for batch in _batches(job, updates[job.bucket]))
        start, lanes = Mark(self.device), self.lanes if self.device_helps else []
        on_device = {segment.factor for segments in updates.values() for segment in segments}
        factors = {factor: factor.cpu() for factor in on_device if factor is not None}
        # A thread of its own keeps the CPU kernel going while this one feeds the device.
        cpu = ThreadPoolExecutor(1, "plain_zero_update", self._start_thread, (torch.get_num_threads(),))
        claimed: deque[tuple[Callable[[], None], _Claimed]] = deque()
        try:
            for job in from_both_ends(jobs):
                while job.left:
                    lanes = lanes if self._feed(lanes, batches, start) else []
                    while batches and len(claimed) < _AHEAD:
                        claim = self._claim(batches.pop(), start, factors)
                        claimed.append((_soon(cpu, functools.partial(self._run_on_cpu, claim)), claim))
                    if claimed:
                        self._send_weights(*claimed.popleft())
                for mark in job.marks:
                    mark.wait()
                bucket = job.bucket
                if len(updates[bucket]) == len(bucket.slots) and not bucket.streamed and self.device_helps:
                    bucket.rounded = zero_kernels.fingerprints(bucket.shard)
                yield bucket
        finally:  # between steps anyone may read the state
            cpu.shutdown()
            for link in (*self.lanes, self.stock.link):
                link.last.synchronize()
            self.stock.clear(reopen=False)
            for job in jobs:
                self.stock.note_update(job.bucket, job.on_device)

    def _feed(self, lanes: list[Link], batches: deque[_Batch], start: Mark) -> bool:
        """Gives each idle lane a batch. False if the device has no room."""
        for lane in lanes:
            if batches and lane.last.reached():
                if not self._run_on_device(lane, batches[0], start):
                    return False
                batches.popleft()
        return True

    def _run_on_device(self, lane: Link, batch: _Batch, start: Mark) -> bool:
        """False, with nothing changed, if the device has no room."""
        job, bucket, segments = batch.job, batch.job.bucket, batch.segments()
        away = [name for name in _TENSORS if name != "weight" or (bucket.streamed and bucket.master is not None)]

        def fetched(whole: AdamSegment, span: slice, name: str) -> Tensor:
            if (copy := self.stock.take(bucket, getattr(whole, name), span, lane)) is not None:
                return copy
            if name == "grad" and bucket.landed is not None:
                bucket.landed.wait()
            return lane.fetch(getattr(whole, name)[span])

        with lane.after(start):
            try:
                copies: list[dict] = [{name: fetched(*span, name) for name in away} for span in batch.spans]
            except torch.OutOfMemoryError:
                return False
            staged = [segment._replace(**copy) for segment, copy in zip(segments, copies)]
            zero_kernels.adam_([s._replace(weight=s.master) for s in staged] if bucket.master is None else staged)
            for home, new in zip(segments, staged):
                for name in away:
                    if name != "grad":
                        lane.copy(getattr(home, name), getattr(new, name))
        job.left -= 1
        job.marks.append(lane.last)
        state = ("exp_avg", "exp_avg_sq") + ("master",) * (bucket.master is not None)  # a shard has too many writers
        job.on_device += [(getattr(segment, name), span) for segment, span in batch.spans for name in state]
        return True

    def _claim(self, batch: _Batch, start: Mark, factors: dict) -> _Claimed:
        job, bucket, turn = batch.job, batch.job.bucket, next(self._turns)
        segments = [segment._replace(factor=factors.get(segment.factor)) for segment in batch.segments()]
        weights = [] if bucket.streamed else [segment.weight for segment in segments]
        with self.outward.after(start, self._returned[turn], bucket.landed):
            if weights:
                sizes = [len(weight) for weight in weights]
                copies = self._buffers[turn].take(sum(sizes), bucket.dtype, self.device).split(sizes)
                segments = [s._replace(weight=copy, blank=job.untouched) for s, copy in zip(segments, copies)]
                for copy, weight in () if job.untouched else zip(copies, weights):
                    self.outward.copy(copy, weight)
        return _Claimed(job, segments, weights, self.outward.last, turn)

    def _start_thread(self, threads: int) -> None:
        torch.set_num_threads(threads)
        if self.device.type == "cuda":  # or waiting for an event could start a context on GPU 0
            torch.cuda.set_device(self.device)

    def _run_on_cpu(self, claimed: _Claimed) -> None:
        claimed.ready.synchronize()
        zero_kernels.adam_(claimed.segments)

    def _send_weights(self, finish_update: Callable[[], None], claimed: _Claimed) -> None:
        finish_update()
        with self.inward.after():
            for weight, segment in zip(claimed.weights, claimed.segments):
                self.inward.copy(weight, segment.weight)
        self._returned[claimed.buffer] = self.inward.last
        claimed.job.left -= 1
        claimed.job.marks.append(self.inward.last)


def from_both_ends(items: list[T]) -> list[T]:
    """The first, the last, the second, and so on: the order in which the device and the CPU finish their buckets."""
    return [items[-1 - turn // 2] if turn % 2 else items[turn // 2] for turn in range(len(items))]


def _untouched(buckets: list[Bucket]) -> set[Bucket]:
    """Those whose fingerprints still hold. All at once, since a later answer would queue behind the lanes' copies."""
    same = [zero_kernels.fingerprints(bucket.shard).eq(bucket.rounded).all() for bucket in buckets]  # type: ignore[arg-type]
    return set(itertools.compress(buckets, torch.stack(same).tolist() if same else ()))


def _soon(executor: ThreadPoolExecutor, work: Callable[[], None]) -> Callable[[], None]:
    """Calling the result finishes `work`."""
    try:
        return executor.submit(work).result
    except RuntimeError:  # executors take no work once the main thread has returned
        return work


def _spans(tensor: Tensor) -> list[slice]:
    return [slice(start, min(start + _BATCH, len(tensor))) for start in range(0, len(tensor), _BATCH)]


def _batches(job: _Job, segments: list[AdamSegment]) -> list[_Batch]:
    runs = split_by_size((((s, span), length(span)) for s in segments for span in _spans(s.master)), _BATCH)
    job.left = len(runs)
    return [_Batch(job, run) for run in runs]
