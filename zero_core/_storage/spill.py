"""Whole tensors on their way into a library's files, kept in the page cache, which the system can empty."""

import os
import tempfile

import torch
from torch import Tensor

from .._base.errors import warn_once
from . import machine

SMALLEST = 2**16  # bytes; a smaller tensor is not worth a file


def spilled(tensor: Tensor, dtype: torch.dtype, folder: str | os.PathLike) -> Tensor:
    """A copy for the CPU that is mapped from a file in `folder`. The file has no name, and goes with the copy."""
    nbytes = tensor.numel() * dtype.itemsize
    if nbytes < SMALLEST or tensor.layout != torch.strided:
        return tensor.to("cpu", dtype, copy=True)
    machine.note_freed(nbytes)
    values = tensor.to("cpu", dtype).contiguous()
    try:
        with tempfile.NamedTemporaryFile(dir=os.fspath(folder), prefix=".plain-zero-") as file:
            file.write(values.view(-1).view(torch.uint8).numpy().data)
            file.flush()
            return torch.from_file(file.name, shared=False, size=values.numel(), dtype=dtype).view(values.shape)
    except OSError as error:
        warn_once(f"{os.fspath(folder)} cannot hold the weights on their way ({error.strerror}), so memory does.")
        return values.clone()
