"""Fused updates and norms over lists of flat tensors. Knows nothing of ranks.

Internal to plain-zero: these names may change. On CUDA each function is one Triton pass over all its tensors, and on
the CPU Adam is one pass in C. Where those are missing or switched off, torch's own fused operations serve.
"""

import functools
import importlib.util
import operator
import os
from collections import defaultdict
from collections.abc import Sequence
from types import ModuleType

import torch

from . import _native, _reference
from ._segments import AdamSegment, AdamSettings

__all__ = [
    "AdamSegment",
    "AdamSettings",
    "absorb_",
    "adam_",
    "backend",
    "checksums",
    "describe",
    "fingerprints",
    "norms",
    "round_",
]

_TRITON_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@functools.cache
def backend(device: torch.device) -> str:
    """Which implementation serves tensors on `device`: "triton", "native" or "torch"."""
    if device.type == "cpu":
        return "native" if os.environ.get("PLAIN_ZERO_NATIVE") != "0" and _native.library() else "torch"
    wanted = device.type == "cuda" and os.environ.get("PLAIN_ZERO_TRITON") != "0"
    if not wanted or importlib.util.find_spec("triton") is None:
        return "torch"
    from . import _triton

    return "triton" if _triton.works_on(device) else "torch"


def describe(device: torch.device) -> str:
    """The kernel that runs Adam on `device`, for the log."""
    if backend(device) == "native":
        return f"the CPU kernel ({_native.VARIANTS[_native.best_variant()]})"
    if device.type == "cpu" and not _native.library():
        return "torch's fused kernel (for the faster CPU kernel, reinstall plain-zero with a C compiler at hand)"
    return "the Triton kernel" if backend(device) == "triton" else "torch's fused kernel"


@functools.cache
def _kernels_on(device: torch.device) -> ModuleType:
    return importlib.import_module("._triton", __name__) if backend(device) == "triton" else _reference


def _implementation(tensor: torch.Tensor) -> ModuleType:
    return _kernels_on(tensor.device) if tensor.dtype in _TRITON_DTYPES else _reference


def adam_(segments: Sequence[AdamSegment], threads: int | None = None) -> None:
    """One Adam or AdamW step, in place, on segments that share a device. `threads` is for the kernel in C."""
    batches = defaultdict(list)
    for segment in segments:
        if segment.grad.numel():
            batches[segment.grad.dtype, segment.weight.dtype, segment.weight is segment.master].append(segment)
    for batch in batches.values():
        master = batch[0].master
        if backend(master.device) == "native":
            _native.adam_(batch, threads=threads)
        else:
            _implementation(master).adam_(batch)


def fingerprints(tensor: torch.Tensor) -> torch.Tensor:
    """A 64-bit hash of each block of a 1-D tensor of whole 8-byte words.

    A change to one word always shows. One to several is missed with a chance of 2^-64.
    """
    return _implementation(tensor).fingerprints(tensor.view(torch.int64))


def checksums(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The wrapping sum of each 1-D int64 tensor, all on one device. It is cheaper than a fingerprint, and weaker."""
    return _kernels_on(tensors[0].device).checksums(tensors)


def round_(weight: torch.Tensor, master: torch.Tensor, fingerprint: bool) -> torch.Tensor | None:
    """Copies `master` to the narrower `weight`. Returns its fingerprints, if they are wanted and cost nothing."""
    if fingerprint and weight.itemsize == 2 and (implementation := _implementation(master)) is not _reference:
        return implementation.round_(weight, master)
    weight.copy_(master)
    return None


def absorb_(master: torch.Tensor, weight: torch.Tensor, known: torch.Tensor | None = None) -> None:
    """Takes into `master` the elements where `weight` is not its rounding. Both are 1-D, contiguous and not empty.

    With the fingerprints from `round_`, which it keeps current, it reads the master only where they differ.
    """
    _implementation(master).absorb_(master, weight, known)


def norms(tensors: Sequence[torch.Tensor], factors: Sequence[torch.Tensor | None], order: float = 2.0) -> torch.Tensor:
    """The norm of each tensor times its 0-dim fp32 factor, in at least fp32, on the first tensor's device.

    A norm is also its tensor's overflow flag: it is not finite if any element is not.
    """
    kinds = list(map(operator.attrgetter("device", "dtype"), tensors))
    if kinds.count(kinds[0]) == len(kinds):
        return (_implementation(tensors[0]) if order == 2 else _reference).norms(tensors, factors, order)
    batches = defaultdict(list)
    for index, kind in enumerate(kinds):
        batches[kind].append(index)
    parts = [norms([tensors[i] for i in indices], [factors[i] for i in indices], order) for indices in batches.values()]
    values = torch.cat([part.to(tensors[0].device) for part in parts]).unbind()
    by_index = dict(zip((i for indices in batches.values() for i in indices), values))
    return torch.stack([by_index[i] for i in range(len(tensors))])
