"""The private parts of DTensor and DeviceMesh that the core relies on."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .modes import no_torch_overrides


def root_of(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that it was cut or flattened from, or else itself."""
    return mesh._get_root_mesh()


def local_of(value: Any) -> Any:
    """The very tensor inside a DTensor, of which `to_local` gives a view. Anything else is returned as it is."""
    if not isinstance(value, DTensor):
        return value
    local = value._local_tensor
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def laid_out_as(example: DTensor, local: Tensor) -> DTensor:
    """A DTensor around `local` itself, with the example's mesh, placements and shape."""
    spec: Any = example._spec
    if spec.tensor_meta.dtype != local.dtype:
        spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=local.dtype))
    return DTensor(local, spec, requires_grad=False)


def set_local(tensor: DTensor, local: Tensor) -> None:
    """The DTensor keeps its identity, and takes the dtype and device of `local`."""
    with no_torch_overrides():
        if (tensor.dtype, tensor.device) != (local.dtype, local.device):
            outline = laid_out_as(tensor, torch.empty(0, dtype=local.dtype, device=local.device))
            torch._C.TensorBase.data.__set__(tensor, outline)  # type: ignore[attr-defined]
            tensor._spec = outline._spec
    tensor._local_tensor = local
