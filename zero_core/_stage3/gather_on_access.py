"""The class of a released parameter. It gathers the weight when anything but its metadata is used.

Module hooks gather ahead of time, and then give each parameter its own class back, so that a forward pays nothing for
this. Here is what makes every other use right: a parent that reads a child's weight, `state_dict()`, an initialiser.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._base import torch_autograd, torch_compile, torch_tensors
from .._base.errors import ZeroError
from .._base.modes import internal, no_subclass_overrides
from .._base.torch_tensors import tree_leaves, tree_map_only
from .._params import init_shards, sleeping, stand_in
from .._params.param import PARAMS, ZeroParam
from .._storage.layout import OnDisk

_PROPERTIES = """shape ndim dtype device layout requires_grad grad _grad grad_dtype grad_fn is_leaf is_cpu is_cuda
is_meta is_mps is_xpu is_xla is_sparse is_sparse_csr is_quantized is_nested is_mkldnn itemsize nbytes retains_grad
output_nr _version _base _backward_hooks _post_accumulate_grad_hooks""".split()
_METHODS = """size dim ndimension numel nelement element_size get_device is_floating_point is_complex is_inference
requires_grad_ register_hook register_post_accumulate_grad_hook retain_grad __len__ __dir__ __hash__ _is_view
is_conj is_neg new_empty new_zeros new_ones new_full""".split()
METADATA = {  # the functions that need no values
    *(getattr(getattr(Tensor, name), access) for name in _PROPERTIES for access in ("__get__", "__set__")),
    *(getattr(Tensor, name) for name in _METHODS),
    *(torch.numel, torch.is_floating_point, torch.is_complex, torch._has_compatible_shallow_copy_type),
}
_AUTOCAST_DOWN = {
    *(F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(torch.matmul, torch.mm, torch.addmm, torch.bmm, Tensor.matmul, Tensor.__matmul__),
}

_GRAPH_BREAK = "plain-zero gathers a stage-3 weight here. For fullgraph=True, make the call inside engine.gathered()."
_breaks_graph = torch_compile.never_compiled(_GRAPH_BREAK)


class Unsharder(Protocol):
    """What this needs of the `UnshardManager`."""

    def accessing(self, zparam: ZeroParam) -> AbstractContextManager: ...
    def keep_until_end_of_pass(self, storage: torch.UntypedStorage) -> None: ...
    def saving_as_weight(self, copy: Tensor, zparam: ZeroParam) -> AbstractContextManager: ...


class GatherOnAccess:
    """A mixin; `released_class` puts it in front of a parameter's own class."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if not torch.compiler.is_dynamo_compiling() and func in METADATA:  # Dynamo cannot search that set.
            with no_subclass_overrides():
                return func(*args, **(kwargs or {}))
        return _access(func, args, kwargs or {})

    @property
    def grad(self) -> Any:
        """Clipping and zeroing ask for it often, and this is quicker than `__torch_function__`."""
        with no_subclass_overrides():
            return super().grad  # type: ignore[misc]

    @grad.setter
    @_breaks_graph
    def grad(self, value: Any) -> None:
        with no_subclass_overrides():
            super(GatherOnAccess, type(self)).grad.__set__(self, value)  # type: ignore[misc]

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def new_tensor(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Torch cannot tell a stand-in's device here."""
        return self.new_empty(0).new_tensor(*args, **kwargs)

    def detach(self: Any) -> Any:
        """`nn.Parameter(param)` calls this, and demands a result of the argument's own type."""
        if sys._getframe(1).f_code is not nn.Parameter.__new__.__code__:
            alias = init_shards.alias_of(self)
            return Tensor.detach(self) if alias is None else alias
        alias = Tensor.detach(self)
        if isinstance(self, GatherOnAccess):
            self.__class__ = PARAMS[id(self)].own_class  # until its unit is released
        return alias.as_subclass(type(self))

    # A gathered parameter has its own class, so that is what a copy gets.

    def __deepcopy__(self, memo: dict) -> Any:
        with gathered([self]):
            copy = self.__deepcopy__(memo)
        init_shards.add_copy(self, copy)  # type: ignore[arg-type]
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        with gathered([self]):
            return self.__reduce_ex__(protocol)


@functools.cache
def released_class(cls: type) -> type:
    """It keeps the name, because libraries know bitsandbytes' Params4bit by that."""
    return type(cls.__name__, (GatherOnAccess, cls), {"__module__": cls.__module__})


def _unsharder(zparam: ZeroParam) -> Unsharder:
    return zparam.home.kind.unit.manager


@_breaks_graph
def _access(func: Callable, args: tuple, kwargs: dict) -> Any:
    if func in (torch.autograd.grad, torch.autograd.backward):
        return differentiate(func, args, kwargs, GatherOnAccess)
    if func is Tensor.copy_ and isinstance(args[1], OnDisk) and _load_shard(*args[:2]):
        return args[0]
    leaves = tree_leaves((args, kwargs))
    sleeping.wake(leaves)
    init_shards.gather(leaves, for_good=func is Tensor.data_ptr)
    released = {id(leaf): leaf for leaf in leaves if isinstance(leaf, GatherOnAccess)}
    if released:  # No graph may have one as an input: Dynamo does not look for `__torch_function__` in `_foreach_` ops.
        torch_compile.break_graph_if_tracing(_GRAPH_BREAK)
    with gathered(released.values()) as stack:
        if func in _AUTOCAST_DOWN and "out" not in kwargs:
            args = tuple(_cast_for_autocast(arg, stack) if id(arg) in released else arg for arg in args)
        # The address must stay good: safetensors collects all of them before it writes.
        if func is Tensor.data_ptr and released:
            _unsharder(PARAMS[id(args[0])]).keep_until_end_of_pass(args[0].untyped_storage())
        return func(*args, **kwargs)


def _use_stand_in(op: Any, args: tuple, kwargs: dict) -> Any:
    """For an operator that has reached a stand-in without passing `__torch_function__`."""
    owners = _owners_outside_stage_3(args, kwargs)  # This keeps them known to `stand_in` below.
    sleeping.wake([owner.param for owner in owners])
    init_shards.gather([owner.param for owner in owners])
    with contextlib.ExitStack() as stack:
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, Tensor) and torch_tensors.is_marked(tensor):
                if (zparam := stand_in.param_of(tensor)) is None:
                    raise _values_are_gone()
                if isinstance(zparam.param, GatherOnAccess):
                    stack.enter_context(gathered([zparam.param]))
                if tensor is not zparam.param:  # as after `tensor.data = param`, which means to share its memory
                    with internal():
                        tensor.data = zparam.param.data
        return op(*args, **kwargs)


