"""Operations on sharded tensors that need no gather. They make stock `clip_grad_norm_` and `GradScaler` right and fast.

Each takes the operator and its arguments, and returns NotImplemented for arguments that it cannot serve.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import torch_tensors
from .._base.torch_tensors import tree_leaves, tree_map_only
from .._params import sleeping
from .local_shard import GradShard, Norms
from .sharded_tensor import ShardedTensor, edit_signature, run_on_copies, settled

aten = torch.ops.aten


def _by_process_group(shards: list[GradShard]) -> dict[Any, list[GradShard]]:
    """One clip may span models that are sharded over different groups."""
    groups = dict.fromkeys([shard.gradients for shard in shards])
    return {group: [shard for shard in shards if shard.gradients is group] for group in groups}


def _gradient_shards(tensors: Sequence[Any]) -> list[GradShard] | None:
    shards = [tensor.shard for tensor in tensors if type(tensor) is ShardedTensor and tensor.has_param_geometry]
    if shards and len(shards) == len(tensors) and all([type(shard) is GradShard for shard in shards]):
        return shards
    return None


def _norms(op: Any, tensors: Sequence[Any], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    return _measured(tensors, ord, dtype, operator.attrgetter("of_all"))


def whole_norms(tensors: Sequence[Any], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    """Where a gradient is one slice under tensor parallelism, the norm is of all its slices."""
    return _measured(tensors, ord, dtype, operator.attrgetter("of_wholes"))


def _measured(tensors: Sequence[Any], ord: float, dtype: torch.dtype | None, kind: Callable[[Norms], Tensor]) -> Any:
    if ord <= 0 or (shards := _gradient_shards(tensors)) is None:
        return NotImplemented
    if not all(gradients.norms(own, float(ord)) for gradients, own in _by_process_group(shards).items()):
        return NotImplemented
    norms, measured, device = [], None, None
    for shard in shards:
        assert shard.norms is not None
        if shard.norms is not measured or (shard.device is not device and shard.device != device):
            measured, device = shard.norms, shard.device
            copies = kind(measured).to(device, dtype, copy=True).unbind()  # The caller may write to its norms.
        norms.append(copies[shard.norm_index])
    return norms


def _norm(op: Any, tensor: ShardedTensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    if dim is not None or keepdim:
        return NotImplemented
    if not tensor.has_param_geometry and tensor.numel() == tensor.shard.layout.numel and tensor.is_contiguous():
        tensor = ShardedTensor.over(tensor.shard, tensor.dtype)  # It is a view such as `grad.flatten()`.
    norms = _norms(op, [tensor], ord, **kwargs)
    return norms if norms is NotImplemented else norms[0]


def _scale(op: Any, tensors: Any, factor: Tensor) -> Any:
    """Only notes the factor. The update applies it in its own pass over the gradients."""
    is_single = isinstance(tensors, Tensor)
    # One fp64 parameter makes the norm, and so the factor, fp64.
    is_scalar = type(factor) is Tensor and factor.ndim == 0 and factor.dtype in (torch.float32, torch.float64)
    shards = _gradient_shards([tensors] if is_single else tensors) if is_scalar else None
    if shards is None:
        return _elementwise(op, tensors, factor) if is_single else _foreach(op, tensors, factor)
    for gradients, own in _by_process_group(shards).items():
        gradients.scale(own, factor)
    return tensors if is_single else None


def _unscale(op: Any, tensors: Sequence[Any], found_inf: Tensor, inv_scale: Tensor) -> Any:
    """GradScaler's step. The norms that it takes to find an overflow serve a clip that follows."""
    ours = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
    if settled(ours) is None:
        return NotImplemented
    if plain := [tensor for tensor in tensors if not isinstance(tensor, ShardedTensor)]:
        op(plain, found_inf, inv_scale)
    _scale(aten._foreach_mul_.Tensor, ours, inv_scale.reshape(()))
    norms = whole_norms(ours)
    if norms is NotImplemented:
        norms = [torch.linalg.vector_norm(tensor.float()) for tensor in ours]
    finite = bool(torch.stack(norms).isfinite().all())  # The scaler is about to wait for this anyway.
    if isinstance(first := ours[0].shard, GradShard):
        first.gradients.after_unscale(first, finite, found_inf, inv_scale)
    if not finite:
        found_inf.fill_(1)
    return None


