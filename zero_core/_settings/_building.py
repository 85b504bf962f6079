"""Builds the optimizer and the scheduler that a config's sections describe. `script` has the values for "auto"."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ._muon import muon_for
from ._optimizers import FusedAdam, FusedLamb, FusedLion
from ._schedules import SCHEDULES, set_rate
from ._sections import IMPLEMENTATION, IN_TORCH, Section, argument_names


def build_optimizer(
    section: Section,
    params: Iterable,
    script: Mapping[str, Any],
    source: str | None,
    models: Iterable[nn.Module] = (),
    prefer_torch: bool = True,
) -> Optimizer:
    """Muon needs the `models` that `params` are from. Adam is torch's class where that is preferred and can do it."""
    options = {key: value for key, value in section.filled(script, source).items() if key not in IMPLEMENTATION}
    if "betas" in options:
        options["betas"] = tuple(map(float, options["betas"]))
    if options.get("nesterov") and (not options.get("momentum") or options.get("dampening")):
        raise ValueError(f"{source}: optimizer.params.nesterov needs a momentum above 0, and no dampening.")
    if options.get("amsgrad") and section.type == "lamb":
        raise ValueError(f"{source}: Lamb has no AMSGrad. Remove optimizer.params.amsgrad.")
    match section.type:
        case "adam" | "adamw":
            return _adam(section.type, params, options, source, prefer_torch)
        case "lamb":
            return FusedLamb(params, **options)
        case "lion":
            return FusedLion(params, **options)
        case "muon":
            return muon_for(params, models, options)
    cls = IN_TORCH["optimizer"][section.type]
    return _construct(cls, params, _arguments(cls, options, "optimizer", source), "optimizer", source)


def _adam(name: str, params: Iterable, options: dict[str, Any], source: str | None, prefer_torch: bool) -> Optimizer:
    # DeepSpeed's "Adam" is AdamW by default. It has no weight decay by default either, unless it is torch's own.
    decoupled = options.pop("adam_w_mode", True) or name == "adamw"
    asks_for_torch = options.pop("torch_adam", False)
    options.setdefault("weight_decay", 0.01 if asks_for_torch and decoupled else 0.0)
    corrects_bias = bool(options.pop("bias_correction", True))
    only_in_torch: dict[str, Any] = {key: True for key in ("amsgrad", "maximize") if options.pop(key, False)}
    if only_in_torch and not corrects_bias:
        raise ValueError(f"{source}: optimizer.params.{min(only_in_torch)} needs bias_correction to be true.")
    if corrects_bias and (prefer_torch or asks_for_torch or only_in_torch):
        return (torch.optim.AdamW if decoupled else torch.optim.Adam)(params, **options | only_in_torch)
    return FusedAdam(params, bias_correction=corrects_bias, adam_w_mode=decoupled, **options)


def build_scheduler(
    section: Section, optimizer: Optimizer, script: Mapping[str, Any], source: str | None, from_initial_lr: bool = True
) -> LRScheduler:
    """torch's schedulers start from a group's `initial_lr`, if an earlier one left it. DeepSpeed's from its `lr`."""
    arguments = scheduler_arguments(section, script, source)
    if from_initial_lr:
        for group in optimizer.param_groups:
            set_rate(group, group.setdefault("initial_lr", float(group["lr"])))
    return _construct(_scheduler_class(section), optimizer, arguments, "scheduler", source)


def scheduler_arguments(section: Section, script: Mapping[str, Any], source: str | None) -> dict[str, Any]:
    """With the defaults of those that the section leaves out."""
    options = section.filled({"warmup_min_lr": 0.0, **script}, source)
    return _arguments(_scheduler_class(section), options, "scheduler", source)


def _scheduler_class(section: Section) -> type:
    return SCHEDULES.get(section.type) or IN_TORCH["scheduler"][section.type]


def _arguments(cls: type, options: Mapping[str, Any], kind: str, source: str | None) -> dict[str, Any]:
    arguments = {}
    for key, argument in argument_names(cls).items():
        value = options.get(key, argument.default)
        if value is inspect.Parameter.empty:
            raise ValueError(f"{source}: {cls.__name__.lower()} needs {kind}.params.{argument.name}.")
        # A file's 1.0 is read as 1, and some of torch's classes insist on a float. They write a float's 0 as 0 too.
        wants_float = type(argument.default) is float or (type(argument.default) is int and argument.default == 0)
        arguments[argument.name] = float(value) if wants_float and type(value) is int else value
    return arguments


def _construct(cls: type, first: Any, arguments: dict[str, Any], kind: str, source: str | None) -> Any:
    try:
        return cls(first, **arguments)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{source}: cannot make {cls.__name__} from {kind}.params: {error}") from error
