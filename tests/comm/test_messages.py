"""Dissemination, among simulated ranks: threads that are linked by queues."""

import collections
import math
import queue
import types
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from zero_core._comm.messages import Messenger, bit_mask, set_bits

TIMEOUT = timedelta(seconds=20)


class Network:
    def __init__(self, world):
        self.world, self.sent, self.dead = world, [], set()
        self.queues = collections.defaultdict(queue.SimpleQueue)
        self.messengers = [Messenger(self.group(rank)) for rank in range(world)]

    def group(self, rank):
        def send(tensors, target, tag):
            self.sent.append(len(tensors[0]))
            self.queues[rank, target, tag].put(tensors[0].clone())
            return types.SimpleNamespace(wait=lambda timeout: None)

        def recv(tensors, source, tag):
            def wait(timeout):
                if source in self.dead:
                    raise RuntimeError("Connection closed by peer")
                tensors[0].copy_(self.queues[source, rank, tag].get(timeout=timeout.seconds))

            return types.SimpleNamespace(wait=wait)

        for distance in range(self.world):
            for tag in (0, 1):
                self.queues[rank, (rank + distance) % self.world, tag]  # Threads must not race to make it.
        backend = types.SimpleNamespace(send=send, recv=recv)
        return types.SimpleNamespace(rank=lambda: rank, size=lambda: self.world, _get_backend=lambda _: backend)

    def on_all(self, call):
        with ThreadPoolExecutor(self.world) as threads:
            return list(threads.map(call, range(self.world), self.messengers))


@pytest.mark.parametrize("world", [2, 3, 5, 8, 13, 100])
def test_equal_messages_take_n_log_n_frames(world):
    network = Network(world)
    assert network.on_all(lambda rank, each: each.exchange("step", TIMEOUT)) == [["step"] * world] * world
    assert network.sent == [1024] * world * math.ceil(math.log2(world))


@pytest.mark.parametrize("world", [2, 3, 7, 16])
def test_different_and_long_messages_reach_all(world):
    messages = [str(rank % 5) * (rank % 3) * 700 for rank in range(world)]
    assert Network(world).on_all(lambda rank, each: each.exchange(messages[rank], TIMEOUT)) == [messages] * world


def test_ranks_that_never_hear_from_a_lost_one_raise_too():
    network = Network(12)
    network.dead.add(5)

    def call(rank, each):
        if rank != 5:
            with pytest.raises(RuntimeError, match="closed by peer"):
                each.exchange(rank, TIMEOUT)

    network.on_all(call)


@pytest.mark.parametrize("indices", [[], [0], [7, 8], [3, 64, 1001]])
def test_a_bit_mask_gives_its_indices_back(indices):
    assert bit_mask(indices[::-1]) == sum(2**index for index in indices)
    assert set_bits(bit_mask(indices)) == indices
