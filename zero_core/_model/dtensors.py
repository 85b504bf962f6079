"""Links a DTensor parameter to the plain one inside it (`_params/split.py`), by giving it a class of ours."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._base import torch_dtensors, torch_tensors
from .._base.errors import ZeroError
from .._base.methods import replace_method
from .._base.modes import internal, no_subclass_overrides
from .._base.torch_dtensors import local_of
from .._base.torch_tensors import tree_leaves
from .._comm.communicator import Communicator
from .._grads.split_tensor import SplitTensor
from .._params.model_params import ModelParams, locals_in_place
from .._params.param import PARAMS
from .._params.split import Split
from .._stage3 import gather_on_access
from .._stage3.gather_on_access import METADATA, GatherOnAccess


class LinkedParameter(DTensor):
    """Its gradient and `requires_grad` are the local parameter's, and any use of it gathers that."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # The hooks of its module have gathered it.
            with no_subclass_overrides():
                return func(*args, **kwargs)
        if func in (torch.autograd.grad, torch.autograd.backward):
            return gather_on_access.differentiate(func, args, kwargs, (GatherOnAccess, LinkedParameter))
        leaves = [] if func in METADATA else map(local_of, tree_leaves((args, kwargs)))
        released = {id(leaf): leaf for leaf in leaves if isinstance(leaf, GatherOnAccess)}
        with gather_on_access.gathered(released.values()), no_subclass_overrides():
            if func in (Tensor.requires_grad_, Tensor.requires_grad.__set__):  # type: ignore[attr-defined]
                func(local_of(args[0]), *args[1:], **kwargs)
            return func(*args, **kwargs)

    @property
    def grad(self) -> Any:
        grad = local_of(self).grad
        return None if grad is None else SplitTensor.over(grad, self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        local_of(self).grad = None if value is None else _slice_of(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return torch_dtensors.laid_out_as(self, local_of(self).data)

    @data.setter
    def data(self, value: Tensor) -> None:
        local_of(self).data = _slice_of(self, value)
        _follow_local(self)

    @staticmethod
    def __tensor_unflatten__(*args: Any) -> Tensor:
        """The compiler demands a stand-in of the same class."""
        tensor = DTensor.__tensor_unflatten__(*args)
        tensor.__class__ = LinkedParameter
        return tensor

    # A copy is an ordinary DTensor.

    def __deepcopy__(self, memo: dict) -> Tensor:
        return memo.setdefault(id(self), nn.Parameter(self.data.clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.data, self.requires_grad).__reduce_ex__(protocol)


def _slice_of(param: LinkedParameter, value: Tensor) -> Tensor:
    if value.shape != param.shape:
        raise ZeroError(
            f"{PARAMS[id(param)].name} is a DTensor of shape {list(param.shape)}, and was given a tensor of shape "
            f"{list(value.shape)}. To resize it, put a new parameter in its place."
        )
    with torch.no_grad():
        return PARAMS[id(param)].split.cut(value)  # type: ignore[union-attr]


def _follow_local(param: Tensor) -> None:
    with internal():
        if (param.dtype, param.device) != (local_of(param).dtype, local_of(param).device):
            PARAMS[id(param)].hook_autograd()


def can_link(param: Tensor, comm: Communicator) -> bool:
    """Whether it is a DTensor that only this rank's tensor-parallel group has a part in."""
    if not isinstance(param, DTensor) or any(placement.is_partial() for placement in param.placements):
        return False
    local = local_of(param)
    team = [comm.groups.ranks[comm.rank]] if comm.slices is None else comm.slices.groups.ranks
    is_dense = not torch_tensors.is_wrapper(local) and local.layout == torch.strided and not local.is_meta
    return is_dense and set(param.device_mesh.mesh.flatten().tolist()) <= set(team)


def link(param: Tensor, comm: Communicator) -> Split | None:
    return Split(param, LinkedParameter) if can_link(param, comm) else None  # type: ignore[arg-type]


def install(model: ModelParams, undo: contextlib.ExitStack) -> None:
    if any(zparam.split for zparam in model.zparams):
        for module in model.module.modules():
            if any(isinstance(param, LinkedParameter) for param in module.parameters(recurse=False)):
                replace_method(module, "_apply", _apply_to_locals, undo)


def _apply_to_locals(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """For `model.to(...)`, which would swap the insides of a DTensor for new ones, and so cut the link."""
    with locals_in_place([module]):
        result = type(module)._apply(module, *args, **kwargs)
    for param in module.parameters(recurse=False):
        _follow_local(param)
    return result
