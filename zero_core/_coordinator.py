"""Agree, then communicate: no collective ever follows one rank's own control flow.

A rank that needs something from the others makes a *request*. In a *round* the ranks exchange their requests and all
carry out the one that sorts first, whether they wanted it or not; the rest ask again. A *fence* is a request that only
says "I have got this far", so a rank that waits at one goes on serving the others.

Gathers and reductions are harmless when nobody wanted them. So a run of them that came twice in the same order is
*replayed* without rounds from then on. A rank that departs from a replay finishes it first, because its peers may have
launched those collectives already.
"""

import itertools
import weakref
from collections import deque
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from . import _torch
from ._collectives import Wire
from ._diagnosis import describe
from ._errors import ZeroError


class Phase(IntEnum):
    """The order of requests. It follows a training step, so that the rank that lags is served first."""

    READ = 0  # of weights or optimizer state, which nothing before the step changes
    FORWARD = 1
    FORWARD_END = 2
    SCOPE_END = 3  # of generate() or gathered(), which hold any number of forwards
    TOUCH = 4  # of a stage-3 weight outside forward and backward
    BACKWARD = 5
    RELAYOUT = 6
    MICRO_END = 7  # of a backward that others may repeat before this step's last: no_sync, autograd.grad
    BACKWARD_END = 8
    WRITE = 9  # to a stage-3 weight; waits for ranks that still use its old values
    READ_GRAD = 10  # waits for ranks that run more backwards
    NORM = 11
    EDIT_GRAD = 12  # waits for ranks that still read the unedited gradients
    MEET = 13  # every rank must ask for the same thing: step, barrier, save


_REPLAYABLE = (Phase.FORWARD, Phase.BACKWARD)


class Request(NamedTuple):
    """Every rank is to call `method(*args)` on its object with the id `target`. A fence has only a label."""

    phase: int
    order: int
    target: int
    method: str
    args: tuple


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

    def meet(self, label: str) -> None:
        """Returns when every rank is at `label`; until the next request they may then communicate directly."""
        self.fence(Phase.MEET, label)

    def _request(self, mine: Request) -> Any:
        self.wire.activity = _ACTIVITIES[mine.phase] if mine.target else mine.method
        while True:
            while self._run and self._run.ahead:
                request, target = self._run.ahead.popleft()
                self._run.unwanted |= (request != mine) << len(self._run.done)
                self._run.done.append(request)
                result = _carry_out(target, request.method, request.args)
                if request == mine:
                    return result
            winner = self._round(mine)
            result = _carry_out(self.find(winner.target), winner.method, winner.args) if winner.target else None
            if winner == mine:
                return result

    def _round(self, mine: Request) -> Request:
        key = (self._last_phase, mine)
        replay = [] if self._run else self._plan(key)
        self.rounds += 1
        with _torch.profiled("agree"):
            messages = self.wire.exchange((tuple(mine), len(replay), self._run.unwanted if self._run else 0))
        requests = [Request(*message[0]) for message in messages]
        winner, unanimous = min(requests), all(request == mine for request in requests)

        if winner.phase not in _REPLAYABLE:
            self._close_run([message[2] for message in messages])
            self._last_phase = winner.phase
        elif self._run:
            self._run.done.append(winner)
        elif unanimous:
            agreed = all(message[1] == len(replay) for message in messages)
            self._run = _Run(key, [winner], deque(replay[1:] if agreed else ()))
        if winner.phase == Phase.MEET and not unanimous:
            raise ZeroError(
                f"The ranks are at different points of the program: {describe([r.method for r in requests])}. "
                "Every rank must make these calls, equally often and in the same order."
            )
        return winner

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


def _carry_out(target: Any, method: str, args: tuple) -> Any:
    with _torch.profiled(method):
        return getattr(target, method)(*args)


_ACTIVITIES: dict[int, str] = {
    Phase.READ: "reading sharded weights or optimizer state",
    Phase.FORWARD: "gathering weights in forward",
    Phase.TOUCH: "reading a stage-3 parameter",
    Phase.BACKWARD: "in backward",
    Phase.RELAYOUT: "taking in new or changed parameters",
    Phase.MICRO_END: "at the end of backward",
    Phase.BACKWARD_END: "at the end of backward",
    Phase.WRITE: "writing to a stage-3 parameter",
    Phase.READ_GRAD: "reading a gradient",
    Phase.NORM: "taking the gradient norm",
}
