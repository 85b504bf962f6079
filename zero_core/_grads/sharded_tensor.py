"""The tensor that users find in `.grad` and in an optimizer's state: the true shape over this rank's local shard.

`shard_ops` has the operations that need only the local shards: norms, scaling and element-wise writes. Any other
operation gathers a copy, runs on that, and keeps this rank's part of what it wrote. So it is slower, but never wrong.
Views are lazy, and write through.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import torch_distributed, torch_tensors
from .._base.modes import internal
from .._base.torch_tensors import make_wrapper, tree_leaves, tree_map_only
from .._params.param import PARAMS
from .local_shard import GradShard, LocalShard

aten = torch.ops.aten

# Each takes an operator, and gives a way to run it on local shards or None. That way may return NotImplemented.
SHORTCUTS: list[Callable[[Any], Callable | None]] = []


class ShardedTensor(Tensor):
    __slots__ = ("has_param_geometry", "shard")
    shard: Any  # a LocalShard; a GradShard for a gradient
    has_param_geometry: bool  # False for a view with other sizes or strides
    __torch_function__ = torch_tensors.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def over(shard: LocalShard, dtype: torch.dtype, view: Tensor | None = None) -> "ShardedTensor":
        whole = (shard.layout.shape, shard.layout.stride, 0)
        shape, stride, offset = geometry = whole if view is None else (view.shape, view.stride(), view.storage_offset())
        tensor: Any = make_wrapper(ShardedTensor, shape, stride, offset, None, dtype, torch.strided, shard.device)
        tensor.shard = shard
        tensor.has_param_geometry = view is None or geometry == whole
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # Composites come here in inference mode.
            return result
        with internal():
            if (shortcut := _shortcut(op)) and (result := shortcut(op, *args, **kwargs)) is not NotImplemented:
                return result
            return run_on_copies(op, args, kwargs)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not (isinstance(value, ShardedTensor) and value.shard is self.shard and value.has_param_geometry):
            _rebind(self, value)

    def viewing(self, whole: Tensor) -> Tensor:
        """The same view as this one, of a copy of the whole tensor."""
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    # These would look at the memory directly, and there is none.

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._copy_for_sharing(self.is_cpu).numpy(force=force)

    def cpu(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._copy_for_sharing(self.is_cpu).cpu(*args, **kwargs)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._copy_for_sharing(True).__dlpack__(*args, **kwargs)

    def untyped_storage(self) -> torch.UntypedStorage:
        memory = self.shard.lasting_copy()
        return super().untyped_storage() if memory is None else memory.untyped_storage()

    def data_ptr(self) -> int:
        memory = self.shard.lasting_copy()
        return super().data_ptr() if memory is None else memory.data_ptr() + int(self.storage_offset()) * self.itemsize

    def _copy_for_sharing(self, plain_would_share: bool) -> Tensor:
        """If the copy stands in for shared memory, the step refuses after a write to it."""
        copy = self.clone()
        if plain_would_share and isinstance(self.shard, GradShard):
            self.shard.note_copy(copy)
        return copy


torch_tensors.allow_foreach(ShardedTensor)


@functools.cache
def _shortcut(op: Any) -> Callable | None:
    if op.is_view:
        return _view
    return next(filter(None, (find(op) for find in SHORTCUTS)), None)


def settled(tensors: Sequence[Any], for_edit: bool = False) -> list | None:
    """The tensors' local shards, with every contribution in. None unless all are whole sharded tensors."""
    shards = [tensor.shard for tensor in tensors if type(tensor) is ShardedTensor and tensor.has_param_geometry]
    if not shards or len(shards) < len(tensors):
        return None
    for gradients in {shard.gradients: None for shard in shards if type(shard) is GradShard}:
        if for_edit:
            gradients.before_edit(shards)
        else:
            gradients.settle()
    return shards


def edit_signature(name: str, shard: LocalShard, operands: list) -> str:
    """Differs between ranks that edit a gradient with different numbers or tensors."""
    if not isinstance(shard, GradShard):
        return name
    plain = [operand for operand in operands if not isinstance(operand, ShardedTensor)]
    if (zparam := PARAMS.get(shard.param_id)) and zparam.split:  # Each slice rightly has operands of its own.
        plain = [operand for operand in plain if not isinstance(operand, Tensor)]
    return f"{name}{[operand.sum().item() if isinstance(operand, Tensor) else operand for operand in plain]}"


