"""The fence: before a rank blocks in a collective of the program's own, it serves the ranks that still need it.

Every c10d collective is an operator, so one kernel in the dispatcher sees them all, whoever calls them and however the
function was imported. Only a blocking collective over all of a coordinator's ranks, on the training thread, waits.
Waiting before any other would hang programs that are correct, since the peers need not be on their way to it.
"""

import atexit
import contextlib
import os
import sys
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable

import torch
import torch.distributed as dist

from .._base import torch_autograd, torch_distributed, torch_modules
from .._base.errors import ZeroError
from .coordinator import Coordinator
from .groups import hang_up, is_private

# Gloo's threads free a collective's tensors just after it ends, with nothing to wait on. They need the GIL for that,
# and one that is still asking for it when Python shuts down aborts the process.
_EXIT_PAUSE = 0.1  # seconds

_fences: list["Fence"] = []  # those that are switched on


class Fence:
    """One for each coordinator."""

    def __init__(
        self,
        coordinator: Coordinator,
        has_shards: Callable[[], bool],
        last_requests: Callable[[], None],
        finish: Callable[[], None],
    ) -> None:
        """`has_shards` tells whether this rank still holds anything that a peer could ask for.

        `last_requests` is called when the program destroys the process group, and may go on without it.
        `finish` waits for work in the background that needs the process group.
        """
        self._coordinator = coordinator
        self._comm = coordinator.comm
        self._has_shards = has_shards
        self._last_requests = last_requests
        self._finish = finish
        self._launched: Counter[int] = Counter()  # collectives, by their group's key
        self._waited_in_forward = False
        self._process = os.getpid()

    @property
    def is_on(self) -> bool:
        return self in _fences

    def switch_on(self) -> None:
        """All ranks call it, just before they meet."""
        if self._comm.world > 1 and not self._comm.groups.simulated:
            self._coordinator.unfenced.start()
            torch_distributed.intercept_collectives(_before_collective, _before_shutdown)
            if self not in _fences:
                _fences.append(self)
            groups = self._comm.groups
            for other in _in_order():  # To models on the same or fewer ranks, `shard` is a collective of all ranks.
                if other is not self and groups.parent is not None:
                    other.before_collective(groups.parent, "shard", blocking=True)

    def go_last_if_idle(self) -> None:
        """Lets the fences of other process groups go first. All ranks call it, after they have detached a model."""
        if not any(self._comm.exchange(self._has_shards())):
            self._coordinator.last_meeting = -abs(self._coordinator.last_meeting)

    def start_of_forward(self) -> None:
        # Not in evaluation: ranks may run any number of those forwards, and then wait where they serve nobody.
        self._coordinator.peers_may_be_busy |= torch.is_grad_enabled()
        self._waited_in_forward = False

    def before_collective(self, group: dist.ProcessGroup, name: str, blocking: bool) -> None:
        if os.getpid() != self._process:
            return
        coordinator = self._coordinator
        is_collective = name not in torch_distributed.OTHER_CALLS
        is_of_all = is_collective and torch_distributed.group_includes(group, self._comm.groups.ranks)
        waits = is_of_all and self._waits(blocking)
        if threading.get_ident() == coordinator.turn.training_thread or torch_autograd.in_backward():
            coordinator.before_foreign_call(will_meet=waits, may_be_waited_for_later=not (blocking and is_collective))
        if not is_of_all:
            return
        key = zlib.crc32(group.group_name.encode())
        position = (key, self._launched[key] + 1)
        have_shards = None
        if waits:
            have_shards = coordinator.meet_before_collective(name, position, self._has_shards())
        self._launched[key] += 1  # This comes only now, since the wait may raise on this rank alone.
        if have_shards is None:
            coordinator.unfenced.record(position, coordinator.rounds)
        elif not any(have_shards):  # Nothing is sharded any more, so the program's collectives need not pay for this.
            _fences.remove(self)

    def _waits(self, blocking: bool) -> bool:
        on_training_thread = threading.get_ident() == self._coordinator.turn.training_thread
        if not (blocking and on_training_thread) or torch_autograd.in_backward():
            return False
        # A forward may have collectives in every layer, as with SyncBatchNorm. Once all ranks have reached the first,
        # they are in the same forward, and a wait at each of the others would only cost time.
        in_forward = torch_modules.in_module_forward()
        waits = not (in_forward and self._waited_in_forward)
        self._waited_in_forward = in_forward
        return waits

    def before_shutdown(self, group: dist.ProcessGroup) -> None:
        if group is self._comm.groups.parent or any(group in groups for groups in self._comm.all_groups()):
            error = sys.exception()
            if error is None and os.getpid() == self._process:
                with contextlib.suppress(ZeroError):  # A peer has died, and the program is ending anyway.
                    self._last_requests()
            self.serve_until_all_end(None if isinstance(error, SystemExit) else error)

    def serve_until_all_end(self, error: BaseException | None) -> None:
        """A script may end with `if rank == 0: save(model)`, for which rank 0 needs the others' shards."""
        _fences.remove(self)
        if os.getpid() != self._process or not self._comm.groups.exist():
            return
        if error is not None:  # This rank is dying of it, and the others must not be kept waiting for that news.
            diagnosis = self._comm.diagnosis
            diagnosis.report(diagnosis.activity if isinstance(error, ZeroError) else f"raised {error!r:.200}")
        elif self._has_shards():
            with contextlib.suppress(ZeroError, RuntimeError, ValueError):
                self._coordinator.meet("the end of the program")
                self._finish()


def _in_order() -> list[Fence]:
    """A rank serves one process group at a time. The one that last stepped is the likeliest to need it."""
    return sorted(_fences, key=lambda fence: -fence._coordinator.last_meeting)


def _before_collective(group: dist.ProcessGroup, name: str, blocking: bool) -> None:
    if _fences and not is_private(group):
        for fence in _in_order():
            fence.before_collective(group, name, blocking)


def _before_shutdown(group: dist.ProcessGroup) -> None:
    for fence in _in_order():
        fence.before_shutdown(group)


@atexit.register
def _at_exit() -> None:
    error = getattr(sys, "last_value", None)
    for fence in _in_order():
        fence.serve_until_all_end(error)
    if dist.is_initialized() and dist.get_world_size() > 1:
        time.sleep(_EXIT_PAUSE)
    if error is not None and hang_up():
        # The error may have left a collective that only this rank has launched. Otherwise that would end whenever the
        # peer exits, perhaps just as Python shuts down here.
        time.sleep(_EXIT_PAUSE)
