"""Small Python objects, sent from every rank to every other over gloo.

They spread by *dissemination*. In hop k a rank sends all that it knows to the rank 2^k ahead of it, and so after
log2(N) hops every rank knows everything. Equal messages travel once, with a bit for each rank that sent them. The usual
exchange, in which all say the same, therefore takes N log N small messages over all ranks.
"""

import pickle
from collections.abc import Collection
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from .._base import torch_distributed

_FRAME = 1024  # bytes; what does not fit follows in a second message
_HEADER = 8  # bytes that give the length
_FRAME_TAG, _REST_TAG, _DIRECT_TAG = 0, 1, 2


class _Known(NamedTuple):
    senders: dict[bytes, int]  # by pickled message, a bit for each rank that sent it
    error: str | None = None  # of a rank that has lost a peer, so that those who do not talk to that one raise too


class _Receipt(NamedTuple):
    source: int
    frame: bytearray
    work: Any


class Messenger:
    def __init__(self, group: Any) -> None:
        self._backend, self._rank, self._world = torch_distributed.cpu_backend(group), group.rank(), group.size()
        self._distances = [2**hop for hop in range((self._world - 1).bit_length())]

    def exchange(self, message: Any, timeout: timedelta) -> list[Any]:
        """Every rank's message, by rank. Equal ones are one object."""
        known, sending = _Known({pickle.dumps(message): 1 << self._rank}), []
        for distance, receipt in zip(self._distances, self._expect_all()):
            try:
                sending += self._send(distance, known)
                known = _merged(known, self._read(receipt, timeout))
            except RuntimeError as error:
                known = known._replace(error=known.error or str(error))
        if known.error is not None:
            raise RuntimeError(known.error)
        for work in sending:
            work.wait(timeout)
        return _by_rank(known.senders, self._world)

    def send(self, message: Any, target: int, timeout: timedelta) -> None:
        """To one rank, which calls `receive`."""
        body = pickle.dumps(message)
        for part in (len(body).to_bytes(_HEADER), body):
            self._backend.send(_tensors(bytearray(part)), target, _DIRECT_TAG).wait(timeout)

    def receive(self, source: int, timeout: timedelta) -> Any:
        self._backend.recv(_tensors(header := bytearray(_HEADER)), source, _DIRECT_TAG).wait(timeout)
        self._backend.recv(_tensors(body := bytearray(int.from_bytes(header))), source, _DIRECT_TAG).wait(timeout)
        return pickle.loads(body)

    def _expect_all(self) -> list[_Receipt]:
        """Gloo sends only once the receiver has asked, so asking for all hops at once saves a trip in each."""
        receipts = []
        for distance in self._distances:
            source, frame = (self._rank - distance) % self._world, bytearray(_FRAME)
            receipts.append(_Receipt(source, frame, self._backend.recv(_tensors(frame), source, _FRAME_TAG)))
        return receipts

    def _send(self, distance: int, known: _Known) -> list[Any]:
        target, body = (self._rank + distance) % self._world, pickle.dumps(tuple(known))
        data = bytearray(len(body).to_bytes(_HEADER) + body)
        works = [self._backend.send(_tensors(data[:_FRAME].ljust(_FRAME)), target, _FRAME_TAG)]
        if len(data) > _FRAME:
            works.append(self._backend.send(_tensors(data[_FRAME:]), target, _REST_TAG))
        return works

    def _read(self, receipt: _Receipt, timeout: timedelta) -> _Known:
        source, data, work = receipt
        work.wait(timeout)
        if (missing := _HEADER + int.from_bytes(data[:_HEADER]) - _FRAME) > 0:
            rest = bytearray(missing)
            self._backend.recv(_tensors(rest), source, _REST_TAG).wait(timeout)
            data = data + rest
        return _Known(*pickle.loads(data[_HEADER:]))


def _tensors(data: bytearray) -> list[torch.Tensor]:
    return [torch.frombuffer(data, dtype=torch.uint8)]


def _merged(mine: _Known, theirs: _Known) -> _Known:
    senders = mine.senders | {body: ranks | mine.senders.get(body, 0) for body, ranks in theirs.senders.items()}
    return _Known(senders, mine.error or theirs.error)


def _by_rank(senders: dict[bytes, int], world: int) -> list[Any]:
    if len(senders) == 1:
        return [pickle.loads(body) for body in senders] * world
    messages: list[Any] = [None] * world
    for body, ranks in senders.items():
        message = pickle.loads(body)
        for rank in set_bits(ranks):
            messages[rank] = message
    return messages


def bit_mask(indices: Collection[int]) -> int:
    """The inverse of `set_bits`. A sum of shifted ones would take quadratic time."""
    octets = bytearray(max(indices, default=0) // 8 + 1)
    for index in indices:
        octets[index // 8] |= 1 << index % 8
    return int.from_bytes(octets, "little")


def set_bits(mask: int) -> list[int]:
    return [index for index, digit in enumerate(reversed(f"{mask:b}")) if digit == "1"]
