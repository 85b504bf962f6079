"""A head start for the offloaded update: during backward, state comes in to the memory that activations have left.

CPU memory stays the source of truth. What is here is a copy, used only if its original has not changed since, and
dropped at the next forward. So a wrong guess of what the update will need, or when, only wastes the traffic.
"""

import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .._base import torch_tensors
from .._params.bucket import Bucket
from .._storage import device_memory
from .._storage.layout import length
from .._storage.streams import CopyStream, Event

_UNDER_WAY = 2**31  # bytes; enough to keep PCIe busy while the CPU is ahead of the device
_LATE_GRADIENTS = 3  # of the largest bucket, which may come last: a tied weight has two, and their sum


class _Copy(NamedTuple):
    original: Tensor
    version: int
    values: Tensor
    filled: Event


class _Wanted(NamedTuple):
    bucket: weakref.ref[Bucket]
    original: weakref.ref[Tensor]
    span: slice


@dataclass
class _Copies:
    """One bucket's. A copy is found by the id() of its original and the ends of its span."""

    backwards: int = 0  # that have brought it gradients since its last update
    backwards_expected: int = 0  # as many as came before that update
    wanted: list[_Wanted] = field(default_factory=list)  # what the device took in that update, and wrote back
    device_took_any: bool = False
    state: dict[tuple, _Copy] = field(default_factory=dict)
    gradients: dict[tuple, _Copy] = field(default_factory=dict)


class StatePrefetcher:
    """One for each device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.stream = CopyStream(device)
        self._copies: weakref.WeakKeyDictionary[Bucket, _Copies] = weakref.WeakKeyDictionary()
        self._to_fetch: deque[_Wanted] = deque()
        self._under_way: deque[tuple[Event, int]] = deque()
        self._enabled = False
        # All of these are bytes on the device.
        self._held = 0  # by the copies
        self._at_first_gradient = 0  # in use when this backward gave its first gradient
        self._most_freed = 0  # by this backward since
        self._limit = 0  # what the previous backward showed to be safe

    def before_forward(self) -> None:
        """Only a forward enables it. Where none is seen, a wrong guess would take the activations' memory."""
        self.clear()
        self._enabled = True

    def clear(self) -> None:
        for copies in self._copies.values():
            copies.state.clear()
            copies.gradients.clear()
        self._to_fetch.clear()
        self._under_way.clear()
        self._enabled = False
        self._held = self._at_first_gradient = 0

    # During backward

    def before_gradients_leave(self, bucket: Bucket, nbytes: int) -> bool:
        """Fetches more if this looks like the step's last backward. True if gradients of `nbytes` should stay too."""
        copies = self._copies.setdefault(bucket, _Copies())
        copies.backwards += 1
        self._held -= sum(copy.values.nbytes for copy in copies.gradients.values())
        copies.gradients.clear()
        if not self._enabled:
            return False
        room = self._room()
        if copies.backwards < copies.backwards_expected:
            return False
        kept = nbytes if copies.device_took_any and nbytes <= room else 0
        self._fetch(room - kept)
        return bool(kept)

    def keep_gradient(self, bucket: Bucket, original: Tensor, span: slice, values: Tensor, filled: Event) -> None:
        self._copies[bucket].gradients[_key(original, span)] = self._hold(original, values, filled)

    def _room(self) -> int:
        """Half of what backward has freed, and no more than the previous one left beside its last gradients."""
        used = _allocated(self._device) - self._held
        if not self._at_first_gradient:
            self._limit = self._most_freed - _LATE_GRADIENTS * max(bucket.nbytes for bucket in self._copies)
            self._at_first_gradient = used
            self._most_freed = 0
            self._to_fetch.extend(wanted for copies in self._copies.values() for wanted in copies.wanted)
        freed = self._at_first_gradient - used
        self._most_freed = max(self._most_freed, freed)
        return min(freed // 2, self._limit) - self._held

    def _fetch(self, room: int) -> None:
        while self._under_way and self._under_way[0][0].reached():
            self._under_way.popleft()
        room = min(room, _UNDER_WAY - sum(nbytes for _, nbytes in self._under_way))
        while self._to_fetch:
            wanted = self._to_fetch[0]
            bucket, original, span = wanted.bucket(), wanted.original(), wanted.span
            if bucket is not None and original is not None:
                room -= length(span) * original.itemsize
                if room < 0:
                    return
                try:  # on the current stream, because only that can have the memory that its activations had
                    values = original.new_empty(length(span), device=self._device)
                except torch.OutOfMemoryError:
                    device_memory.note_harmless_failure(self._device)
                    self.clear()
                    return
                with self.stream.after(Event(self._device)):
                    self.stream.copy(self.stream.keep(values), original[span])
                self._under_way.append((self.stream.last, values.nbytes))
                self._copies[bucket].state[_key(original, span)] = self._hold(original, values, self.stream.last)
            self._to_fetch.popleft()

    def _hold(self, original: Tensor, values: Tensor, filled: Event) -> _Copy:
        self._held += values.nbytes
        return _Copy(original, torch_tensors.version(original), values, filled)

    # During the update

    def drop_stale(self) -> None:
        """Goes once before the update, whose own write to one span changes the version of all in that memory."""
        for copies in self._copies.values():
            for kind in (copies.state, copies.gradients):
                for key in [key for key, copy in kind.items() if copy.version != torch_tensors.version(copy.original)]:
                    del kind[key]

    def has(self, bucket: Bucket, original: Tensor, span: slice) -> bool:
        return bucket in self._copies and _key(original, span) in self._copies[bucket].state

    def take(self, bucket: Bucket, original: Tensor, span: slice, stream: CopyStream) -> Tensor | None:
        """The copy, if there is one. Call it inside `stream.after`."""
        copies, key = self._copies.get(bucket) or _Copies(), _key(original, span)
        copy = copies.state.pop(key, None) or copies.gradients.pop(key, None)
        if copy is None:
            return None
        copy.filled.wait()
        return stream.keep(copy.values)

    def note_update(self, bucket: Bucket, taken: list[tuple[Tensor, slice]], device_took_any: bool) -> None:
        """The device has written back these spans of tensors in CPU memory, and will probably take them again.

        No `LateUpdate` has any of them, so they can be fetched while that runs.
        """
        backwards = self._copies.pop(bucket, _Copies()).backwards
        wanted = [_Wanted(weakref.ref(bucket), weakref.ref(tensor), span) for tensor, span in taken]
        self._copies[bucket] = _Copies(backwards_expected=backwards, wanted=wanted, device_took_any=device_took_any)


def _key(original: Tensor, span: slice) -> tuple[int, int, int]:
    return id(original), span.start, span.stop


def _allocated(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"]
