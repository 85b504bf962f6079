"""The folder in which one process keeps its offloaded tensors.

    offload_path/plain-zero-3f9a0c1e77b2d405/lock        held by the process for as long as it lives
                                            /0.tensor    one file for each tensor

Any number of jobs may share `offload_path`. The system frees a lock however its process ends, so a folder whose lock
is free was left by a run that was killed.
"""

import contextlib
import errno
import fcntl
import itertools
import multiprocessing.util
import os
import re
import secrets
import socket
import weakref
from pathlib import Path

_FOLDER = re.compile(r"plain-zero-[0-9a-f]{16}")
_TENSOR = re.compile(r"\d+\.tensor")
_LOCK = "lock"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

_open: weakref.WeakValueDictionary[tuple[int, Path], "DiskFolder"] = weakref.WeakValueDictionary()


class DiskFolder:
    """It is removed once nothing uses it, and at exit."""

    def __init__(self, parent: Path) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        for entry in parent.iterdir():
            if _FOLDER.fullmatch(entry.name) and not entry.is_symlink():
                _remove_if_abandoned(entry)
        self.path = parent / f"plain-zero-{secrets.token_hex(8)}"
        self.path.mkdir(mode=0o700)
        lock = os.open(self.path / _LOCK, os.O_CREAT | os.O_RDWR, 0o600)
        # Unlike atexit, this also runs in a rank that multiprocessing has forked, and never in a DataLoader's worker.
        self._removal = multiprocessing.util.Finalize(self, _remove, (self.path, lock), exitpriority=0)
        with contextlib.suppress(OSError):  # Where there are no locks the file stays empty, and nobody else removes it.
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.write(lock, "\n".join(_names_of_this_machine()).encode())
        self.direct = _direct_flag(self.path / _LOCK)
        self._numbers = itertools.count()

    @staticmethod
    def under(parent: str) -> "DiskFolder":
        """This process's own."""
        key = (os.getpid(), Path(parent).expanduser().absolute())
        if (folder := _open.get(key)) is None or not folder.path.is_dir():
            folder = _open[key] = DiskFolder(key[1])
        return folder

    @property
    def exists(self) -> bool:
        return self._removal.still_active()

    def new_name(self) -> Path:
        return self.path / f"{next(self._numbers)}.tensor"


def _direct_flag(file: Path) -> int:
    """O_DIRECT, or 0 where the file system has only I/O through the page cache."""
    flag = getattr(os, "O_DIRECT", 0)
    try:
        os.close(os.open(file, os.O_RDONLY | flag))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return 0
    return flag


def _names_of_this_machine() -> list[str]:
    """A reboot keeps the first, and a new container the second."""
    return [socket.gethostname(), *(_BOOT_ID.read_text().split() if _BOOT_ID.exists() else ())]


def _remove_if_abandoned(folder: Path) -> None:
    with contextlib.suppress(OSError), open(folder / _LOCK, "r+", errors="replace") as lock:
        # Some shared file systems lock only within a machine, so another machine's folder may be in use.
        if set(lock.read(1000).split()).intersection(_names_of_this_machine()):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(folder)


def _remove(folder: Path, lock: int | None = None) -> None:
    """Only our own files. If the user has put others there, the folder stays."""
    with contextlib.suppress(OSError):
        for entry in folder.iterdir():
            if _TENSOR.fullmatch(entry.name):
                entry.unlink(missing_ok=True)
        (folder / _LOCK).unlink()
    if lock is not None:
        os.close(lock)
    with contextlib.suppress(OSError):
        folder.rmdir()
