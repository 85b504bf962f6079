"""A head start for the offloaded update: during backward, state comes in to the memory that activations have left.

Host memory stays the source of truth. What is here is a copy, used only if its original has not changed since, and
dropped at the next forward. So a wrong guess of what the update will need, or when, only wastes the traffic.
"""

import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from . import _torch
from ._buckets import Bucket
from ._layout import length
from ._streams import Link, Mark

_UNDER_WAY = 2**29  # bytes; enough to keep the link busy from one gradient to the next
_LATE_GRADIENTS = 3  # of the largest bucket, which may come last: a tied weight has two, and their sum


class _Copy(NamedTuple):
    original: Tensor
    version: int
    values: Tensor
    filled: Mark


@dataclass
class _Shelf:
    """One bucket's. Copies are found by the id() of their original and the ends of their span."""

    landings: int = 0  # of gradients, since its last update
    expected: int = 0  # as many as came before that update
    wanted: list[tuple[weakref.ref[Tensor], slice]] = field(default_factory=list)  # what the device took in it
    state: dict[tuple, _Copy] = field(default_factory=dict)
    gradients: dict[tuple, _Copy] = field(default_factory=dict)


class Stock:
    def __init__(self, device: torch.device) -> None:
        self.device, self.link = device, Link(device)
        self._shelves: weakref.WeakKeyDictionary[Bucket, _Shelf] = weakref.WeakKeyDictionary()
        self._freed = self._limit = 0  # bytes: the most that this backward has freed, and may be used of that
        self.clear(reopen=False)

    def clear(self, reopen: bool) -> None:
        """Only a forward reopens it: where none is seen, a wrong guess would take the activations' memory."""
        for shelf in self._shelves.values():
            shelf.state, shelf.gradients = {}, {}
        self._open, self._held = reopen, 0
        self._high = 0  # the bytes in use when backward gave its first gradient
        self._to_fetch: deque[tuple[weakref.ref[Bucket], weakref.ref[Tensor], slice]] = deque()
        self._under_way: deque[tuple[Mark, int]] = deque()

    def note_update(self, bucket: Bucket, taken: list[tuple[Tensor, slice]]) -> None:
        """The device has updated these spans of host tensors."""
        shelf = self._shelves.pop(bucket, _Shelf())
        self._shelves[bucket] = _Shelf(0, shelf.landings, [(weakref.ref(tensor), span) for tensor, span in taken])

    def before_landing(self, bucket: Bucket, nbytes: int) -> bool:
        """Fetches more if this looks like the step's last backward. True if a gradient of `nbytes` should stay too."""
        shelf = self._shelves.setdefault(bucket, _Shelf())
        shelf.landings += 1
        self._held -= sum(copy.values.nbytes for copy in shelf.gradients.values())
        shelf.gradients = {}
        if not self._open:
            return False
        room = self._room()
        if shelf.landings < shelf.expected:
            return False
        kept = nbytes if shelf.wanted and nbytes <= room else 0
        self._fetch(room - kept)
        return bool(kept)

    def keep_gradient(self, bucket: Bucket, original: Tensor, span: slice, values: Tensor, filled: Mark) -> None:
        self._shelves[bucket].gradients[id(original), span.start, span.stop] = self._held_copy(original, values, filled)

    def drop_stale(self) -> None:
        """Once, before the update: its own write to one span changes the version of every other in that memory."""
        for copies in (kind for shelf in self._shelves.values() for kind in (shelf.state, shelf.gradients)):
            for key in [key for key, copy in copies.items() if copy.version != _torch.version(copy.original)]:
                del copies[key]

    def take(self, bucket: Bucket, original: Tensor, span: slice, lane: Link) -> Tensor | None:
        """The copy, if there is one. Call it after `drop_stale`, inside `lane.after`."""
        shelf, key = self._shelves.get(bucket) or _Shelf(), (id(original), span.start, span.stop)
        copy = shelf.state.pop(key, None) or shelf.gradients.pop(key, None)
        if copy is None:
            return None
        copy.filled.wait()
        return lane.keep(copy.values)

    def _held_copy(self, original: Tensor, values: Tensor, filled: Mark) -> _Copy:
        self._held += values.nbytes
        return _Copy(original, _torch.version(original), values, filled)

    def _room(self) -> int:
        """Half of what backward has freed, and no more than the previous one left beside its last gradients."""
        used = _allocated(self.device) - self._held
        if not self._high:
            self._limit = self._freed - _LATE_GRADIENTS * max(bucket.nbytes for bucket in self._shelves)
            self._high, self._freed = used, 0
            self._to_fetch += [(weakref.ref(b), *want) for b, shelf in self._shelves.items() for want in shelf.wanted]
        self._freed = max(self._freed, self._high - used)
        return min((self._high - used) // 2, self._limit) - self._held

    def _fetch(self, room: int) -> None:
        while self._under_way and self._under_way[0][0].reached():
            self._under_way.popleft()
        room = min(room, _UNDER_WAY - sum(nbytes for _, nbytes in self._under_way))
        while self._to_fetch:
            bucket, original, span = self._to_fetch[0][0](), self._to_fetch[0][1](), self._to_fetch[0][2]
            if bucket is not None and original is not None:
                if (room := room - length(span) * original.itemsize) < 0:
                    return
                try:  # on this stream, because only it can have the memory that its activations had
                    values = original.new_empty(length(span), device=self.device)
                except torch.OutOfMemoryError:
                    self.clear(reopen=False)
                    return
                with self.link.after(Mark(self.device)):
                    self.link.copy(self.link.keep(values), original[span])
                self._under_way.append((self.link.last, values.nbytes))
                self._shelves[bucket].state[id(original), span.start, span.stop] = self._held_copy(
                    original, values, self.link.last
                )
            self._to_fetch.popleft()


def _allocated(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"]
