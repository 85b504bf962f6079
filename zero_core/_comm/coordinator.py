"""Agree, then communicate: no collective ever follows one rank's own control flow.

Ranks may run different modules, skip a backward, or read weights alone. So a rank that needs a collective makes a
*request*. In a *round* the ranks exchange their requests, and all carry out the one that sorts first, whether they
wanted it or not. The rest ask again. To carry out another rank's request is to *serve* it, and a rank that waits here
goes on serving.

A steady step blocks in three rounds: at the end of backward, for the norm, and in `step()`. Three things save the rest:

    replay       gathers and reductions that come in the same order as before need no round (replay.py)
    postponing   a wait on which nothing depends just now is made in the round of the next request
    summaries    a request says in short what the ranks would compare next; if all say the same, they need not
"""

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from .._base.errors import ZeroError
from .._base.modes import internal, profiled
from .._base.torch_autograd import in_backward
from .communicator import Communicator
from .replay import Replay, Step
from .requests import Phase, Request
from .rounds import Message, Round
from .threads import Turn, refuse_fork
from .unfenced import Position, Unfenced

Summary = Callable[[], Hashable]

_meetings = itertools.count(1)
_coordinators: weakref.WeakSet["Coordinator"] = weakref.WeakSet()  # of more than one rank


class _Postponed(NamedTuple):
    wait: Request
    then: Callable[[], None]


