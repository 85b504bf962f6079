"""Progress bars for long saves, loads, exports and conversions. Only a terminal shows them, and only rank 0's.

Whoever knows the total opens a bar, and whoever moves the bytes, however deep down, calls `advance`.
"""

import contextlib
import contextvars
import threading
from collections.abc import Iterator

import torch.distributed as dist
from tqdm import tqdm

_DELAY = 2  # seconds; what ends sooner prints nothing


class _Bar(tqdm):
    monitor_interval = 0  # It needs no thread of its own.


_Bar.set_lock(threading.RLock())  # To make tqdm's own would fix the start method of multiprocessing.
_current: contextvars.ContextVar[tqdm | None] = contextvars.ContextVar("progress bar", default=None)


@contextlib.contextmanager
def bar(doing: str, total_bytes: int) -> Iterator[None]:
    is_first_rank = not dist.is_initialized() or dist.get_rank() == 0
    # A save in the background would draw over the program's own bar.
    if not is_first_rank or threading.current_thread() is not threading.main_thread():
        yield
        return
    with _Bar(desc=doing, total=total_bytes, unit="B", unit_scale=True, delay=_DELAY, leave=False, disable=None) as new:
        token = _current.set(new)
        try:
            yield
        finally:
            _current.reset(token)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For reads that only make what is being counted."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def advance(count: int) -> None:
    if (current := _current.get()) is not None:
        current.update(count)