def _gather_gradients(shards: list[LocalShard]) -> dict[LocalShard, Tensor]:
    """An operation on many gradients, as `torch.cat` is, takes one request."""
    wholes: dict[LocalShard, Tensor] = {}
    grads = [shard for shard in dict.fromkeys(shards) if isinstance(shard, GradShard)]
    for gradients, of_one_group in itertools.groupby(grads, lambda shard: shard.gradients):
        run = list(of_one_group)
        gradients.settle()
        wholes.update(zip(run, run[0].registry.wholes(run)))
    return wholes


def run_on_copies(op: Any, args: tuple, kwargs: dict) -> Any:
    wholes: dict[LocalShard, Tensor] = {}
    originals: dict[int, ShardedTensor] = {}
    widens = op is aten._to_copy.default and kwargs.get("dtype") is not None  # `.float()` gives the fp32 sum unrounded.

    def gather(tensor: ShardedTensor) -> Tensor:
        shard = tensor.shard
        if shard not in wholes:
            whole = gathered.pop(shard) if shard in gathered else shard.whole()
            wholes[shard] = whole if widens else whole.to(tensor.dtype)
        copy = tensor.viewing(wholes[shard])
        originals[id(copy)] = tensor
        return copy

    written = [args[i] if i < len(args) else kwargs.get(name) for i, name in torch_tensors.written_arguments(op)]
    edited = dict.fromkeys(leaf.shard for leaf in tree_leaves(written) if isinstance(leaf, ShardedTensor))
    for shard in edited:
        if isinstance(shard, GradShard):
            shard.gradients.before_edit([shard])

    operands = [leaf.shard for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, ShardedTensor)]
    gathered = _gather_gradients(operands)
    plain_args, plain_kwargs = tree_map_only(ShardedTensor, gather, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    if op.is_view and isinstance(args[0].shard, GradShard):  # It is one that `_view` cannot make lazy.
        args[0].shard.note_copy(wholes[args[0].shard])
    if op.namespace == "c10d":
        torch_distributed.wait_for(result)

    for shard in edited:
        values = shard.values()
        new = shard.layout.local_part(wholes[shard]).to(values.device)
        values.copy_(torch.where(values.to(new.dtype) == new, values, new))  # What was not written keeps its precision.
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        shard.edited(edit_signature(str(op), shard, tensors), None)
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result) if written else result


# Views


def _view(op: Any, tensor: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    if op in (aten.detach.default, aten.alias.default):
        return _view_over(tensor, tensor)
    outline = torch.empty(tensor.shard.layout.numel, dtype=tensor.dtype, device="meta")
    views = op(tensor.viewing(outline), *args, **kwargs)
    if any(view.dtype != tensor.dtype or view.is_conj() or view.is_neg() for view in tree_leaves(views)):
        return NotImplemented
    return tree_map_only(Tensor, functools.partial(_view_over, tensor), views)


def _view_over(base: ShardedTensor, geometry: Tensor) -> ShardedTensor:
    shard = base.shard
    view = ShardedTensor.over(shard, base.dtype, geometry)
    if isinstance(shard, GradShard) or shard.views:
        shard.views = (*(older for older in shard.views if older() is not None), weakref.ref(view))
    return view


def _rebind(target: ShardedTensor, value: Tensor) -> None:
    """`grad.data = value`. Earlier views keep the old values, while `value` and its views now follow the gradient."""
    shard = target.shard
    if isinstance(shard, GradShard) and target.has_param_geometry:
        _leave_views_behind(target)
    target.copy_(value.detach())
    if not isinstance(shard, GradShard):
        return
    if not isinstance(value, ShardedTensor):
        shard.note_source(value)
    elif value.has_param_geometry and value.shard.layout is shard.layout and not isinstance(value.shard, GradShard):
        left_behind = value.shard
        shard.views += left_behind.views
        left_behind.views = ()
        for view in _alive(shard.views):
            view.shard = shard


def _leave_views_behind(target: ShardedTensor) -> None:
    shard = target.shard
    with internal():
        settled([target], for_edit=True)
        shard.aliases = ()
        if views := [view for view in _alive(shard.views) if view is not target]:
            old = LocalShard(shard.registry, shard.layout, shard.dtype, shard.device)
            old.local = shard.values().clone()
            old.views = tuple(map(weakref.ref, views))
            shard.views = ()
            shard.registry.enter(old, *(shard.key or ()), *shard.stamp())
            for view in views:
                view.shard = old


def _alive(views: Sequence[weakref.ref]) -> list[ShardedTensor]:
    return [view for reference in views if (view := reference()) is not None]
