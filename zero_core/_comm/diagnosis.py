"""Says which rank is where when one does not answer. The ranks that are left can still reach the rendezvous store."""

import contextlib
import time
from typing import Any

import torch.distributed as dist

from .._base.errors import ZeroError
from .interface import ADVICE

_GRACE = 1.0  # seconds for the other ranks to run into the same failure


class Diagnosis:
    """One for all the communicators over a process group."""

    def __init__(self, group: dist.ProcessGroup | None, rank: int, world: int) -> None:
        self._group = group
        self._rank = rank
        self._world = world
        self.activity = "starting"  # what this rank last asked of the others

    def report(self, place: str) -> None:
        """Leaves word in the store of where this rank is, for the others' error messages."""
        with contextlib.suppress(RuntimeError, ValueError):  # The store dies with the process that runs it.
            if self._group is not None and self._world > 1:
                self._group.get_group_store().set(f"plain_zero/{self._rank}", place)

    def lost_peer(self, error: RuntimeError, timeout: float) -> ZeroError:
        """The error to raise in place of the backend's `error`."""
        self.report(self.activity)
        time.sleep(_GRACE)
        said = str(error).partition("\n")[0]
        if "connectFullMesh" in said:  # Gloo's name for setting a group up.
            return ZeroError(f"Rank {self._rank} could not connect to the others. {ADVICE} The backend said: {said}")
        if "timed out" in said.lower() or "timeout" in said.lower():
            what = f"waited in vain for the others (timeout={timeout:g} s)"
            fix = (
                "Every rank must make the same calls to shard, step, load and detach. If a rank waits for "
                "something other than a blocking collective of all ranks (a recv, a file), call engine.barrier() "
                "before that: it keeps serving the other ranks. If it is only slow, raise `timeout`."
            )
        else:
            what = "lost its connection to another rank"
            fix = "The rank that is gone has raised, exited or been killed (often for memory): see its own output."
        return ZeroError(f"Rank {self._rank} {what}: {describe(self._places())}. {fix} The backend said: {said}")

    def _places(self) -> list[str]:
        places = ["outside plain-zero, or gone"] * self._world
        places[self._rank] = self.activity
        with contextlib.suppress(RuntimeError, ValueError):
            assert self._group is not None
            store = self._group.get_group_store()
            for rank in range(self._world):
                if store.check([f"plain_zero/{rank}"]):
                    places[rank] = store.get(f"plain_zero/{rank}").decode()
        return places


def describe(by_rank: list[Any]) -> str:
    """As in "rank 0: a; ranks 1, 2: b"."""
    ranks_by_value: dict[str, list[str]] = {}
    for rank, value in enumerate(by_rank):
        ranks_by_value.setdefault(str(value), []).append(str(rank))
    parts = []
    for value, ranks in ranks_by_value.items():
        noun = "rank" if len(ranks) == 1 else "ranks"
        shown = ranks if len(ranks) <= 8 else [*ranks[:8], "..."]
        parts.append(f"{noun} {', '.join(shown)}: {value}")
    return "; ".join(parts)
