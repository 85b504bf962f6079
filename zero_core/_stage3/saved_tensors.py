"""Keeps autograd from holding gathered weights between forward and backward.

Where an operation saves a view of a weight, these hooks keep a note of it, and gather again when backward unpacks that.
If they miss one, or cannot describe it, as with a conjugate, its bucket merely lives longer.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._base import torch_autograd, torch_dtensors, torch_tensors
from .._base.errors import ZeroError
from .._base.modes import internal, no_subclass_overrides, no_torch_overrides
from .._base.torch_tensors import storage_address
from .._params.param import PARAMS, ZeroParam
from .gather_on_access import GatherOnAccess


class _SavedWeight(NamedTuple):
    """What autograd holds in place of a view of a weight, or of its copy in another dtype."""

    zparam: ZeroParam
    dtype: torch.dtype
    geometry: tuple  # the view's shape, stride and offset within the parameter
    version: int | None
    assignments: int


class _SavedParameter(NamedTuple):
    """In place of a parameter itself. Plain torch too gives backward whatever `.data` that has by then."""

    zparam: ZeroParam
    version: int


class _SavedDTensor(NamedTuple):
    outline: DTensor  # has its placements, and no values
    local: _SavedWeight


class SavedTensorHooks:
    def __init__(self, gather: Callable[[Any], Tensor], in_use: Callable[[Any], Tensor | None]) -> None:
        """`gather` gives a bucket's flat weights, ready for use. So does `in_use`, if that takes no work."""
        self._gather = gather
        self._in_use = in_use
        self.weights: dict[int, tuple[ZeroParam, torch.dtype]] = {}  # by the id of a storage that holds one

    def push(self) -> bool:
        """True if the caller has to pop them."""
        if not torch_autograd.saved_hooks_allowed():
            return False
        active = torch_autograd.active_saved_hooks()
        if active is None:
            torch_autograd.push_saved_hooks(self.pack, self.unpack)
        elif active[0] == self.pack or isinstance(active[0], _Detaching):
            return False
        else:  # These are checkpointing's or offloading's, and they decide what is kept.
            torch_autograd.push_saved_hooks(_Detaching(active[0]), active[1])
        return True

    def pack(self, tensor: Tensor) -> Any:
        """Hooks switch off autograd's check for in-place changes, so every tensor is packed with its version."""
        try:  # This runs for every saved tensor, so the usual cases call no function of ours.
            if type(tensor) is Tensor:
                if (found := self.weights.get(storage_address(tensor))) is None:
                    return tensor.detach(), tensor._version
                is_plain_view = tensor.dtype == found[1] and not tensor.is_conj()
                if is_plain_view and tensor._base is found[0].public:  # as `linear` saves `weight.t()`
                    geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())
                    return _SavedWeight(*found, geometry, tensor._version, found[0].assignments)
        except RuntimeError:  # It has no storage, or no version.
            pass
        if isinstance(tensor, DTensor):
            return self._pack_dtensor(tensor)
        if (zparam := PARAMS.get(id(tensor))) and zparam.split is None and not torch_tensors.is_wrapper(tensor):
            with no_subclass_overrides():
                return _SavedParameter(zparam, torch_tensors.version(tensor))
        zparam, dtype = self.weights.get(torch_tensors.storage_id(tensor), (None, None))
        if zparam is not None and tensor.dtype == dtype and not (tensor.is_conj() or tensor.is_neg()):
            with no_subclass_overrides():
                version = torch_tensors.version(zparam.public)  # A tensor from `.data` has a counter of its own.
                shares_version = torch_tensors.version(tensor) == version or dtype != zparam.param.dtype
                geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())
            return _SavedWeight(zparam, dtype, geometry, version if shares_version else None, zparam.assignments)
        if type(tensor) is not Tensor and isinstance(tensor, GatherOnAccess):
            zparam = PARAMS[id(tensor)]
            whole = (zparam.layout.shape, zparam.layout.stride, 0)
            return _SavedWeight(zparam, tensor.dtype, whole, torch_tensors.version(tensor), zparam.assignments)
        return tensor.detach(), None if tensor.is_inference() else torch_tensors.version(tensor)

    def _pack_dtensor(self, tensor: DTensor) -> Any:
        """It is the DTensor that has the version, and its local tensor that may view a weight."""
        if type(saved := self.pack(torch_dtensors.local_of(tensor))) is not _SavedWeight:
            return tensor.detach(), torch_tensors.version(tensor)
        with internal():
            outline = torch_dtensors.laid_out_as(tensor, torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            version = torch_tensors.version(saved.zparam.public)
            shares_version = torch_tensors.version(tensor) == version
        return _SavedDTensor(outline, saved._replace(version=version if shares_version else None))

    def unpack(self, saved: Any) -> Tensor:
        if type(saved) is tuple:
            tensor, version = saved
            if version is not None and tensor._version != version:
                _changed_in_place(tensor, version)
            return tensor
        if type(saved) is _SavedParameter:
            return self._unpack_parameter(*saved)
        if type(saved) is _SavedDTensor:
            return torch_dtensors.laid_out_as(saved.outline, self.unpack(saved.local))
        zparam, dtype, (shape, stride, offset), version, assignments = saved
        with no_torch_overrides():
            if version is not None and version != torch_tensors.version(zparam.public):
                _changed_in_place(zparam.public, version)
            if assignments != zparam.assignments:
                raise ZeroError(
                    f"{zparam.name}.data was replaced between forward and backward, and stage 3 no longer has the "
                    "values that forward used. Assign it after backward, or use stage 2."
                )
            flat = self._in_use(zparam.bucket)
            if flat is not None and flat.dtype == dtype:
                return flat.as_strided(shape, stride, zparam.layout.offset + offset)
        with internal():
            bucket = zparam.bucket
            if bucket is None or bucket.weights.resident:  # It has left its unit since the forward.
                whole = zparam.param.data
            else:
                flat = self._gather(bucket)
                if flat.dtype == dtype:
                    return flat.as_strided(shape, stride, zparam.layout.offset + offset)
                whole = zparam.layout.view_in(flat)
            whole = whole.to(dtype)
            return whole.as_strided(shape, stride, whole.storage_offset() + offset)

    def _unpack_parameter(self, zparam: ZeroParam, version: int) -> Tensor:
        with no_torch_overrides():
            if version != torch_tensors.version(zparam.param):
                _changed_in_place(zparam.param, version)
            bucket = zparam.bucket
            if bucket is None or bucket.weights.resident:
                return zparam.param.data
        with internal():
            if not zparam.is_in_bucket():
                return zparam.param.data
            flat = self._in_use(bucket)
            return zparam.layout.view_in(self._gather(bucket) if flat is None else flat)


class _Detaching:
    """Someone else's pack hook. It must never be given a parameter, whose memory will be swapped for the stand-in."""

    def __init__(self, pack: Any) -> None:
        self.pack = pack

    def __call__(self, tensor: Tensor) -> Any:
        return self.pack(tensor.detach() if isinstance(tensor, nn.Parameter) else tensor)


def _changed_in_place(tensor: Tensor, version: int) -> NoReturn:
    raise RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"a tensor of shape {list(tensor.shape)} is at version {tensor._version}; expected version {version}. "
        "torch.autograd.set_detect_anomaly(True) shows the operation that saved it."
    )
