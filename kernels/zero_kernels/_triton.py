"""Triton kernels that walk a table of tensors, so that one launch serves any number of them.

A table has one row a tensor: 64-bit words (first block, length, addresses), then fp32 settings. Each program finds
its row by binary search on the first word. Tables go up from pinned memory, so the CPU never waits.
"""

import logging
from array import array
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import triton
import triton.language as tl

from ._segments import MIXERS, SPREAD, AdamSegment, adam_table, address_table

_ADAM_BLOCK = 4096
_NORM_BLOCK, _NORM_REPEATS = 4096, 8
_SUM_BLOCK = 8192
_WORDS = 1024  # in the block of a fingerprint
_SPREAD, _FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, (SPREAD, *MIXERS))
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def _find_row(table, rows, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    low = rows * 0
    high = rows
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(table + middle * WIDTH) <= tl.program_id(0)
        low = tl.where(before, middle, low)
        high = tl.where(before, high, middle)
    return table + low * WIDTH


@triton.jit
def _pointer(word, start, TYPE: tl.constexpr, ALIGNED: tl.constexpr):  # type: ignore[no-untyped-def]
    pointer = tl.load(word).to(tl.pointer_type(TYPE)) + start
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _factor(word):  # type: ignore[no-untyped-def]
    address = tl.load(word)
    return tl.load(address.to(tl.pointer_type(tl.float32)), mask=address != 0, other=1.0)


@triton.jit
def _flushed(x):  # type: ignore[no-untyped-def]
    return tl.where(tl.abs(x) < 1.1754943508222875e-38, 0.0, x)


@triton.jit
def _adam_block(  # type: ignore[no-untyped-def]
    row, start, offsets, mask, GRAD: tl.constexpr, WEIGHT: tl.constexpr, COPY: tl.constexpr, ALIGNED: tl.constexpr
):
    """The operations of adam.c, each rounded on its own, so that the two agree bit for bit."""
    master_at = _pointer(row + 2, start, tl.float32, ALIGNED) + offsets
    avg_at = _pointer(row + 5, start, tl.float32, ALIGNED) + offsets
    square_at = _pointer(row + 6, start, tl.float32, ALIGNED) + offsets
    master = tl.load(master_at, mask=mask)
    grad = tl.load(_pointer(row + 4, start, GRAD, ALIGNED) + offsets, mask=mask).to(tl.float32)
    avg = tl.load(avg_at, mask=mask)
    square = tl.load(square_at, mask=mask)
    values = (row + 8).to(tl.pointer_type(tl.float32))  # in the order of adam_table()
    if COPY:
        weight_at = _pointer(row + 3, start, WEIGHT, ALIGNED) + offsets
        weight = tl.load(weight_at, mask=mask).to(tl.float32)
        if tl.load(values + 9) == 0:
            master = tl.where(master.to(WEIGHT).to(tl.float32) == weight, master, weight)

    grad = grad * (_factor(row + 7) * tl.load(values)) + tl.load(values + 1) * master
    avg = _flushed(avg + tl.load(values + 2) * (grad - avg))
    square = _flushed(tl.load(values + 3) * square + tl.load(values + 4) * grad * grad)
    denominator = tl.sqrt_rn(square) * tl.load(values + 5) + tl.load(values + 6)
    master = master * tl.load(values + 7) - tl.load(values + 8) * tl.div_rn(avg, denominator)

    tl.store(master_at, master, mask=mask)
    tl.store(avg_at, avg, mask=mask)
    tl.store(square_at, square, mask=mask)
    if COPY:
        tl.store(weight_at, master.to(WEIGHT), mask=mask)


@triton.jit(do_not_specialize=["rows"])
def _adam(  # type: ignore[no-untyped-def]
    table,
    rows,
    GRAD: tl.constexpr,
    WEIGHT: tl.constexpr,
    COPY: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = _find_row(table, rows, 13)
    start = (tl.program_id(0) - tl.load(row)) * BLOCK
    left = tl.load(row + 1) - start
    offsets = tl.arange(0, BLOCK)
    if left >= BLOCK:  # only an unmasked block gets 16-byte loads
        _adam_block(row, start, offsets, None, GRAD, WEIGHT, COPY, ALIGNED)
    else:
        _adam_block(row, start, offsets, offsets < left, GRAD, WEIGHT, COPY, ALIGNED)


@triton.jit(do_not_specialize=["rows"])
def _squares(  # type: ignore[no-untyped-def]
    table, rows, partial, TYPE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr, REPEATS: tl.constexpr
):
    row = _find_row(table, rows, 4)
    start = (tl.program_id(0) - tl.load(row)) * (BLOCK * REPEATS)
    left = tl.load(row + 1) - start
    offsets = tl.arange(0, BLOCK)
    at = _pointer(row + 2, start, TYPE, ALIGNED) + offsets
    factor = _factor(row + 3)
    total = tl.zeros([BLOCK], tl.float32)
    if left >= BLOCK * REPEATS:
        for i in tl.static_range(REPEATS):
            x = tl.load(at + i * BLOCK).to(tl.float32) * factor
            total += x * x
    else:
        for i in tl.static_range(REPEATS):
            x = tl.load(at + i * BLOCK, mask=offsets + i * BLOCK < left, other=0.0).to(tl.float32) * factor
            total += x * x
    tl.store(partial + tl.program_id(0), tl.sum(total))


@triton.jit
def _roots(table, partial, out, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """Adds up a row's partial sums in a fixed order, which atomics would not."""
    row = table + tl.program_id(0) * 4
    start = tl.load(row)
    end = tl.load(row + 4)
    total = tl.zeros([BLOCK], tl.float32)
    while start < end:
        offsets = start + tl.arange(0, BLOCK)
        total += tl.load(partial + offsets, mask=offsets < end, other=0.0)
        start += BLOCK
    tl.store(out + tl.program_id(0), tl.sqrt_rn(tl.sum(total)))


@triton.jit(do_not_specialize=["rows"])
def _sums(table, rows, out, ALIGNED: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """Integer sums are the same in any order, so atomics will do."""
    row = _find_row(table, rows, 4)
    start = (tl.program_id(0) - tl.load(row)) * BLOCK
    left = tl.load(row + 1) - start
    offsets = tl.arange(0, BLOCK)
    words = tl.load(_pointer(row + 2, start, tl.int64, ALIGNED) + offsets, mask=offsets < left, other=0)
    tl.atomic_add(out + tl.load(row + 3), tl.sum(words), sem="relaxed")


@triton.jit
def _hash(words, inside, WORDS: tl.constexpr):  # type: ignore[no-untyped-def]
    mixed = words.to(tl.uint64, bitcast=True) + (tl.arange(0, WORDS) + 1).to(tl.uint64) * _SPREAD
    mixed = (mixed ^ (mixed >> 32)) * _FIRST_MIXER
    mixed = (mixed ^ (mixed >> 32)) * _SECOND_MIXER
    return tl.sum(tl.where(inside, (mixed ^ (mixed >> 32)).to(tl.int64, bitcast=True), 0))


@triton.jit
def _hash_of_block(words, count, WORDS: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    return _hash(tl.load(words + offsets, mask=offsets < count), offsets < count, WORDS)


@triton.jit
def _fingerprints(words, out, count, WORDS: tl.constexpr):  # type: ignore[no-untyped-def]
    tl.store(out + tl.program_id(0), _hash_of_block(words, count, WORDS))


@triton.jit
def _round(weight, master, out, numel, WORDS: tl.constexpr):  # type: ignore[no-untyped-def]
    rows = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    offsets = rows[:, None] * 4 + tl.arange(0, 4)[None, :]
    narrow = tl.load(master + offsets, mask=offsets < numel).to(weight.dtype.element_ty)
    tl.store(weight + offsets, narrow, mask=offsets < numel)
    quarters = narrow.to(tl.uint16, bitcast=True).to(tl.uint64) << (16 * tl.arange(0, 4)[None, :]).to(tl.uint64)
    tl.store(out + tl.program_id(0), _hash(tl.sum(quarters, axis=1), rows * 4 < numel, WORDS))


@triton.jit
def _absorb(master, weight, known, numel, WORDS: tl.constexpr):  # type: ignore[no-untyped-def]
    if known is not None:
        found = _hash_of_block(weight.to(tl.pointer_type(tl.int64)), numel // 4, WORDS)
        if found == tl.load(known + tl.program_id(0)):
            return
        tl.debug_barrier()  # every thread has read it
        tl.store(known + tl.program_id(0), found)
    offsets = tl.program_id(0).to(tl.int64) * (4 * WORDS) + tl.arange(0, 4 * WORDS)
    inside = offsets < numel
    narrow = tl.load(weight + offsets, mask=inside)
    rounded = tl.load(master + offsets, mask=inside).to(narrow.dtype)
    written = rounded.to(tl.float32) != narrow.to(tl.float32)
    tl.store(master + offsets, narrow.to(tl.float32), mask=inside & written)


def _upload(rows: array, device: torch.device) -> torch.Tensor:
    table = torch.frombuffer(rows, dtype=torch.int64)
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table


def _current(device: torch.device) -> AbstractContextManager:
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if elsewhere else nullcontext()


def fingerprints(words: torch.Tensor) -> torch.Tensor:
    out = words.new_empty(blocks := -(-words.numel() // _WORDS))
    with _current(words.device):
        _fingerprints[(blocks,)](words, out, words.numel(), _WORDS)
    return out


def checksums(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    rows, blocks, aligned = address_table([tensors], [None] * len(tensors), _SUM_BLOCK)
    rows[3::4] = array("q", range(len(tensors)))  # in place of a factor, where the row's sum goes
    out = tensors[0].new_zeros(len(tensors))
    if blocks:
        with _current(out.device):
            _sums[(blocks,)](_upload(rows, out.device), len(tensors), out, aligned, _SUM_BLOCK, num_warps=8)
    return out


def round_(weight: torch.Tensor, master: torch.Tensor) -> torch.Tensor:
    out = master.new_empty(blocks := -(-master.numel() // (4 * _WORDS)), dtype=torch.int64)
    with _current(master.device):
        _round[(blocks,)](weight, master, out, master.numel(), _WORDS, num_warps=8)
    return out


def absorb_(master: torch.Tensor, weight: torch.Tensor, known: torch.Tensor | None = None) -> None:
    with _current(master.device):
        _absorb[(-(-master.numel() // (4 * _WORDS)),)](master, weight, known, master.numel(), _WORDS)


def adam_(segments: Sequence[AdamSegment]) -> None:
    rows, blocks, aligned = adam_table(segments, _ADAM_BLOCK)
    master, weight, grad, *_ = segments[0]
    options = _TYPES[grad.dtype], _TYPES[weight.dtype], weight is not master, aligned, _ADAM_BLOCK
    with _current(master.device):
        _adam[(blocks,)](_upload(rows, master.device), len(segments), *options, num_warps=8, enable_fp_fusion=False)


def norms(tensors: Sequence[torch.Tensor], factors: Sequence[torch.Tensor | None], order: float = 2.0) -> torch.Tensor:
    rows, blocks, aligned = address_table([tensors], factors, _NORM_BLOCK * _NORM_REPEATS)
    rows.append(blocks)  # where the last row ends
    device, kind = tensors[0].device, _TYPES[tensors[0].dtype]
    out = (torch.empty if blocks else torch.zeros)(len(tensors), dtype=torch.float32, device=device)
    if blocks:
        with _current(device):
            uploaded, partial = _upload(rows, device), out.new_empty(blocks)
            _squares[(blocks,)](uploaded, len(tensors), partial, kind, aligned, _NORM_BLOCK, _NORM_REPEATS, num_warps=8)
            _roots[(len(tensors),)](uploaded, partial, out, 1024)
    return out


def works_on(device: torch.device) -> bool:
    """Triton can be installed and still not run: it needs a C compiler and a GPU that it knows."""
    try:
        norms([torch.ones(4, dtype=torch.float32, device=device)], [None])
    except Exception as error:
        logging.getLogger("plain_zero").warning(
            "Triton does not run on %s, so torch's kernels serve: %s", device, error
        )
        return False
    return True
