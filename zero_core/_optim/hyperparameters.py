"""Ranks update shards of the same tensors, so their optimizers must have the same settings."""

import numbers
import zlib
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._base.errors import ZeroError
from .._comm.communicator import Communicator
from .._comm.diagnosis import describe


class Hyperparameters:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._groups: list[dict[str, Any]] = []
        self._statistics: set[str] = set()  # entries that the optimizer's own step writes, which may differ

    def digest(self) -> int:
        """Takes note of the present values."""
        self._groups = self._read()
        return zlib.crc32(repr(self._groups).encode())

    def after_step(self) -> None:
        for before, after in zip(self._groups, self._read()):
            self._statistics.update(name for name in after if after[name] != before.get(name))

    def require_equal(self, comm: Communicator, stepping: list[bool]) -> None:
        """All ranks call it if their digests differ. One that is not `stepping` is given the others' values."""
        reports = comm.exchange((self._groups, self._statistics))
        statistics = set().union(*(names for _, names in reports))
        by_rank = {rank: groups for rank, (groups, _) in enumerate(reports) if stepping[rank]}
        first = by_rank[min(by_rank)]
        for name in dict.fromkeys(name for groups in by_rank.values() for group in groups for name in group):
            values = {rank: [group.get(name) for group in groups] for rank, groups in by_rank.items()}
            expected = values[min(values)]
            if name not in statistics and any(v != expected and repr(v) != repr(expected) for v in values.values()):
                wording = "groups of {} tensors" if name == "params" else f"{name} {{}}"
                found = [wording.format(values[rank]) if rank in values else "joined" for rank in range(comm.world)]
                raise differing(describe(found))
        if not stepping[comm.rank]:
            self._adopt(first, statistics)

    def _adopt(self, theirs: list[dict[str, Any]], statistics: set[str]) -> None:
        for group, mine, other in zip(self._optimizer.param_groups, self._read(), theirs):
            for name in other.keys() - statistics - {"params"}:
                if other[name] != mine.get(name):
                    value = other[name]
                    group[name] = group[name].new_tensor(value) if isinstance(group.get(name), Tensor) else value

    def _read(self) -> list[dict[str, Any]]:
        names = dict.fromkeys(("lr", *getattr(self._optimizer, "defaults", ())))
        return [
            {name: _plain(group.get(name)) for name in names} | {"params": len(group["params"])}
            for group in self._optimizer.param_groups
        ]


def differing(how: str) -> ZeroError:
    return ZeroError(
        f"The ranks' optimizers differ ({how}). They need the same parameters in the same order, and the same "
        "hyperparameters: step schedulers on every rank, and average a metric over the ranks before it drives one."
    )


def _plain(value: Any) -> Any:
    """None for an object, which cannot be compared between processes."""
    if isinstance(value, float | int | str | None):
        return value
    if isinstance(value, Tensor):
        return value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return float(value) if isinstance(value, numbers.Real) else None
