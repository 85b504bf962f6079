"""What the ranks tell each other in a round, and what follows from it. This does not communicate."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from .._base.errors import ZeroError
from .diagnosis import describe
from .replay import REPLAYABLE, Offer
from .requests import Phase, Request, first
from .unfenced import Position


class Message(NamedTuple):
    postponed: Request | None  # a wait that comes before `request`
    request: Request
    offer: Offer
    note: Any  # for the other ranks at the same meeting
    summary: Hashable  # of what the ranks would have to compare next; None if they must do so
    position: Position | None  # of the foreign collective that the rank waits before
    unfenced: dict[int, int]
    failure: str | None  # that the other ranks do not know of yet
    went_ahead: bool  # with the run that begins with `request`, without waiting for this round

    def packed(self) -> tuple:
        """Plain tuples pickle shorter and faster."""
        return self.postponed and tuple(self.postponed), tuple(self.request), tuple(self.offer), *self[3:]

    @staticmethod
    def unpacked(packed: tuple) -> "Message":
        postponed, request, offer, *rest = packed
        return Message(postponed and Request(*postponed), Request(*request), Offer(*offer), *rest)


class Round:
    """Each distinct message is unpacked and judged once, however many ranks have sent it."""

    def __init__(self, packed_by_rank: list[tuple]) -> None:
        distinct = dict(zip(map(id, packed_by_rank), packed_by_rank))
        unpacked = {key: Message.unpacked(packed) for key, packed in distinct.items()}
        self._by_rank = list(map(unpacked.__getitem__, map(id, packed_by_rank)))
        self.messages = messages = list(unpacked.values())  # the lowest rank's first

        self.went_ahead = next((message.request for message in messages if message.went_ahead), None)

        # A wait that every rank has postponed is over, since all have come to it. The round can then go on to their
        # requests, unless one would begin a run, for which their offers are out of date.
        self.passed = messages[0].postponed
        if any(message.postponed != self.passed or message.request.phase in REPLAYABLE for message in messages):
            self.passed = None
        requests = [self._request_in(message) for message in messages]
        self.winner = first(requests)
        if self.winner.phase == Phase.BACKWARD:
            catching_up = [each for each, message in zip(requests, messages) if message.offer.catches_up]
            self.winner = min((each for each in catching_up if each.phase == Phase.BACKWARD), default=self.winner)
        self.save_waits = self.winner.phase > Phase.SAVE and any(each.phase == Phase.SAVE for each in requests)
        self.unanimous = all(request == self.winner for request in requests)
        summaries = {message.summary for message in messages}
        self.alike = self.unanimous and len(summaries) == 1 and None not in summaries

    def _request_in(self, message: Message) -> Request:
        return message.request if self.passed else message.postponed or message.request

    def all_came_along(self) -> bool:
        """Whether the ranks that did not go ahead were about to ask for the same."""
        return all(message.request == self.went_ahead for message in self.messages)

    def notes(self) -> list[Any]:
        """By rank. None for a rank that asked for something else than the winner."""
        if len(self.messages) == 1:
            return [self.messages[0].note] * len(self._by_rank)
        return [message.note if self._request_in(message) == self.winner else None for message in self._by_rank]

    def require_no_failure(self) -> None:
        """If all ranks have failed, each has raised its own error already."""
        if len({message.failure is None for message in self.messages}) > 1:
            raise ZeroError(next(message.failure for message in self.messages if message.failure))

    def require_one_meeting(self) -> None:
        """Only ranks that have joined may be missing from a meeting, and only from a joinable one."""
        if self.winner.phase != Phase.MEET or self.unanimous:
            return
        requests, is_joinable = [self._request_in(message) for message in self._by_rank], bool(self.winner.order)
        if not (is_joinable and all(request == self.winner or request.phase == Phase.JOIN for request in requests)):
            raise ZeroError(
                f"The ranks are at different points of the program: {describe([r.method for r in requests])}. "
                "Every rank must make these calls, equally often and in the same order."
            )
