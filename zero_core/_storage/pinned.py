"""Pinned CPU memory of exact size, for copies to and from a GPU."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from .._base import torch_tensors
from .._base.errors import warn_once

_WIPE_ON_FORK = 18  # Linux's number for this advice, which Python does not name
_PORTABLE = 1  # cudaHostRegisterPortable


class _Pages(mmap.mmap):
    pinned: tuple[int, torch.device, int] | None = None  # the address, the device, and the process that pinned it

    def pin(self, address: int, device: torch.device) -> None:
        with contextlib.suppress(OSError):  # or each fork, such as a DataLoader's, would copy all pinned pages
            self.madvise(_WIPE_ON_FORK)
        with torch.cuda.device(device):
            if not int(torch.cuda.cudart().cudaHostRegister(address, len(self), _PORTABLE)):
                self.pinned = address, device, os.getpid()
                return
            with contextlib.suppress(RuntimeError):  # CUDA reports the failure once more, at the next launch
                torch.ones(1, device=device)
        warn_once("CUDA would not pin more CPU memory, so offloaded tensors are pageable, and copied more slowly.")

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # CUDA or Python may be shutting down
            if self.pinned and self.pinned[2] == os.getpid():
                torch.cuda.synchronize(self.pinned[1])
                torch.cuda.cudart().cudaHostUnregister(self.pinned[0])


def zeros(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """CPU memory for copies to and from `device`. Torch's own pinned memory would round up to a power of two."""
    if not numel or device.type != "cuda":
        return torch.zeros(numel, dtype=dtype, device="cpu")
    return pages(numel * dtype.itemsize, device).view(dtype)


def pages(nbytes: int, device: torch.device) -> Tensor:
    """Zero bytes that start at a page and go straight back to the system. They are pinned if `device` is a GPU."""
    memory = _Pages(-1, nbytes, mmap.MAP_PRIVATE)
    tensor = torch.frombuffer(memory, dtype=torch.uint8)
    if device.type == "cuda":
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        tensor[:: mmap.PAGESIZE // 16].zero_()  # many threads fault the pages in; CUDA would use one
        memory.pin(tensor.data_ptr(), device)
    return tensor


class ReusableBlock:
    """Pinned memory that is handed out again once its last user has let go of it, because pinning is slow."""

    def __init__(self, allocate: Callable[[int, torch.dtype, torch.device], Tensor] | None = None) -> None:
        """`allocate` takes the place of `zeros`."""
        self._allocate = allocate
        self.block: Tensor | None = None
        self._user: weakref.ref | None = None

    def take(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        size = numel * dtype.itemsize
        if self.block is None or len(self.block) < size or (self._user and self._user() is not None):
            self.block = None
            self.block = (self._allocate or zeros)(size, torch.uint8, device)
        storage = torch_tensors.own_storage(self.block, 0, size)
        self._user = weakref.ref(storage)
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage)
