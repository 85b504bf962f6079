"""This rank's share of the machine: its CPU memory and its cores."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from .._base.errors import ZeroError
from . import cgroups

_TRIM_BYTES = 2**22

_freed = 0


def ranks_here() -> int:
    """How many ranks share this machine."""
    if not dist.is_initialized() or dist.get_backend() == "fake":
        return 1
    world = dist.get_world_size()
    return min(int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or torch.cuda.device_count() or world, world)


def free_memory() -> int | None:
    """The bytes that this machine, and any container or job that this runs in, can still give. None if unknown."""
    limits = [kib * 1024 for name, kib in cgroups.table(Path("/proc/meminfo")).items() if name == "MemAvailable"]
    return min(limits + cgroups.free_memory(), default=None)


def has_room(nbytes: int, device: torch.device) -> bool:
    """Whether each rank can hold so much on its device, and leave as much for the program."""
    if device.type == "cuda":
        return nbytes < torch.cuda.get_device_properties(device).total_memory / 2
    free = free_memory() or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return nbytes < free / 2 / ranks_here()


def note_freed(nbytes: int) -> None:
    """For a loop that goes through a model, freeing one whole tensor after another.

    glibc puts small objects into the holes that those leave, and would end up keeping about as much as the model.
    """
    global _freed
    _freed += nbytes
    if _freed >= _TRIM_BYTES and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        _freed = 0
        trim(0)


@functools.cache
def _cores() -> tuple[int, int]:
    """Those that this process may run on, and those that all ranks here have together."""
    total = os.cpu_count() or 1
    mine = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
    with contextlib.suppress(AttributeError, OSError):  # the launcher's, in case it has bound each rank to its own
        total = max(len(os.sched_getaffinity(os.getppid())), mine)
    return mine, min([total, *cgroups.cores()])


def threads() -> int:
    if chosen := os.environ.get("PLAIN_ZERO_THREADS"):
        if not chosen.isdecimal() or not int(chosen):
            raise ZeroError(f"PLAIN_ZERO_THREADS must be a number of threads, 1 or more, not {chosen!r}.")
        return int(chosen)
    mine, total = _cores()
    return max(min(mine, total // ranks_here()), 1)


@contextlib.contextmanager
def all_threads(wanted: bool = True) -> Iterator[None]:
    """Torch's operations and the CPU kernel use this rank's share of the cores, where torchrun would give them one."""
    before = torch.get_num_threads()
    if not wanted or before == (count := threads()):
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
