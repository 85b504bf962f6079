"""Memory for gathered weights that has the same addresses at every step.

A CUDA graph reads weights where they were when it was recorded, and torch.compile records it again whenever they have
moved. That takes far longer than a step, and empties the allocator's cache, after which they move again. So under CUDA
graphs the buffers are kept. A bucket gets the first that is free and fits, and the same order of gathers and releases
then gives it the same one each time.
"""

import torch
from torch import Tensor

from .._base import torch_tensors
from .streams import ComputeStream


class GatherBuffers:
    """One for each device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = ComputeStream(device)
        self._buffers: list[torch.UntypedStorage] = []

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Its memory is handed out again once no tensor uses it."""
        if not self._stream.is_current():  # Work on the other stream may still be reading them.
            self._stream, self._buffers = ComputeStream(self._device), []
        nbytes = numel * dtype.itemsize
        fitting = (buffer for buffer in self._buffers if nbytes <= buffer.nbytes() < 2 * nbytes)
        buffer = next((each for each in fitting if not torch_tensors.is_in_use(each)), None)
        if buffer is None:
            self._buffers.append(buffer := torch.UntypedStorage(nbytes, device=self._device))
        return torch.empty(0, dtype=dtype, device=self._device).set_(buffer, 0, (numel,), (1,))
