"""The hooks on a sharded model's modules. Copies and pickles of the model carry none that is alive."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from . import _autocast, _torch
from ._buckets import exact_values
from ._checkpoint._read import Stored
from ._coordinator import Phase
from ._errors import warn_once
from ._slots import SLOTS
from ._units import find_units, takes_hooks
from ._window import Unit, Window

if TYPE_CHECKING:
    from ._model import ShardedModel

_STATE_DICT_SHARE = 0.25  # of a device's memory


class Hook:
    """Pickled models name this class, so it keeps its name and its module."""

    def __init__(self, function: Callable | None = None, *bound: Any) -> None:
        self.function, self.bound = function, bound

    def __call__(self, *args: Any) -> Any:
        return None if self.function is None else self.function(*self.bound, *args)

    def __reduce__(self) -> tuple:
        return Hook, (), {"_from_public_api": True}


def install(owner: "ShardedModel") -> contextlib.ExitStack:
    """Returns the undo."""
    model, config, undo = owner.model, owner.config, contextlib.ExitStack()
    add = undo.enter_context  # a hook's handle removes it on exit
    for module in filter(takes_hooks, model.modules()):
        if any(True for _ in module.parameters(recurse=False)):
            # This one also keeps the engine alive for as long as any module needs it.
            add(module.register_load_state_dict_pre_hook(Hook(_load_masters, owner)))
        slots = [SLOTS.get(id(param)) for param in module.parameters(recurse=False)]
        cast = [slot for slot in slots if slot and slot.stored == torch.float32 != slot.param.dtype]
        if cast and config.sections.autocast:
            _autocast.install(module, cast[0].param.dtype, cast[0].param.device.type, undo)
        if config.param_dtype and isinstance(module, nn.LayerNorm | nn.GroupNorm) and module.weight is not None:
            add(module.register_forward_pre_hook(Hook(_match_norm_input))) if module.weight.is_cpu else None
    if config.param_dtype is not None and takes_hooks(model) and "_apply" not in vars(model):
        vars(model)["_apply"] = _Apply(owner)
        undo.callback(vars(model).pop, "_apply", None)
    if config.stage == 3:
        _install_stage_3(owner, undo)
    for module in filter(takes_hooks, (model, *model.children())):  # a training step may bypass the model itself
        if any(True for _ in module.parameters()):
            is_entry = module is model or type(model).forward is nn.Module.forward
            add(module.register_forward_pre_hook(Hook(_before_model, owner, is_entry), prepend=True, with_kwargs=True))
    return undo


def _before_model(owner: "ShardedModel", is_entry: bool, module: nn.Module, args: tuple, kwargs: dict) -> Any:
    if not torch.compiler.is_compiling() and (is_entry or not owner.scanned):
        owner.before_forward()
    dtype = owner.config.param_dtype
    if (
        not (is_entry and owner.casts_inputs)
        or owner.config.sections.autocast
        or dtype not in (torch.bfloat16, torch.float16)
    ):
        return None

    def needs_cast(x: Any) -> bool:
        plain_fp32 = type(x) is Tensor and x.dtype == torch.float32
        return plain_fp32 and not torch.is_autocast_enabled(x.device.type)

    if not any(needs_cast(leaf) for leaf in _torch.tree_leaves((args, kwargs))):
        return None  # the caller's own lists and dicts go through
    return _torch.tree_map_only(Tensor, lambda x: x.to(dtype) if needs_cast(x) else x, (args, kwargs))


class _Apply:
    """After `model.to(dtype)` the weights are cast from their masters, not from what 16 bits had kept of them."""

    def __init__(self, owner: "ShardedModel") -> None:
        self.owner = owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, wire = self.owner.model, self.owner.runtime.wire
        dtypes = {slot: slot.param.dtype for slot in self.owner.slots if slot.bucket}
        result = type(model)._apply(model, *args, **kwargs)
        recast = [s for s, old in dtypes.items() if old != s.param.dtype and old.itemsize < s.master.itemsize]
        if recast and (wire.parent is None or _torch.group_exists(wire.parent)):
            with _torch.internal():
                for slot, value in exact_values(recast):
                    slot.param.data.copy_(value)
        return result

    def __reduce__(self) -> tuple:
        return functools.partial, (type(self.owner.model)._apply, self.owner.model)


def _match_norm_input(module: Any, args: tuple) -> Any:
    """CPU autocast leaves these layers alone, and their CPU kernels refuse fp32 inputs with 16-bit weights."""
    return (args[0].to(module.weight.dtype), *args[1:]) if args and module.weight.element_size() == 2 else None


def _load_masters(owner: "ShardedModel", module: nn.Module, state: dict, prefix: str, *_: Any) -> None:
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        value, slot = state.get(prefix + name), SLOTS.get(id(param))
        if slot is not None and type(value) in (Tensor, nn.Parameter, Stored) and not value.is_meta:  # type: ignore[union-attr]
            with _torch.internal():
                slot.set_master(value)  # type: ignore[arg-type]


def _install_stage_3(owner: "ShardedModel", undo: contextlib.ExitStack) -> None:
    window, add = owner.runtime.window, undo.enter_context
    users: Counter[Unit] = Counter()
    for module, whole in find_units(owner.model, owner.config):
        slots = [SLOTS.get(id(param)) for param in module.parameters(recurse=whole)]
        units = list(dict.fromkeys(s.bucket.unit for s in slots if s and s.bucket and s.bucket.unit))
        users.update(units)
        if units or not whole:
            add(module.register_forward_pre_hook(Hook(_enter, window, units), prepend=True))
            add(module.register_forward_hook(Hook(_exit, window), always_call=True))
    for unit, count in users.items():
        unit.users = count
    too_large = _too_large_for_device(owner)
    for module in owner.model.modules():
        if "quant_state" in vars(module):
            add(module.register_forward_hook(Hook(_release_stashed_weight, window), prepend=True))
        if too_large and any(True for _ in module.parameters(recurse=False)):
            add(module.register_state_dict_post_hook(Hook(_state_to_cpu)))
        if callable(getattr(type(module), "generate", None)) and "generate" not in vars(module):
            vars(module)["generate"] = _Generate(window, module)
            undo.callback(vars(module).pop, "generate", None)


@_torch.never_compiled
def _enter(window: Window, units: list[Unit], module: nn.Module, args: tuple) -> None:
    # Autocast copies fp32 weights, and only a guard sees it do so.
    autocast = bool(units and units[0].buckets) and torch.is_autocast_enabled(units[0].buckets[0].device.type)
    window.enter(module, units, keep_guards=autocast and not _torch.is_compiled(module))


@_torch.never_compiled
def _exit(window: Window, module: nn.Module, args: tuple, output: Any) -> None:
    window.exit(module)


class _Generate:
    """A rank that has finished generating serves those that have not."""

    def __init__(self, window: Window, module: nn.Module) -> None:
        self.window, self.module = window, module
        functools.update_wrapper(self, module.generate, updated=())  # type: ignore[arg-type]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = type(self.module).generate(self.module, *args, **kwargs)  # type: ignore[attr-defined]
        if not self.window.in_forward:
            self.window.runtime.coordinator.fence(Phase.SCOPE_END, "the end of generate()")
        return result

    def __reduce__(self) -> tuple:
        return functools.partial, (type(self.module).generate, self.module)  # type: ignore[attr-defined]


@_torch.never_compiled
def _release_stashed_weight(window: Window, module: nn.Module, args: tuple, output: Any) -> None:
    """The 4-bit layer of bitsandbytes keeps its weight in `ctx.tensors`, where no saved-tensor hook sees it."""
    node = getattr(output, "grad_fn", None)
    if node is not None and node.name() == "ToCopyBackward0":
        node = node.next_functions[0][0]
    if isinstance(getattr(node, "tensors", None), tuple):
        node.tensors = _Stash(window, node.tensors)  # type: ignore[union-attr]


class _Stash:
    def __init__(self, window: Window, tensors: tuple) -> None:
        self.window, self.saved = window, [None if t is None else window.pack(t) for t in tensors]

    def __getitem__(self, index: int) -> Tensor | None:
        return None if self.saved[index] is None else self.window.unpack(self.saved[index])


def _too_large_for_device(owner: "ShardedModel") -> bool:
    buckets = [bucket for unit in owner.units.values() for bucket in unit.buckets if bucket.device.type == "cuda"]
    room = torch.cuda.get_device_properties(buckets[0].device).total_memory if buckets else sys.maxsize
    return sum(bucket.nbytes for bucket in buckets) > _STATE_DICT_SHARE * room


def _state_to_cpu(module: nn.Module, state: dict, prefix: str, metadata: Any) -> None:
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        if (value := state.get(prefix + name)) is not None and value is not param:
            warn_once(
                "this stage-3 model is too large to gather on one GPU, so state_dict() holds copies on the CPU. "
                "Writes to them do not reach the model: use load_state_dict()."
            )
            state[prefix + name] = value.cpu()
