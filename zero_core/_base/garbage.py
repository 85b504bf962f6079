"""Frees the models and optimizers that a program has dropped, before the next ones take memory.

Plain torch frees them at once. Our hooks put them in reference cycles, which only a full collection frees, and Python
makes those by its count of objects, however much memory they hold.
"""

import gc
from collections.abc import Iterable

from torch import Tensor

from .modes import internal

_WORTH_COLLECTING = 2**24  # bytes; with the frameworks imported, a collection takes longer than a small model's step


def free_if_dropped(params: Iterable[Tensor]) -> None:
    """`params` are those of the models or optimizers that may have been dropped. A list would keep them alive."""
    with internal():
        nbytes = sum(param.numel() * param.itemsize for param in params)  # A sparse one has no `nbytes`.
    if nbytes >= _WORTH_COLLECTING:
        gc.collect()