def _zero(op: Any, tensors: Any) -> Any:
    is_single = isinstance(tensors, Tensor)
    if (shards := settled([tensors] if is_single else tensors)) is None:
        return NotImplemented
    for shard in shards:
        shard.zero()
    return tensors if is_single else None


def _elementwise(op: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    """An in-place operation, with each operand cut to this rank's part."""
    if not isinstance(target, ShardedTensor) or not target.has_param_geometry:
        return NotImplemented
    shard, layout = target.shard, target.shard.layout
    if isinstance(shard, GradShard) and _is_contribution(op, shard, args, kwargs):
        return target
    settled([target], for_edit=True)
    sleeping.wake([shard])
    operands = tree_leaves((args, kwargs))
    if any(isinstance(operand, Tensor) and operand.layout != torch.strided for operand in operands):
        return NotImplemented

    def cut(operand: Tensor) -> Tensor:
        if isinstance(operand, ShardedTensor) and operand.has_param_geometry and operand.shard.layout == layout:
            settled([operand])
            return operand.shard.values()
        if isinstance(operand, ShardedTensor):
            operand = run_on_copies(aten.clone.default, (operand,), {})
        return operand if operand.ndim == 0 else layout.local_part(operand)

    local = tree_map_only(Tensor, cut, (args, kwargs))
    values = shard.values()
    local_args, local_kwargs = tree_map_only(Tensor, lambda operand: operand.to(values.device), local)
    op(values, *local_args, **local_kwargs)
    name = op.overloadpacket.__name__
    is_repeatable = not any(isinstance(operand, Tensor) for operand in operands)  # on a rank that skipped backward
    shard.edited(edit_signature(name, shard, operands), (name, args, kwargs) if is_repeatable else None)
    return target


def _is_contribution(op: Any, shard: GradShard, args: tuple, kwargs: dict) -> bool:
    """Takes `grad += tensor` and its like as one more gradient of this rank's, since the ranks' tensors may differ."""
    if op not in _SIGNS:
        return False
    other = args[0]
    if op is aten.add_.Tensor and shard.gradients.catch_stray(shard, other):
        return True
    if type(other) not in (Tensor, torch.nn.Parameter) or not other.ndim or other.is_sparse:
        return False
    share = other * (_SIGNS[op] * kwargs.get("alpha", 1))
    return shard.gradients.contribute(shard, share.expand(shard.layout.shape), replace=op is aten.copy_.default)


def _foreach(op: Any, targets: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """An in-place `_foreach_` operation, tensor by tensor."""
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    if settled(targets) is None or name not in _FOREACH:
        return NotImplemented
    for index, target in enumerate(targets):
        own_args = [arg[index] if isinstance(arg, list | tuple) else arg for arg in args]
        getattr(target, name)(*own_args, **kwargs)
    return None


_SIGNS = {aten.add_.Tensor: 1, aten.sub_.Tensor: -1, aten.copy_.default: 1}
_FOREACH = {"add_", "sub_", "mul_", "div_", "neg_", "copy_", "lerp_", "clamp_min_", "clamp_max_"}
_BY_OPERATOR: dict[Any, Callable] = {
    aten._foreach_norm.Scalar: _norms,
    aten.linalg_vector_norm.default: _norm,
    aten._foreach_mul_.Tensor: _scale,
    aten.mul_.Tensor: _scale,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    aten.zero_.default: _zero,
    aten._foreach_zero_.default: _zero,
    aten.copy_.default: _elementwise,
    aten.fill_.Scalar: _elementwise,
    aten.masked_fill_.Scalar: _elementwise,
}


def shortcut_for(op: Any) -> Callable | None:
    if op in _BY_OPERATOR:
        return _BY_OPERATOR[op]
    if [position for position, _ in torch_tensors.written_arguments(op)] != [0]:
        return None
    if torch.Tag.pointwise in op.tags:
        return _elementwise
    return _foreach if op.overloadpacket.__name__.startswith("_foreach_") else None
