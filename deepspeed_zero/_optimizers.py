"""`deepspeed.ops.adam`, `lamb`, `lion` and `adagrad`. The classes are in the core, where any config can reach them."""

from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer

from zero_core.adapter import deepspeed_files

__all__ = ["DeepSpeedCPUAdagrad", "DeepSpeedCPUAdam", "DeepSpeedCPULion", "FusedAdam", "FusedLamb", "FusedLion"]

DeepSpeedCPUAdagrad = deepspeed_files.optimizers.DeepSpeedCPUAdagrad
DeepSpeedCPUAdam = deepspeed_files.optimizers.DeepSpeedCPUAdam
DeepSpeedCPULion = deepspeed_files.optimizers.DeepSpeedCPULion
FusedAdam = deepspeed_files.optimizers.FusedAdam
FusedLamb = deepspeed_files.optimizers.FusedLamb
FusedLion = deepspeed_files.optimizers.FusedLion


def optimizer_from(
    section: deepspeed_files.Section, params: Iterable, model: nn.Module, source: str | None
) -> Optimizer:
    """`params` are parameters or groups of them. No script stands by to fill in an "auto", so that is an error."""
    return deepspeed_files.build_optimizer(section, params, {}, source, [model], prefer_torch=False)
