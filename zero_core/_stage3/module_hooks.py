"""The hooks that gather a unit before its module runs, and release it afterwards."""

import contextlib
import functools
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from .._base import torch_compile, torch_modules
from .._base.errors import warn_once
from .._base.methods import replace_method
from .._hooks import Hook
from .._params.param import PARAMS
from ..config import ZeroConfig
from .saved_tensors import SavedTensorHooks
from .units import find_units
from .unshard_manager import Unit, UnshardManager

_STATE_DICT_SHARE = 0.25  # of a device's memory, which a `state_dict()` may keep gathered

_breaks_graph = torch_compile.never_compiled(
    "plain-zero gathers and releases stage-3 weights here. For fullgraph=True, wrap each block in torch.compile before "
    "shard(), and name a block that holds repeated layers in `units`. Or use stage 2."
)


def install(model: nn.Module, config: ZeroConfig, manager: UnshardManager, undo: contextlib.ExitStack) -> None:
    add = undo.enter_context  # A hook's handle removes it on exit.
    uses: Counter[Unit] = Counter()
    for module, whole in find_units(model, config):
        units = _units_of(module, recurse=whole)
        uses.update(units)
        if units or not whole:  # A parent without a unit still makes a scope, in which its children are prefetched.
            exit_hook = add(module.register_forward_hook(Hook(_exit, manager), always_call=True))
            add(module.register_forward_pre_hook(Hook(_enter, manager, units, exit_hook.id), prepend=True))
    for unit, count in uses.items():
        unit.modules = count

    too_large = _too_large_for_device(list(uses))
    for module in model.modules():
        if "quant_state" in vars(module):
            add(module.register_forward_hook(Hook(_release_stashed_weight, manager.saved_tensors), prepend=True))
        if too_large and any(True for _ in module.parameters(recurse=False)):
            add(module.register_state_dict_post_hook(Hook(_state_to_cpu)))
        if callable(getattr(type(module), "generate", None)):
            replace_method(module, "generate", functools.partial(_generate, manager), undo)


def _units_of(module: nn.Module, recurse: bool) -> list[Unit]:
    zparams = (PARAMS.get(id(param)) for param in module.parameters(recurse=recurse))
    units = (zparam.bucket.kind.unit for zparam in zparams if zparam and zparam.bucket)
    return list(dict.fromkeys(filter(None, units)))


@_breaks_graph
def _enter(manager: UnshardManager, units: list[Unit], exit_hook: int, module: nn.Module, args: tuple) -> None:
    # Programs clear a module's hooks, and torch.ao copies them to another module. The weights then gather on access.
    if not torch_modules.has_forward_hook(module, exit_hook):
        return
    # Autocast makes 16-bit copies of fp32 weights for backward to keep, and only `GatherOnAccess` sees it do so.
    buckets = units[0].buckets if units else []
    under_autocast = bool(buckets) and torch.is_autocast_enabled(buckets[0].kind.device.type)
    manager.enter(module, units, leave_fp32_released=under_autocast and not torch_compile.is_compiled(module))


@_breaks_graph
def _exit(manager: UnshardManager, module: nn.Module, args: tuple, output: Any) -> None:
    manager.exit(module)


def _generate(manager: UnshardManager, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a module's `generate`, since ranks may generate different numbers of tokens."""
    result = type(module).generate(module, *args, **kwargs)
    manager.after_generate()
    return result


@_breaks_graph
def _release_stashed_weight(hooks: SavedTensorHooks, module: nn.Module, args: tuple, output: Any) -> None:
    """The 4-bit layer of bitsandbytes keeps its weight in `ctx.tensors`, where no saved-tensor hook sees it."""
    node = getattr(output, "grad_fn", None)
    if node is not None and node.name() == "ToCopyBackward0":
        node = node.next_functions[0][0]
    if isinstance(getattr(node, "tensors", None), tuple):
        node.tensors = _PackedTuple(hooks, node.tensors)  # type: ignore[union-attr]


class _PackedTuple:
    def __init__(self, hooks: SavedTensorHooks, tensors: tuple) -> None:
        self._hooks = hooks
        self._packed = [None if tensor is None else hooks.pack(tensor) for tensor in tensors]

    def __getitem__(self, index: int) -> Tensor | None:
        return None if self._packed[index] is None else self._hooks.unpack(self._packed[index])


def _too_large_for_device(units: list[Unit]) -> bool:
    buckets = [bucket for unit in units for bucket in unit.buckets if bucket.kind.device.type == "cuda"]
    if not buckets:
        return False
    room = torch.cuda.get_device_properties(buckets[0].kind.device).total_memory
    return sum(bucket.nbytes for bucket in buckets) > _STATE_DICT_SHARE * room


def _state_to_cpu(module: nn.Module, state: dict, prefix: str, metadata: Any) -> None:
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        if (value := state.get(prefix + name)) is not None and value is not param:
            warn_once(
                "this stage-3 model is too large to gather on one GPU, so state_dict() holds copies on the CPU. "
                "Writes to them do not reach the model: use load_state_dict()."
            )
            state[prefix + name] = value.cpu()
