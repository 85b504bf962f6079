"""The private parts of tensors, storages and the dispatcher that the core relies on."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _foreach_utils, _pytree

tree_map_only = _pytree.tree_map_only
tree_leaves = _pytree.tree_leaves
make_wrapper = Tensor._make_wrapper_subclass
no_torch_function = torch._C._disabled_torch_function_impl
foreach_add_ = torch._foreach_add_
_part_of_storage = vars(torch._C.StorageBase)["__getitem__"]  # four times as quick as `storage[span]`


def fills_own_memory(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()  # not resizable if it is NumPy's, from DLPack, or a CUDA graph's output
    return storage.resizable() and storage.nbytes() == tensor.nbytes


# `tensor.grad`, past any property of a subclass. Inside `internal()` that is quicker for a released parameter.
grad_of = operator.attrgetter("_grad")
set_grad = torch._C.TensorBase.grad.__set__  # type: ignore[union-attr]


def version(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has none
        return 0


def sum_of_versions(tensors: list[Tensor]) -> int:
    """It grows when any of them is changed in place."""
    try:
        return sum([tensor._version for tensor in tensors])
    except RuntimeError:  # One is an inference tensor.
        return sum(map(version, tensors))


def own_storage(flat: Tensor, offset: int, numel: int) -> torch.UntypedStorage:
    """Part of `flat`'s memory as a storage of its own.

    Savers then see separate tensors, not one shared block, and a weak reference to it tells whether an alias is left.
    """
    size = flat.element_size()
    return _part_of_storage(flat.untyped_storage(), slice(offset * size, (offset + numel) * size))


def concatenated(tensors: list[Tensor]) -> Tensor:
    """Tensors of any shapes, end to end. A single one is not copied if its memory is just its own."""
    with torch._C._AutoDispatchBelowADInplaceOrView():  # its views then cost half as much
        flat = torch._C._nn.flatten_dense_tensors(tensors)
    if len(tensors) > 1:
        return flat
    return flat.resolve_conj().resolve_neg() if fills_own_memory(flat) else flat.clone()


def raw_stream(device_index: int) -> int:
    """The current stream's `cuda_stream`, far quicker than by `torch.cuda.current_stream()`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def holders(tensor: Tensor) -> int:
    """How many tensors are over its storage. Memory that other processes can see counts as one more."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1 + (tensor.is_cpu and storage.is_shared())


def is_in_use(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor is over it, or over a part from `own_storage`."""
    return torch._C._storage_Use_Count(storage._cdata) > 1


storage_address = torch._C._storage_address  # type: ignore[attr-defined]


def storage_id(tensor: Tensor) -> int:
    try:
        return storage_address(tensor)
    except RuntimeError:  # it has none
        return 0


def is_wrapper(tensor: Tensor) -> bool:
    """A subclass that holds no memory of its own (DTensor, torchao)."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def renew(param: nn.Parameter, data: Tensor) -> None:
    """Same object, new tensor inside: the only way off the meta device, and back from an explicit `grad_dtype`."""
    fresh = Tensor._make_subclass(type(param), data, param.requires_grad)
    fresh.__dict__.update(param.__dict__)
    torch.utils.swap_tensors(param, fresh)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Without a new version, so that a graph that has saved `tensor` can still run its backward."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(values)


# A dispatch key above autograd that torch reserves for torchdistx and has no kernels for. `.data = ` carries it over.
_MARK_NAME = "DeferredInit"
_MARK: Any = torch._C._parse_dispatch_key(_MARK_NAME)
_READS_NO_VALUES = "_has_compatible_shallow_copy_type is_set_to new_empty new_zeros new_ones new_full".split()


class _Marker(Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_: Any) -> Any:  # type: ignore[override]
        return NotImplemented


def marked(tensor: Tensor) -> Tensor:
    """An alias whose operators, and those of its own aliases, go to the function given to `intercept_marked`."""
    keys, alias = torch._C.DispatchKeySet(_MARK), tensor.new_empty(0)
    with torch._C._ExcludeDispatchKeyGuard(keys):
        alias.data = make_wrapper(_Marker, (0,), dtype=tensor.dtype, device=tensor.device, _extra_dispatch_keys=keys)
        return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def marks_ignored() -> Any:
    """A context for operators that read no values."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_MARK))


def is_marked(tensor: Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(_MARK)


def intercept_marked(on_use: Callable[[Any, tuple, dict], Any], even_internal: Callable[[tuple, dict], Any]) -> Any:
    """Inside `internal` only for the arguments that `even_internal` picks. It lasts while the result is held."""

    def fallback(op: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch._C._is_torch_function_all_disabled() or even_internal(args, kwargs):
            return on_use(op, args, kwargs)
        with marks_ignored():
            return op(*args, **kwargs)

    every_op, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every_op.fallback(fallback, _MARK_NAME)
    for name in _READS_NO_VALUES:
        aten.impl(name, torch.library.fallthrough_kernel, _MARK_NAME)
    return every_op, aten


def has_hooks(param: Tensor) -> bool:
    return bool(param._backward_hooks or param._post_accumulate_grad_hooks)


def allow_foreach(cls: type) -> None:
    """Stock clipping then hands over all gradients in one call."""
    _foreach_utils._foreach_supported_types.append(cls)  # type: ignore[arg-type]


@functools.cache
def written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    """Position and name of each argument that an operator writes to."""
    collective = op.namespace == "c10d"  # their schemas do not say
    arguments = enumerate(op._schema.arguments)
    return tuple((i, a.name) for i, a in arguments if collective or (a.alias_info and a.alias_info.is_write))


def load_outline(path: Any) -> Any:
    """A file that we have just written with `torch.save`, without its tensors' data."""
    with torch._subclasses.FakeTensorMode():
        return torch.load(path, weights_only=False)


def offset_in_file(tensor: Tensor) -> int:
    """Where the data of a tensor from `load_outline` belongs."""
    return tensor.untyped_storage()._checkpoint_offset  # type: ignore[return-value]
