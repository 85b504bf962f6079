"""The parts of a DeepSpeed config that a framework applies: precision, batch sizes, optimizer and scheduler."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import torch
from annotated_types import Ge, Gt, Interval, Len
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._base.validation import expected, validate
from ._text_files import suggestion, typed, unique_keys

# Python takes False and True for 0 and 1, and so does DeepSpeed, so a file that works there may have either.
_Number = Annotated[bool | int | float, Ge(0), "a number of at least 0"]
_Flag = Annotated[_Number, "true or false"]
_Beta = Annotated[bool | int | float, Interval(ge=0, lt=1)]

_ADAM = {
    "lr": _Number,
    "betas": Annotated[list[_Beta], Len(2, 2), "two numbers of at least 0 and below 1"],
    "eps": _Number,
    "weight_decay": _Number,
    "amsgrad": _Flag,
    "adam_w_mode": _Flag,
    "torch_adam": _Flag,
    "bias_correction": Annotated[bool | int | float, Gt(0), "true, because torch's Adam always corrects the bias"],
}
_WARMUP = {"warmup_num_steps": _Number, "warmup_type": Annotated[Literal["log", "linear"], '"log" or "linear"']}
_PARAMS: dict[str, dict[str, dict[str, Any]]] = {
    "optimizer": {
        "adam": _ADAM,
        "adamw": _ADAM,
        "adagrad": {"lr": _Number, "eps": _Number, "weight_decay": _Number},
        "sgd": {"lr": _Number, "momentum": _Number, "dampening": _Number, "nesterov": _Flag, "weight_decay": _Number},
    },
    "scheduler": {
        "warmuplr": {**_WARMUP, "warmup_min_lr": _Number, "warmup_max_lr": _Number},
        "warmupdecaylr": {**_WARMUP, "warmup_min_lr": _Number, "warmup_max_lr": _Number, "total_num_steps": _Number},
        "warmupcosinelr": {
            **_WARMUP,
            "warmup_min_ratio": _Number,
            "cos_min_ratio": _Number,
            "total_num_steps": _Number,
        },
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
    scaler: dict[str, Any] | None = None  # LossScaler's arguments from the file; None for the framework's scaler
    skips_overflow: bool = False  # whether a step with infinite or NaN gradients is skipped where no scaler would
    autocast: bool = False  # whether a framework runs the model under autocast, where DDP would keep fp32 weights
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
    if values.get("last_batch_iteration") == -1:  # This is DeepSpeed's default, and means "from the start".
        del values["last_batch_iteration"]
    types = known[name]
    for key, value in values.items():
        if key not in types:
            raise ValueError(f"{source}: {name} has no parameter {key!r} here.{suggestion(key, types)}")
        if value == "auto":
            continue
        try:
            values[key] = validate(value, types[key])
        except ValueError:
            raise ValueError(
                f"{source}: {kind}.params.{key} cannot be {value!r:.60}. It must be {expected(types[key])}."
            ) from None
    return Section(name, values)


def build_optimizer(section: Section, params: Iterable, script: Mapping[str, Any], source: str | None) -> Optimizer:
    options = section.filled(script, source)
    if options.get("nesterov") and (not options.get("momentum") or options.get("dampening")):
        raise ValueError(f"{source}: optimizer.params.nesterov needs a momentum above 0, and no dampening.")
    if section.type == "sgd":
        return torch.optim.SGD(params, **options)
    if section.type == "adagrad":
        return torch.optim.Adagrad(params, **options)
    # DeepSpeed's "Adam" is AdamW by default. It has no weight decay by default either, unless it is torch's own.
    decoupled = options.pop("adam_w_mode", True) or section.type == "adamw"
    default_decay = 0.01 if options.pop("torch_adam", False) and decoupled else 0.0
    options.pop("bias_correction", None)
    options["betas"] = tuple(map(float, options.get("betas", (0.9, 0.999))))
    options.setdefault("weight_decay", default_decay)
    if decoupled:
        return torch.optim.AdamW(params, **options)
    return torch.optim.Adam(params, **options)


class WarmupSchedule(LRScheduler):
    """DeepSpeed's three warm-up schedules. Like them it lags a step: the first two updates use the least rate."""

    def __init__(self, optimizer: Optimizer, section: Section, script: Mapping[str, Any], source: str | None) -> None:
        self.kind = section.type
        self.options = section.filled({"warmup_min_lr": 0.0, **script}, source)
        self.options.setdefault("warmup_num_steps", 1000)
        if self.kind == "warmupdecaylr":
            self.options.setdefault("warmup_max_lr", 1e-3)
        if self.kind != "warmuplr" and "total_num_steps" not in self.options:
            raise ValueError(f"{source}: {self.kind} needs scheduler.params.total_num_steps.")
        super().__init__(optimizer)

    def get_lr(self) -> list:
        # The defaults are repeated here because the options in an older checkpoint lack them.
        options = self.options
        done = self.last_epoch - 1
        warmup = max(options.get("warmup_num_steps", 1000), 2)
        share = self._share_of_peak(done, warmup)
        if self.kind == "warmupcosinelr":
            if done < 0:
                return [0.0 * base for base in self.base_lrs]  # A rate that is a tensor must stay one.
            floor = options.get("warmup_min_ratio", 0) if done < warmup else options.get("cos_min_ratio", 1e-4)
            return [base * (floor + (1 - floor) * share) for base in self.base_lrs]
        low = options.get("warmup_min_lr", 0.0)
        high = options.get("warmup_max_lr", 1e-3 if self.kind == "warmupdecaylr" else None)
        if high is None:
            return [low + (base - low) * share for base in self.base_lrs]
        return [low + (high - low) * share for _ in self.base_lrs]

    def _share_of_peak(self, done: int, warmup: float) -> float:
        """Where the rate stands after `done` steps, from 0 at its least to 1 at its peak."""
        if done < warmup:
            if self.options.get("warmup_type") == "linear":
                return max(done, 0) / warmup
            return math.log(max(done, 0) + 1, warmup)
        if self.kind == "warmuplr":
            return 1
        total = self.options["total_num_steps"]
        decay_steps = max(total - warmup, 1)
        if self.kind == "warmupdecaylr":
            return max((total - done) / decay_steps, 0)
        return (1 + math.cos(math.pi * min((done - warmup + 1) / decay_steps, 1))) / 2
