"""Private process groups over the ranks of the user's, so that our collectives never pair up with theirs."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._base import torch_distributed
from .._base.errors import ZeroError
from . import interface

_PRIVATE = "plain_zero_"  # starts the description of each of our groups
_UNUSED_TAG = 2**15

_gloo_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()  # with their process


class PrivateGroups:
    """They are made at their first use, which all ranks reach together."""

    def __init__(self, parent: dist.ProcessGroup | None, teams: list[list[int]]) -> None:
        """`teams` divide the parent's ranks. The groups link only the team that this rank is in."""
        self.parent = parent
        self.teams = teams
        self.ranks = next(team for team in teams if parent is None or dist.get_rank() in team)
        # Under torch's fake backend one process stands for all ranks, to measure a rank's memory and CPU time.
        self.simulated = parent is not None and dist.get_backend(parent) == "fake"
        self.timeout = timedelta(minutes=30)
        self._groups: dict[str, dist.ProcessGroup] = {}

    def set_timeout(self, seconds: float) -> None:
        self.timeout = timedelta(seconds=seconds)
        if not self.simulated:
            for group in self._groups.values():
                group.set_timeout(self.timeout)

    def __contains__(self, group: dist.ProcessGroup) -> bool:
        return any(group is own for own in self._groups.values())

    def exist(self) -> bool:
        """False after `destroy_process_group()`."""
        return self.parent is None or torch_distributed.group_exists(self.parent)

    def require_alive(self) -> None:
        if not self.exist():
            raise ZeroError(
                "This needs the other ranks' shards, but the process group has been destroyed. Do it before "
                "destroy_process_group(), or call engine.detach() before that."
            )

    def get(self, purpose: str) -> dist.ProcessGroup:
        """The group for "messages", or for tensors on a device type such as "cuda"."""
        self.require_alive()
        if purpose not in self._groups:
            self._groups[purpose] = dist.new_group(self.ranks) if self.simulated else self._make(purpose)
        return self._groups[purpose]

    def _make(self, purpose: str) -> dist.ProcessGroup:
        assert self.parent is not None
        backends = dict(pair.split(":") for pair in dist.get_backend_config(self.parent).split(","))
        backend = "gloo" if purpose in ("messages", "cpu") else backends.get(purpose, "nccl")
        options: Any = {"timeout": self.timeout, "backend": backend, "group_desc": _PRIVATE + purpose}
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch_distributed.without_splitting())
            if backend == "gloo":
                stack.enter_context(_polite_threads())
                stack.enter_context(interface.reachable(dist.get_world_size()))
            if self.parent.size() < dist.get_world_size():  # The ranks outside the parent are not here to help.
                group = torch_distributed.group_among(self.parent, self.ranks, **options)
            else:
                group = [dist.new_group(team, **options) for team in self.teams][self.teams.index(self.ranks)]
        if backend == "gloo":
            _gloo_groups[group] = os.getpid()
        return group


def hang_up() -> bool:
    """Makes all that still waits on our gloo groups fail now. They cannot be used again. False if there are none.

    Gloo has no call for that, but it closes all of a group's connections when a wait times out.
    """
    groups = [group for group, process in _gloo_groups.items() if process == os.getpid()]
    for group in groups:
        backend, nothing = torch_distributed.cpu_backend(group), [torch.empty(1, device="cpu")]
        for peer in set(range(group.size())) - {group.rank()}:  # One that has gone fails without a timeout.
            with contextlib.suppress(RuntimeError):
                backend.recv(nothing, peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
    return bool(groups)


def is_private(group: dist.ProcessGroup) -> bool:
    return group.group_desc.startswith(_PRIVATE)


@contextlib.contextmanager
def _polite_threads() -> Iterator[None]:
    """Threads started in here never preempt another when they wake.

    Gloo's socket thread spins while another thread holds a connection's lock. If it has preempted that very thread,
    it spins for a whole time slice, which makes a round several times slower when ranks share cores.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError, OSError):  # This is for Linux only, and a sandbox may forbid it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
