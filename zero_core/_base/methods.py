"""Replaces a method of one module, where torch has no hook for it.

The module gets an ordinary bound method, which copies bind anew and pickles know by its name. That looks the
replacement up. So it also holds for a shallow copy, such as Accelerate compiles by region, but not for a deep one.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from .torch_modules import id_of_original

_replacements: weakref.WeakValueDictionary[tuple[int, str], Callable] = weakref.WeakValueDictionary()


def replace_method(module: nn.Module, name: str, function: Callable, undo: contextlib.ExitStack) -> None:
    """`function` is given the module first. A method that is replaced already, by us or the program, stays."""
    key, stock = (id_of_original(module), name), getattr(type(module), name)
    looking_up = _looking_up(stock, name)
    if key in _replacements or getattr(getattr(module, name), "__func__", None) not in (stock, looking_up):
        return
    _replacements[key] = replacement = functools.partial(function)  # It lives only as long as `undo` holds it.
    vars(module)[name] = MethodType(looking_up, module)
    undo.callback(_replacements.pop, key, replacement)
    undo.callback(vars(module).pop, name, None)


@functools.cache
def _looking_up(stock: Callable, name: str) -> Callable:
    @functools.wraps(stock)
    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _replacements.get((id_of_original(module), name), stock)(module, *args, **kwargs)

    method.__name__ = name
    return method
