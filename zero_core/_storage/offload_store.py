"""Gives offloaded tensors their place: in CPU memory, or with an `offload_path` in files once that is used up."""

import weakref
from collections.abc import Collection

import torch
from torch import Tensor

from .._base import torch_tensors
from .._base.errors import DiskError
from . import disk, disk_file, pinned
from .disk_folder import DiskFolder

_in_memory: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

WEIGHTS, STATE = "weights", "state"  # The state is masters, gradients and optimizer state.


class OffloadStore:
    """One for each model."""

    memory_used = 0  # by all the stores of this process, for tensors that could have gone to a file

    def __init__(self, folder: DiskFolder | None = None, kinds: Collection[str] = (), memory: float = 0) -> None:
        """Tensors of these `kinds` go to the `folder` once `memory_used` has reached so many bytes."""
        self.folder = folder
        self._kinds = kinds
        self._memory = memory
        self.memory_is_short = folder is not None  # It is also for a model that has come from `sharded_init`.
        self.damage: str | None = None  # the error that has left the model half updated, until a checkpoint is loaded

    def zeros(self, numel: int, dtype: torch.dtype, device: torch.device, kind: str = STATE) -> Tensor:
        """For copies to and from `device`. If the disk has no room this gives memory, and defers the error."""
        nbytes = numel * dtype.itemsize
        if self.folder is None or kind not in self._kinds or not nbytes:
            return pinned.zeros(numel, dtype, device)
        if OffloadStore.memory_used + nbytes <= self._memory or not self.folder.exists:
            return _counted(pinned.zeros(numel, dtype, device))
        try:
            return disk_file.zeros(self.folder, numel, dtype)
        except RuntimeError as error:
            disk.defer(error)
            return pinned.pages(nbytes, torch.device("cpu")).view(dtype)  # It takes no memory until it is written.

    def copy_of(self, values: Tensor, dtype: torch.dtype, device: torch.device, kind: str = STATE) -> Tensor:
        """Of a 1-D tensor. If the disk fails this too gives memory, so nothing is lost."""
        try:
            return disk.copy_(self.zeros(len(values), dtype, device, kind), values)
        except DiskError as error:
            disk.defer(error)
            return values.to("cpu", dtype, copy=True)

    def adopt(self, tensor: Tensor) -> None:
        """Gives its place to a tensor that an optimizer's own code has made. It stays the same object."""
        if STATE not in self._kinds or type(tensor) is not Tensor or tensor.layout != torch.strided:
            return
        if not (tensor.is_cpu and tensor.ndim and tensor.is_contiguous()):
            return
        has_place = disk.holds(tensor) or tensor.untyped_storage() in _in_memory
        if not has_place and torch_tensors.holders(tensor) == 1:  # An alias would be left behind.
            tensor.data = self.copy_of(tensor.view(-1), tensor.dtype, tensor.device).view(tensor.shape)


def _counted(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    _in_memory.add(storage)
    OffloadStore.memory_used += storage.nbytes()
    weakref.finalize(storage, _uncount, storage.nbytes()).atexit = False
    return tensor


def _uncount(nbytes: int) -> None:
    OffloadStore.memory_used -= nbytes
