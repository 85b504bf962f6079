"""What the update kernels take."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

_ADAM_WORDS, _ADAM_FLOATS = struct.Struct("8q"), struct.Struct("10f")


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

    `weight` is `master` itself, or its copy in any float dtype. A copy that differs from the rounded master was
    written to by the user, and replaces the master at those elements. `grad` is multiplied by the 0-dim `factor` and
    never written.
    """

    master: torch.Tensor
    weight: torch.Tensor
    grad: torch.Tensor
    factor: torch.Tensor | None
    exp_avg: torch.Tensor
    exp_avg_sq: torch.Tensor
    settings: AdamSettings


def adam_table(segments: Sequence[AdamSegment], block: int) -> tuple[bytearray, int, bool]:
    """A row for each segment, the number of blocks in all, and whether all addresses are multiples of 16."""
    rows, blocks, bits = bytearray(), 0, 0
    for master, weight, grad, factor, exp_avg, exp_avg_sq, settings in segments:
        numel = master.numel()
        a, b, c, d, e = master.data_ptr(), weight.data_ptr(), grad.data_ptr(), exp_avg.data_ptr(), exp_avg_sq.data_ptr()
        rows += _ADAM_WORDS.pack(blocks, numel, a, b, c, d, e, 0 if factor is None else factor.data_ptr())
        rows += _settings(settings)
        bits |= a | b | c | d | e
        blocks += -(-numel // block)
    return rows, blocks, bits % 16 == 0


@functools.lru_cache(maxsize=64)
def _settings(s: AdamSettings) -> bytes:
    return _ADAM_FLOATS.pack(
        -1.0 if s.maximize else 1.0,
        0.0 if s.decoupled else s.weight_decay,
        1 - s.beta1,
        s.beta2,
        1 - s.beta2,
        1 / math.sqrt(1 - s.beta2**s.step),
        s.eps,
        1 - s.lr * s.weight_decay if s.decoupled else 1.0,
        s.lr / (1 - s.beta1**s.step),
        0.0,  # pads the row to whole words
    )