class Coordinator:
    """One serves all the models on a process group, since one backward may cross several."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.rounds = 0
        self.alike = False  # whether all ranks came to the last round with the same request and summary
        self.save_waits = False  # whether the last round let a read of gradients go ahead of some rank's save
        self.peers_may_be_busy = True  # from a meeting or a backward's end to the next tensor-parallel collective
        self.failure: str | None = None  # All ranks raise it in their next round, unless each has one.
        self.last_meeting = 0  # orders this process's coordinators alike on all the ranks that they share
        self.unfenced = Unfenced(comm)
        self.turn = Turn()
        self._process = os.getpid()
        self._ids = itertools.count(1)
        self._targets: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._replay = Replay(self._targets.get)
        self._postponed: _Postponed | None = None
        self._went_ahead = False  # and has yet to read the answers
        if comm.world > 1:
            _coordinators.add(self)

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

    def request(self, phase: Phase, method: Any, *args: Any, summary: Summary | None = None) -> Any:
        """Has every rank call `method(*args)`, and returns this rank's result. One rank alone may ask.

        `method` is bound to an object whose `id` is from `register`. The arguments are small and comparable.
        """
        with internal():
            if self.comm.world == 1:
                return _carry_out(method, args)
            target = method.__self__.id
            order = -target if phase == Phase.BACKWARD else target  # Backward reaches the last buckets first.
            return self._ask(Request(int(phase), order, target, method.__name__, args), summary=summary)

    def wait_at(self, phase: Phase, label: str) -> None:
        """Serves the other ranks until none of them has an earlier request."""
        if self.comm.world > 1:
            with internal():
                self._ask(Request(int(phase), 0, 0, label, ()))

    def postpone(self, phase: Phase, label: str, then: Callable[[], None] = lambda: None) -> None:
        """Like `wait_at` followed by `then`, but only at this rank's next request, or at `catch_up`."""
        self.catch_up()
        if self.comm.world == 1 or self._replay.is_under_way or self._replay.is_cautious:
            self.wait_at(phase, label)
            then()
        else:
            self._postponed = _Postponed(Request(int(phase), 0, 0, label, ()), then)

    def end_forward(self, may_be_trained: bool) -> None:
        """Serves the ranks that are still in their forward. If it went as usual, no rank is likely to need that."""
        if may_be_trained and self._replay.expects_backward():
            self.postpone(Phase.FORWARD_END, "the end of forward")
        else:
            self.wait_at(Phase.FORWARD_END, "the end of forward")

    def expect_request_for(self, target: Any) -> None:
        """A backward has begun. If it is the usual one, its first round can travel while gradients are computed."""
        if self.comm.world > 1 and not self.comm.has_started and (first := self._replay.expected_start(target.id)):
            with self.turn:
                self._try_going_ahead(first)

    def catch_up(self) -> None:
        """Makes the wait that was postponed, if any."""
        if self._postponed is not None:
            with internal():
                self._ask(self._postponed.wait)

    def before_foreign_call(self, will_meet: bool, may_be_waited_for_later: bool) -> None:
        """The program is about to communicate. It may block there, so no rank must be left waiting for this one.

        Nobody sees it wait for an asynchronous call. So after one, the ranks leave nothing open for a while.
        """
        if self.turn.waits_for_ranks:
            return
        self._replay.disturbed |= self._replay.is_under_way or may_be_waited_for_later
        if not will_meet:
            self._leave_nothing_open()
            self._wait_for_tensor_parallel_peers()

    def _leave_nothing_open(self) -> None:
        self.catch_up()
        if self._went_ahead:
            with self.turn:
                self._finish_exchange(None)
        if (phase := self._replay.unasked_until) is not None:
            self.wait_at(phase, "before the program's own communication")

    def _close_others(self) -> None:
        """To the coordinators of other process groups, this one's rounds are calls of the program's."""
        for other in list(_coordinators):
            is_open = other._postponed is not None or other._replay.unasked_until is not None
            is_this_threads = other.turn.training_thread == threading.get_ident() or in_backward()
            if is_open and is_this_threads and not other.turn.waits_for_ranks and other.comm.groups.exist():
                other._leave_nothing_open()

    def _wait_for_tensor_parallel_peers(self) -> None:
        """Their collectives are not fenced. But before the first of a forward, a peer may be saving or reading."""
        if self.comm.slices is not None and self.peers_may_be_busy and not in_backward():
            self.peers_may_be_busy = False
            if not self._replay.is_under_way:  # All ranks began that together.
                self.wait_at(Phase.FORWARD_START, "before a tensor-parallel collective")

    def meet(self, label: str, note: Any = None, joinable: int = 0, summary: Summary | None = None) -> list[Any]:
        """Returns each rank's `note` once all are at `label`. Until the next request they may communicate directly.

        Ranks in `join` come to a meeting only if it names the id of a `joinable` object. Their note is None.
        """
        self.turn.training_thread = threading.get_ident()
        if self.comm.world == 1:
            return [note]
        with internal():
            return self._ask(Request(int(Phase.MEET), joinable, 0, label, ()), note, summary=summary).notes()

    def meet_before_collective(self, name: str, position: Position, note: Any) -> list[Any] | None:
        """Like `meet`, but returns None as soon as some rank is known to have launched that collective already."""
        label = f"a collective of the program's own ({name})"  # Different ones would hang, so they must not meet.
        with internal():
            last = self._ask(Request(int(Phase.MEET), 0, 0, label, ()), note, position)
        return None if last is None else last.notes()

    def join(self, take_part: Callable[[Any, list[Any]], None]) -> None:
        """Serves the other ranks until all have joined.

        At each of their meetings until then, it calls `take_part` with the joinable object and the meeting's notes.
        """
        while self.comm.world > 1:
            with internal():
                last = self._ask(Request(int(Phase.JOIN), 0, 0, "out of data", ()))
            if last.winner.phase == Phase.JOIN:
                return
            take_part(self.find(last.winner.order), last.notes())

    def _ask(
        self, mine: Request, note: Any = None, position: Position | None = None, summary: Summary | None = None
    ) -> Any:
        refuse_fork(self._process)
        with self.turn:
            self.comm.diagnosis.activity = mine.describe()
            self.turn.waits_for_ranks = True
            try:
                if len(_coordinators) > 1:
                    self._close_others()
                return self._serve_until(mine, note, position, summary)
            finally:
                self.turn.waits_for_ranks = False

    def _serve_until(self, mine: Request, note: Any, position: Position | None, summary: Summary | None) -> Any:
        """Returns the result of this rank's request, or the round that ended its wait."""
        catches_up = self._postponed is not None and mine is self._postponed.wait
        while True:
            while step := self._next_replayed(mine):
                request, target = step
                result = _carry_out(getattr(target, request.method), request.args)
                if request == mine:
                    return result
            if position is not None and self.unfenced.is_launched(position):
                return None
            agreed = self._round(mine, note, position, summary)
            summary = None  # It may be costly, and ranks that have had to wait for each other are seldom alike.
            if agreed is None:
                continue
            winner = agreed.winner
            if winner.target:
                result = _carry_out(getattr(self.find(winner.target), winner.method), winner.args)
                if winner == mine:
                    return result
            elif winner == mine or winner.phase == Phase.MEET:
                return agreed
            if catches_up and self._postponed is None:  # To ask again would pair this wait with the others' next one.
                return agreed

    def _next_replayed(self, mine: Request) -> Step | None:
        if self._went_ahead and self._replay.reduces_next:
            self._finish_exchange(None)
        return self._replay.next_step(mine)

    def _finish_exchange(self, gives_up: Callable[[], bool] | None) -> Round | None:
        """None if this rank gives up again, or if some rank has gone ahead."""
        with profiled("agree"):
            received = self.comm.finish_exchange(gives_up)
        return None if received is None else self._unless_ahead(Round(received))

    def _unless_ahead(self, agreed: Round) -> Round | None:
        if agreed.went_ahead is None:
            return agreed
        if not self._went_ahead:
            self._replay.begin_expected(self.find)
        self._went_ahead = False
        if agreed.all_came_along():
            self._replay.unasked_until = None
        else:
            self._replay.stop_before_reductions()
        return None

    def _round(self, mine: Request, note: Any, position: Position | None, summary: Summary | None) -> Round | None:
        """None if nothing was agreed, because a rank has gone ahead, or has left for a foreign collective."""
        gives_up = None if position is None else functools.partial(self.unfenced.look_up, position, self.rounds + 1)
        if self.comm.has_started:
            self._finish_exchange(gives_up)
            if self.comm.has_started or self._replay.is_under_way:
                return None
        if self._try_going_ahead(mine):
            return None
        self.rounds += 1
        message = self._message(mine, note, position, summary).packed()
        if gives_up is None:
            with profiled("agree"):
                agreed = self._unless_ahead(Round(self.comm.exchange(message)))
        else:
            self.comm.start_exchange(message)
            agreed = self._finish_exchange(gives_up)
        if agreed is None:
            return None
        messages = agreed.messages
        if self.unfenced.overtakes([m.unfenced for m in messages], [m.position for m in messages]):
            return None

        offers = [message.offer for message in messages]
        if agreed.passed:
            self._replay.after_round(agreed.passed, True, offers)
        self._replay.after_round(agreed.winner, agreed.unanimous, offers)
        self.alike, self.save_waits, self.failure = agreed.alike, agreed.save_waits, None
        self.peers_may_be_busy |= agreed.winner.phase >= Phase.MICRO_END
        if self._postponed is not None and self._postponed.wait in (agreed.passed, agreed.winner):
            (_, then), self._postponed = self._postponed, None
            then()
        agreed.require_no_failure()
        agreed.require_one_meeting()
        if agreed.winner.phase == Phase.MEET and not any(message.position for message in messages):
            self.last_meeting = next(_meetings)
        return agreed

    def _try_going_ahead(self, first: Request) -> bool:
        after_forward = self._postponed is not None
        if self.failure or (self._postponed is not None and self._postponed.wait.phase != Phase.FORWARD_END):
            return False
        if not self._replay.may_go_ahead(first, after_forward):
            return False
        self.rounds += 1
        self._went_ahead, self._postponed = True, None
        self.comm.start_exchange(self._message(first, None, None, None).packed())
        self._replay.begin_expected(self.find)
        return True

    def _message(self, mine: Request, note: Any, position: Position | None, summary: Summary | None) -> Message:
        return Message(
            postponed=self._postponed and self._postponed.wait,
            request=mine,
            offer=self._replay.offer(mine),
            note=note,
            summary=summary and summary(),
            position=position,
            unfenced=self.unfenced.mine.copy(),
            failure=self.failure,
            went_ahead=self._went_ahead,
        )


def _carry_out(method: Callable, args: tuple) -> Any:
    with profiled(method.__name__):
        return method(*args)
