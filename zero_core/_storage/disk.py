"""Moves tensors between their files and memory, through a bounded pool of pinned buffers.

Each function also takes tensors that are not on disk, so callers need not ask.

In forward and backward a rank cannot raise alone, since the others wait for its part of a collective. An error there is
*deferred*: the rank goes on, and `take_error` gives it to whoever can next raise it on all ranks.
"""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from .._base.errors import DiskError, log
from .._base.executors import submit
from . import pinned
from .disk_file import PAGE, SPARE, Pages, file_of
from .streams import CopyStream, Event, PerDevice

BUFFER_BYTES = 2**24
BUFFERS = 6  # for each device; so many reads and writes can be under way


class _Pool:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._free: queue.LifoQueue[Tensor | None] = queue.LifoQueue()
        for _ in range(BUFFERS):
            self._free.put(None)  # made when it is first needed

    def take(self) -> Tensor:
        """Waits until one is free."""
        buffer = self._free.get()
        try:
            return pinned.pages(BUFFER_BYTES, self.device) if buffer is None else buffer
        except BaseException:
            self._free.put(None)
            raise

    def give_back(self, buffer: Tensor) -> None:
        self._free.put(buffer)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Tensor]:
        buffer = self.take()
        try:
            yield buffer
        finally:
            self.give_back(buffer)


_pools = PerDevice(_Pool)
_pools_lock = threading.Lock()
_writers = ThreadPoolExecutor(BUFFERS, "plain_zero_disk")
_under_way: set[Future] = set()
_deferred: list[str] = []
_deferred_lock = threading.Lock()


def _pool(device: torch.device) -> _Pool:
    with _pools_lock:
        return _pools[device]


def holds(tensor: Tensor) -> bool:
    return file_of(tensor) is not None


def _spans(numel: int, itemsize: int, room: int) -> list[slice]:
    """Whole pages each, so that a tensor that starts at a page is written without reading anything."""
    size = (room - SPARE) // PAGE * PAGE // itemsize
    return [slice(start, start + size) for start in range(0, numel, size)]


# Copies that are complete on return


def copy_(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)` for 1-D tensors."""
    if (file := file_of(source)) is not None and source.is_contiguous() and not holds(target):
        file.wait_for_writes()
        with _pool(target.device).borrowed() as buffer:
            for span in _spans(len(source), source.itemsize, len(buffer)):
                target[span].copy_(Pages(file, source[span], buffer).read())
    elif (file := file_of(target)) is not None and target.is_contiguous():
        file.wait_for_writes()
        with _pool(source.device).borrowed() as buffer:
            for span in _spans(len(target), target.itemsize, len(buffer)):
                pages = Pages(file, target[span], buffer)
                pages.values.copy_(source[span])
                pages.write()
    else:
        target.copy_(source)
    return target


def in_memory(tensor: Tensor) -> Tensor:
    """A 1-D tensor itself, or a copy if it is on disk."""
    return copy_(torch.empty_like(tensor), tensor) if holds(tensor) else tensor


def fetch_(target: Tensor, source: Tensor, stream: CopyStream) -> Tensor:
    """`stream.copy`, for forward and backward. After an error `target` is all ones in binary, which is NaN."""
    if not holds(source):
        return stream.copy(target, source)
    try:
        copy_(target, source)
    except DiskError as error:
        defer(error)
        target.view(torch.uint8).fill_(255)
    return target


def update_(tensors: Sequence[Tensor], written: Sequence[bool], device: torch.device, update: Callable) -> None:
    """Calls `update` with each span of these equally long tensors in memory, and stores those that are `written`."""
    files = [file_of(tensor) for tensor in tensors]
    for file in filter(None, files):
        file.wait_for_writes()
    with _pool(device).borrowed() as buffer:
        room = len(buffer) // len(tensors) // PAGE * PAGE
        for span in _spans(len(tensors[0]), max(tensor.itemsize for tensor in tensors), room):
            parts = zip(files, tensors, buffer.split(room))
            staged = [Pages(file, tensor[span], part) if file else None for file, tensor, part in parts]
            update(*[pages.read() if pages else tensor[span] for pages, tensor in zip(staged, tensors)])
            for pages, is_written in zip(staged, written):
                if pages and is_written:
                    pages.write()


# Writes in the background


def store_(target: Tensor, source: Tensor, stream: CopyStream) -> None:
    """`stream.copy`, for backward. It waits only if all buffers are taken. An error is deferred."""
    if (file := file_of(target)) is None:
        stream.copy(target, source)
        return
    pool = _pool(stream.device)
    for span in _spans(len(target), target.itemsize, BUFFER_BYTES):
        buffer = pool.take()
        pages = Pages(file, target[span], buffer)
        stream.copy(pages.values, source[span])
        write = submit(_writers, functools.partial(_write_behind, pages, Event(stream.device), pool, buffer))
        file.writes.append(write)
        _under_way.add(write)
        write.add_done_callback(_under_way.discard)


def _write_behind(pages: Pages, filled: Event, pool: _Pool, buffer: Tensor) -> None:
    try:
        if pool.device.type == "cuda":  # Otherwise the wait could start a context on GPU 0.
            torch.cuda.set_device(pool.device)
        filled.synchronize()
        pages.write()
    except DiskError as error:
        defer(error)
    finally:
        pool.give_back(buffer)


def wait_for(tensor: Tensor) -> None:
    """Until what `store_` has sent to its file is there."""
    if (file := file_of(tensor)) is not None:
        file.wait_for_writes()


def wait_for_all() -> None:
    for write in _under_way.copy():
        write.result()


# Deferred errors


def defer(error: Exception) -> None:
    with _deferred_lock:  # One failure tends to bring many, on several threads at once.
        if not _deferred:
            log.error("plain-zero: %s", error)
            _deferred.append(str(error))


def take_error() -> str | None:
    """The first that has been deferred since the last call."""
    if not _deferred:
        return None
    wait_for_all()  # The writes that are under way may fail too, which must not count as a new error later.
    return _deferred.pop()
