"""The tensor that users find in `.grad` and in an optimizer's state: the true shape over this rank's piece.

Norms, scaling and element-wise writes act on the pieces. Any other operation gathers a copy, runs on that and keeps
this rank's piece of what it wrote, so it is slower but never wrong. Views are lazy and write through.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _torch
from ._errors import ZeroError, announce
from ._pieces import Edit, Piece
from ._slots import SLOTS, Slot

aten = torch.ops.aten
_ENDLESS = 100  # skipped steps in a row; by then a scale that halves each time has tried all that fp16 can hold


class Sharded(Tensor):
    __slots__ = ("is_whole", "piece")
    piece: Piece
    is_whole: bool  # false for a view with other sizes or strides
    __torch_function__ = _torch.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def over(piece: Piece, dtype: torch.dtype, view: Tensor | None = None) -> "Sharded":
        whole = (piece.place.shape, piece.place.stride, 0)
        shape, stride, offset = whole if view is None else (view.shape, view.stride(), view.storage_offset())
        tensor: Any = _torch.make_wrapper(Sharded, shape, stride, offset, None, dtype, torch.strided, piece.device)
        tensor.piece, tensor.is_whole = piece, view is None or (shape, stride, offset) == whole
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # composites arrive in inference mode
            return result
        with _torch.internal():
            if (result := _on_pieces(op)(op, *args, **kwargs)) is not NotImplemented:
                return result
            return _on_copies(op, args, kwargs)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not (isinstance(value, Sharded) and value.piece is self.piece and value.is_whole):
            _rebind(self, value)

    # What would look at memory directly.

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._in_place_of_itself().numpy(force=force)

    def cpu(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._in_place_of_itself().cpu(*args, **kwargs)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._in_place_of_itself(on_any_device=True).__dlpack__(*args, **kwargs)

    def untyped_storage(self) -> torch.UntypedStorage:
        memory = self.piece.lasting_copy()
        return super().untyped_storage() if memory is None else memory.untyped_storage()

    def data_ptr(self) -> int:
        memory = self.piece.lasting_copy()
        return super().data_ptr() if memory is None else memory.data_ptr() + int(self.storage_offset()) * self.itemsize

    def _in_place_of_itself(self, on_any_device: bool = False) -> Tensor:
        """A copy, for a call that shares a plain tensor's memory. The step refuses if it has been written to."""
        copy = self.clone()
        if self.piece.grad_of is not None and (on_any_device or copy.is_cpu):
            self.piece.note_copy(copy)
        return copy


_torch.allow_foreach(Sharded)


def _settled(tensors: Sequence[Any], edit: bool = False) -> list[Piece] | None:
    """The tensors' pieces, with every contribution in; None unless all are whole sharded tensors."""
    pieces = [tensor.piece for tensor in tensors if type(tensor) is Sharded and tensor.is_whole]
    if not pieces or len(pieces) < len(tensors):
        return None
    for runtime in {piece.runtime: None for piece in pieces if piece.grad_of is not None}:
        runtime.gradients.before_edit(pieces) if edit else runtime.gradients.settle()
    return pieces


def _checksums(piece: Piece, operands: list) -> list[complex]:
    """Shows it when ranks edit a gradient with different tensors."""
    if piece.grad_of is None or piece.runtime.wire.world == 1:
        return []
    return [t.sum().item() for t in operands if isinstance(t, Tensor) and not isinstance(t, Sharded)]


