"""What the update kernels take."""

import functools
import itertools
import math
import operator
import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

_ADAM_FLOATS = struct.Struct("10f")
# A fingerprint is the sum over words of a one-to-one mix of the word plus its position times SPREAD. All are odd.
SPREAD, MIXERS = 0x2545F4914F6CDD1D, (0x3C79AC492BA7B653, 0x1C69B3F74AC4AE35)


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
    written to by the user, and replaces the master at those elements, unless it is `blank`. `grad` is multiplied by
    the 0-dim `factor` and never written.
    """

    master: torch.Tensor
    weight: torch.Tensor
    grad: torch.Tensor
    factor: torch.Tensor | None
    exp_avg: torch.Tensor
    exp_avg_sq: torch.Tensor
    settings: AdamSettings
    blank: bool = False


def address_table(
    columns: Sequence[Sequence[torch.Tensor]], factors: Sequence[torch.Tensor | None], block: int, spare: int = 0
) -> tuple[array, int, bool]:
    """Rows of 64-bit words: the first block, the length, an address from each column, the factor's, `spare` zeros.

    Also the number of blocks in all, and whether the columns' addresses are multiples of 16. It is filled column by
    column, because a Python loop over hundreds of small tensors takes longer than the kernel.
    """
    sizes = list(map(torch.Tensor.numel, columns[0]))
    starts = list(itertools.accumulate([-(-size // block) for size in sizes], initial=0))
    blocks, addresses = starts.pop(), [list(map(torch.Tensor.data_ptr, column)) for column in columns]
    width = len(columns) + 3 + spare
    words = array("q", bytes(8 * width * len(sizes)))
    for place, values in enumerate((starts, sizes, *addresses, [0 if f is None else f.data_ptr() for f in factors])):
        words[place::width] = array("q", values)
    return words, blocks, functools.reduce(operator.or_, itertools.chain(*addresses)) % 16 == 0


def adam_table(segments: Sequence[AdamSegment], block: int) -> tuple[array, int, bool]:
    """`address_table` of the five tensors, with ten fp32 settings in the spare words."""
    masters, weights, grads, factors, exp_avgs, exp_avg_sqs, settings, blanks = zip(*segments)
    words, blocks, aligned = address_table((masters, weights, grads, exp_avgs, exp_avg_sqs), factors, block, spare=5)
    runs = itertools.groupby(zip(settings, blanks))  # usually one, and to compare is quicker than to hash
    packed = array("q", b"".join([_settings(*key) * len(list(run)) for key, run in runs]))
    for place in range(5):
        words[8 + place :: 13] = packed[place::5]
    return words, blocks, aligned


@functools.lru_cache(maxsize=64)
def _settings(s: AdamSettings, blank: bool) -> bytes:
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
        blank,
    )
