"""CUDA streams. On the CPU all of this does nothing.

Only offloading has streams of its own; NCCL's give the other overlap. But autograd calls the gradient hooks on the
stream that was current at `shard()`, and a rank serves requests on whatever stream it happens to be on.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from . import _torch

_NOTHING = contextlib.nullcontext()


class Lane:
    """The stream that was current when it was made. It keeps buffers safe when we are entered on another."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._index, self._raw = (self.stream.device_index, self.stream.cuda_stream) if self.stream else (0, 0)

    def is_current(self) -> bool:
        return self.stream is None or _torch.raw_stream(self._index) == self._raw

    def lend(self, tensor: Tensor) -> None:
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


class Mark:
    """The point that the current stream's queue had reached when it was made."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def reached(self) -> bool:
        return self.event is None or self.event.query()

    def wait(self) -> None:
        """Makes the current stream wait."""
        if self.event is not None:
            torch.cuda.current_stream(self.device).wait_event(self.event)

    def synchronize(self) -> None:
        """Makes the host wait."""
        if self.event is not None:
            self.event.synchronize()


class Link:
    """A side stream for copies between a device and host memory. Call its methods inside `after`."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.last = device, Mark(device)
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextlib.contextmanager
    def after(self, *marks: Mark | None) -> Iterator[None]:
        """Work in here runs on the link, after `marks`. `last` then marks its end."""
        with torch.cuda.stream(self.stream) if self.stream else _NOTHING:
            for mark in filter(None, marks):
                mark.wait()
            try:
                yield
            finally:
                self.last = Mark(self.device)

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        return target.copy_(source, non_blocking=True)

    def fetch(self, source: Tensor) -> Tensor:
        """A copy on the device, for use on the link."""
        return self.copy(torch.empty_like(source, device=self.device), source)

    def keep(self, tensor: Tensor) -> Tensor:
        """Keeps another stream's tensor from being reused before the link is done with it."""
        if self.stream is not None and tensor.is_cuda:
            tensor.record_stream(self.stream)
        return tensor
