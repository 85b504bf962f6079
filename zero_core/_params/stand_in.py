"""Stage 3: the data of a released parameter. It has the true shape over one NaN.

`GatherOnAccess` sees what Python code does with a released parameter. `torch.tensor(p)`, TorchScript and C++ go round
it, so a stand-in also carries a dispatch key, by which stage 3 sees each operator before it can read the NaN.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import torch_tensors
from .._base.modes import no_subclass_overrides

_PARAMS: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()


def make(params: Sequence[Any], shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Each has an element of its own, by which `param_of` knows it and its aliases."""
    nans = torch.full((len(shapes),), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)
    stand_ins = []
    for index, (param, shape) in enumerate(zip(params, shapes)):
        stand_ins.append(torch_tensors.marked(nans[index].expand(shape)))
        _PARAMS[_address(stand_ins[-1])] = param
    return stand_ins


def param_of(stand_in: Tensor) -> Any:
    return _PARAMS.get(_address(stand_in))


def _address(stand_in: Tensor) -> tuple[int, int]:
    with no_subclass_overrides():
        return torch_tensors.storage_id(stand_in), int(stand_in.storage_offset())
