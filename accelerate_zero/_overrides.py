"""Tells the user where a DeepSpeed config's optimizer and scheduler take the place of `TrainingArguments`."""

import warnings
from typing import Any

from zero_core import ZeroConfig
from zero_core.adapter import deepspeed_files

_ARGUMENTS = {  # DeepSpeed's names for the values, and those in TrainingArguments
    "lr": "learning_rate",
    "betas": "adam_beta1 and adam_beta2",
    "eps": "adam_epsilon",
    "weight_decay": "weight_decay",
    "warmup_max_lr": "learning_rate",
    "warmup_num_steps": "warmup_steps",
    "total_num_steps": "the number of steps",
}
_SCHEDULER_TYPES = {"warmuplr": "constant_with_warmup", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}


def script_values(args: Any, steps: int | None = None) -> dict[str, Any]:
    """What "auto" stands for. `steps` is the length of the training, once that is known."""
    values = {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "weight_decay": args.weight_decay,
        "warmup_max_lr": args.learning_rate,
    }
    if steps is not None:
        values |= {"warmup_num_steps": args.get_warmup_steps(steps), "total_num_steps": steps}
    return values


def warn_of_overrides(config: ZeroConfig, args: Any, steps: int, optimizer: Any) -> None:
    """Compares the values in effect, because a key that the file leaves out takes DeepSpeed's default."""
    script, sections, found = script_values(args, steps), config.sections, []
    in_effect = {}
    if sections.optimizer is not None:
        in_effect["optimizer"] = optimizer.defaults
        kind = _text(args.optim)
        if kind != sections.optimizer.type and not kind.startswith("adamw_torch"):  # The default gives way.
            found.append(f"optimizer.type is {sections.optimizer.type} (optim: {kind})")
    if sections.scheduler is not None:
        in_effect["scheduler"] = deepspeed_files.scheduler_arguments(sections.scheduler, script, config.source)
        kind = _text(args.lr_scheduler_type)
        if kind not in ("linear", _SCHEDULER_TYPES.get(sections.scheduler.type)):  # So does this default.
            found.append(f"scheduler.type is {sections.scheduler.type} (lr_scheduler_type: {kind})")
    for section, values in in_effect.items():
        for key, argument in _ARGUMENTS.items():
            if values.get(key) is not None and values[key] != script[key]:
                found.append(f"{section}.params.{key} is {values[key]} ({argument}: {script[key]})")
    if found:
        warnings.warn(
            f"plain-zero: {config.source} overrides TrainingArguments, whose values are in brackets: "
            f'{"; ".join(found)}. To use those, write "auto" for a parameter, or remove the section.',
            stacklevel=2,
        )


def _text(choice: Any) -> str:
    """TrainingArguments holds a choice as a string or as a member of an enum."""
    return getattr(choice, "value", choice)
