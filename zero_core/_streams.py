"""Keeps buffers safe when the engine is entered on different CUDA streams.

It has no streams of its own: NCCL's give the overlap. But autograd calls the gradient hooks on the stream that was
current at `shard()`, and a rank serves requests on whatever stream it happens to be on.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from . import _torch


class Lane:
    """The stream that was current when it was made. On the CPU it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def is_current(self) -> bool:
        return self.stream is None or _torch.raw_stream(self.stream.device_index) == self.stream.cuda_stream

    def lend(self, tensor: Tensor) -> None:
        """Lets the current stream use a tensor that was made on this one."""
        if self.stream is not None and not self.is_current():
            current = torch.cuda.current_stream(self.stream.device)
            current.wait_stream(self.stream)
            tensor.record_stream(current)

    def entered(self) -> contextlib.AbstractContextManager:
        """Work in here runs on this stream, in order with the current stream's work before and after."""
        return contextlib.nullcontext() if self.is_current() else self._switched()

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
