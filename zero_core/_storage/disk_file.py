"""A tensor in a file.

Its memory is the file's mapping, so any code can use it as a CPU tensor. But that goes through the page cache, a fault
at a time. What a step does with every element is done by direct I/O instead, through `Pages` of a buffer. The system
keeps the two views alike, as long as they are not used at the same moment.
"""

import contextlib
import mmap
import os
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future

import torch
from torch import Tensor

from .._base.errors import DiskError
from .disk_folder import DiskFolder

PAGE = mmap.PAGESIZE  # Direct I/O moves whole pages, at whole pages' offsets in both the file and memory.
SPARE = 3 * PAGE  # what a buffer needs beside the values: a page at each end, and one to read an end into

_files: dict[int, "DiskFile"] = {}  # by the address of their mapping


class DiskFile:
    def __init__(self, folder: DiskFolder, nbytes: int) -> None:
        self.folder = folder
        self.path = folder.new_name()
        self.nbytes = nbytes
        self.lock = threading.Lock()  # for writes that share a page
        self.writes: list[Future] = []  # under way in the background

    def wait_for_writes(self) -> None:
        for write in tuple(self.writes):
            write.result()
        self.writes = []

    @contextlib.contextmanager
    def opened(self, verb: str, flags: int) -> Iterator[int]:
        """A model has thousands of these files, which is more than a process may keep open."""
        try:
            descriptor = os.open(self.path, flags, 0o600)
            try:
                yield descriptor
            finally:
                os.close(descriptor)
        except OSError as error:
            raise DiskError(f"Could not {verb} {self.path}, under offload_path: {error.strerror or error}.") from error


def zeros(folder: DiskFolder, numel: int, dtype: torch.dtype) -> Tensor:
    """The file takes its room on the disk now, and is removed with the tensor's last alias."""
    file = DiskFile(folder, numel * dtype.itemsize)
    size = _round_up(file.nbytes)
    try:
        with file.opened("make", os.O_CREAT | os.O_EXCL | os.O_RDWR) as descriptor:
            os.posix_fallocate(descriptor, 0, size)
        tensor = torch.from_file(str(file.path), shared=True, size=numel, dtype=dtype, device="cpu")
    except RuntimeError:
        with contextlib.suppress(OSError):
            file.path.unlink()
        raise
    storage = tensor.untyped_storage()
    _files[storage.data_ptr()] = file
    weakref.finalize(storage, _remove, storage.data_ptr(), file, os.getpid()).atexit = False
    return tensor


def _remove(address: int, file: DiskFile, process: int) -> None:
    if _files.get(address) is file:
        del _files[address]
    if process == os.getpid():
        with contextlib.suppress(OSError):
            file.path.unlink()


def file_of(tensor: Tensor) -> DiskFile | None:
    """None for a tensor in memory. Also once the folder has gone at exit: the mapping outlasts the file's name."""
    if not _files or not tensor.is_cpu or not tensor.numel():
        return None
    file = _files.get(tensor.untyped_storage().data_ptr())
    return file if file is not None and file.folder.exists else None


def bytes_in(folder: DiskFolder) -> int:
    return sum(file.nbytes for file in tuple(_files.values()) if file.folder is folder)


class Pages:
    """A contiguous 1-D tensor in a file, and a place in a buffer for the pages that it touches.

    file     | . . a a | a a a a | a . . . |
    buffer   | . . a a | a a a a | a . . . | scratch |        `values` is the a's
    """

    def __init__(self, file: DiskFile, tensor: Tensor, buffer: Tensor) -> None:
        """`buffer` is of bytes, starts at a page, and is `SPARE` longer than `tensor`."""
        self._file = file
        offset = int(tensor.storage_offset()) * tensor.itemsize
        self._head = offset % PAGE
        self._start = offset - self._head
        self._end = self._head + tensor.nbytes
        size = _round_up(self._end)
        self._pages = buffer[:size].numpy().data
        self._scratch = buffer[size : size + PAGE].numpy().data
        self._has_tail = self._end < size and offset + tensor.nbytes < file.nbytes
        self.values = buffer[self._head : self._end].view(tensor.dtype)

    def read(self) -> Tensor:
        with self._file.opened("read", os.O_RDONLY | self._file.folder.direct) as descriptor:
            _read(descriptor, self._pages, self._start)
        return self.values

    def write(self) -> None:
        """The bytes around the values belong to other tensors, which other threads may be writing."""
        file, pages, scratch = self._file, self._pages, self._scratch
        lock = file.lock if self._head or self._has_tail else contextlib.nullcontext()
        with file.opened("write", os.O_RDWR | file.folder.direct) as descriptor, lock:
            if self._head:
                _read(descriptor, scratch, self._start)
                pages[: self._head] = scratch[: self._head]
            if self._has_tail:
                _read(descriptor, scratch, self._start + len(pages) - PAGE)
                pages[self._end :] = scratch[self._end % PAGE :]
            done = 0
            while done < len(pages):
                done += os.pwrite(descriptor, pages[done:], self._start + done)


def _read(descriptor: int, into: memoryview, offset: int) -> None:
    done = 0
    while done < len(into):
        if not (count := os.preadv(descriptor, [into[done:]], offset + done)):
            raise OSError("the file has been cut short")
        done += count


def _round_up(nbytes: int) -> int:
    return -(-nbytes // PAGE) * PAGE
