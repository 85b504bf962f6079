"""Saves the rounds of a steady step.

A *run* is the gathers and reductions between two other requests, such as those of one backward. They are harmless when
nobody wanted them. So once a run has come twice in the same order, the ranks *replay* it without asking each other. A
rank that needs something else in the middle finishes the replay first, because its peers may have launched those
collectives already. What no rank wanted is dropped from the plan afterwards.

A replay begins with a round in which all ranks ask for its first request. But all know which run came next the last
time that they were at this point. A rank that wants just that one *goes ahead*: it sends its message, and reads the
answers only before the run's first reduction. If some rank wanted something else, that one has to serve the gathers
up to there, and the replay ends. So all reductions still have every rank's gradients, and no rounding changes.
"""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .requests import Phase, Request

REPLAYABLE = (Phase.FORWARD, Phase.BACKWARD)
_CAUTION = 64  # runs that begin with a round, after one that it was wrong to go ahead with

Step = tuple[Request, Any]  # with its target, which is held so that it lives until it has been replayed


class Offer(NamedTuple):
    """What a rank says about replaying in a round."""

    length: int  # of the plan that it would replay if its own request started a run
    unwanted: int  # a bit for each request of the current run that it only carried out for the others
    disturbed: bool  # whether the ranks had better not go ahead
    catches_up: bool  # Its request is a gather that the others went ahead with, so they must not reduce without it.


class _Point(NamedTuple):
    """Of the request before a run. The order tells one optimizer's step from another's."""

    phase: int
    order: int


_FORWARD_END = _Point(Phase.FORWARD_END, 0)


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
        self._next: dict[_Point, Request] = {}  # the first request of the run that last came after that point
        self._run: _Run | None = None
        self._point = _Point(Phase.MEET, 0)
        self._offered: list[Step] = []
        self._caution = 0
        self.disturbed = False  # on this rank, since the last round
        # After ranks have gone ahead, one may be behind, and wait with a request. That is over when all are known to
        # want the same, or a round gets this far.
        self.unasked_until: Phase | None = None
        self._served_early: set[Request] = set()

    def forget(self) -> None:
        self._plans.clear()
        self._next.clear()
        self._caution = 0

    @property
    def is_under_way(self) -> bool:
        return self._run is not None and bool(self._run.ahead)

    @property
    def is_cautious(self) -> bool:
        return bool(self._caution) or self.disturbed

    @property
    def reduces_next(self) -> bool:
        return self._run is not None and bool(self._run.ahead) and not _is_gather(self._run.ahead[0])

    def next_step(self, mine: Request) -> Step | None:
        """What to carry out without a round, while a replay is under way."""
        run = self._run
        if run is None or not run.ahead:
            return None
        step = run.ahead.popleft()
        if step[0] != mine:
            run.unwanted |= 1 << len(run.done)
            if self.unasked_until is not None and _is_gather(step):
                self._served_early.add(step[0])
        run.done.append(step[0])
        return step

    # With a round

    def offer(self, mine: Request) -> Offer:
        catches_up = mine in self._served_early
        if self._run is not None:
            return Offer(0, self._run.unwanted, self.disturbed, catches_up)
        self._offered = self._steps((self._point.phase, mine))
        return Offer(len(self._offered), 0, self.disturbed, catches_up)

    def after_round(self, winner: Request, unanimous: bool, offers: list[Offer]) -> None:
        offered, self._offered, self.disturbed = self._offered, [], False
        if any(offer.disturbed for offer in offers):
            self._caution = _CAUTION
        if self.unasked_until is not None and (unanimous or winner.phase >= self.unasked_until):
            self.unasked_until = None
            self._served_early.clear()
        self._served_early.discard(winner)
        if winner.phase not in REPLAYABLE:
            self._close_run(offers)
            self._point = _Point(winner.phase, winner.order)
        elif self._run is not None:
            self._run.done.append(winner)
        elif unanimous:
            self._run = _Run((self._point.phase, winner), [winner])
            self._next[self._point] = winner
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
        self._caution = max(self._caution - 1, 0)

    def _steps(self, key: tuple) -> list[Step]:
        """Empty unless this rank could replay that plan."""
        plan = self._plans.get(key)
        steps = [(request, self._find(request.target)) for request in plan.requests] if plan and plan.came_twice else []
        return steps if all(target is not None for _, target in steps) else []

    # Without one

    def _expected(self) -> tuple:
        """The key of the run that comes next as a rule. While a run is open, that is a forward, and has just ended."""
        point = self._point if self._run is None else _FORWARD_END
        return point.phase, self._next.get(point)

    def expects_backward(self) -> bool:
        """Whether a forward has just gone by its plan, and a backward is likely to go ahead after it."""
        run, (_, first) = self._run, self._expected()
        if self.is_cautious or run is None or first is None or first.phase != Phase.BACKWARD:
            return False
        plan = self._plans.get(run.key)
        return run.key[1].phase == Phase.FORWARD and not run.unwanted and plan is not None and run.done == plan.requests

    def may_go_ahead(self, mine: Request, after_forward: bool) -> bool:
        """`after_forward` says that this rank has postponed its wait at the end of forward."""
        key = self._expected()
        if key[1] != mine or self.is_cautious:
            return False
        if not (self.expects_backward() if after_forward else self._run is None):
            return False
        # No rank is asked whether it still has the targets. It has, if they all belong to the model that this one uses.
        return len({target.model for _, target in self._steps(key)}) == 1

    def expected_start(self, target: int) -> Request | None:
        """The first request of the backward that comes next as a rule, if that has one for `target`."""
        key = self._expected()
        plan = self._plans.get(key) if self._run is None else None
        if plan is None or key[1].phase != Phase.BACKWARD or all(each.target != target for each in plan.requests):
            return None
        return key[1]

    def begin_expected(self, find: Callable[[int], Any]) -> None:
        """Some rank has gone ahead. This `find` raises if a target is gone."""
        key = self._expected()
        steps = deque((request, find(request.target)) for request in self._plans[key].requests)
        if self._run is not None:
            self._point = _FORWARD_END
        self._run = _Run(key, [], steps)
        self._served_early.clear()
        self.unasked_until = Phase.FORWARD_END if steps[-1][0].phase == Phase.FORWARD else Phase.MICRO_END

    def stop_before_reductions(self) -> None:
        """Some rank did not want the run that others went ahead with."""
        self._caution = _CAUTION
        if (run := self._run) is not None:
            run.ahead = deque(itertools.takewhile(_is_gather, run.ahead))
            if not (run.done or run.ahead):
                self._run = None


def _is_gather(step: Step) -> bool:
    return step[0].method == "gather"
