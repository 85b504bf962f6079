"""Slurm's signal that a job is about to be requeued.

Lightning saves inside the signal's handler. That may interrupt a gather or a step, on each rank at another point. So
here the handler only takes note, and the ranks run Lightning's together, between two steps.
"""

import signal
import threading
from typing import Any

from torch import nn

from zero_core import adapter


class Requeue:
    def __init__(self, number: int, handler: Any) -> None:
        self._number = number
        self._handler = handler
        self._is_asked = False
        signal.signal(number, self._note)  # Lightning puts the earlier handlers back when it ends.

    @staticmethod
    def take_over(environment: Any) -> "Requeue | None":
        """None unless Lightning has set a handler for it."""
        if not getattr(environment, "auto_requeue", False) or threading.current_thread() is not threading.main_thread():
            return None
        handler = signal.getsignal(environment.requeue_signal)
        is_lightnings = type(handler).__name__ == "_HandlersCompose"
        return Requeue(environment.requeue_signal, handler) if is_lightnings else None

    def _note(self, *_: Any) -> None:
        self._is_asked = True

    def is_due(self, model: nn.Module) -> bool:
        """Whether any rank has had the signal. Every rank calls it."""
        return any(adapter.meet(model, "the start of a training batch", self._is_asked))

    def save_and_requeue(self) -> None:
        self._handler(self._number, None)
        self._is_asked = False
