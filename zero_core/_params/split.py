"""A parameter that tensor parallelism has made a DTensor.

The core never sees the DTensor. Inside it lies a plain parameter, the *local* one, which holds this rank's slice. That
has the `ZeroParam`, and is bucketed, gathered and updated like any other. `_model/dtensors.py` links the two.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from .._base import torch_autograd, torch_dtensors, torch_tensors
from .._base.modes import no_torch_overrides
from .._base.torch_dtensors import local_of


class Split:
    """Of one DTensor parameter. Call its methods inside `internal()`."""

    def __init__(self, public: DTensor, linked_class: type) -> None:
        self.public = public
        self.local = nn.Parameter(local_of(public).detach(), public.requires_grad)
        self.pieces = pieces_of(public)
        self._own_class = type(public)
        self._node: Any = None
        if public.grad is not None:
            self.local.grad, public.grad = self.cut(public.grad), None
        torch_dtensors.set_local(public, self.local)
        public.__class__ = linked_class

    def unlink(self) -> None:
        """Leaves an ordinary DTensor."""
        public, grad = self.public, self.local.grad
        public.__class__ = self._own_class
        torch_dtensors.set_local(public, self.local.data)
        public.grad = None if grad is None else self.wrap(grad)
        self._node = None

    def hook_autograd(self, hook: Callable[[tuple], Any], mark: str) -> None:
        """Gradients arrive at the DTensor's node, and so that must have the local parameter's dtype and device."""
        self._node = None
        torch_dtensors.set_local(self.public, self.local)
        if self.local.is_floating_point() or self.local.is_complex():
            self._node = torch_autograd.accumulator(self.public)
            if mark not in self._node.metadata:
                self._node.metadata[mark] = True
                self._node.register_prehook(hook)

    def wrap(self, local: Tensor) -> DTensor:
        return torch_dtensors.laid_out_as(self.public, local)

    def cut(self, tensor: Tensor) -> Tensor:
        """This rank's slice of a whole tensor, or of a DTensor. To change placements takes a collective."""
        mesh, placements = self.public.device_mesh, self.public.placements
        if not isinstance(tensor, DTensor):
            whole = tensor.clone() if torch_tensors.is_wrapper(tensor) else tensor.detach()  # as one on disk is
            return local_of(distribute_tensor(whole, mesh, placements, src_data_rank=None))
        if tensor.placements == placements:
            return local_of(tensor)
        # Partial values are about to be summed.
        wide: Any = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        return local_of(wide.redistribute(mesh, placements)).to(tensor.dtype)

    def join(self, local: Tensor) -> Tensor:
        """The whole tensor. The ranks of the tensor-parallel group call it."""
        with no_torch_overrides():
            return self.wrap(local.to(self.public.device)).full_tensor()


def pieces_of(param: Tensor) -> int:
    """How many different slices it has. That is 1 for a plain tensor, and for a DTensor that every rank has all of."""
    if not isinstance(param, DTensor):
        return 1
    return math.prod(size for size, each in zip(param.device_mesh.shape, param.placements) if not each.is_replicate())


def even_numel(param: Tensor) -> int:
    """Its elements on a rank if the slices were even. All ranks must lay out and send the same buckets."""
    return math.ceil(param.numel() / pieces_of(param))
