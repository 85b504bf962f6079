"""Small Python objects, sent from every rank to every other over gloo."""

import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from .._base import torch_distributed

_FRAME = 512  # bytes a rank in the first attempt of an exchange
_HEADER = 8  # bytes that give a message's length
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5  # seconds between two looks at whether to give up


class Exchange:
    """Starts sending when it is made. Short messages take one hop. If any is long, all go again in a second."""

    def __init__(self, group: Any, message: Any) -> None:
        self._backend, self._world = torch_distributed.cpu_backend(group), group.size()
        body = pickle.dumps(message)
        self._body = len(body).to_bytes(_HEADER) + body
        self._send(_FRAME)

    def _send(self, size: int) -> None:
        """By all-to-all, because gloo's all-gather goes round a ring."""
        self._size, self._received = size, bytearray(size * self._world)
        sent = bytearray(self._body[:size].ljust(size) * self._world)
        buffers = [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in (self._received, sent)]
        self._work = self._backend.alltoall_base(*buffers, [], [])

    def finish(self, gives_up: Callable[[], bool] | None = None) -> list[Any] | None:
        """Every rank's message, by rank. None if `gives_up` said so meanwhile; it can then be called again."""
        while self._wait(gives_up):
            received = memoryview(self._received)
            frames = [received[start : start + self._size] for start in range(0, len(received), self._size)]
            longest = _HEADER + max(int.from_bytes(frame[:_HEADER]) for frame in frames)
            if longest <= self._size:
                return [pickle.loads(frame[_HEADER:]) for frame in frames]
            self._send(longest)
        return None

    def _wait(self, gives_up: Callable[[], bool] | None) -> bool:
        pause = _FIRST_PAUSE
        while gives_up is not None and not self._work.is_completed():
            try:
                self._work.wait(timedelta(seconds=pause))
            except RuntimeError:  # the pause is over; a real failure is raised again below
                if gives_up():
                    return False
                pause = min(2 * pause, _LONGEST_PAUSE)
        self._work.wait()
        return True
