"""Warns when the program itself keeps updating a weight that we have cast to 16 bits.

Under DDP's mixed precision a momentum teacher stays in fp32. Here it would all but stand still: only an optimizer's
updates go to the masters, and `teacher.lerp_(student, 0.001)` mostly rounds to no change.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._base.errors import warn_once
from .._storage import disk
from .param import ZeroParam

_SAMPLE = 256  # elements of each weight
_CHANGES = 3  # looks in a row, so that a single load or merge of adapters does not count


class LostUpdates:
    """One for each model. `.data` bumps no version, so it compares samples. Those stall the GPU, and get ever rarer."""

    def __init__(self) -> None:
        self._steps = 0
        self._next_look = 8
        self._seen: dict[ZeroParam, tuple[Tensor, int]] = {}  # a sample, and how many looks in a row found it changed

    def count_step(self, zparams: list[ZeroParam], optimizers: Iterable[Any]) -> None:
        """For the step of any optimizer, since a teacher may be a model without one."""
        self._steps += 1
        if self._steps == self._next_look:
            self._next_look *= 2
            trained = {param for optimizer in optimizers for param in optimizer.params()}
            self._look([zparam for zparam in zparams if zparam.public not in trained and _is_narrowed(zparam)])

    def _look(self, zparams: list[ZeroParam]) -> None:
        earlier, self._seen = self._seen, {}
        for zparam in zparams:
            sample = _sample(zparam)
            before, changes = earlier.get(zparam, (sample, 0))
            changes = 0 if before.equal(sample) else changes + 1
            self._seen[zparam] = (sample, changes)
            if changes == _CHANGES:
                warn_once(
                    f"the program keeps writing to {zparam.name}, which has been cast to {zparam.param.dtype}. Small "
                    "updates, such as those of a moving average, are lost to rounding there. Call .float() on that "
                    "part of the model once it is sharded, or set param_dtype=torch.float32."
                )
                self._next_look = 0
                return


def _sample(zparam: ZeroParam) -> Tensor:
    bucket, layout = zparam.home, zparam.layout
    if bucket.weights.resident:
        values = bucket.weights.gathered[layout.offset :][: layout.numel]
    else:
        values = bucket.writes.shard[layout.in_shard]
    return disk.in_memory(values[:_SAMPLE]).to("cpu", copy=True)


def _is_narrowed(zparam: ZeroParam) -> bool:
    return zparam.bucket is not None and zparam.bucket.kind.dtype.itemsize < zparam.stored_dtype.itemsize
