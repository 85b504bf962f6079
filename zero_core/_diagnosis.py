"""Says which rank is where when one does not answer. The ranks that are left can still reach the rendezvous store."""

import contextlib
import time
from typing import TYPE_CHECKING, Any

from ._errors import ZeroError

if TYPE_CHECKING:
    from ._collectives import Wire

_GRACE = 1.0  # seconds for the other ranks to run into the same failure


def leave_word(wire: "Wire", place: str) -> None:
    with contextlib.suppress(RuntimeError, ValueError):  # the store dies with the process that hosts it
        if wire.parent is not None and wire.world > 1:
            wire.parent.get_group_store().set(f"plain_zero/{wire.rank}", place)


def lost_peer(wire: "Wire", error: RuntimeError) -> ZeroError:
    places = ["outside plain-zero, or gone"] * wire.world
    places[wire.rank] = wire.activity
    leave_word(wire, wire.activity)
    time.sleep(_GRACE)
    with contextlib.suppress(RuntimeError, ValueError):
        assert wire.parent is not None
        store = wire.parent.get_group_store()
        for rank in range(wire.world):
            if store.check([f"plain_zero/{rank}"]):
                places[rank] = store.get(f"plain_zero/{rank}").decode()
    said = str(error).partition("\n")[0]
    if "timed out" in said.lower() or "timeout" in said.lower():
        what = f"waited in vain for the others (timeout={wire.timeout.total_seconds():g} s)"
        fix = (
            "Every rank must make the same calls to shard, step, save, load and detach. If a rank waits for "
            "something other than a blocking collective of all ranks (a recv, a file), call engine.barrier() before "
            "that: it keeps serving the other ranks. If it is only slow, raise `timeout`."
        )
    else:
        what = "lost its connection to another rank"
        fix = "The rank that is gone has raised, exited or been killed (often for memory): see its own output."
    return ZeroError(f"Rank {wire.rank} {what}: {describe(places)}. {fix} The backend said: {said}")


def describe(by_rank: list[Any]) -> str:
    """As in "rank 0: a; ranks 1, 2: b"."""
    groups: dict[str, list[str]] = {}
    for rank, value in enumerate(by_rank):
        groups.setdefault(str(value), []).append(str(rank))
    return "; ".join(
        f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks[:8])}{', ...' * (len(ranks) > 8)}: {value}"
        for value, ranks in groups.items()
    )
