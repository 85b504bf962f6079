"""The class of every hook that plain-zero puts on a module. Pickled models name it, so it stays in this module."""

from collections.abc import Callable
from typing import Any


class Hook:
    """Calls `function(*bound, *args)`. Its copies and pickles do nothing, so a copy of a sharded model is plain."""

    def __init__(self, function: Callable | None = None, *bound: Any) -> None:
        self.function = function
        self.bound = bound

    def __call__(self, *args: Any) -> Any:
        return None if self.function is None else self.function(*self.bound, *args)

    def __reduce__(self) -> tuple:
        return Hook, (), {"_from_public_api": True}
