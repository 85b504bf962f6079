"""What a model with 16-bit weights and wider masters needs of its modules."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from .._base.methods import replace_method
from .._base.modes import internal
from .._base.torch_tensors import tree_leaves, tree_map_only
from .._comm.groups import PrivateGroups
from .._hooks import Hook
from .._params import init_shards
from .._params.exact import exact_values
from .._params.model_params import ModelParams
from .._params.param import PARAMS
from .._stage3.units import takes_hooks
from .._storage.layout import OnDisk
from . import autocast


def install(model: ModelParams, groups: PrivateGroups, undo: contextlib.ExitStack) -> None:
    config, add = model.config, undo.enter_context  # A hook's handle removes it on exit.
    for module in filter(takes_hooks, model.module.modules()):
        zparams = [PARAMS.get(id(param)) for param in module.parameters(recurse=False)]
        if zparams:  # This hook also keeps the engine alive for as long as any module needs it.
            add(module.register_load_state_dict_pre_hook(Hook(_before_load, model)))
        cast = [z.param for z in zparams if z and z.stored_dtype == torch.float32 and z.param.dtype != torch.float32]
        if cast and config.sections.autocast:
            autocast.install(module, cast[0].dtype, cast[0].device.type, undo)
        is_norm = isinstance(module, nn.LayerNorm | nn.GroupNorm) and module.weight is not None
        if config.param_dtype and is_norm and module.weight.is_cpu:  # type: ignore[union-attr]
            add(module.register_forward_pre_hook(Hook(_match_norm_input)))
    if config.param_dtype is not None and takes_hooks(model.module):
        replace_method(model.module, "_apply", functools.partial(_apply, model, groups), undo)


def cast_inputs(dtype: torch.dtype, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
    """Outside autocast, fp32 inputs take the weights' dtype. None leaves the caller's own lists and dicts alone."""

    def needs_cast(value: Any) -> bool:
        is_plain_fp32 = type(value) is Tensor and value.dtype == torch.float32
        return is_plain_fp32 and not torch.is_autocast_enabled(value.device.type)

    if not any(needs_cast(leaf) for leaf in tree_leaves((args, kwargs))):
        return None
    return tree_map_only(Tensor, lambda value: value.to(dtype) if needs_cast(value) else value, (args, kwargs))


def _before_load(model: ModelParams, module: nn.Module, state: dict, prefix: str, *_: Any) -> None:
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        value, zparam = state.get(prefix + name), PARAMS.get(id(param))
        init_shards.gather([value])
        if zparam is not None and zparam.split and param is zparam.public and getattr(value, "shape", 0) == param.shape:
            with internal():  # So a whole tensor loads too, as from `full_state_dict`.
                value = zparam.split.cut(value)  # type: ignore[arg-type]
                state[prefix + name] = zparam.split.wrap(value)
        is_dense = type(value) in (Tensor, nn.Parameter) or isinstance(value, OnDisk)
        if zparam is not None and is_dense and not value.is_meta:  # type: ignore[union-attr]
            with internal():
                zparam.before_load(value)  # type: ignore[arg-type]


def _match_norm_input(module: Any, args: tuple) -> Any:
    """CPU autocast leaves these layers alone, and their CPU kernels refuse fp32 inputs with 16-bit weights."""
    if args and module.weight.element_size() == 2:
        return (args[0].to(module.weight.dtype), *args[1:])
    return None


def _apply(model: ModelParams, groups: PrivateGroups, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """After `model.to(dtype)` the weights are cast from their masters, not from what 16 bits had kept of them."""
    before = {zparam: zparam.param.dtype for zparam in model.zparams if zparam.bucket}
    result = type(module)._apply(module, *args, **kwargs)
    recast = [z for z, dtype in before.items() if dtype != z.param.dtype and dtype.itemsize < z.master.itemsize]
    if recast and groups.exist():
        with internal():
            for zparam, value in exact_values(recast):
                zparam.param.data.copy_(value)
    return result
