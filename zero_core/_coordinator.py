"""Agree, then communicate: no collective ever follows one rank's own control flow.

A rank that needs something from the others makes a *request*. In a *round* the ranks exchange their requests and all
carry out the one that sorts first, whether they wanted it or not; the rest ask again. A *fence* is a request that only
says "I have got this far", so a rank that waits at one goes on serving the others.

Gathers and reductions are harmless when nobody wanted them. So a run of them that came twice in the same order is
*replayed* without rounds from then on. A rank that departs from a replay finishes it first, because its peers may have
launched those collectives already.
"""

import functools
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from . import _torch
from ._collectives import Wire
from ._diagnosis import describe
from ._errors import ZeroError
from ._threads import Turn, refuse_fork
from ._unfenced import Position, Unfenced


class Phase(IntEnum):
    """The order of requests. It follows a training step, so that the rank that lags is served first."""

    READ = 0  # of weights or optimizer state, which nothing before the step changes
    FORWARD = 1
    FORWARD_END = 2
    SCOPE_END = 3  # of generate() or gathered(), which hold any number of forwards
    TOUCH = 4  # of a stage-3 weight outside forward and backward
    WRITE = 5  # to a stage-3 weight; asks whether the other ranks wrote the same
    SAVE = 6  # before backward, or ranks that train on would finish theirs without the rank that saves
    BACKWARD = 7
    RELAYOUT = 8
    MICRO_END = 9  # of a backward that others may repeat before this step's last: no_sync, autograd.grad
    BACKWARD_END = 10
    READ_GRAD = 11  # waits for ranks that run more backwards
    NORM = 12
    EDIT_GRAD = 13  # waits for ranks that still read the unedited gradients
    MEET = 14  # every rank must ask for the same thing: step, barrier, load, a collective of the program's own
    JOIN = 15  # this rank has run out of data, and takes part in the steps of those that have not


_REPLAYABLE = (Phase.FORWARD, Phase.BACKWARD)
_READS_GRADIENTS = (Phase.READ_GRAD, Phase.NORM)


class Request(NamedTuple):
    """Every rank is to call `method(*args)` on its object with the id `target`. A fence has only a label."""

    phase: int
    order: int  # within the phase; for a meeting, the id of what a rank that has joined is to do there
    target: int
    method: str
    args: tuple


class _Message(NamedTuple):
    """What a rank sends in a round."""

    request: tuple
    note: Any  # for the other ranks at the same meeting
    replay_length: int
    unwanted: int
    position: Position | None  # of the foreign collective that the rank waits before
    unfenced: dict[int, int]


class _Outcome(NamedTuple):
    winner: Request
    notes: list[Any]


@dataclass
class _Run:
    """Gathers and reductions since the last other request, from the first one that all ranks wanted."""

    key: tuple
    done: list[Request] = field(default_factory=list)
    ahead: deque[tuple[Request, Any]] = field(default_factory=deque)  # of a replay, with their targets
    unwanted: int = 0  # a bit for each of `done`