def _owners_outside_stage_3(args: tuple, kwargs: dict) -> list[Any]:
    """Those of the stand-ins from `sharded_init` and `sleep`, which our own code does not expect either."""
    if not (init_shards.exist() or sleeping.SLEEPING):
        return []
    tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
    owners = (stand_in.param_of(tensor) for tensor in tensors if torch_tensors.is_marked(tensor))
    return [owner for owner in owners if owner is not None and not isinstance(owner, ZeroParam)]


_INTERCEPTION = torch_tensors.intercept_marked(_use_stand_in, even_internal=_owners_outside_stage_3)


@contextlib.contextmanager
def gathered(params: Iterable[Any]) -> Iterator[contextlib.ExitStack]:
    with contextlib.ExitStack() as stack:
        for param in params:
            sleeping.wake([param])
            init_shards.gather([param])
            if not isinstance(param, GatherOnAccess):
                continue
            if (zparam := PARAMS.get(id(param))) is None:
                raise _values_are_gone()
            stack.enter_context(_unsharder(zparam).accessing(zparam))
        yield stack


def _values_are_gone() -> ZeroError:
    return ZeroError(
        "This parameter's values are gone: its stage-3 model was deleted. Keep the model, or call "
        "engine.detach() before you drop it."
    )


def _load_shard(param: Tensor, stored: OnDisk) -> bool:
    """To load a checkpoint needs neither the other ranks' shards nor the rest of the file. True if that was all."""
    zparam = PARAMS.get(id(param))
    if zparam is None or zparam.bucket is None or stored.shape != zparam.layout.shape:
        return False
    bucket = zparam.bucket
    with internal():
        bucket.writes.load_shard(zparam.layout, stored)
        if bucket.weights.is_gathered or bucket.writes.diverged:  # Those whole weights need the values too.
            return False
        torch.autograd.graph.increment_version(param)
    return True


def _cast_for_autocast(param: Any, stack: contextlib.ExitStack) -> Tensor:
    """The copy that autocast would make, and would keep until backward. Ours is known to the saved-tensor hooks."""
    device_type = param.device.type
    if param.dtype != torch.float32 or not torch.is_autocast_enabled(device_type):
        return param
    copy, zparam = param.to(torch.get_autocast_dtype(device_type)), PARAMS[id(param)]
    stack.enter_context(_unsharder(zparam).saving_as_weight(copy, zparam))
    return copy


def differentiate(func: Callable, args: tuple, kwargs: dict, classes: Any) -> Any:
    """Parameters as `inputs` need no values, and backward must gather unit by unit. So this names their nodes."""

    def edge(param: Any) -> Any:
        if not param.requires_grad:
            raise RuntimeError("One of the differentiated Tensors does not require grad")
        return torch.autograd.graph.GradientEdge(torch_autograd.accumulator(param), 0)

    if func is torch.autograd.backward:
        return func(*args, **kwargs | {"inputs": tree_map_only(classes, edge, kwargs["inputs"])})
    outputs, inputs = args
    materialize = kwargs.pop("materialize_grads", False)  # Torch cannot do that for an edge.
    grads = list(func(outputs, tree_map_only(classes, edge, inputs), **kwargs))
    for index, param in enumerate(inputs):
        if materialize and grads[index] is None:
            grads[index] = param.new_zeros(param.shape).requires_grad_(kwargs["create_graph"])
    return tuple(grads)
