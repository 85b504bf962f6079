"""Which ranks share a machine, and the two teams through which a gradient then leaves each machine only once.

              within ->
    across     0  1  2  3      machine a
      |        4  5  6  7      machine b

First each machine's ranks add up their gradients, so that rank 1 has that machine's sum for the shards of ranks 1 and
5. Then ranks 1 and 5 swap those sums.
"""

import os
import socket
from typing import NamedTuple


class Teams(NamedTuple):
    within: list[list[int]]
    across: list[list[int]]


def name_of_this_machine() -> str:
    """NCCL takes ranks with different values of that variable to be on different machines."""
    return os.environ.get("NCCL_HOSTID") or socket.gethostname()


def teams(copies: list[list[int]], machine_of: dict[int, str]) -> Teams | None:
    """Each of `copies` is the ranks that hold one copy of the model. None unless each forms a grid as above."""
    found = Teams([], [])
    for ranks in copies:
        by_machine: dict[str, list[int]] = {}
        for rank in ranks:
            by_machine.setdefault(machine_of[rank], []).append(rank)
        sizes = {len(team) for team in (*found.within, *by_machine.values())}
        if len(by_machine) == 1 or len(sizes) > 1 or sizes == {1}:
            return None
        found.within.extend(by_machine.values())
        found.across.extend(sorted(column) for column in zip(*by_machine.values()))
    return found
