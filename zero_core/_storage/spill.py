"""Whole tensors on their way into a library's files, kept in the page cache, which the system can empty."""

import os
import shutil
import tempfile

import torch
from torch import Tensor

from .._base.errors import warn_once
from . import machine

SMALLEST = 2**16  # bytes; a smaller tensor is not worth a file


class Spill:
    """Makes copies for the CPU that are mapped from files in `folder`. A file has no name, and goes with its copy."""

    def __init__(self, folder: str | os.PathLike, reserve: int) -> None:
        """`reserve` bytes of the disk stay free for what the library is going to write. Memory takes the rest."""
        self._folder = os.fspath(folder)
        self._reserve = reserve

    def __call__(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or tensor.dtype
        nbytes = tensor.numel() * dtype.itemsize
        if nbytes < SMALLEST or tensor.layout != torch.strided:
            return tensor.to("cpu", dtype, copy=True)
        machine.note_freed(nbytes)
        values = tensor.to("cpu", dtype).contiguous()
        try:
            return self._mapped(values)
        except (OSError, RuntimeError):
            warn_once(f"{self._folder} cannot also hold the weights on their way to being saved, so memory does.")
            return values.clone()

    def _mapped(self, values: Tensor) -> Tensor:
        os.makedirs(self._folder, exist_ok=True)
        # Each rank of this machine may be about to take as much.
        if shutil.disk_usage(self._folder).free < self._reserve + values.nbytes * machine.ranks_here():
            raise OSError("too little room")
        with tempfile.NamedTemporaryFile(dir=self._folder, prefix=".plain-zero-") as file:
            file.write(values.view(-1).view(torch.uint8).numpy().data)
            file.flush()
            mapped = torch.from_file(file.name, shared=False, size=values.numel(), dtype=values.dtype, device="cpu")
        return mapped.view(values.shape)
