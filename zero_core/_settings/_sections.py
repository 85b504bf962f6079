"""The parts of a DeepSpeed config that a framework applies: precision, batch sizes, optimizer and scheduler."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import torch
from annotated_types import Ge, Gt, Interval, Le, Len
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._base.validation import expected, validate
from ._schedules import SCHEDULES
from ._text_files import suggestion, typed, unique_keys

# Python takes False and True for 0 and 1, and so does DeepSpeed, so a file that works there may have either.
_Number = Annotated[bool | int | float, Ge(0), "a number of at least 0"]
_Positive = Annotated[bool | int | float, Gt(0), "a number above 0"]
_Flag = Annotated[_Number, "true or false"]
_OptionalFlag = Annotated[_Number | None, "true or false"]
_Beta = Annotated[bool | int | float, Interval(ge=0, lt=1), "a number of at least 0 and below 1"]
_Betas = Annotated[list[_Beta], Len(2, 2), "two numbers of at least 0 and below 1"]
_Rates = Annotated[_Number | list[_Number], "a number of at least 0, or one for each parameter group"]
_Momenta = Annotated[_Beta | list[_Beta], "a number of at least 0 and below 1, or one for each parameter group"]
_FromMinusOne = Annotated[int, Ge(-1), "a whole number of at least -1"]

_ANY_OPTIMIZER = {"lr": _Number, "weight_decay": _Number}
# These choose among DeepSpeed's or torch's implementations of one update.
IMPLEMENTATION = dict.fromkeys(("fp32_optimizer_states", "set_grad_none", "foreach", "fused"), _OptionalFlag)
_MOMENTS = {**_ANY_OPTIMIZER, "betas": _Betas, "eps": _Number, "bias_correction": _Flag, "amsgrad": _Flag}
_ADAM = {**_MOMENTS, "adam_w_mode": _Flag, "torch_adam": _Flag, "maximize": _Flag, **IMPLEMENTATION}
_WARMUP = {
    "warmup_num_steps": _Number,
    "warmup_type": Annotated[str | None, '"log" or "linear"'],
    "last_batch_iteration": _FromMinusOne,
}
_WARMUP_RATES = {**_WARMUP, "warmup_min_lr": _Rates, "warmup_max_lr": Annotated[_Rates | None, expected(_Rates)]}
_PARAMS: dict[str, dict[str, dict[str, Any]]] = {
    "optimizer": {
        "adam": _ADAM,
        "adamw": _ADAM,
        "adagrad": {
            **_ANY_OPTIMIZER,
            **dict.fromkeys(("eps", "lr_decay"), _Number),
            "initial_accumulator_value": Annotated[_Number, Le(1e38), "a number from 0 to 1e38"],
            "maximize": _Flag,
            **IMPLEMENTATION,
        },
        "sgd": {
            **_ANY_OPTIMIZER,
            **dict.fromkeys(("momentum", "dampening"), _Number),
            **dict.fromkeys(("nesterov", "maximize"), _Flag),
            **IMPLEMENTATION,
        },
        "lamb": {**_MOMENTS, "eps_inside_sqrt": _Flag, "max_coeff": _Number, "min_coeff": _Number},
        "lion": {**_ANY_OPTIMIZER, "betas": _Betas, **IMPLEMENTATION},
        "muon": {
            **_ANY_OPTIMIZER,
            **dict.fromkeys(("muon_lr", "adam_lr", "eps"), _Number),
            "momentum": _Beta,
            "betas": _Betas,
            "ns_method": Annotated[Literal["gram", "standard"], '"gram" or "standard"'],
            "per_head_muon": Annotated[Literal[False, 0], "false, because plain-zero orthogonalises whole matrices"],
            **dict.fromkeys(("adam_w_mode", "torch_adam"), _Flag),
            **IMPLEMENTATION,
        },
    },
    "scheduler": {
        "warmuplr": _WARMUP_RATES,
        "warmupdecaylr": {**_WARMUP_RATES, "total_num_steps": _Number},
        "warmupcosinelr": {
            **_WARMUP,
            **dict.fromkeys(("warmup_min_ratio", "cos_min_ratio", "total_num_steps"), _Number),
        },
        "lrrangetest": {
            "lr_range_test_min_lr": _Rates,
            "lr_range_test_step_size": _Positive,
            "lr_range_test_step_rate": _Number,
            "lr_range_test_staircase": _Flag,
            "last_batch_iteration": _FromMinusOne,
        },
        "onecycle": {
            **dict.fromkeys(("cycle_min_lr", "cycle_max_lr"), _Rates),
            **dict.fromkeys(("cycle_min_mom", "cycle_max_mom"), _Momenta),
            **dict.fromkeys(("decay_lr_rate", "decay_mom_rate", "decay_step_size"), _Number),
            "cycle_first_step_size": _Positive,
            "cycle_second_step_size": Annotated[_Number | None, expected(_Number)],
            "cycle_first_stair_count": _FromMinusOne,
            "cycle_second_stair_count": Annotated[_FromMinusOne | None, expected(_FromMinusOne)],
            "cycle_momentum": _Flag,
            "last_batch_iteration": _FromMinusOne,
        },
    },
}


def _classes_in(module: Any, base: type) -> dict[str, type]:
    classes = inspect.getmembers(module, lambda member: inspect.isclass(member) and issubclass(member, base))
    return {name.lower(): cls for name, cls in classes if cls is not base and not name.startswith("_")}


# DeepSpeed looks in torch for a name that is not one of its own. These classes check their arguments themselves.
IN_TORCH = {
    "optimizer": _classes_in(torch.optim, Optimizer),
    "scheduler": _classes_in(torch.optim.lr_scheduler, LRScheduler),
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
    casts_inputs: bool = True  # whether, outside autocast, the model's fp32 inputs take the dtype of its weights
    batch_size: int | None = None
    micro_batch_size: int | None = None
    optimizer: Section | None = None
    scheduler: Section | None = None
    shard_size: int | None = None  # how many ranks hold one copy of the model, unless the script gives a device_mesh
    in_memory: tuple[str, ...] = ()  # "state" or "weights", if the file sends that to "cpu" and the other to "nvme"


def checked(kind: str, name: Any, params: Any, source: str, ignored: dict[str, str]) -> Section | None:
    """Parameters that DeepSpeed would ignore go into `ignored`, each with a hint."""
    if name is None:
        if params:
            ignored[f"{kind}.params"] = f"It needs {kind}.type."
        return None
    if not isinstance(name, str) or name not in _PARAMS[kind].keys() | IN_TORCH[kind].keys():
        raise ValueError(
            f"{source}: {kind}.type {name!r} is not one of {', '.join(_PARAMS[kind])}, nor a class of torch's."
            f"{suggestion(str(name), _PARAMS[kind])} For any other, remove the section and make the {kind} in the "
            "script."
        )
    if not isinstance(params, Mapping | None):
        raise ValueError(f"{source}: {kind}.params must be an object in braces, not {params!r:.60}.")
    types = _PARAMS[kind].get(name) or dict.fromkeys(argument_names(IN_TORCH[kind][name]))
    values = {}
    for key, given in unique_keys((params or {}).items(), source).items():
        value = typed(given)
        if key == "max_grad_norm" and kind == "optimizer":
            raise ValueError(f"{source}: optimizer.params has no max_grad_norm. Set gradient_clipping instead.")
        if key not in types and name == "muon":  # For any other, DeepSpeed hands the key to a constructor, which fails.
            ignored[f"{kind}.params.{key}"] = suggestion(key, types)
        elif key not in types:
            raise ValueError(f"{source}: {name} has no parameter {key!r} here.{suggestion(key, types)}")
        elif value == "auto" or types[key] is None:
            values[key] = value
        else:
            try:
                values[key] = validate(value, types[key])
            except ValueError:
                raise ValueError(
                    f"{source}: {kind}.params.{key} cannot be {value!r:.60}. It must be {expected(types[key])}."
                ) from None
    return Section(name, values)


def argument_names(cls: type) -> dict[str, inspect.Parameter]:
    """Those that a section may set. They are keyed in lower case, as a file's keys are read."""
    _, *arguments = inspect.signature(cls).parameters.values()
    return {argument.name.lower(): argument for argument in arguments}


class WarmupSchedule:
    """plain-zero 0.1.0 had one class for the warm-up schedules. A pickle of it opens as the matching one of today."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        groups = [{"params": [], "lr": lr} for lr in state["base_lrs"]]
        schedule = SCHEDULES[state["kind"]](torch.optim.SGD(groups), **state["options"])
        schedule.optimizer, schedule.last_epoch = state["optimizer"], state["last_epoch"]
        self.__class__, self.__dict__ = type(schedule), vars(schedule)  # type: ignore[assignment]
