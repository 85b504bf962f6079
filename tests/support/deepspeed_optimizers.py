"""Small runs of DeepSpeed's optimizers and schedules. `fixtures/deepspeed-optimizers` has DeepSpeed's results."""

import argparse
import inspect
import math

import torch
from torch import nn

ADAM = {"lr": 0.05, "betas": [0.8, 0.9], "eps": 1e-3, "weight_decay": 0.1}
# Each is a config's section. The recorder adds the offload that makes DeepSpeed choose a class that runs on the CPU.
OPTIMIZERS = {
    "adam": {"type": "Adam", "params": ADAM},
    "adam defaults": {"type": "AdamW", "params": {}},
    "adam with l2": {"type": "Adam", "params": ADAM | {"adam_w_mode": False}},
    "adam uncorrected": {"type": "Adam", "params": ADAM | {"bias_correction": False}},
    "torch adam": {"type": "Adam", "params": {"lr": 0.05, "torch_adam": True}},
    "lion": {"type": "Lion", "params": {"lr": 0.05, "betas": [0.8, 0.9], "weight_decay": 0.1}},
    "adagrad": {"type": "Adagrad", "params": {"lr": 0.05, "eps": 1e-3, "weight_decay": 0.1}},
    "rmsprop": {"type": "RMSprop", "params": {"lr": 0.01, "alpha": 0.9}},
    "muon": {"type": "Muon", "params": ADAM | {"muon_lr": 0.1, "momentum": 0.7}},
    "muon defaults": {"type": "Muon", "params": {"ns_method": "standard"}},
}
CYCLE = {"cycle_min_lr": 0.1, "cycle_max_lr": [1.0, 2.0], "cycle_first_step_size": 6}
SCHEDULES = {
    "warmup": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}},
    "warmup by group": {
        "type": "WarmupLR",
        "params": {
            "warmup_min_lr": [0.1, 0.2],
            "warmup_max_lr": [3, 1],
            "warmup_num_steps": 1,
            "warmup_type": "linear",
        },
    },
    "decay": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 4, "total_num_steps": 11, "warmup_min_lr": 1e-4}},
    "decay from step 3": {
        "type": "WarmupDecayLR",
        "params": {"warmup_num_steps": 6, "total_num_steps": 4, "warmup_max_lr": 1, "last_batch_iteration": 3},
    },
    "cosine": {
        "type": "WarmupCosineLR",
        "params": {"warmup_num_steps": 4, "total_num_steps": 11, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1},
    },
    "range": {"type": "LRRangeTest", "params": {"lr_range_test_step_size": 3, "lr_range_test_step_rate": 2}},
    "range in stairs": {
        "type": "LRRangeTest",
        "params": {"lr_range_test_min_lr": [1, 2], "lr_range_test_step_size": 3, "lr_range_test_staircase": True},
    },
    "cycle": {"type": "OneCycle", "params": CYCLE},
    "cycle with decay": {
        "type": "OneCycle",
        "params": CYCLE
        | {"cycle_second_step_size": 3, "decay_step_size": 2, "decay_lr_rate": 0.5, "decay_mom_rate": 0.01},
    },
    "cycle in stairs": {
        "type": "OneCycle",
        "params": CYCLE | {"cycle_first_stair_count": 2, "cycle_second_stair_count": 4, "cycle_momentum": False},
    },
    "torch's": {"type": "CosineAnnealingLR", "params": {"T_max": 9, "eta_min": 0.1}},
}
CLASSES = {
    "ops.adam": ["FusedAdam", "DeepSpeedCPUAdam"],
    "ops.lamb": ["FusedLamb"],
    "ops.lion": ["FusedLion", "DeepSpeedCPULion"],
    "ops.adagrad": ["DeepSpeedCPUAdagrad"],
    "runtime.lr_schedules": ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest"],
}
SHAPES = {"embed": (3, 2), "tall": (5, 3), "wide": (2, 5), "bias": (7,), "experts": (2, 3, 2), "conv": (3, 1, 2, 2)}


class Weights(nn.Module):
    """Its loss needs no data, so it is the same on every rank. Its gradients change with the weights and the step."""

    def __init__(self):
        super().__init__()
        for name, shape in SHAPES.items():
            values = torch.arange(len(name), len(name) + math.prod(shape)).square().sin()
            self.register_parameter(name, nn.Parameter(values.view(shape)))

    def forward(self, step):
        return sum((param * (2 + step)).sin().sum() for param in self.parameters())

    def groups(self):
        return [
            {"params": [self.embed, self.tall, self.experts, self.conv]},
            {"params": [self.wide, self.bias], "weight_decay": 0.0},
        ]


def train(model, optimizer, steps=range(4)):
    for step in steps:
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()


def outcome(model, optimizer):
    """For each parameter, its values and those of its state, as flat lists."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    states = {params[index]: state for index, state in optimizer.state_dict()["state"].items()}
    return {
        name: {
            key: value.flatten().tolist() for key, value in ({"weight": param} | states[param]).items() if key != "step"
        }
        for name, param in model.named_parameters()
    }


def two_groups():
    return torch.optim.Adam([{"params": [torch.ones(1)], "lr": lr} for lr in (0.5, 2.0)])


def follow(optimizer, scheduler, steps=16):
    """The rate and the betas of each group, at each update."""
    seen = []
    for _ in range(steps):
        seen.append([value for group in optimizer.param_groups for value in (group["lr"], *group["betas"])])
        optimizer.step()
        scheduler.step()
    return seen


def signature(cls):
    arguments = inspect.signature(cls).parameters.values()
    return [[each.name] if each.default is each.empty else [each.name, each.default] for each in arguments]


def tuning_arguments(lr_schedules):
    return vars(lr_schedules.add_tuning_arguments(argparse.ArgumentParser()).parse_args([]))