def _on_copies(op: Any, args: tuple, kwargs: dict) -> Any:
    wholes: dict[Piece, Tensor] = {}
    originals: dict[int, Sharded] = {}
    widens = op is aten._to_copy.default and kwargs.get("dtype") is not None  # .float() gives the fp32 sum unrounded

    def gather(tensor: Sharded) -> Tensor:
        piece = tensor.piece
        if piece not in wholes:
            if piece.grad_of is not None:
                piece.runtime.gradients.settle()
            whole = piece.whole()
            wholes[piece] = whole if widens else whole.to(tensor.dtype)
        copy = wholes[piece].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        originals[id(copy)] = tensor
        return copy

    written = [args[i] if i < len(args) else kwargs.get(name) for i, name in _torch.written_arguments(op)]
    edited = dict.fromkeys(t.piece for t in _torch.tree_leaves(written) if isinstance(t, Sharded))
    for piece in edited:
        if piece.grad_of is not None:
            piece.runtime.gradients.before_edit([piece])
    plain_args, plain_kwargs = _torch.tree_map_only(Sharded, gather, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    if op.is_view and args[0].piece.grad_of is not None:  # one that `_view` cannot make lazy
        args[0].piece.note_copy(wholes[args[0].piece])
    if op.namespace == "c10d":
        _torch.wait_for(result)
    for piece in edited:
        values = piece.values()
        new = piece.place.flattened(wholes[piece])[piece.place.mine].to(values.device)
        values.copy_(torch.where(values.to(new.dtype) == new, values, new))  # what was not written keeps its precision
        piece.edited(f"{op}{_checksums(piece, _torch.tree_leaves((args, kwargs)))}", None)
    return _torch.tree_map_only(Tensor, lambda t: originals.get(id(t), t), result) if written else result


def _view(op: Any, tensor: Sharded, *args: Any, **kwargs: Any) -> Any:
    if op in (aten.detach.default, aten.alias.default):
        return _view_over(tensor, tensor)
    outline = torch.empty(tensor.piece.place.numel, dtype=tensor.dtype, device="meta")
    views = op(outline.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()), *args, **kwargs)
    if any(v.dtype != tensor.dtype or v.is_conj() or v.is_neg() for v in _torch.tree_leaves(views)):
        return NotImplemented
    return _torch.tree_map_only(Tensor, functools.partial(_view_over, tensor), views)


def _view_over(base: Sharded, geometry: Tensor) -> Sharded:
    piece = base.piece
    view = Sharded.over(piece, base.dtype, geometry)
    if piece.grad_of is not None or piece.views:
        piece.views = (*(older for older in piece.views if older() is not None), weakref.ref(view))
    return view


def _rebind(target: Sharded, value: Tensor) -> None:
    """`grad.data = value`. Earlier views keep the old values; `value` and its views now follow the gradient."""
    piece = target.piece
    if piece.grad_of is not None and target.is_whole:
        _leave_views_behind(target)
    target.copy_(value.detach())
    if piece.grad_of is None:
        return
    if not isinstance(value, Sharded):
        piece.note_source(value)
    elif value.is_whole and value.piece.place is piece.place and value.piece.grad_of is None and value.piece.views:
        piece.views, value.piece.views = (*piece.views, *value.piece.views), ()
        for view in _alive(piece.views):
            view.piece = piece


def _leave_views_behind(target: Sharded) -> None:
    piece = target.piece
    with _torch.internal():
        _settled([target], edit=True)
        piece.aliases = ()
        if views := [view for view in _alive(piece.views) if view is not target]:
            old = Piece(piece.runtime, piece.place, piece.dtype, piece.device)
            old.local = piece.values().clone()
            old.views, piece.views = tuple(map(weakref.ref, views)), ()
            piece.runtime.ledger.enter(old, *piece.key or (), *piece.stamp())
            for view in views:
                view.piece = old


def _alive(views: Sequence[weakref.ref]) -> list[Sharded]:
    return [view for reference in views if (view := reference()) is not None]


