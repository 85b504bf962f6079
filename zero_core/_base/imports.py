"""Checks what a library has, and changes it once the program imports it.

A script may set environment variables before that import, or never make it.
"""

import importlib.abc
import operator
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

OLDEST = {"torch": "2.11", "accelerate": "1.15", "transformers": "5.17", "lightning": "2.6"}  # as in pyproject.toml


def require(owner: Any, names: Iterable[str], package: str) -> None:
    """Raises unless `owner`, which is from `package`, has each of these attributes. They may have dots."""
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            raise _unsupported(package, f"{getattr(owner, '__name__', type(owner).__name__)}.{name}") from None


def _unsupported(package: str, lacking: str) -> ImportError:
    library = package.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "as installed")
    oldest = OLDEST.get("lightning" if "lightning" in library else library)
    advice = f"Install {library} {oldest} or one of its next releases" if oldest else f"Install another {library}"
    return ImportError(
        f"plain-zero needs {lacking}, which {library} {version} does not have. {advice}, or a newer plain-zero."
    )


def _apply(change: Callable[[Any], None], module: ModuleType) -> None:
    try:
        change(module)
    except AttributeError as error:
        raise _unsupported(module.__name__, f"`{error.name}` in {module.__name__}") from error


def after_import(name: str, change: Callable[[Any], None]) -> None:
    """Calls `change` with the module: now, if it has been imported."""
    if sys.modules.get(name) is not None:
        _apply(change, sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, change))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, change: Callable[[Any], None]) -> None:
        self._name = name
        self._change = change

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # They may have changes to make too.
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                _apply(self._change, module)

            spec.loader.exec_module = execute_and_change
        return spec