class Coordinator:
    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.rounds = 0
        self.unfenced = Unfenced(wire)
        self.turn = Turn()
        self._process = os.getpid()
        self._ids = itertools.count(1)
        self._targets: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._plans: dict[tuple, tuple[list[Request], bool]] = {}  # the last run, and whether it came twice
        self._run: _Run | None = None
        self._last_phase = int(Phase.MEET)

    def register(self, target: Any) -> int:
        """An id by which ranks name `target` to each other. All ranks register their objects in the same order."""
        key = next(self._ids)
        self._targets[key] = target
        return key

    def find(self, key: int) -> Any:
        if (target := self._targets.get(key)) is None:
            raise ZeroError(
                f"Another rank uses a sharded model or optimizer that rank {self.wire.rank} has deleted. "
                "Keep it on every rank until all are done with it."
            )
        return target

    def forget_plans(self) -> None:
        self._plans.clear()

    def call(self, phase: Phase, target: Any, method: str, *args: Any) -> Any:
        """Has every rank call `target.method(*args)`, and returns this rank's result."""
        order = -target.id if phase == Phase.BACKWARD else target.id
        with _torch.internal():
            if self.wire.world == 1:
                return _carry_out(target, method, args)
            return self._request(Request(int(phase), order, target.id, method, args))

    def fence(self, phase: Phase, label: str) -> None:
        """Serves the other ranks until none has an earlier request."""
        if self.wire.world > 1:
            with _torch.internal():
                self._request(Request(int(phase), 0, 0, label, ()))

    def meet(self, label: str, note: Any = None, joinable: int = 0) -> list[Any]:
        """Returns each rank's `note` once all are at `label`. Until the next request they may communicate directly.

        Ranks in `join` come to a meeting only if it names the id of a `joinable` object. Their note is None.
        """
        self.turn.training_thread = threading.get_ident()
        if self.wire.world == 1:
            return [note]
        with _torch.internal():
            return self._request(Request(int(Phase.MEET), joinable, 0, label, ()), note).notes

    def meet_before_collective(self, name: str, position: Position, note: Any) -> list[Any] | None:
        """Like `meet`, but returns None as soon as some rank is known to have launched that collective already."""
        label = f"a collective of the program's own ({name})"  # different ones would hang, so they must not meet
        with _torch.internal():
            outcome = self._request(Request(int(Phase.MEET), 0, 0, label, ()), note, position)
        return outcome and outcome.notes

    def join(self, take_part: Callable[[Any, list[Any]], None]) -> None:
        """Serves the other ranks until all have joined.

        At each of their meetings until then it calls `take_part` with the joinable object and the meeting's notes.
        """
        while self.wire.world > 1:
            with _torch.internal():
                winner, notes = self._request(Request(int(Phase.JOIN), 0, 0, "out of data", ()))
            if winner.phase == Phase.JOIN:
                return
            take_part(self.find(winner.order), notes)

    def _request(self, mine: Request, note: Any = None, position: Position | None = None) -> Any:
        refuse_fork(self._process)
        with self.turn:
            self.wire.activity = _ACTIVITIES[mine.phase] if mine.target else mine.method
            self.turn.waits_for_ranks = True
            try:
                return self._serve_until(mine, note, position)
            finally:
                self.turn.waits_for_ranks = False

    def _serve_until(self, mine: Request, note: Any, position: Position | None) -> Any:
        while True:
            while self._run and self._run.ahead:
                request, target = self._run.ahead.popleft()
                self._run.unwanted |= (request != mine) << len(self._run.done)
                self._run.done.append(request)
                result = _carry_out(target, request.method, request.args)
                if request == mine:
                    return result
            if position is not None and self.unfenced.is_launched(position):
                return None
            if (outcome := self._round(mine, note, position)) is None:
                continue
            winner = outcome.winner
            if winner.target:
                result = _carry_out(self.find(winner.target), winner.method, winner.args)
                if winner == mine:
                    return result
            elif winner == mine or winner.phase == Phase.MEET:
                return outcome

    def _round(self, mine: Request, note: Any, position: Position | None) -> _Outcome | None:
        """None if nothing was agreed, because a rank has left the round for a foreign collective."""
        key = (self._last_phase, mine)
        replay = [] if self._run else self._plan(key)
        unwanted = self._run.unwanted if self._run else 0
        message = _Message(tuple(mine), note, len(replay), unwanted, position, self.unfenced.mine.copy())
        gives_up = position and functools.partial(self.unfenced.look_up, position, self.rounds + 1)
        if not self.wire.catch_up(gives_up):
            return None
        self.rounds += 1
        with _torch.profiled("agree"):
            received = self.wire.exchange(tuple(message), gives_up)
        if not received:
            return None
        messages = [_Message(*each) for each in received]
        if self.unfenced.overtakes([m.unfenced for m in messages], [m.position for m in messages]):
            return None

        requests = [Request(*message.request) for message in messages]
        winner = _first(requests)
        if winner.phase not in _REPLAYABLE:
            self._close_run([message.unwanted for message in messages])
            self._last_phase = winner.phase
        elif self._run:
            self._run.done.append(winner)
        elif all(request == mine for request in requests):
            agreed = all(message.replay_length == len(replay) for message in messages)
            self._run = _Run(key, [winner], deque(replay[1:] if agreed else ()))
        if winner.phase == Phase.MEET:
            _require_one_place(requests, winner)
        notes = [message.note if request == winner else None for message, request in zip(messages, requests)]
        return _Outcome(winner, notes)

    def _plan(self, key: tuple) -> list[tuple[Request, Any]]:
        requests, repeated = self._plans.get(key, ([], False))
        replay = [(request, self._targets.get(request.target)) for request in requests] if repeated else []
        return replay if all(target is not None for _, target in replay) else []

    def _close_run(self, unwanted: list[int]) -> None:
        if run := self._run:
            nobody = -1
            for bits in unwanted:
                nobody &= bits
            wanted = [request for i, request in enumerate(run.done) if not nobody >> i & 1]
            self._plans[run.key] = (wanted, wanted == self._plans.get(run.key, (None,))[0])
            self._run = None


def _first(requests: list[Request]) -> Request:
    winner = min(requests)
    if winner.phase != Phase.SAVE:
        return winner
    # A rank that only reads gradients is not training on. It may be on its way to the same save, so wait for it.
    others = [request for request in requests if request.phase != Phase.SAVE]
    if others and min(others).phase in _READS_GRADIENTS:
        return min(others)
    # The lowest rank's save goes first: the main process may have one of its own to make before one with the others.
    return next(request for request in requests if request.phase == Phase.SAVE)


def _require_one_place(requests: list[Request], meeting: Request) -> None:
    if not all(request == meeting or (request.phase == Phase.JOIN and meeting.order) for request in requests):
        raise ZeroError(
            f"The ranks are at different points of the program: {describe([r.method for r in requests])}. "
            "Every rank must make these calls, equally often and in the same order."
        )


def _carry_out(target: Any, method: str, args: tuple) -> Any:
    with _torch.profiled(method):
        return getattr(target, method)(*args)


_ACTIVITIES: dict[int, str] = {
    Phase.READ: "reading sharded weights or optimizer state",
    Phase.FORWARD: "gathering weights in forward",
    Phase.TOUCH: "reading a stage-3 parameter",
    Phase.WRITE: "writing to a stage-3 parameter",
    Phase.SAVE: "saving a checkpoint",
    Phase.BACKWARD: "in backward",
    Phase.RELAYOUT: "taking in new or changed parameters",
    Phase.MICRO_END: "at the end of backward",
    Phase.BACKWARD_END: "at the end of backward",
    Phase.READ_GRAD: "reading a gradient",
    Phase.NORM: "taking the gradient norm",
}
