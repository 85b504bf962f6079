"""Where parameters lie in a bucket, and which part each rank owns. Pure arithmetic.

    flat bucket   | a a a a a . . . b b b b b b b b b b . . c c c . |      . is padding, never read
    shards        |    rank 0     |    rank 1     |     rank 2      |

A parameter's *piece* on a rank is its overlap with that rank's shard. It may be empty.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

ALIGNMENT = 16  # elements; every parameter and every piece then starts on a 16-byte boundary

T = TypeVar("T")


@dataclass(frozen=True)
class Place:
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

    def piece(self, rank: int) -> slice:
        """The elements of the flattened parameter that `rank` owns."""
        start = rank * self.shard_numel - self.offset
        return slice(*(min(max(edge, 0), self.numel) for edge in (start, start + self.shard_numel)))

    @cached_property
    def mine(self) -> slice:
        return self.piece(self.rank)

    @cached_property
    def local(self) -> slice:
        """Where this rank's piece lies in its shard."""
        shift = self.offset - self.rank * self.shard_numel
        return slice(self.mine.start + shift, self.mine.stop + shift) if length(self.mine) else slice(0, 0)

    @property
    def holders(self) -> range:
        """The ranks whose piece is not empty."""
        return range(self.offset // self.shard_numel, -(-(self.offset + self.numel) // self.shard_numel))

    def in_bucket(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.stride, self.offset)

    def shaped(self, elements: Tensor) -> Tensor:
        """The parameter's shape over all its elements in memory order."""
        return elements.as_strided(self.shape, self.stride)

    def flattened(self, whole: Tensor) -> Tensor:
        """The inverse of `shaped`, for any tensor that broadcasts to the shape."""
        order = sorted(range(len(self.shape)), key=lambda dim: -self.stride[dim])
        return whole.expand(self.shape).permute(order).reshape(-1)


def length(span: slice) -> int:
    return span.stop - span.start


def dense_stride(tensor: Tensor) -> tuple[int, ...]:
    """Strides without gaps or overlaps that keep a tensor's memory format."""
    return torch.empty_like(tensor, device="meta").stride()


def lay_out(tensors: Sequence[Tensor], rank: int, world: int) -> list[Place]:
    offsets = [0]
    for tensor in tensors:
        offsets.append(offsets[-1] + _round_up(tensor.numel(), ALIGNMENT))
    shard_numel = _round_up(max(offsets[-1], 1), ALIGNMENT * world) // world
    return [Place(t.shape, dense_stride(t), offset, shard_numel, rank) for t, offset in zip(tensors, offsets)]


def with_gaps(spans: Iterable[slice], total: int) -> list[tuple[int | None, int]]:
    """What fills `total` elements, in order: the index of a span or None for a gap, and its length."""
    runs: list[tuple[int | None, int]] = []
    end = 0
    for index, span in enumerate(spans):
        if length(span):
            runs += [(None, span.start - end)] * (span.start > end)
            end = span.stop
        runs.append((index, length(span)))
    return runs + [(None, total - end)] * (total > end)


def split_by_size(items: Iterable[tuple[T, int]], limit: float) -> list[list[T]]:
    """Consecutive runs whose sizes add up to at most `limit`; a larger item is alone in its run."""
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
    return -(-number // multiple) * multiple
