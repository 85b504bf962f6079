"""One thread at a time: the ranks' rounds pair up by their order, and all threads share what is gathered."""

import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from .._base import torch_autograd
from .._base.errors import ZeroError

_PATIENCE = 60.0  # seconds
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5  # seconds between two looks at whether to give up


class Turn:
    """A reentrant lock. A thread holds it for a request, for a stage-3 forward and for a step."""

    def __init__(self) -> None:
        self.training_thread = threading.get_ident()  # the one that last came to a meeting
        self._lock = threading.RLock()
        self._holders: list[int] = []  # one thread, as often as it has entered
        self._entries = 0
        self.waits_for_ranks = False  # the holder is in a request, which ends by itself or by the timeout

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            if self._works_for_holder():
                return
            self._wait()
        self._holders.append(threading.get_ident())
        self._entries += 1

    def __exit__(self, *error: object) -> None:
        if self._holders[-1:] == [threading.get_ident()]:
            self._holders.pop()
            self._lock.release()

    @contextlib.contextmanager
    def given_up(self) -> Iterator[None]:
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def _works_for_holder(self) -> bool:
        """On a GPU, autograd runs a backward on a thread of its own while the caller waits."""
        return torch_autograd.in_backward() and self._holders[-1:] == [self.training_thread]

    def _wait(self) -> None:
        entries = self._entries
        while not self._lock.acquire(timeout=_PATIENCE):
            if self._entries == entries and not self.waits_for_ranks:
                raise ZeroError(
                    f"This thread has waited {_PATIENCE:g} s for another to leave the forward of a stage-3 model, "
                    "which runs on one thread at a time. If that forward is itself waiting for this thread, run its "
                    "parts one after another, or use stage 2."
                )
            entries = self._entries


class Background:
    """Makes calls on a thread of its own. An executor's would keep the process from ending while a call blocks."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue = queue.SimpleQueue()
        threading.Thread(target=_make_calls, args=(self._calls,), name="plain-zero messages", daemon=True).start()
        weakref.finalize(self, self._calls.put, None)

    def submit(self, call: Callable[[], Any]) -> Future:
        self._calls.put((call, future := Future()))  # type: ignore[var-annotated]
        return future


def _make_calls(calls: queue.SimpleQueue) -> None:
    for call, future in iter(calls.get, None):
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)


def wait_unless(future: Future, gives_up: Callable[[], bool] | None) -> bool:
    """False if `gives_up`, which is asked now and then, says so before the future is done."""
    pause = _FIRST_PAUSE
    while not futures.wait([future], pause).done:
        if gives_up is not None and gives_up():
            return False
        pause = min(2 * pause, _LONGEST_PAUSE)
    return True


def refuse_fork(process: int) -> None:
    if os.getpid() != process:
        raise ZeroError(
            "A forked process, such as a DataLoader's worker, used a sharded model, but only the rank's own process "
            "can reach the other ranks. Use num_workers=0, or give the dataset a copy.deepcopy(model). If the model "
            "was only loaded in shards, as from_pretrained does at stage 3, run it once before the workers start."
        )
