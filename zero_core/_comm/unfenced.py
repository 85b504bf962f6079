"""Lets a rank out of the fence when a peer has launched the same foreign collective without stopping there.

One rank may call `all_reduce(async_op=True)` where another makes the blocking call. Only the second waits at the fence,
and it would wait for ever, because the first is by then blocked outside plain-zero. So a rank that passes the fence
says so in the rendezvous store and in its next messages, and a rank that has waited for a while looks there.
"""

import contextlib
import itertools
import json
from typing import Any

from .communicator import Communicator

Position = tuple[int, int]  # a process group's key, and the number of a collective in that group


class Unfenced:
    def __init__(self, comm: Communicator) -> None:
        self.mine: dict[int, int] = {}  # by group, the last collective that this rank launched without the others
        self._anyones: dict[int, int] = {}  # the same over all ranks, as far as this one knows
        self._comm = comm
        self._store: Any = None
        self._peers = itertools.cycle([rank for rank in range(comm.world) if rank != comm.rank])

    def start(self) -> None:
        """Goes before a meeting. A restarted job may find the entries of the one that died."""
        if self._store is None and self._comm.groups.parent is not None:
            # A connection of its own, since the program may be blocked in a call to the group's.
            self._store = self._comm.groups.parent.get_group_store().clone()  # type: ignore[attr-defined]
            self._publish(rounds=0)

    def record(self, position: Position, rounds: int) -> None:
        """This rank launches a collective without the others, after so many rounds."""
        group, number = position
        self.mine[group] = number
        self._publish(rounds)

    def is_launched(self, position: Position) -> bool:
        group, number = position
        return self._anyones.get(group, 0) >= number

    def look_up(self, position: Position, current_round: int) -> bool:
        """Whether this rank may leave the round that it waits in. Each call asks after one more peer."""
        key = self._key(next(self._peers))
        with contextlib.suppress(RuntimeError):  # the store dies with its process, and the round then fails by itself
            rounds, launched = json.loads(self._store.get(key))
            # What a peer launched before this round is in its message too, so all ranks will know that this one left.
            if rounds < current_round:
                self._learn(dict(launched))
        return self.is_launched(position)

    def overtakes(self, launched: list[dict[int, int]], waiting: list[Position | None]) -> bool:
        """From a round's messages: whether a rank waits before a collective that another has launched."""
        if not any(waiting):
            return False
        for theirs in launched:
            self._learn(theirs)
        return any(theirs.get(group, 0) >= number for group, number in filter(None, waiting) for theirs in launched)

    def _learn(self, launched: dict[int, int]) -> None:
        for group, number in launched.items():
            self._anyones[group] = max(number, self._anyones.get(group, 0))

    def _publish(self, rounds: int) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.set(self._key(self._comm.rank), json.dumps([rounds, list(self.mine.items())]))

    def _key(self, rank: int) -> str:
        return f"plain_zero/unfenced/{self._comm.name}/{rank}"
