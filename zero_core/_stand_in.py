"""Stage 3: the data of a released parameter. It has the true shape over one NaN.

The guard class sees what Python code does with a released parameter. `torch.tensor(p)`, TorchScript and C++ go round
it, so a stand-in also carries a dispatch key, by which `_guard` sees each operator before it can read the NaN.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _torch

_OWNERS: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()


def make(owners: Sequence[Any], shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Each has an element of its own, by which `owner_of` knows it and its aliases."""
    nans = torch.full((len(shapes),), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)
    stand_ins = []
    for index, (owner, shape) in enumerate(zip(owners, shapes)):
        stand_ins.append(_torch.marked(nans[index].expand(shape)))
        _OWNERS[_address(stand_ins[-1])] = owner
    return stand_ins


def owner_of(stand_in: Tensor) -> Any:
    return _OWNERS.get(_address(stand_in))


def _address(stand_in: Tensor) -> tuple[int, int]:
    with _torch.unguarded():
        return _torch.storage_id(stand_in), int(stand_in.storage_offset())
