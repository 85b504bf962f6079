"""Where a parameter's elements lie in DeepSpeed's *partitions*, which are one flat tensor a rank for each group.

    stages 1 and 2 split the group     rank 0 | a a a a a b |    rank 1 | b b c c . . |      . is padding
    stage 3 splits each parameter      rank 0 | a a a b b c |    rank 1 | a a . b . c |

The masters and each kind of element-wise optimizer state are laid out alike. Nothing is read until it is asked for.
"""

import ctypes
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._storage.layout import BATCH, length
from ..read import Stored

Shapes = dict[str, torch.Size]

_READ_AROUND = 2**21  # bytes; the kernel maps up to so many beside those that are read
_libc = ctypes.CDLL(None)


def lazy(name: str, whole: Tensor) -> Stored:
    """A tensor that one file has all of."""
    return joined(name, whole.shape, [whole.detach().reshape(-1)], size=whole.numel())


def joined(
    name: str, shape: Sequence[int], parts: Sequence[Tensor], size: int, start: int = 0, skip: int = 0
) -> Stored:
    """Each of `parts` gives `size` elements from `start` on. The tensor begins after the first `skip` of all those."""

    def read(span: slice) -> Tensor:
        elements = torch.empty(length(span), dtype=parts[0].dtype, device="cpu")
        done = 0
        while done < len(elements):
            rank, position = divmod(skip + span.start + done, size)
            count = min(size - position, len(elements) - done, BATCH)
            source = parts[rank].detach()[start + position : start + position + count]
            elements[done : done + count] = source
            _unmap(source)
            done += count
        return elements

    return Stored.of(name, shape, torch.empty(shape, device="meta").stride(), parts[0].dtype, read)


def _unmap(source: Tensor) -> None:
    """What was read from a mapped file would count as this process's memory from then on. The file keeps the values."""
    storage = source.untyped_storage()
    if source.nbytes >= mmap.PAGESIZE and not storage.resizable():  # One that is resizable is a copy, not the file.
        start = max(source.data_ptr() - _READ_AROUND, storage.data_ptr())
        stop = min(source.data_ptr() + source.nbytes + _READ_AROUND, storage.data_ptr() + storage.nbytes())
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(max(stop - start, 0)), mmap.MADV_DONTNEED)


def of_split_group(shapes: Shapes, paddings: Sequence[int], parts: Sequence[Tensor]) -> dict[str, Stored] | None:
    """Stages 1 and 2. `paddings` come after each parameter. None if `parts` are not laid out like that."""
    offsets = _offsets(shapes, paddings)
    total, size = offsets[-1], len(parts[0])
    # The padding at the group's end is cut off in some files, and is less than 2 elements a rank in the others.
    is_covered = all(min(size, total - rank * size) <= len(part) <= size for rank, part in enumerate(parts))
    if not is_covered or not total <= sum(map(len, parts)) < total + 8 * len(parts):
        return None
    return {name: joined(name, shape, parts, size, skip=skip) for (name, shape), skip in zip(shapes.items(), offsets)}


def of_split_parameters(shapes: Shapes, parts: Sequence[Tensor]) -> dict[str, Stored] | None:
    """Stage 3. None if `parts` are not laid out like that."""
    found, start = {}, 0
    for name, shape in shapes.items():
        size = math.ceil(shape.numel() / len(parts))
        found[name] = joined(name, shape, parts, size, start)
        start += size
    return found if all(len(part) == start for part in parts) else None


def of_whole_parameters(
    shapes: Shapes, paddings: Sequence[int], size: int, parts: Sequence[Tensor]
) -> dict[str, Stored] | None:
    """Muon's momentum below stage 3: a rank has all of each parameter that reaches into its partition of `size`."""
    found, filled = {}, [0] * len(parts)
    for (name, shape), offset in zip(shapes.items(), _offsets(shapes, paddings)):
        first, last = offset // size, (offset + shape.numel() - 1) // size
        found[name] = joined(name, shape, [parts[first]], shape.numel(), filled[first])
        for rank in range(first, last + 1):
            filled[rank] += shape.numel()
    return found if filled == [len(part) for part in parts] else None


def _offsets(shapes: Shapes, paddings: Sequence[int]) -> list[int]:
    offsets = [0]
    for shape, padding in zip(shapes.values(), paddings or [0] * len(shapes), strict=True):
        offsets.append(offsets[-1] + shape.numel() + padding)
    return offsets
