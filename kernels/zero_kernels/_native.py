"""The CPU kernel of adam.c, if the installation could compile it."""

import ctypes
import functools
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch

from ._segments import AdamSegment, adam_table

VARIANTS = ("portable", "AVX2", "AVX-512")
_BLOCK = 2**17  # elements that a thread takes at a time
_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_MASTER = 3


@functools.cache
def library() -> ctypes.CDLL | None:
    """Its name holds the source's checksum, so that one built from an older source is never loaded."""
    source = Path(__file__).with_name("adam.c")
    try:
        loaded = ctypes.CDLL(str(source.with_name(f"adam-{zlib.crc32(source.read_bytes()):08x}.so")))
    except OSError:
        return None
    loaded.zero_adam.argtypes = [ctypes.c_char_p, *[ctypes.c_int64] * 3, *[ctypes.c_int] * 4]
    loaded.zero_adam.restype = None
    return loaded


def best_variant() -> int:
    return library().zero_best_variant()  # type: ignore[union-attr]


def adam_(segments: Sequence[AdamSegment], variant: int | None = None, threads: int | None = None) -> None:
    table, blocks, _ = adam_table(segments, _BLOCK)
    master, weight, grad, *_ = segments[0]
    types = _TYPES[grad.dtype], _MASTER if weight is master else _TYPES[weight.dtype]
    options = best_variant() if variant is None else variant, threads or torch.get_num_threads()
    library().zero_adam(bytes(table), len(segments), _BLOCK, blocks, *types, *options)  # type: ignore[union-attr]
