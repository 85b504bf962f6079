"""The parts of a DeepSpeed config that a host applies: precision, batch sizes, optimizer and scheduler."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ._text_files import suggestion, typed, unique_keys

_ADAM = "lr betas eps weight_decay amsgrad adam_w_mode torch_adam bias_correction"
_WARMUP = "warmup_num_steps warmup_type"
_PARAMS = {
    "optimizer": {
        "adam": _ADAM,
        "adamw": _ADAM,
        "adagrad": "lr eps weight_decay",
        "sgd": "lr momentum dampening nesterov weight_decay",
    },
    "scheduler": {
        "warmuplr": f"{_WARMUP} warmup_min_lr warmup_max_lr",
        "warmupdecaylr": f"{_WARMUP} warmup_min_lr warmup_max_lr total_num_steps",
        "warmupcosinelr": f"{_WARMUP} warmup_min_ratio cos_min_ratio total_num_steps",
    },
}


class Section(NamedTuple):
    type: str
    params: dict[str, Any]

    def filled(self, script: Mapping[str, Any], source: str | None) -> dict[str, Any]:
        """The parameters, with the script's values for those that say "auto"."""
        if missing := [key for key, value in self.params.items() if value == "auto" and script.get(key) is None]:
            raise ValueError(f'{source}: {missing[0]} of {self.type} is "auto", but the script gives no value for it.')
        return {key: script[key] if value == "auto" else value for key, value in self.params.items()}


@dataclass(frozen=True)
class Sections:
    precision: str | None = None  # "no", "fp16" or "bf16"
    scaler: dict[str, Any] | None = None  # the arguments of LossScaler that the file gives; None for the host's scaler
    skips_overflow: bool = False  # whether a step with infinite or NaN gradients is skipped where no scaler would
    autocast: bool = False  # whether a host runs the model under autocast, where DDP would keep fp32 weights
    batch_size: int | None = None
    micro_batch_size: int | None = None
    optimizer: Section | None = None
    scheduler: Section | None = None


def checked(kind: str, name: Any, params: Any, source: str) -> Section | None:
    if name is None and not params:
        return None
    known = _PARAMS[kind]
    if not isinstance(name, str) or name not in known:
        raise ValueError(
            f"{source}: {kind}.type {name!r} is not one of {', '.join(known)}.{suggestion(str(name), known)} "
            f"For any other, remove the section and make the {kind} in the script."
        )
    if not isinstance(params, Mapping | None):
        raise ValueError(f"{source}: {kind}.params must be an object in braces, not {params!r:.60}.")
    values = {key: typed(value) for key, value in unique_keys((params or {}).items(), source).items()}
    if values.get("last_batch_iteration") == -1:
        del values["last_batch_iteration"]
    for key, value in values.items():
        if key not in (keys := known[name].split()):
            raise ValueError(f"{source}: {name} has no parameter {key!r} here.{suggestion(key, keys)}")
        if value != "auto" and not _valid(key, value):
            raise ValueError(f"{source}: {kind}.params.{key} cannot be {value!r:.60}.")
    return Section(name, values)


def _valid(key: str, value: Any) -> bool:
    def below(limit: float, number: Any) -> bool:
        return isinstance(number, int | float) and 0 <= number < limit

    if key == "betas":
        return isinstance(value, list) and len(value) == 2 and all(below(1, beta) for beta in value)
    if key == "warmup_type":
        return value in ("log", "linear")
    return below(math.inf, value) and (key != "bias_correction" or bool(value))


def build_optimizer(section: Section, params: Iterable, script: Mapping[str, Any], source: str | None) -> Optimizer:
    options = section.filled(script, source)
    if options.get("nesterov") and (not options.get("momentum") or options.get("dampening")):
        raise ValueError(f"{source}: optimizer.params.nesterov needs a momentum above 0, and no dampening.")
    if section.type in ("sgd", "adagrad"):
        return {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}[section.type](params, **options)
    decoupled = options.pop("adam_w_mode", True) or section.type == "adamw"  # DeepSpeed's "Adam" is AdamW by default
    default_decay = 0.01 if options.pop("torch_adam", False) and decoupled else 0.0
    options.pop("bias_correction", None)
    options["betas"] = tuple(map(float, options.get("betas", (0.9, 0.999))))
    options.setdefault("weight_decay", default_decay)
    return (torch.optim.AdamW if decoupled else torch.optim.Adam)(params, **options)


class WarmupSchedule(LRScheduler):
    """DeepSpeed's three warm-up schedules. Like them it lags a step: the first two updates use the least rate."""

    def __init__(self, optimizer: Optimizer, section: Section, script: Mapping[str, Any], source: str | None) -> None:
        self.kind, self.options = section.type, section.filled({"warmup_min_lr": 0.0, **script}, source)
        self.options.setdefault("warmup_num_steps", 1000)
        if self.kind == "warmupdecaylr":
            self.options.setdefault("warmup_max_lr", 1e-3)
        if self.kind != "warmuplr" and "total_num_steps" not in self.options:
            raise ValueError(f"{source}: {self.kind} needs scheduler.params.total_num_steps.")
        super().__init__(optimizer)

    def get_lr(self) -> list:
        options, done = self.options, self.last_epoch - 1
        warmup = max(options.get("warmup_num_steps", 1000), 2)  # The options in an older checkpoint lack the defaults.
        rest = max(options.get("total_num_steps", 0) - warmup, 1)
        if done < warmup:
            linear = options.get("warmup_type") == "linear"
            share = max(done, 0) / warmup if linear else math.log(max(done, 0) + 1, warmup)
        elif self.kind == "warmupcosinelr":
            share = (1 + math.cos(math.pi * min((done - warmup + 1) / rest, 1))) / 2
        else:
            share = max((options["total_num_steps"] - done) / rest, 0) if self.kind == "warmupdecaylr" else 1
        if self.kind == "warmupcosinelr":
            floor = options.get("warmup_min_ratio", 0) if done < warmup else options.get("cos_min_ratio", 1e-4)
            return [base * (floor + (1 - floor) * share) * (done >= 0) for base in self.base_lrs]
        low, high = options.get("warmup_min_lr", 0.0), options.get("warmup_max_lr")
        high = 1e-3 if high is None and self.kind == "warmupdecaylr" else high
        return [low + ((base if high is None else high) - low) * share for base in self.base_lrs]
