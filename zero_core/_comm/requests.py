"""What a rank can ask of the others, and whose request goes first."""

from enum import IntEnum
from typing import NamedTuple


class Phase(IntEnum):
    """The order of requests. It follows a training step, so that the rank that lags behind is served first."""

    READ = 0  # of weights or optimizer state, which nothing before the step changes
    FORWARD = 1
    FORWARD_END = 2
    SCOPE_END = 3  # of generate() or gathered(), which hold any number of forwards
    ACCESS = 4  # to a stage-3 weight outside forward and backward
    WRITE = 5  # to a stage-3 weight; it asks whether the other ranks wrote the same
    SAVE = 6  # comes before backward, or ranks that train on would finish theirs without the rank that saves
    FORWARD_START = (
        7  # under tensor parallelism, whose collectives would block on a peer that is doing any of the above
    )
    BACKWARD = 8
    RELAYOUT = 9
    MICRO_END = 10  # of a backward that others may repeat before this step's last: no_sync, autograd.grad
    BACKWARD_END = 11
    READ_GRAD = 12  # waits for ranks that run more backwards
    NORM = 13
    EDIT_GRAD = 14  # waits for ranks that still read the unedited gradients
    MEET = 15  # every rank must ask for the same thing: step, barrier, load, a collective of the program's own
    JOIN = 16  # this rank has run out of data, and takes part in the steps of those that have not


class Request(NamedTuple):
    """Every rank is to call `method(*args)` of its object with the id `target`.

    A request with no target is only a wait, and `method` then says what for.
    """

    phase: int
    order: int  # within the phase; for a meeting, the id of the object that a rank that has joined takes part through
    target: int
    method: str
    args: tuple

    def describe(self) -> str:
        return _ACTIVITIES[self.phase] if self.target else self.method


def first(requests: list[Request]) -> Request:
    """The one that is carried out, given each rank's."""
    winner = min(requests)
    if winner.phase != Phase.SAVE:
        return winner
    # A rank that only reads gradients is not training on. It may be on its way to the same save, so wait for it.
    others = [request for request in requests if request.phase != Phase.SAVE]
    if others and min(others).phase in (Phase.READ_GRAD, Phase.NORM):
        return min(others)
    # The lowest rank's save goes first: the main process may have one of its own to make before one with the others.
    return next(request for request in requests if request.phase == Phase.SAVE)


_ACTIVITIES: dict[int, str] = {
    Phase.READ: "reading sharded weights or optimizer state",
    Phase.FORWARD: "gathering weights in forward",
    Phase.ACCESS: "reading a stage-3 parameter",
    Phase.WRITE: "writing to a stage-3 parameter",
    Phase.SAVE: "saving a checkpoint",
    Phase.BACKWARD: "in backward",
    Phase.RELAYOUT: "taking in new or changed parameters",
    Phase.MICRO_END: "at the end of backward",
    Phase.BACKWARD_END: "at the end of backward",
    Phase.READ_GRAD: "reading a gradient",
    Phase.NORM: "taking the gradient norm",
}
