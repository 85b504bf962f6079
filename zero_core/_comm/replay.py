"""Saves the rounds of a steady step.

A *run* is the gathers and reductions between two other requests, such as those of one backward. They are harmless when
nobody wanted them. So once a run has come twice in the same order, the ranks *replay* it without asking each other. A
rank that needs something else in the middle finishes the replay first, because its peers may have launched those
collectives already. What no rank wanted is dropped from the plan afterwards.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .requests import Phase, Request

_REPLAYABLE = (Phase.FORWARD, Phase.BACKWARD)

Step = tuple[Request, Any]  # with its target, which is held so that it lives until it has been replayed


class Offer(NamedTuple):
    """What a rank says about replaying in a round."""

    length: int  # of the plan that it would replay if its own request started a run
    unwanted: int  # a bit for each request of the current run that it only carried out for the others


class _Plan(NamedTuple):
    requests: list[Request]
    came_twice: bool


@dataclass
class _Run:
    key: tuple
    done: list[Request]
    ahead: deque[Step] = field(default_factory=deque)
    unwanted: int = 0


class Replay:
    """It does not communicate. `find` gives the object with an id, or None if that is gone."""

    def __init__(self, find: Callable[[int], Any]) -> None:
        self._find = find
        self._plans: dict[tuple, _Plan] = {}  # by the phase before a run, and the run's first request
        self._run: _Run | None = None
        self._last_phase = int(Phase.MEET)
        self._offered: list[Step] = []

    def forget(self) -> None:
        self._plans.clear()

    def next_step(self, mine: Request) -> Step | None:
        """What to carry out without a round, while a replay is under way."""
        run = self._run
        if run is None or not run.ahead:
            return None
        step = run.ahead.popleft()
        if step[0] != mine:
            run.unwanted |= 1 << len(run.done)
        run.done.append(step[0])
        return step

    def offer(self, mine: Request) -> Offer:
        if self._run is not None:
            return Offer(0, self._run.unwanted)
        plan = self._plans.get((self._last_phase, mine))
        steps = [(request, self._find(request.target)) for request in plan.requests] if plan and plan.came_twice else []
        self._offered = steps if all(target is not None for _, target in steps) else []
        return Offer(len(self._offered), 0)

    def after_round(self, winner: Request, unanimous: bool, offers: list[Offer]) -> None:
        offered, self._offered = self._offered, []
        if winner.phase not in _REPLAYABLE:
            self._close_run(offers)
            self._last_phase = winner.phase
        elif self._run is not None:
            self._run.done.append(winner)
        elif unanimous:
            self._run = _Run((self._last_phase, winner), [winner])
            if all(offer.length == len(offered) for offer in offers):
                self._run.ahead.extend(offered[1:])

    def _close_run(self, offers: list[Offer]) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        unwanted_by_all = -1
        for offer in offers:
            unwanted_by_all &= offer.unwanted
        wanted = [request for index, request in enumerate(run.done) if not unwanted_by_all >> index & 1]
        earlier = self._plans.get(run.key)
        self._plans[run.key] = _Plan(wanted, came_twice=earlier is not None and earlier.requests == wanted)
