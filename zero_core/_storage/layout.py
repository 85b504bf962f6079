"""Where parameters lie in a bucket, and which part each rank owns. This is pure arithmetic.

    flat bucket   | a a a a a . . . b b b b b b b b b b . . c c c . |      . is padding, never read
    shards        |    rank 0     |    rank 1     |     rank 2      |

A parameter's *local shard* on a rank is its overlap with that rank's shard of the bucket. It may be empty.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from .._base import torch_tensors

ALIGNMENT = 16  # elements; every parameter and every local shard then starts on a 16-byte boundary
BATCH = 2**24  # elements; an offloaded update holds 14 to 20 bytes for each on the device

T = TypeVar("T")


@dataclass(frozen=True)
class ParamLayout:
    """One parameter's position in its bucket, as one rank sees it. Elements lie in the parameter's memory order."""

    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    shard_numel: int
    rank: int

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def row_major(self) -> bool:
        return torch.empty_strided(self.shape, self.stride, device="meta").is_contiguous()

    @property
    def span(self) -> slice:
        """Where the whole parameter lies in the flat bucket."""
        return slice(self.offset, self.offset + self.numel)

    def owned_by(self, rank: int) -> slice:
        """The elements of the flattened parameter that `rank` owns."""
        start = rank * self.shard_numel - self.offset
        stop = start + self.shard_numel
        return slice(min(max(start, 0), self.numel), min(max(stop, 0), self.numel))

    @cached_property
    def owned(self) -> slice:
        """The elements of the flattened parameter that this rank owns."""
        return self.owned_by(self.rank)

    @cached_property
    def in_shard(self) -> slice:
        """Where those elements lie in this rank's shard of the bucket."""
        if not length(self.owned):
            return slice(0, 0)
        shift = self.offset - self.rank * self.shard_numel
        return slice(self.owned.start + shift, self.owned.stop + shift)

    @property
    def owners(self) -> range:
        """The ranks whose local shard is not empty."""
        return range(self.offset // self.shard_numel, math.ceil((self.offset + self.numel) / self.shard_numel))

    def view_in(self, flat: Tensor) -> Tensor:
        """The parameter as a view of a tensor that is laid out like the flat bucket."""
        return flat.as_strided(self.shape, self.stride, self.offset)

    def shaped(self, elements: Tensor) -> Tensor:
        """The parameter's shape over all its elements in memory order."""
        return elements.as_strided(self.shape, self.stride)

    def flattened(self, whole: Tensor) -> Tensor:
        """The inverse of `shaped`, for any tensor that broadcasts to the shape."""
        order = sorted(range(len(self.shape)), key=lambda dim: -self.stride[dim])
        return whole.expand(self.shape).permute(order).reshape(-1)

    def local_part(self, whole: Tensor) -> Tensor:
        """This rank's elements of a tensor of the parameter's shape."""
        if isinstance(whole, OnDisk):
            return whole.read_local_part(self)
        return self.flattened(whole)[self.owned]


class OnDisk(Tensor):
    """A tensor of which a rank can read its own part without the rest. Checkpoints give these out."""

    def read_local_part(self, layout: ParamLayout) -> Tensor:
        raise NotImplementedError


class BucketLayout:
    """Splits and joins tensors that are laid out like a flat bucket, or like this rank's shard of it."""

    def __init__(self, tensors: Sequence[Tensor], rank: int, world: int) -> None:
        self.params = lay_out(tensors, rank, world)
        shard_numel = self.params[0].shard_numel
        self.numel = shard_numel * world
        self.own = slice(rank * shard_numel, (rank + 1) * shard_numel)  # this rank's shard in the flat bucket
        self._flat_runs = with_gaps([param.span for param in self.params], self.numel)
        self._shard_runs = with_gaps([param.in_shard for param in self.params], shard_numel)
        edges = [*(param.offset for param in self.params), self.numel]
        self._padded_sizes = [stop - start for start, stop in itertools.pairwise(edges)]

    def split_shard(self, shard: Tensor) -> list[Tensor]:
        """Each parameter's part of a shard. The views have version counters of their own."""
        views = shard.unsafe_split_with_sizes([size for _, size in self._shard_runs])
        return [view for view, (index, _) in zip(views, self._shard_runs) if index is not None]

    def split_into_words(self, flat: Tensor) -> Sequence[Tensor]:
        """Each parameter's part of a flat bucket, with the padding after it, as 64-bit words."""
        itemsize = flat.itemsize
        return flat.view(torch.int64).unsafe_split_with_sizes([size * itemsize // 8 for size in self._padded_sizes])

    def join(self, wholes: Sequence[Tensor | None], dtype: torch.dtype, device: torch.device) -> Tensor:
        """A flat bucket from one tensor of each parameter's shape. None stands for zeros."""
        example = next((whole for whole in wholes if whole is not None), None)
        if example is None:
            return torch.zeros(self.numel, dtype=dtype, device=device)
        parts: list = []
        gaps: dict[int, int] = {}
        for index, size in self._flat_runs:
            whole = None if index is None else wholes[index]
            if index is None or whole is None:
                gaps[len(parts)] = size
            elif not (self.params[index].row_major and whole.shape == self.params[index].shape):
                whole = self.params[index].flattened(whole)
            parts.append(whole)
        if gaps:
            zeros = example.new_zeros(max(gaps.values()))
            for position, size in gaps.items():
                parts[position] = zeros[:size]
        return torch_tensors.concatenated(parts).to(dtype)


def length(span: slice) -> int:
    return span.stop - span.start


def batches(numel: int, size: int | None = None) -> list[slice]:
    """The spans in which a tensor goes between CPU memory and a device."""
    size = size or BATCH
    return [slice(start, min(start + size, numel)) for start in range(0, numel, size)]


def dense_stride(tensor: Tensor) -> tuple[int, ...]:
    """Strides without gaps or overlaps that keep a tensor's memory format."""
    return torch.empty_like(tensor, device="meta").stride()


def lay_out(tensors: Sequence[Tensor], rank: int, world: int) -> list[ParamLayout]:
    offsets = [0]
    for tensor in tensors:
        offsets.append(offsets[-1] + _round_up(tensor.numel(), ALIGNMENT))
    shard_numel = _round_up(max(offsets[-1], 1), ALIGNMENT * world) // world
    return [ParamLayout(t.shape, dense_stride(t), offset, shard_numel, rank) for t, offset in zip(tensors, offsets)]


def with_gaps(spans: Iterable[slice], total: int) -> list[tuple[int | None, int]]:
    """What fills `total` elements, in order: the index of a span or None for a gap, and its length."""
    runs: list[tuple[int | None, int]] = []
    end = 0
    for index, span in enumerate(spans):
        if length(span):
            if span.start > end:
                runs.append((None, span.start - end))
            end = span.stop
        runs.append((index, length(span)))
    if total > end:
        runs.append((None, total - end))
    return runs


def split_by_size(items: Iterable[tuple[T, int]], limit: float) -> list[list[T]]:
    """Consecutive runs whose sizes add up to at most `limit`. A larger item is alone in its run."""
    runs: list[list[T]] = []
    total = 0
    for item, size in items:
        if not runs or total + size > limit:
            runs.append([])
            total = 0
        runs[-1].append(item)
        total += size
    return runs


def _round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple
