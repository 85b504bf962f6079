"""Stage 3: the class of a released parameter. It gathers the weight when anything but its metadata is used."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import _stand_in, _torch
from ._checkpoint._read import Stored, piece_of
from ._errors import ZeroError
from ._slots import SLOTS

_PROPERTIES = """shape ndim dtype device layout requires_grad grad _grad grad_dtype grad_fn is_leaf is_cpu is_cuda
is_meta is_mps is_xpu is_xla is_sparse is_sparse_csr is_quantized is_nested is_mkldnn itemsize nbytes retains_grad
output_nr _version _base _backward_hooks _post_accumulate_grad_hooks""".split()
_METHODS = """size dim ndimension numel nelement element_size get_device is_floating_point is_complex is_inference
requires_grad_ register_hook register_post_accumulate_grad_hook retain_grad __len__ __dir__ __hash__ _is_view
new_empty new_zeros new_ones new_full""".split()
METADATA = {
    *(getattr(getattr(Tensor, name), access) for name in _PROPERTIES for access in ("__get__", "__set__")),
    *(getattr(Tensor, name) for name in _METHODS),
    *(torch.numel, torch.is_floating_point, torch.is_complex, torch._has_compatible_shallow_copy_type),
}
_AUTOCAST_DOWN = {
    *(F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(torch.matmul, torch.mm, torch.addmm, torch.bmm, Tensor.matmul, Tensor.__matmul__),
}


class Guard:
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in METADATA:
            with _torch.unguarded():
                return func(*args, **(kwargs or {}))
        return _touch(func, args, kwargs or {})

    @property
    def grad(self) -> Any:
        """Clipping and zeroing ask for it often, and this is quicker than `__torch_function__`."""
        with _torch.unguarded():
            return super().grad  # type: ignore[misc]

    @grad.setter
    @_torch.never_compiled
    def grad(self, value: Any) -> None:
        with _torch.unguarded():
            super(Guard, type(self)).grad.__set__(self, value)  # type: ignore[misc]

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def new_tensor(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Torch cannot tell a stand-in's device here."""
        return self.new_empty(0).new_tensor(*args, **kwargs)

    def detach(self: Any) -> Any:
        """`nn.Parameter(param)` calls this, and demands a result of the argument's own type."""
        if sys._getframe(1).f_code is not nn.Parameter.__new__.__code__:
            return Tensor.detach(self)
        alias = Tensor.detach(self)
        self.__class__ = SLOTS[id(self)].cls  # until its unit is released
        return alias.as_subclass(type(self))

    # Copies get the parameter's own class.

    def __deepcopy__(self, memo: dict) -> Any:
        with _gathered([self]):
            return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _gathered([self]):
            return self.__reduce_ex__(protocol)


@functools.cache
def guard_class(cls: type) -> type:
    return type(cls.__name__, (Guard, cls), {"__module__": cls.__module__})  # libraries know Params4bit by its name


@_torch.never_compiled
def _touch(func: Callable, args: tuple, kwargs: dict) -> Any:
    if func in (torch.autograd.grad, torch.autograd.backward):
        return _differentiate(func, args, kwargs)
    if func is Tensor.copy_ and isinstance(args[1], Stored) and _load_piece(*args[:2]):
        return args[0]
    guards = dict.fromkeys(leaf for leaf in _torch.tree_leaves((args, kwargs)) if isinstance(leaf, Guard))
    with _gathered(guards) as stack:
        if func in _AUTOCAST_DOWN and "out" not in kwargs:
            args = tuple(_cast_for_autocast(arg, stack) if id(arg) in map(id, guards) else arg for arg in args)
        if func is Tensor.data_ptr:  # the address must stay good, as for safetensors, which collects all first
            SLOTS[id(args[0])].owner.runtime.window.held.append(args[0].untyped_storage())
        return func(*args, **kwargs)


def _use_stand_in(op: Any, args: tuple, kwargs: dict) -> Any:
    """For an operator that has reached a stand-in without passing the guard."""
    with contextlib.ExitStack() as stack:
        for tensor in _torch.tree_leaves((args, kwargs)):
            if isinstance(tensor, Tensor) and _torch.is_marked(tensor):
                if (slot := _stand_in.owner_of(tensor)) is None:
                    raise _values_are_gone()
                if isinstance(slot.param, Guard):
                    stack.enter_context(_gathered([slot.param]))
                if tensor is not slot.param:  # as after `tensor.data = param`, which means to share its memory
                    with _torch.internal():
                        tensor.data = slot.param.data
        return op(*args, **kwargs)


_INTERCEPTION = _torch.intercept_marked(_use_stand_in)


def _values_are_gone() -> ZeroError:
    return ZeroError(
        "This parameter's values are gone: its stage-3 model was deleted. Keep the model, or call "
        "engine.detach() before you drop it."
    )


def _load_piece(param: Tensor, stored: Stored) -> bool:
    """Loading a checkpoint needs neither the other ranks' pieces nor the rest of the file."""
    slot = SLOTS.get(id(param))
    if slot is None or slot.bucket is None or stored.shape != slot.place.shape:
        return False
    with _torch.internal():
        slot.bucket.writes.load_piece(slot.place.local, piece_of(stored, slot.place))
        if slot.bucket.flat is not None or slot.bucket.writes.diverged:  # those whole weights need the values too
            return False
        torch.autograd.graph.increment_version(param)
    return True


@contextlib.contextmanager
def _gathered(params: Iterable[Any]) -> Iterator[contextlib.ExitStack]:
    with contextlib.ExitStack() as stack:
        for param in params:
            if (slot := SLOTS.get(id(param))) is None:
                raise _values_are_gone()
            window = slot.owner.runtime.window
            stack.enter_context(window.turn)
            stack.enter_context(window.touching(slot))
            if torch.is_grad_enabled() and window.push_hooks():
                stack.callback(_torch.pop_saved_hooks)
        yield stack


def _cast_for_autocast(param: Any, stack: contextlib.ExitStack) -> Tensor:
    """The copy that autocast would make, and would keep until backward. Ours is known to the saved-tensor hooks."""
    kind = param.device.type
    if param.dtype != torch.float32 or not torch.is_autocast_enabled(kind):
        return param
    copy, slot = param.to(torch.get_autocast_dtype(kind)), SLOTS[id(param)]
    origins, key = slot.owner.runtime.window.origins, _torch.storage_id(copy)
    origins[key] = (slot, copy.dtype)
    stack.callback(origins.pop, key)
    return copy


def _differentiate(func: Callable, args: tuple, kwargs: dict) -> Any:
    """Parameters as `inputs` need no values, and backward must run with the guards on: name their nodes instead."""

    def edge(param: Any) -> Any:
        if not param.requires_grad:
            raise RuntimeError("One of the differentiated Tensors does not require grad")
        return torch.autograd.graph.GradientEdge(_torch.accumulator(param), 0)

    if func is torch.autograd.backward:
        return func(*args, **kwargs | {"inputs": _torch.tree_map_only(Guard, edge, kwargs["inputs"])})
    outputs, inputs = args
    materialize = kwargs.pop("materialize_grads", False)
    grads = func(outputs, _torch.tree_map_only(Guard, edge, inputs), **kwargs)
    if materialize:
        zeros = lambda p: p.new_zeros(p.shape).requires_grad_(kwargs["create_graph"])  # noqa: E731
        grads = tuple(zeros(param) if grad is None else grad for param, grad in zip(inputs, grads))
    return grads
