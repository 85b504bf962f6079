"""CUDA streams. On the CPU all of this does nothing.

Only offloading has streams of its own; NCCL's give the other overlap. But autograd calls the gradient hooks on the
stream that was current at `shard()`, and a rank serves requests on whatever stream it happens to be on.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from .._base import torch_tensors
from .._base.errors import ZeroError

PIPELINES = 3
READERS = 4
_NOTHING = contextlib.nullcontext()

T = TypeVar("T")


def refuse_capture(what: str) -> None:
    """A CUDA graph replays kernels without the Python around them, which here agrees, counts and allocates."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise ZeroError(
            f"torch.cuda.graph cannot capture {what} of a sharded model. Capture the model's blocks instead, with "
            'block.compile(mode="reduce-overhead"), and leave backward() and step() outside.'
        )


class ComputeStream:
    """The stream that was current when it was made. It keeps buffers safe when we are entered on another."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._index = self.stream.device_index if self.stream else 0
        self._raw = self.stream.cuda_stream if self.stream else 0

    def is_current(self) -> bool:
        return self.stream is None or torch_tensors.raw_stream(self._index) == self._raw

    def hand_over(self, tensor: Tensor) -> None:
        """Lets the current stream use a tensor that was made on this one."""
        if self.stream is not None:
            current = torch.cuda.current_stream(self.stream.device)
            current.wait_stream(self.stream)
            tensor.record_stream(current)

    def entered(self) -> contextlib.AbstractContextManager:
        """Work in here runs on this stream, in order with the current stream's work before and after."""
        return _NOTHING if self.is_current() else self._switched()

    @contextlib.contextmanager
    def _switched(self) -> Iterator[None]:
        assert self.stream is not None
        current = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(current)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            current.wait_stream(self.stream)


class Event:
    """The point that the current stream's queue had reached when it was made."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def reached(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        """Makes the current stream wait."""
        if self._event is not None:
            torch.cuda.current_stream(self.device).wait_event(self._event)

    def synchronize(self) -> None:
        """Makes the CPU wait."""
        if self._event is not None:
            self._event.synchronize()


class CopyStream:
    """A side stream for copies between a device and CPU memory. Call its methods inside `after`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.last = Event(device)
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextlib.contextmanager
    def after(self, *events: Event | None) -> Iterator[None]:
        """Work in here runs on this stream, after `events`. `last` is then the event at its end."""
        with torch.cuda.stream(self.stream) if self.stream else _NOTHING:
            for event in filter(None, events):
                event.wait()
            try:
                yield
            finally:
                self.last = Event(self.device)

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        return target.copy_(source, non_blocking=True)

    def fetch(self, source: Tensor) -> Tensor:
        """A copy on the device, for use on this stream."""
        return self.copy(torch.empty_like(source, device=self.device), source)

    def keep(self, tensor: Tensor) -> Tensor:
        """Keeps another stream's tensor from being reused before this one is done with it."""
        if self.stream is not None and tensor.is_cuda:
            tensor.record_stream(self.stream)
        return tensor


class CopyStreams:
    """All the side streams of one device."""

    def __init__(self, device: torch.device) -> None:
        self.to_device = CopyStream(device)
        self.to_cpu = CopyStream(device)
        # Each of these copies in, computes and copies out. Several at once keep PCIe busy in both directions.
        self.pipelines = [CopyStream(device) for _ in range(PIPELINES)]
        self.readers = [CopyStream(device) for _ in range(READERS)]  # These copy nothing out.


class PerDevice(dict[torch.device, T]):
    """Makes a device's object when it is first asked for, so that a job without offload has no side streams."""

    def __init__(self, make: Callable[[torch.device], T]) -> None:
        self._make = make

    def __missing__(self, device: torch.device) -> T:
        self[device] = self._make(device)
        return self[device]
