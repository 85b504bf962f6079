"""The gradient or optimizer state of a DTensor parameter: a DTensor around the `ShardedTensor` of this rank's slice.

DTensor's own dispatch hands each operation to that, so nearly all is as it would be unsharded. But torch cannot mix
DTensors with plain tensors in one `_foreach_` call, or their norms in one `stack`, as `clip_grad_norm_` and
`GradScaler` need. So those calls go to the sharded tensors directly, and a norm is a plain tensor, of the whole.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._base import torch_dtensors, torch_tensors
from .._base.modes import internal, no_subclass_overrides
from .._base.torch_dtensors import local_of
from .._base.torch_tensors import tree_leaves, tree_map_only
from . import shard_ops
from .sharded_tensor import ShardedTensor


class SplitTensor(DTensor):
    __slots__ = ()

    @staticmethod
    def over(local: Tensor, example: DTensor) -> DTensor:
        """The same object each time, for as long as the program holds it."""
        tensor = vars(local).get("split_tensor", lambda: None)()
        if tensor is None:
            with no_subclass_overrides():
                tensor = torch_dtensors.laid_out_as(example, local)
            if isinstance(local, ShardedTensor):
                tensor.__class__ = SplitTensor
            vars(local)["split_tensor"] = weakref.ref(tensor)
        return tensor

    @property
    def shard(self) -> Any:
        return local_of(self).shard

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return SplitTensor.over(local_of(self).detach(), self)

    @data.setter
    def data(self, value: Any) -> None:
        local_of(self).data = local_of(value.redistribute(placements=self.placements))

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with no_subclass_overrides():
            if name in _NORMS and (norms := _NORMS[name](*args, **kwargs)) is not NotImplemented:
                return norms
            if "_foreach_" in name and name.endswith("_") and _all_match_slices(args):
                args = tree_map_only(DTensor, local_of, args)
            return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


torch_tensors.allow_foreach(SplitTensor)


def _all_match_slices(args: tuple) -> bool:
    """Other DTensors may have other placements, or be a partial norm."""
    return all(isinstance(leaf, SplitTensor) for leaf in tree_leaves(args) if isinstance(leaf, DTensor))


def _norms(tensors: list[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    with internal():
        return shard_ops.whole_norms([local_of(tensor) for tensor in tensors], ord, dtype)


def _norm(tensor: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    if dim is not None or keepdim or options.get("out") is not None:
        return NotImplemented
    norms = _norms([tensor], ord, options.get("dtype"))
    return norms if norms is NotImplemented else norms[0]


_NORMS: dict[str, Callable] = {"_foreach_norm": _norms, "linalg_vector_norm": _norm}
