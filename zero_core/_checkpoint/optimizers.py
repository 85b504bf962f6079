"""A saved optimizer is its state dict with parameter names in place of positions. This fits it to a live one."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._optim.kinds import Sharding
from .._optim.sharded_optimizer import CONVERTED
from .._params.param import PARAMS
from .from_deepspeed.optimizers import Misfit, fitted
from .names import parameter_names, some
from .read import Stored
from .slices import slice_of

_OUR_KEYS = ("class", "built_with", "loose", "deepspeed", "masters", "by_position")


def in_own_terms(optimizer: Optimizer, saved: dict[str, Any], models: Sequence[nn.Module]) -> dict[str, Any]:
    """What came through DeepSpeed's API may be of another class, and grouped otherwise."""
    may_differ = saved.get("deepspeed") and saved["class"] != type(optimizer).__name__
    return fitted(optimizer, saved, models) if may_differ else saved


def misfit(optimizer: Optimizer, saved: dict[str, Any], models: Sequence[nn.Module]) -> str | None:
    """How the checkpoint differs, to end a sentence about it. None if it fits."""
    try:
        saved = in_own_terms(optimizer, saved, models)
    except Misfit as problem:
        return str(problem)
    if saved["class"] != type(optimizer).__name__:
        return f"holds the state of {saved['class']}, not of {type(optimizer).__name__}"
    if len(saved["param_groups"]) != len(optimizer.param_groups):
        counts = f"{len(saved['param_groups'])} parameter groups, not {len(optimizer.param_groups)}"
        return f"holds an optimizer with {counts}"
    names, loose = parameter_names(optimizer, models)
    for number, (group, old) in enumerate(zip(optimizer.param_groups, saved["param_groups"])):
        own, names = names[: len(group["params"])], names[len(group["params"]) :]
        resized = [name for name in own if name in loose and name in saved["loose"]]
        resized = [name for name in resized if saved["loose"][name].shape != loose[name].shape]
        if different := sorted({*own} ^ {*old["params"]}) or resized:
            return f"holds an optimizer whose group {number} differs in {some(different)}"
    converted = CONVERTED.get(id(optimizer))
    if converted is not None and converted.state.sharding is Sharding.ELEMENTWISE:
        for name, param in zip(parameter_names(optimizer, models)[0], converted.params()):
            for key, value in saved["state"].get(name, {}).items():
                if isinstance(value, Stored) and value.shape != param.shape:
                    shapes = f"{list(value.shape)}, not {list(param.shape)}"
                    return f"holds an optimizer whose {key} for {name} has shape {shapes}"
    return None


def load(optimizer: Optimizer, saved: dict[str, Any], models: Sequence[nn.Module]) -> None:
    saved, names = in_own_terms(optimizer, saved, models), parameter_names(optimizer, models)[0]
    weights = saved["loose"] | saved.get("masters", {})  # At stage 0 DeepSpeed keeps the masters in the optimizer.
    for name, param in zip(names, (param for group in optimizer.param_groups for param in group["params"])):
        if name in weights:
            load_weight(param, weights[name])
    restored = by_position(saved, names)
    for group in restored["param_groups"]:
        group.pop("param_names", None)  # the optimizer keeps its own, which are in its own order
    optimizer.load_state_dict(restored)


def load_weight(param: Tensor, value: Tensor) -> None:
    """Into the master too, at full precision."""
    with torch.no_grad():
        if zparam := PARAMS.get(id(param)):
            param, value = (zparam.param, slice_of(zparam, value)) if zparam.split else (param, value)
            zparam.before_load(value)
        param.copy_(value)


def by_position(saved: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """A plain optimizer state dict, for parameters in the order of `names`."""
    index = {name: position for position, name in enumerate(names)}
    return {key: value for key, value in saved.items() if key not in _OUR_KEYS} | {
        "state": {index.get(name, name): state for name, state in saved["state"].items()},
        "param_groups": [
            group | {"params": sorted(index[n] for n in group["params"])} for group in saved["param_groups"]
        ],
    }
