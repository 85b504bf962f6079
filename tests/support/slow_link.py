"""Stands in for CUDA's side streams on the CPU: a copy happens only when something waits for it.

So a missing wait gives a wrong result every time, where a GPU would give one now and then. The same goes
for the update that the CPU makes after a step, on a GPU too.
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
from zero_core._comm.communicator import Communicator
from zero_core._model.services import all_services
from zero_core._optim import late_update, state_prefetcher
from zero_core._optim.offloaded_update import OffloadedUpdate
from zero_core._storage import deferred, layout
from zero_core._storage.pinned import ReusableBlock
from zero_core._storage.streams import CopyStream, Event


class Streams:
    def __init__(self):
        self.queues, self.random, self.lock, self.local = {}, random.Random(0), threading.RLock(), threading.local()

    @property
    def current(self):
        return getattr(self.local, "stream", None)

    def queue(self, stream):
        return self.queues.setdefault(stream, deque())

    def flush(self, stream, event=None):
        with self.lock:
            while self.queue(stream) and not (event and event.passed):
                self.queue(stream).popleft()()

    def record(self, event, device):
        event.stream, event.passed = self.current, self.current is None
        if self.current:
            self.queue(self.current).append(lambda: setattr(event, "passed", True))

    def synchronize(self, event):
        if not getattr(event, "passed", True):
            self.flush(event.stream, event)

    def wait(self, event):
        self.queue(self.current).append(lambda: self.synchronize(event)) if self.current else self.synchronize(event)

    def reached(self, event):
        if self.random.random() < 0.1:
            self.synchronize(event)
        return getattr(event, "passed", True)

    def copy(self, stream, target, source):
        """By address, because a real copy does not keep its tensors from being handed out again."""
        assert stream is self.current and target.dtype == source.dtype and target.shape == source.shape
        if self.block_of(target) is not None:
            address, size = target.data_ptr(), target.nbytes
            self.queue(stream).append(lambda: ctypes.memmove(address, source.data_ptr(), size))
        elif (block := self.block_of(source)) is not None:
            self.queue(stream).append(lambda: target.copy_(block))
        else:
            self.queue(stream).append(lambda: target.copy_(source))
        return target

    def block_of(self, tensor):
        for address, block in self.reusable.items():
            if 0 <= (start := tensor.data_ptr() - address) < len(block):
                return block[start : start + tensor.nbytes].view(tensor.dtype)
        return None


class LazyFuture:
    def __init__(self, function):
        self.to_do = [function]

    def done(self):
        return True  # so that the next step leaves as much for later

    def result(self):
        while self.to_do:
            self.to_do.pop()()


@contextlib.contextmanager
def slow_link(batch=100):
    """With small batches, of which the device takes some and the CPU the others."""
    streams, patch = Streams(), mock.patch.object
    after, take, gather, made = (
        CopyStream.after,
        ReusableBlock.take,
        Communicator.all_gather_,
        OffloadedUpdate.__init__,
    )
    streams.reusable, adam_ = {}, zero_kernels.adam_

    @contextlib.contextmanager
    def on_stream(stream, *events):
        assert streams.current is None
        streams.local.stream = stream
        try:
            with after(stream, *events):
                yield
        finally:
            streams.local.stream = None

    def fetch(stream, source):  # a kernel follows, which here runs at once
        streams.flush(stream)
        return source.clone()

    def kernel(*args):
        if streams.current:
            streams.flush(streams.current)
        adam_(*args)

    def noted_take(reusable, *args):
        tensor = take(reusable, *args)
        streams.reusable[reusable.block.data_ptr()] = reusable.block
        return tensor

    def flushed_gather(comm, *flats):
        if streams.current and comm.world > 1:
            streams.flush(streams.current)
        return gather(comm, *flats)

    def helped(update, *args):
        made(update, *args)
        update._device_helps = True

    def forget_pipelines():
        for services in all_services():
            for per_device in vars(services.offloading).values():
                per_device.clear()

    with contextlib.ExitStack() as stack:
        stack.enter_context(patch(layout, "BATCH", batch))
        stack.enter_context(
            patch(state_prefetcher, "_allocated", side_effect=itertools.count(2**60, -(2**22)))
        )  # it has room
        stack.enter_context(patch(late_update, "ThreadPoolExecutor", return_value=mock.Mock(submit=LazyFuture)))
        stack.callback(deferred.wait_for_all)
        if DEVICE == "cpu":
            for cls, name, function in [
                (
                    Event,
                    "__init__",
                    lambda event, device: (streams.record(event, device), setattr(event, "_event", None))[0],
                ),
                (Event, "wait", lambda event: streams.wait(event)),
                (Event, "synchronize", lambda event: streams.synchronize(event)),
                (Event, "reached", lambda event: streams.reached(event)),
                (CopyStream, "after", on_stream),
                (CopyStream, "copy", lambda *args: streams.copy(*args)),
                (CopyStream, "fetch", fetch),
                (zero_kernels, "adam_", kernel),
                (ReusableBlock, "take", noted_take),
                (Communicator, "all_gather_", flushed_gather),
                (OffloadedUpdate, "__init__", helped),
            ]:
                stack.enter_context(patch(cls, name, function))
            forget_pipelines()
            stack.callback(forget_pipelines)
            stack.callback(lambda: [streams.flush(stream) for stream in list(streams.queues)])
        yield
