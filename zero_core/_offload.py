"""The traffic of offloaded buckets: gradients leave during backward, and the CPU and the device share the update.

    device lanes   state in ─► kernel ─► state out        several at a time, so PCIe is busy both ways
    CPU            weights out ─► kernel ─► weights in    the weights go out so that writes to them count

Each batch of elements goes to whichever is free. The two kernels agree bit for bit, so that never shows in a result.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import zero_kernels
from zero_kernels import AdamSegment

from ._buckets import Bucket
from ._host import Reusable
from ._layout import split_by_size
from ._pieces import Piece
from ._streams import Link, Mark

_BATCH = 2**24  # elements; a lane holds 14 to 20 bytes for each on the device
_LANES = 3
LANE_BYTES = 16 * _BATCH * _LANES
_AHEAD = 3  # batches that wait for the CPU, with their weights on the way
_TENSORS = ("master", "weight", "grad", "exp_avg", "exp_avg_sq")


class _Claimed(NamedTuple):
    """A batch for the CPU, whose segments have host copies in place of `weights`."""

    segments: list[AdamSegment]
    weights: list[Tensor]
    fetched: Mark
    buffer: int
    marks: list[Mark]  # its bucket's


class Offload:
    """One for each device of a runtime."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.inward, self.outward = Link(device), Link(device)
        self.lanes = [Link(device) for _ in range(_LANES)]
        kernels = zero_kernels.backend(device), zero_kernels.backend(torch.device("cpu"))
        self.device_helps = kernels == ("triton", "native")  # only these two agree bit for bit
        self._landings = itertools.cycle(self.lanes[:2])
        self._buffers = [Reusable() for _ in range(2 * _AHEAD + 1)]
        self._returned: list[Mark | None] = [None] * len(self._buffers)  # when each buffer has been read
        self._turns = itertools.cycle(range(len(self._buffers)))

    def land(self, bucket: Bucket, mean: Tensor, pieces: list[Piece], first_dtype: torch.dtype) -> None:
        """Adds a reduced shard to its pieces in host memory. The sums and the norms are taken on the device."""
        lane = next(self._landings)
        lane.last.synchronize()  # or gradients would pile up on the device whenever PCIe is slower than backward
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
                lane.copy(piece.local, part)
        bucket.landed = lane.last
        for piece in pieces:
            piece.landed = lane.last

    def update(self, updates: Iterable[tuple[Bucket, list[AdamSegment]]]) -> Iterator[Bucket]:
        """Yields the buckets in order, each once the current stream can use its new weights."""
        start, lanes = Mark(self.device), self.lanes if self.device_helps else []
        queue: deque[_Claimed | tuple[Bucket, list[Mark]]] = deque()
        factors: dict[Tensor | None, Tensor | None] = {None: None}  # their copies on the CPU

        def advance() -> Iterator[Bucket]:
            if isinstance(entry := queue.popleft(), _Claimed):
                self._run_on_cpu(entry)
                return
            for mark in entry[1]:
                mark.wait()
            yield entry[0]

        try:
            for bucket, segments in updates:
                marks: list[Mark] = []
                for batch in _batches(segments):
                    while not (lane := next((lane for lane in lanes if lane.last.reached()), None)):
                        if sum(isinstance(entry, _Claimed) for entry in queue) < _AHEAD:
                            break
                        yield from advance()
                    if lane and self._run_on_device(lane, batch, bucket, start):
                        marks.append(lane.last)
                        continue
                    lanes = [] if lane else lanes
                    factors |= {s.factor: s.factor.cpu() for s in batch if s.factor not in factors}  # type: ignore[union-attr]
                    batch = [s._replace(factor=factors[s.factor]) for s in batch]
                    queue.append(self._claim(batch, bucket, start, marks))
                queue.append((bucket, marks))
            while queue:
                yield from advance()
        finally:  # between steps anyone may read the state
            for lane in self.lanes:
                lane.last.synchronize()

    def _run_on_device(self, lane: Link, batch: list[AdamSegment], bucket: Bucket, start: Mark) -> bool:
        """False, with nothing changed, if the device has no room."""
        away = [name for name in _TENSORS if name != "weight" or (bucket.streamed and bucket.master is not None)]
        with lane.after(start):
            try:
                staged = [s._replace(**{name: lane.fetch(getattr(s, name)) for name in away}) for s in batch]  # type: ignore[arg-type]
            except torch.OutOfMemoryError:
                return False
            zero_kernels.adam_([s._replace(weight=s.master) for s in staged] if bucket.master is None else staged)
            for home, new in zip(batch, staged):
                for name in away:
                    if name != "grad":
                        lane.copy(getattr(home, name), getattr(new, name))
        return True

    def _claim(self, batch: list[AdamSegment], bucket: Bucket, start: Mark, marks: list[Mark]) -> _Claimed:
        turn, weights = next(self._turns), [] if bucket.streamed else [s.weight for s in batch]
        with self.outward.after(start, self._returned[turn]):
            if weights:
                sizes = [len(weight) for weight in weights]
                copies = self._buffers[turn].take(sum(sizes), bucket.dtype, self.device).split(sizes)
                batch = [s._replace(weight=self.outward.copy(copy, s.weight)) for s, copy in zip(batch, copies)]
        return _Claimed(batch, weights, self.outward.last, turn, marks)

    def _run_on_cpu(self, claimed: _Claimed) -> None:
        claimed.fetched.synchronize()
        zero_kernels.adam_(claimed.segments)
        with self.inward.after():
            for weight, segment in zip(claimed.weights, claimed.segments):
                self.inward.copy(weight, segment.weight)
        self._returned[claimed.buffer] = self.inward.last
        claimed.marks.append(self.inward.last)


def _batches(segments: list[AdamSegment]) -> list[list[AdamSegment]]:
    parts = []
    for segment in segments:
        for start in range(0, len(segment.master), _BATCH):
            cut = {name: getattr(segment, name)[start : start + _BATCH] for name in _TENSORS}
            part = segment._replace(**cut | ({"weight": cut["master"]} if segment.weight is segment.master else {}))
            parts.append((part, len(part.master)))
    return split_by_size(parts, _BATCH)
