"""Decides each parameter's dtype, device and bucket, and moves it there."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from . import _host, _torch
from ._admission import is_unusual, refuse_unusual
from ._buckets import Bucket, Kind, exact_values
from ._estimate import offloaded
from ._gradients import whole_gradient
from ._layout import dense_stride, split_by_size
from ._slots import Slot
from ._units import find_units, resident_limit, takes_hooks
from ._window import Unit

if TYPE_CHECKING:
    from ._model import ShardedModel


def place(owner: "ShardedModel", slots: list[Slot], trainable: set[Slot], cast: bool = True) -> None:
    """All ranks call it with the same slots, inside `_torch.internal()`. It holds one bucket whole at a time."""
    runtime = owner.runtime
    grads = {slot: whole_gradient(slot.param.grad) for slot in slots if slot.param.grad is not None}
    groups: dict[Kind | None, list[Slot]] = defaultdict(list)
    for slot, kind in _kinds(owner, slots, trainable, cast):
        groups[kind].append(slot)

    for slot in slots:
        slot.param.grad = None
        if slot.bucket is None and is_quantised(slot.param):
            _move_quantised(slot, owner)
        elif slot.bucket is not None:
            runtime.window.forget(slot.bucket)
    for slot, value in exact_values(groups.pop(None, ())):
        _leave_whole(slot, value, owner)
    for kind, members in groups.items():
        assert kind is not None
        limit = owner.bucket_bytes if kind.unit is None else float("inf")
        for run in split_by_size(((slot, slot.param.numel() * kind.dtype.itemsize) for slot in members), limit):
            with _host.all_threads(kind.offloaded or kind.streamed):
                bucket = Bucket(runtime, kind, run)
            if kind.unit is not None:
                runtime.window.admit(bucket)
            for slot in run:
                if kind.unit is None:
                    slot.bind()
                if kind.trainable and kind.dtype == torch.float16:
                    slot.param.grad_dtype = None  # lets `.grad` be fp32
                slot.watch()
    for slot, grad in grads.items():
        slot.param.grad = grad.to(slot.param.device, slot.param.dtype)
    runtime.coordinator.forget_plans()


def _kinds(owner: "ShardedModel", slots: list[Slot], trainable: set[Slot], cast: bool) -> Iterator[tuple[Slot, Any]]:
    config, model = owner.config, owner.model
    scripted = {param for module in model.modules() if not takes_hooks(module) for param in module.parameters()}
    castable = _castable(owner, slots) if cast else set()
    homes: dict[Tensor, nn.Module] = {}
    small = resident_limit(model.parameters(), config.resident_fraction) if config.stage == 3 else 0
    for module, whole in find_units(model, config) if config.stage == 3 else ():
        for param in module.parameters(recurse=whole):
            if param.numel() > small and param not in scripted:
                homes.setdefault(param, module)

    away = offloaded([slot.param for slot in owner.slots if slot in trainable], config)
    for slot in slots:
        param, trains = slot.param, slot in trainable
        if is_unusual(param):
            if trains:
                refuse_unusual(slot.name, param)
            continue
        if slot.bucket is not None and param.dtype != slot.bucket.dtype:  # the user cast it
            slot.stored = param.dtype
            owner.uncast.add(slot)
        elif slot.bucket is None and slot.original is None:
            slot.stored = param.dtype
        dtype = master_dtype = slot.stored
        device = owner.device if owner.device is not None and not slot.departed() and not slot.loose else param.device
        if _is_plain_float(param):
            if config.param_dtype and slot in castable and slot not in owner.uncast:
                dtype = config.param_dtype
            if trains:
                widest = torch.promote_types(slot.stored, torch.float32)
                master_dtype = widest if config.master_weights else dtype
            elif torch.promote_types(slot.stored, dtype) == dtype:
                master_dtype = dtype
        unit = owner.units.setdefault(homes[param], Unit()) if param in homes else None
        needs_bucket = trains or unit is not None or dtype != slot.stored
        streamed = config.offload_params and unit is not None and (param in away or not trains)
        yield slot, Kind(device, dtype, master_dtype, trains, unit, param in away, streamed) if needs_bucket else None


def cast_newcomers(owner: "ShardedModel") -> None:
    """A new layer must run before the ranks next meet and give it a bucket. Needs no communication."""
    for slot in _castable(owner, [slot for slot in owner.slots if not slot.id and slot.bucket is None]):
        if slot.param.dtype != owner.config.param_dtype and owner.casts_inputs:
            slot.original, slot.stored = slot.param.data, slot.param.dtype
            slot.param.data = slot.original.to(owner.config.param_dtype)
            slot.watch()


def _castable(owner: "ShardedModel", slots: list[Slot]) -> set[Slot]:
    modules = filter(_matches_its_buffers, owner.model.modules()) if slots else ()
    uncast = {param for module in modules for param in module.parameters()}
    return {slot for slot in slots if _is_plain_float(slot.param) and not slot.loose and slot.param not in uncast}


def _is_plain_float(param: Tensor) -> bool:
    return param.is_floating_point() and param.itemsize > 1 and not is_quantised(param) and not is_unusual(param)


def _matches_its_buffers(module: nn.Module) -> bool:
    """Layers that compute with a parameter and a buffer together: BatchNorm, spectral normalisation."""
    spectral = "weight_u" in dict(module.named_buffers(recurse=False))
    parametrized = isinstance(module, parametrize.ParametrizationList) and any(True for _ in module.buffers())
    return isinstance(module, _torch.NormLayer) or spectral or parametrized


def is_quantised(param: Tensor) -> bool:
    return "quant_state" in vars(param) or "SCB" in vars(param)


def _move_quantised(slot: Slot, owner: "ShardedModel") -> None:
    """The scales of a bitsandbytes weight stay whole on every rank, and must be rank 0's like the weight."""
    if owner.device is not None and slot.param.device != owner.device:
        slot.param.data = slot.param.to(owner.device).data
        slot.stored = slot.param.dtype
    holder: Any = slot.param
    for attribute in ("quant_state", "state2", None):
        for name, value in sorted(vars(holder).items()) if holder is not None else ():
            if isinstance(value, Tensor) and name != "CB":
                owner.runtime.wire.broadcast_(value)
        holder = attribute and getattr(holder, attribute, None)


def _leave_whole(slot: Slot, value: Tensor, owner: "ShardedModel") -> None:
    if slot.param.is_meta:  # loose, and still to be made by its own model's shard()
        return
    device = slot.param.device if slot.loose or slot.departed() or owner.device is None else owner.device
    value = value.to(device, slot.stored)
    if value.stride() != dense_stride(value):
        value = value.contiguous()
    owner.runtime.wire.broadcast_(value)
    slot.leave(value)
    slot.watch()
