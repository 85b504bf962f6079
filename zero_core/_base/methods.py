"""Replaces a method of one module, where torch has no hook for it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import nn


def replace_method(module: nn.Module, name: str, function: Callable, undo: contextlib.ExitStack) -> None:
    """`function` is given the module first. A deep copy or a pickle of the module has the class's own method.

    It is bound by a `partial`, since Accelerate binds those anew for the shallow copies that it compiles by region.
    """
    bound = functools.partial(_Replacement(module, name, function), module)
    # Pickles get these attributes too, and annotations may hold code.
    vars(module)[name] = functools.update_wrapper(bound, getattr(module, name), ("__name__", "__doc__"), updated=())
    undo.callback(vars(module).pop, name, None)


class _Replacement:
    def __init__(self, original: nn.Module, name: str, function: Callable) -> None:
        self._original = original
        self._name = name
        self._function = function
        self._stock = getattr(type(original), name)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_undone = self._name not in vars(self._original)  # A shallow copy still has it then.
        return (self._stock if is_undone else self._function)(module, *args, **kwargs)

    def __reduce__(self) -> tuple:
        return functools.partial, (self._stock,)
