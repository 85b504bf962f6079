"""Work on CPU tensors that goes on in the background after `step()` has returned.

Whoever hands out such a tensor calls `wait_for` first, so no program can tell.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from .._base.executors import submit

_tasks: dict[int, "Task"] = {}  # by the address of each storage that it uses


class Task:
    def __init__(self, executor: ThreadPoolExecutor, function: Callable[[], None], tensors: Iterable[Tensor]) -> None:
        """`function` must keep the tensors alive. Earlier work on them must be done, or ahead in the same thread."""
        self.was_late = False  # whether anyone has had to wait for it
        self._addresses = set(map(_address, tensors))
        self._functions = [function]
        self._future = submit(executor, self._run)
        _tasks.update(dict.fromkeys(self._addresses, self))

    def _run(self) -> None:
        self._functions.pop()()  # Its tensors are let go of before anyone hears that it is done.

    def wait(self) -> None:
        self.was_late |= not self._future.done()
        self._future.result()
        for address in self._addresses:
            if _tasks.get(address) is self:
                _tasks.pop(address, None)


def wait_for(tensor: Tensor | None) -> None:
    if _tasks and tensor is not None and tensor.is_cpu and (task := _tasks.get(_address(tensor))):
        task.wait()


def wait_for_all() -> None:
    for task in list(_tasks.values()):
        task.wait()


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


os.register_at_fork(before=wait_for_all)  # The child would have no thread to finish it.
