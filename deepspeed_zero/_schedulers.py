"""`deepspeed.runtime.lr_schedules`. The classes are in the core, where any config can reach them."""

import argparse
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zero_core.adapter import deepspeed_files

__all__ = [
    "COS_MIN_RATIO", "LR_RANGE_TEST", "ONE_CYCLE", "TOTAL_NUM_STEPS", "VALID_LR_SCHEDULES", "WARMUP_COSINE_LR",
    "WARMUP_DECAY_LR", "WARMUP_LINEAR_RATE", "WARMUP_LOG_RATE", "WARMUP_LR", "WARMUP_MAX_LR", "WARMUP_MIN_LR",
    "WARMUP_MIN_RATIO", "WARMUP_NUM_STEPS", "WARMUP_TYPE", "LRRangeTest", "OneCycle", "WarmupCosineLR",
    "WarmupDecayLR", "WarmupLR", "add_tuning_arguments",
]  # fmt: skip

LRRangeTest = deepspeed_files.schedules.LRRangeTest
OneCycle = deepspeed_files.schedules.OneCycle
WarmupCosineLR = deepspeed_files.schedules.WarmupCosineLR
WarmupDecayLR = deepspeed_files.schedules.WarmupDecayLR
WarmupLR = deepspeed_files.schedules.WarmupLR

# Scripts that build a config, or derive a schedule of their own, spell its words with these.
VALID_LR_SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]
LR_RANGE_TEST, ONE_CYCLE, WARMUP_LR, WARMUP_DECAY_LR, WARMUP_COSINE_LR = VALID_LR_SCHEDULES
WARMUP_TYPE, WARMUP_LOG_RATE, WARMUP_LINEAR_RATE = "warmup_type", "log", "linear"
WARMUP_MIN_LR, WARMUP_MAX_LR = "warmup_min_lr", "warmup_max_lr"
WARMUP_MIN_RATIO, COS_MIN_RATIO = "warmup_min_ratio", "cos_min_ratio"
WARMUP_NUM_STEPS, TOTAL_NUM_STEPS = "warmup_num_steps", "total_num_steps"

# For each schedule, its flags and their defaults, which are not those of its constructor.
_FLAGS: dict[str, dict[str, Any]] = {
    "LRRangeTest": {
        "lr_range_test_min_lr": 0.001,
        "lr_range_test_step_rate": 1.0,
        "lr_range_test_step_size": 1000,
        "lr_range_test_staircase": False,
    },
    "OneCycle": {
        "cycle_first_step_size": 1000,
        "cycle_first_stair_count": -1,
        "cycle_second_step_size": -1,
        "cycle_second_stair_count": -1,
        "decay_step_size": 1000,
        "cycle_min_lr": 0.01,
        "cycle_max_lr": 0.1,
        "decay_lr_rate": 0.0,
        "cycle_momentum": False,
        "cycle_min_mom": 0.8,
        "cycle_max_mom": 0.9,
        "decay_mom_rate": 0.0,
    },
    "WarmupLR": {"warmup_min_lr": 0.0, "warmup_max_lr": 0.001, "warmup_num_steps": 1000, "warmup_type": "log"},
    "WarmupCosineLR": {"warmup_min_ratio": 0.01, "cos_min_ratio": 0.01},
}


def add_tuning_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """As in DeepSpeed, the flags are for the script to read: `initialize` does not."""
    group = parser.add_argument_group("Learning-rate schedule")
    group.add_argument("--lr_schedule", help=f"One of {', '.join(VALID_LR_SCHEDULES)}.")
    for schedule, flags in _FLAGS.items():
        for name, default in flags.items():
            if default is False:
                group.add_argument(f"--{name}", action="store_true", help=f"For {schedule}.")
            else:
                group.add_argument(f"--{name}", type=type(default), default=default, help=f"For {schedule}.")
    return parser


def scheduler_from(section: deepspeed_files.Section, optimizer: Optimizer, source: str | None) -> LRScheduler:
    return deepspeed_files.build_scheduler(section, optimizer, {}, source, from_initial_lr=False)
