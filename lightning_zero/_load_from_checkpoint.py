"""Lets `load_from_checkpoint` read the folders that the strategy saves.

That classmethod never asks a strategy or a plugin, so this wraps the two functions of Lightning's `core.saving` that
it calls: the one that reads the file, and the one that builds the object. Files pass through both untouched.
"""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from zero_core import adapter

from ._common import is_sharded

_BASE = "plain-zero base"  # This key carries an adapter-only checkpoint's fingerprints from one function to the other.


def install(package: str) -> None:
    saving: Any = importlib.import_module(f"{package}.core.saving")
    saving.pl_load = _reading_folders(saving.pl_load)
    saving._load_state = _keeping_the_base(saving._load_state)


def _reading_folders(stock: Callable) -> Callable:
    @functools.wraps(stock)
    def load(path: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
        if isinstance(path, str | os.PathLike):
            adapter.wait_for_saves()
            if is_sharded(os.fspath(path)):
                checkpoint, base = adapter.read_alone(path, map_location, trusted=weights_only is False)
                if base:
                    checkpoint = checkpoint | {_BASE: (path, base)}
                return checkpoint
        return stock(path, map_location=map_location, weights_only=weights_only)

    return load


def _keeping_the_base(stock: Callable) -> Callable:
    @functools.wraps(stock)
    def build(cls: Any, checkpoint: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        path, base = checkpoint.pop(_BASE, (None, None))
        if base is None or not hasattr(cls, "training_step"):  # A data module has no weights.
            return stock(cls, checkpoint, *args, **kwargs)
        load_state_dict = cls.load_state_dict

        # The module has the frozen weights from its constructor, and Lightning offers no hook between the two calls.
        def load_with_base(module: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
            if state is checkpoint["state_dict"]:
                state = adapter.with_base(path, module, state, base)
            return load_state_dict(module, state, *args, **kwargs)

        with _overriding(cls, "load_state_dict", load_with_base):
            return stock(cls, checkpoint, *args, **kwargs)

    return build


@contextlib.contextmanager
def _overriding(cls: type, name: str, method: Callable) -> Iterator[None]:
    """Changes the class itself for a while. A subclass would not do: the user must get an object of their own class."""
    own = vars(cls).get(name)
    setattr(cls, name, method)
    try:
        yield
    finally:
        if own is None:
            delattr(cls, name)
        else:
            setattr(cls, name, own)
