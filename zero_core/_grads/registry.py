"""Finds the parts of one tensor on all ranks, checks that they belong together, and gathers them."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.errors import CLIP_OF_OUTSIDERS, ZeroError
from .._comm.coordinator import Coordinator
from .._comm.requests import Phase
from .._storage.layout import length, split_by_size
from .local_shard import GradShard, LocalShard

_SMALL = 2**20  # bytes of tensors that are gathered together


class _History(NamedTuple):
    """What a rank tells the others of one gradient when their stamps differ."""

    stamp: tuple[int, int]
    contributed: bool
    edits: list


class ShardRegistry:
    def __init__(self, coordinator: Coordinator) -> None:
        self.id = coordinator.register(self)
        self._coordinator = coordinator
        self._comm = coordinator.comm
        self._shards: dict[tuple, weakref.ref[LocalShard]] = {}  # A WeakValueDictionary would cost ten times as much.
        self._sweep_at = 0

    def enter(self, shard: LocalShard, *key: int) -> None:
        """Every rank enters its part under the same key."""
        shard.key = key
        self._shards[key] = weakref.ref(shard)
        if len(self._shards) > self._sweep_at:
            self._shards = {key: reference for key, reference in self._shards.items() if reference() is not None}
            self._sweep_at = 2 * len(self._shards)

    def find(self, key: tuple | None) -> LocalShard | None:
        reference = self._shards.get(key or ())
        return None if reference is None else reference()

    def wholes(self, shards: Sequence[LocalShard], device: str | None = None) -> list[Tensor]:
        """Copies of the whole tensors. One rank alone may ask."""
        if self._comm.world == 1 or not shards:
            return [shard.layout.shaped(shard.values().to(device or shard.device, copy=True)) for shard in shards]
        phase = Phase.READ_GRAD if isinstance(shards[0], GradShard) else Phase.READ
        keys = tuple(shard.key or () for shard in shards)
        return self._coordinator.request(phase, self._gather, keys, device or "", phase == Phase.READ)

    def _gather(self, keys: tuple, device: str, is_state: bool) -> list[Tensor]:
        """A request."""
        shards = [self.find(key) for key in keys]
        if not is_state:
            self.require_one_history(shards, lambda _: "a tensor that is being read")
        elif any(gone := self._comm.exchange(None in shards)):
            raise ZeroError(
                f"A rank reads a sharded tensor, such as optimizer state, that rank {gone.index(True)} has deleted. "
                "Keep it on every rank until all are done with it, as by a dist.barrier() before the del."
            )
        wholes: list[Tensor] = []
        for _, on_one_device in itertools.groupby(filter(None, shards), lambda shard: shard.device):
            sizes = ((shard, shard.layout.numel * shard.dtype.itemsize) for shard in on_one_device)
            for run in split_by_size(sizes, _SMALL):
                gathered = self._small_wholes(run) if len(run) > 1 else [self.whole_of(run[0])]
                wholes += [whole.to(device or None) for whole in gathered]
        return wholes

    def _small_wholes(self, shards: list[LocalShard]) -> list[Tensor]:
        """In one collective, since small tensors cost only its latency."""
        comm = self._comm.shards
        values = [shard.values().to(shard.device, shard.dtype) for shard in shards]
        mine = torch.cat([_as_dtype(each, torch.uint8) for each in values])
        sizes = [
            [length(shard.layout.owned_by(rank)) * shard.dtype.itemsize for shard in shards]
            for rank in range(comm.world)
        ]
        received = comm.all_to_all([mine] * comm.world, [sum(of_rank) for of_rank in sizes])
        parts_by_rank = [data.split(of_rank) for data, of_rank in zip(received, sizes)]
        by_shard = zip(shards, *parts_by_rank)
        return [shard.layout.shaped(_as_dtype(torch.cat(parts), shard.dtype)) for shard, *parts in by_shard]

    def whole_of(self, shard: LocalShard) -> Tensor:
        """All ranks call it."""
        layout = shard.layout
        elements = torch.empty(layout.numel, dtype=shard.dtype, device=shard.device)
        elements[layout.owned] = shard.values()
        for rank in layout.owners:
            self._comm.shards.broadcast_(elements[layout.owned_by(rank)], rank)
        return layout.shaped(elements)

    def require_one_history(self, shards: Sequence[LocalShard | None], name: Callable[[int], str]) -> None:
        """Raises unless the ranks' shards are parts of the same tensors. All ranks call it."""
        if self._comm.world == 1:
            return
        if len(set(self._comm.exchange(history_digest(shards)))) == 1:
            return
        # A rank that skipped backward had no gradients to clip. It catches up on what the others did to them.
        reports = self._comm.exchange([shard and _history_of(shard) for shard in shards])
        missed = [_missed_edits(by_rank) for by_rank in zip(*reports)]
        if None in missed:
            raise ZeroError(
                f"The ranks hold parts of different versions of {name(missed.index(None))}: between backward and "
                "this point they did not zero, clip or edit it alike. Make the same calls on every rank, with the "
                "same bounds and factors. A rank with nothing to train on can run backward on a zero loss, such as "
                f"0 * next(model.parameters()).sum(). {CLIP_OF_OUTSIDERS}"
            )
        for shard, edits in zip(shards, missed):
            if isinstance(shard, GradShard) and edits and not shard.edits:
                for _, (op, args, kwargs) in edits:
                    getattr(torch.ops.aten, op)(shard.values(), *args, **kwargs)
                shard.edits = tuple(edits)
                shard.norms = None


def history_digest(shards: Sequence[LocalShard | None]) -> int:
    return hash(tuple([shard.stamp() if shard else () for shard in shards]))


def _history_of(shard: LocalShard) -> _History:
    if not isinstance(shard, GradShard):
        return _History(shard.stamp(), False, [])

    def on_cpu(value: Any) -> Any:
        return value.cpu() if isinstance(value, Tensor) else value

    edits: list = []
    for stamp, edit in shard.edits:
        if edit is not None:
            op, args, kwargs = edit
            edit = (op, tuple(map(on_cpu, args)), {name: on_cpu(value) for name, value in kwargs.items()})
        edits.append((stamp, edit))
    return _History(shard.stamp(), shard.contributed, edits)


def _missed_edits(by_rank: Sequence[Any]) -> list | None:
    """The edits that bring idle ranks level with the rest, or None if the ranks differ in any other way."""
    if len({history and history.stamp for history in by_rank}) == 1:
        return []
    if None in by_rank or len({history.stamp[0] for history in by_rank}) > 1:  # They differ before the edits.
        return None
    active = [history for history in by_rank if history.contributed or history.edits]
    if len({history.stamp for history in active}) > 1 or any(edit is None for _, edit in active[0].edits):
        return None
    return active[0].edits


def _as_dtype(elements: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes. `view` alone would refuse the stride of 0 that an empty tensor can have."""
    return elements.contiguous().view(dtype) if len(elements) else elements.new_empty(0, dtype=dtype)
