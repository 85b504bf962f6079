"""Whether all ranks are in the same block of the program, found out without a round.

A round waits until the other ranks serve it. They do not while they wait for a file or a lock that this rank is
about to give them. So this counts the ranks in the process group's store, and can give up.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from .communicator import Communicator

_POLL = 0.005  # seconds at first; the pauses double up to 20 times that


@contextlib.contextmanager
def all_ranks_inside(comm: Communicator, name: str, patience: float) -> Iterator[bool]:
    """Yields whether all had entered within `patience` seconds. If so, none may leave before all have seen that."""
    if comm.world == 1:
        yield True
        return
    store, key = _store_of(comm), f"plain_zero/{name}/{comm.name}"
    count, deadline, pause = store.add(key, 1), time.monotonic() + patience, _POLL
    try:
        while count < comm.world and time.monotonic() < deadline:
            time.sleep(pause)
            count, pause = store.add(key, 0), min(2 * pause, 20 * _POLL)
        if count >= comm.world:
            yield True
    finally:
        store.add(key, -1)
    if count < comm.world:
        yield False


def _store_of(comm: Communicator) -> Any:
    return comm.groups.parent.get_group_store()  # type: ignore[union-attr]
