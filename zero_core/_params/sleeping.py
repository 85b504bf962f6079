"""The tensors of sleeping models. A weight has a stand-in, as at stage 3, and its first use wakes its model."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(eq=False)
class SleepingTensor:
    param: Any  # a parameter, a buffer or the like, or the `LocalShard` of a gradient or of optimizer state
    values: Tensor  # in CPU memory
    wake: Callable[[], None]


SLEEPING: weakref.WeakValueDictionary[int, SleepingTensor] = weakref.WeakValueDictionary()  # by id() of the tensor


def wake(tensors: Iterable[Any]) -> None:
    for tensor in tensors if SLEEPING else ():
        if (sleeper := SLEEPING.get(id(tensor))) is not None:
            sleeper.wake()


def values_of(tensor: Tensor) -> Tensor:
    """`tensor.data`, without waking anything."""
    sleeper = SLEEPING.get(id(tensor))
    return tensor.data if sleeper is None else sleeper.values
