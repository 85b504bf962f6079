"""Stands in for CUDA's side streams on the CPU: a copy happens only when something waits for it.

So a missing wait gives a wrong result every time, where a GPU would give one now and then.
"""

import contextlib
import ctypes
import itertools
import random
import threading
from collections import deque
from unittest import mock

import zero_kernels
from tests.support.ranks import DEVICE
from zero_core import _collectives, _host, _offload, _runtime, _stock
from zero_core._streams import Link, Mark


class Streams:
    def __init__(self):
        self.queues, self.random, self.lock, self.local = {}, random.Random(0), threading.RLock(), threading.local()

    @property
    def current(self):
        return getattr(self.local, "link", None)

    def queue(self, link):
        return self.queues.setdefault(link, deque())

    def flush(self, link, mark=None):
        with self.lock:
            while self.queue(link) and not (mark and mark.passed):
                self.queue(link).popleft()()

    def mark(self, mark, device):
        mark.link, mark.passed = self.current, self.current is None
        if self.current:
            self.queue(self.current).append(lambda: setattr(mark, "passed", True))

    def synchronize(self, mark):
        if not getattr(mark, "passed", True):
            self.flush(mark.link, mark)

    def wait(self, mark):
        self.queue(self.current).append(lambda: self.synchronize(mark)) if self.current else self.synchronize(mark)

    def reached(self, mark):
        if self.random.random() < 0.1:
            self.synchronize(mark)
        return getattr(mark, "passed", True)

    def copy(self, link, target, source):
        """By address, because a real copy does not keep its tensors from being handed out again."""
        assert link is self.current and target.dtype == source.dtype and target.shape == source.shape
        if self.block_of(target) is not None:
            address, size = target.data_ptr(), target.nbytes
            self.queue(link).append(lambda: ctypes.memmove(address, source.data_ptr(), size))
        elif (block := self.block_of(source)) is not None:
            self.queue(link).append(lambda: target.copy_(block))
        else:
            self.queue(link).append(lambda: target.copy_(source))
        return target

    def block_of(self, tensor):
        for address, block in self.reusable.items():
            if 0 <= (start := tensor.data_ptr() - address) < len(block):
                return block[start : start + tensor.nbytes].view(tensor.dtype)
        return None


@contextlib.contextmanager
def slow_link(batch=100):
    """With small batches, of which the device takes some and the CPU the others."""
    streams, patch = Streams(), mock.patch.object
    after, take, gather, made = (
        Link.after,
        _host.Reusable.take,
        _collectives.Wire.all_gather_,
        _offload.Offload.__init__,
    )
    streams.reusable, adam_ = {}, zero_kernels.adam_

    @contextlib.contextmanager
    def on_link(link, *marks):
        assert streams.current is None
        streams.local.link = link
        try:
            with after(link, *marks):
                yield
        finally:
            streams.local.link = None

    def fetch(link, source):  # a kernel follows, which here runs at once
        streams.flush(link)
        return source.clone()

    def kernel(segments):
        if streams.current:
            streams.flush(streams.current)
        adam_(segments)

    def noted_take(reusable, *args):
        tensor = take(reusable, *args)
        streams.reusable[reusable.block.data_ptr()] = reusable.block
        return tensor

    def flushed_gather(wire, *flats):
        if streams.current and wire.world > 1:
            streams.flush(streams.current)
        return gather(wire, *flats)

    def helped(offload, device):
        made(offload, device)
        offload.device_helps = True

    def forget_pipelines():
        for runtime in _runtime.known_runtimes():
            runtime.offloads.clear()

    with contextlib.ExitStack() as stack:
        stack.enter_context(patch(_offload, "_BATCH", batch))
        stack.enter_context(patch(_stock, "_allocated", side_effect=itertools.count(2**60, -(2**22))))  # it has room
        if DEVICE == "cpu":
            for cls, name, function in [
                (Mark, "__init__", lambda mark, device: (streams.mark(mark, device), setattr(mark, "event", None))[0]),
                (Mark, "wait", lambda mark: streams.wait(mark)),
                (Mark, "synchronize", lambda mark: streams.synchronize(mark)),
                (Mark, "reached", lambda mark: streams.reached(mark)),
                (Link, "after", on_link),
                (Link, "copy", lambda *args: streams.copy(*args)),
                (Link, "fetch", fetch),
                (zero_kernels, "adam_", kernel),
                (_host.Reusable, "take", noted_take),
                (_collectives.Wire, "all_gather_", flushed_gather),
                (_offload.Offload, "__init__", helped),
            ]:
                stack.enter_context(patch(cls, name, function))
            forget_pipelines()
            stack.callback(forget_pipelines)
            stack.callback(lambda: [streams.flush(link) for link in list(streams.queues)])
        yield