def _norms(op: Any, tensors: Sequence[Any], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    before = {r: r.gradients.latecomers for r in {t.piece.runtime for t in tensors if type(t) is Sharded}}
    if not (pieces := _settled(tensors) if ord > 0 else None):
        return NotImplemented
    if not all(r.gradients.measure([piece for piece in pieces if piece.runtime is r], float(ord)) for r in before):
        return NotImplemented
    norms, vector, device = [], None, None
    for piece in pieces:
        assert piece.norm is not None
        if piece.norm[1] is not vector or (piece.device is not device and piece.device != device):
            vector, device = piece.norm[1], piece.device
            copies = vector.to(device, dtype, copy=True).unbind()  # the caller may write to its norms
        norms.append(copies[piece.norm[2]])
    for runtime, latecomers in before.items():
        runtime.gradients.short_norm |= runtime.gradients.latecomers != latecomers
    return norms


def _norm(op: Any, tensor: Sharded, ord: float = 2, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    if dim is not None or keepdim:
        return NotImplemented
    if not tensor.is_whole and tensor.numel() == tensor.piece.place.numel and tensor.is_contiguous():
        tensor = Sharded.over(tensor.piece, tensor.dtype)  # such as grad.flatten()
    norms = _norms(op, [tensor], ord, **kwargs)
    return norms if norms is NotImplemented else norms[0]


def _scale(op: Any, tensors: Any, factor: Tensor) -> Any:
    """Only notes the factor: the update applies it in its own pass over the gradients."""
    listed = [tensors] if isinstance(tensors, Tensor) else tensors
    # One fp64 parameter makes the norm, and so the factor, fp64.
    scalar = type(factor) is Tensor and factor.ndim == 0 and factor.dtype in (torch.float32, torch.float64)
    pieces = _settled(listed, edit=True) if scalar else None
    if not pieces or None in [piece.grad_of for piece in pieces]:
        return (_elementwise if tensors is not listed else _foreach)(op, tensors, factor)
    factor = factor.clone()
    edit: Edit = ("mul_", (factor,), {})
    products: dict[tuple, tuple] = {}
    wide = factor.dtype == torch.float64
    signature = f"scale {factor.item()}" if factor.is_cpu else "scale"  # a GPU's is compared later, by `_audit`
    for runtime in {piece.runtime for piece in pieces}:
        if not factor.is_cpu and not runtime.gradients.short_norm:
            runtime.gradients.factors.append(factor)
    for piece in pieces:
        if piece.runtime.gradients.short_norm:  # its factor is wrong, so it is given the others', as an idle rank is
            piece.contributed = False
            continue
        piece.edited(signature, edit)
        if wide and piece.dtype == torch.float64:  # the kernels take only fp32 factors
            (values := piece.values()).mul_(factor.to(values.device))
            continue
        key = (id(piece.factor), piece.device)
        if key not in products:  # the old factor is kept too, so that its id stays taken
            new = factor.to(piece.device, torch.float32)
            products[key] = (new if piece.factor is None else piece.factor * new, piece.factor)
        piece.factor = products[key][0]
    return None if tensors is listed else tensors


def _unscale(op: Any, tensors: Sequence[Any], found_inf: Tensor, inv_scale: Tensor) -> Any:
    """GradScaler's step. The norms that it takes to find an overflow serve a clip that follows."""
    ours = [tensor for tensor in tensors if isinstance(tensor, Sharded)]
    if _settled(ours) is None:
        return NotImplemented
    if plain := [tensor for tensor in tensors if not isinstance(tensor, Sharded)]:
        op(plain, found_inf, inv_scale)
    _scale(aten._foreach_mul_.Tensor, ours, inv_scale.reshape(()))
    norms = _norms(op, ours)
    if norms is NotImplemented:
        norms = [torch.linalg.vector_norm(tensor.float()) for tensor in ours]
    finite = bool(torch.stack(norms).isfinite().all())  # the scaler is about to wait for this anyway
    if slot := SLOTS.get(ours[0].piece.grad_of or 0):
        slot.owner.has_scaler = True
        _count_overflows(slot, finite, found_inf, inv_scale)
    if not finite:
        found_inf.fill_(1)
    return None


def _count_overflows(slot: Slot, finite: bool, found_inf: Tensor, inv_scale: Tensor) -> None:
    """The count is kept with the first parameter of those that are unscaled together."""
    slot.overflows = 0 if finite else slot.overflows + 1
    if finite:
        return
    scale = inv_scale.reciprocal().item()
    if slot.overflows >= _ENDLESS:
        slot.overflows = 0
        raise ZeroError(
            f"The gradients were infinite or NaN in {_ENDLESS} steps in a row, all of which were skipped; the loss "
            f"scale is now {scale:g}. Check the loss and the data for NaN, lower the learning rate or a "
            "fixed loss scale, or use bf16."
        )
    if not found_inf.item() and slot.owner.runtime.wire.rank == 0:
        announce(
            f"the gradients overflowed at loss scale {scale:g}, so this step is skipped ({slot.overflows} in a row)"
        )


def _zero(op: Any, tensors: Any) -> Any:
    pieces = _settled([tensors] if isinstance(tensors, Tensor) else tensors)
    if pieces is None:
        return NotImplemented
    for piece in pieces:
        piece.zeroed()
    return tensors if isinstance(tensors, Tensor) else None


def _elementwise(op: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    """An in-place operation, with each operand cut to this rank's piece."""
    if not isinstance(target, Sharded) or not target.is_whole:
        return NotImplemented
    piece, place = target.piece, target.piece.place
    if op is aten.add_.Tensor and piece.runtime.gradients.caught_stray(piece, args[0]):
        return target
    if op in _LINEAR and type(args[0]) in (Tensor, torch.nn.Parameter) and args[0].ndim and not args[0].is_sparse:
        share = args[0] * (_LINEAR[op] * kwargs.get("alpha", 1))
        if piece.runtime.gradients.contribute(piece, share.expand(place.shape), replace=op is aten.copy_.default):
            return target
    _settled([target], edit=True)

    def cut(operand: Tensor) -> Tensor:
        if isinstance(operand, Sharded) and operand.is_whole and operand.piece.place == place:
            _settled([operand])
            return operand.piece.values()
        if isinstance(operand, Sharded):
            operand = _on_copies(aten.clone.default, (operand,), {})
        return operand if operand.ndim == 0 else place.flattened(operand)[place.mine]

    operands = _torch.tree_leaves((args, kwargs))
    if any(isinstance(t, Tensor) and t.layout != torch.strided for t in operands):
        return NotImplemented
    local_args, local_kwargs = _torch.tree_map_only(Tensor, cut, (args, kwargs))
    values = piece.values()
    local_args, local_kwargs = _torch.tree_map_only(Tensor, lambda t: t.to(values.device), (local_args, local_kwargs))
    op(values, *local_args, **local_kwargs)
    name, numbers = op.overloadpacket.__name__, [x for x in operands if not isinstance(x, Tensor)]
    piece.edited(
        f"{name}{numbers}{_checksums(piece, operands)}", (name, args, kwargs) if len(numbers) == len(operands) else None
    )
    return target


def _foreach(op: Any, targets: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """An in-place `_foreach_` operation, tensor by tensor."""
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    if _settled(targets) is None or name not in _FOREACH:
        return NotImplemented
    for i, target in enumerate(targets):
        getattr(target, name)(*(arg[i] if isinstance(arg, list | tuple) else arg for arg in args), **kwargs)
    return None


_LINEAR = {aten.add_.Tensor: 1, aten.sub_.Tensor: -1, aten.copy_.default: 1}
_FOREACH = {"add_", "sub_", "mul_", "div_", "neg_", "copy_", "lerp_", "clamp_min_", "clamp_max_"}
_SPECIAL: dict[Any, Callable] = {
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


@functools.cache
def _on_pieces(op: Any) -> Callable:
    """A way to run `op` without gathering. It returns NotImplemented for arguments that it cannot serve."""
    in_place = [position for position, _ in _torch.written_arguments(op)] == [0]
    if op in _SPECIAL:
        return _SPECIAL[op]
    if op.is_view:
        return _view
    if in_place and torch.Tag.pointwise in op.tags:
        return _elementwise
    if in_place and op.overloadpacket.__name__.startswith("_foreach_"):
        return _foreach
    return lambda *args, **kwargs: NotImplemented
