"""Tells when a backward first reaches us, and when the outermost one has ended."""

from collections.abc import Callable
from typing import Any

from .._base import torch_autograd


class BackwardEnd:
    """Past 60 levels of reentrant backwards torch reports an end too early, so `on_end` must be safe to repeat."""

    def __init__(self, on_begin: Callable[[], None], on_end: Callable[[], None]) -> None:
        self._on_begin = on_begin
        self._on_end = on_end
        self._expected: set[int] = set()  # the ids of the backwards that will report their end

    def expect(self) -> None:
        """Call it from inside a backward, as often as is convenient."""
        backward = torch_autograd.backward_id()
        if backward not in self._expected and backward != -1:
            self._expected.add(backward)
            torch_autograd.at_end_of_backward(self._ended)
            self._on_begin()

    def reset(self) -> None:
        """A backward that raised never reports its end."""
        self._expected.clear()

    def _ended(self) -> None:
        node: Any = torch_autograd.running_node()
        if node is None:
            self._on_end()
            return

        # This was a reentrant segment, as in gradient checkpointing, and `node` belongs to the backward around it.
        def expect_outer_backward(*_: Any) -> None:
            handle.remove()
            self.expect()

        handle = node.register_hook(expect_outer_backward)
