"""Agree, then communicate: no collective ever follows one rank's own control flow.

Ranks may run different modules, skip a backward, or read weights alone. So a rank that needs a collective makes a
*request*. In a *round* the ranks exchange their requests, and all carry out the one that sorts first, whether they
wanted it or not. The rest ask again. To carry out another rank's request is to *serve* it, and a rank that waits here
goes on serving.
"""

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from .._base.errors import ZeroError
from .._base.modes import internal, profiled
from .communicator import Communicator
from .diagnosis import describe
from .replay import Offer, Replay
from .requests import Phase, Request, first
from .threads import Turn, refuse_fork
from .unfenced import Position, Unfenced

_meetings = itertools.count(1)


class _Message(NamedTuple):
    """What a rank sends in a round. Its parts travel as plain tuples, which pickle shorter and faster."""

    request: tuple
    offer: tuple
    note: Any  # for the other ranks at the same meeting
    position: Position | None  # of the foreign collective that the rank waits before
    unfenced: dict[int, int]


class _Outcome(NamedTuple):
    winner: Request
    notes: list[Any]


class Coordinator:
    """One serves all the models on a process group, since one backward may cross several."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.rounds = 0
        self.last_meeting = 0  # orders this process's coordinators alike on all the ranks that they share
        self.unfenced = Unfenced(comm)
        self.turn = Turn()
        self._process = os.getpid()
        self._ids = itertools.count(1)
        self._targets: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._replay = Replay(self._targets.get)

    def register(self, target: Any) -> int:
        """An id by which ranks name `target` to each other. All ranks register their objects in the same order."""
        key = next(self._ids)
        self._targets[key] = target
        return key

    def find(self, key: int) -> Any:
        if (target := self._targets.get(key)) is None:
            raise ZeroError(
                f"Another rank uses a sharded model or optimizer that rank {self.comm.rank} has deleted. "
                "Keep it on every rank until all are done with it."
            )
        return target

    def knows(self, target: Any) -> bool:
        return self._targets.get(target.id) is target

    def forget_plans(self) -> None:
        """For when the buckets have changed."""
        self._replay.forget()

    def request(self, phase: Phase, method: Any, *args: Any) -> Any:
        """Has every rank call `method(*args)`, and returns this rank's result. One rank alone may ask.

        `method` is bound to an object whose `id` is from `register`. The arguments are small and comparable.
        """
        with internal():
            if self.comm.world == 1:
                return _carry_out(method, args)
            target = method.__self__.id
            order = -target if phase == Phase.BACKWARD else target  # Backward reaches the last buckets first.
            return self._ask(Request(int(phase), order, target, method.__name__, args))

    def wait_at(self, phase: Phase, label: str) -> None:
        """Serves the other ranks until none of them has an earlier request."""
        if self.comm.world > 1:
            with internal():
                self._ask(Request(int(phase), 0, 0, label, ()))

    def meet(self, label: str, note: Any = None, joinable: int = 0) -> list[Any]:
        """Returns each rank's `note` once all are at `label`. Until the next request they may communicate directly.

        Ranks in `join` come to a meeting only if it names the id of a `joinable` object. Their note is None.
        """
        self.turn.training_thread = threading.get_ident()
        if self.comm.world == 1:
            return [note]
        with internal():
            return self._ask(Request(int(Phase.MEET), joinable, 0, label, ()), note).notes

    def meet_before_collective(self, name: str, position: Position, note: Any) -> list[Any] | None:
        """Like `meet`, but returns None as soon as some rank is known to have launched that collective already."""
        label = f"a collective of the program's own ({name})"  # Different ones would hang, so they must not meet.
        with internal():
            outcome = self._ask(Request(int(Phase.MEET), 0, 0, label, ()), note, position)
        return None if outcome is None else outcome.notes

    def join(self, take_part: Callable[[Any, list[Any]], None]) -> None:
        """Serves the other ranks until all have joined.

        At each of their meetings until then, it calls `take_part` with the joinable object and the meeting's notes.
        """
        while self.comm.world > 1:
            with internal():
                winner, notes = self._ask(Request(int(Phase.JOIN), 0, 0, "out of data", ()))
            if winner.phase == Phase.JOIN:
                return
            take_part(self.find(winner.order), notes)

    def _ask(self, mine: Request, note: Any = None, position: Position | None = None) -> Any:
        refuse_fork(self._process)
        with self.turn:
            self.comm.diagnosis.activity = mine.describe()
            self.turn.waits_for_ranks = True
            try:
                return self._serve_until(mine, note, position)
            finally:
                self.turn.waits_for_ranks = False

    def _serve_until(self, mine: Request, note: Any, position: Position | None) -> Any:
        """Returns the result of this rank's request, or the outcome of the round that ended its wait."""
        while True:
            while step := self._replay.next_step(mine):
                request, target = step
                result = _carry_out(getattr(target, request.method), request.args)
                if request == mine:
                    return result
            if position is not None and self.unfenced.is_launched(position):
                return None
            if (outcome := self._round(mine, note, position)) is None:
                continue
            winner = outcome.winner
            if winner.target:
                result = _carry_out(getattr(self.find(winner.target), winner.method), winner.args)
                if winner == mine:
                    return result
            elif winner == mine or winner.phase == Phase.MEET:
                return outcome

    def _round(self, mine: Request, note: Any, position: Position | None) -> _Outcome | None:
        """None if nothing was agreed, because a rank has left the round for a foreign collective."""
        gives_up = None if position is None else functools.partial(self.unfenced.look_up, position, self.rounds + 1)
        if not self.comm.catch_up(gives_up):
            return None
        message = _Message(tuple(mine), tuple(self._replay.offer(mine)), note, position, self.unfenced.mine.copy())
        self.rounds += 1
        with profiled("agree"):
            messages = [_Message(*each) for each in self.comm.exchange(tuple(message), gives_up)]
        if not messages or self.unfenced.overtakes([m.unfenced for m in messages], [m.position for m in messages]):
            return None

        requests = [Request(*message.request) for message in messages]
        winner = first(requests)
        unanimous = all(request == winner for request in requests)
        self._replay.after_round(winner, unanimous, [Offer(*message.offer) for message in messages])
        if winner.phase == Phase.MEET and not unanimous:
            _require_rest_joined(requests, winner)
        if winner.phase == Phase.MEET and not any(message.position for message in messages):
            self.last_meeting = next(_meetings)
        notes = [message.note if request == winner else None for message, request in zip(messages, requests)]
        return _Outcome(winner, notes)


def _require_rest_joined(requests: list[Request], meeting: Request) -> None:
    is_joinable = bool(meeting.order)
    if not (is_joinable and all(request == meeting or request.phase == Phase.JOIN for request in requests)):
        raise ZeroError(
            f"The ranks are at different points of the program: {describe([r.method for r in requests])}. "
            "Every rank must make these calls, equally often and in the same order."
        )


def _carry_out(method: Callable, args: tuple) -> Any:
    with profiled(method.__name__):
        return method(*args)
