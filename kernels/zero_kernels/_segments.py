"""What the update kernels take."""

from typing import NamedTuple

import torch


class AdamSettings(NamedTuple):
    """A parameter group's values, and the step count that this update makes (1 for the first)."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    maximize: bool
    step: float


class AdamSegment(NamedTuple):
    """Contiguous 1-D tensors of one length. `master` and the moments are fp32.

    `weight` is `master` itself, or its 16-bit copy. A copy that differs from the rounded master was written to by
    the user, and replaces the master at those elements. `grad` is multiplied by the 0-dim `factor` and never written.
    """

    master: torch.Tensor
    weight: torch.Tensor
    grad: torch.Tensor
    factor: torch.Tensor | None
    exp_avg: torch.Tensor
    exp_avg_sq: torch.Tensor
    settings: AdamSettings
