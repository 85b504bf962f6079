"""Makes `import deepspeed` give this package, whether or not DeepSpeed is installed."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from zero_core import ZeroError

from ._modules import DEEPSPEED_VERSION, PACKAGE


class _Distribution(importlib.metadata.Distribution):
    """Libraries ask `importlib.metadata` whether DeepSpeed is there, and in which version."""

    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {DEEPSPEED_VERSION}\n"
        return {"METADATA": metadata, "top_level.txt": "deepspeed\n"}.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parents[1] / path


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] == "deepspeed":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Python returns whatever is in `sys.modules` afterwards, so both names give one object."""
        sys.modules[module.__name__] = importlib.import_module(module.__name__.replace("deepspeed", PACKAGE, 1))

    def find_distributions(self, context: Any) -> Iterator[_Distribution]:
        if context.name is None or context.name.lower() == "deepspeed":
            yield _Distribution()


def install() -> None:
    """From now on `import deepspeed` gives plain-zero's, in this process. Call it before anything imports DeepSpeed."""
    if any(isinstance(finder, _Alias) for finder in sys.meta_path):
        return
    if "deepspeed" in sys.modules:
        raise ZeroError(
            "DeepSpeed has been imported already, perhaps by a library. Move deepspeed_zero.install() above the "
            "script's other imports, or start the script with deepspeed-zero."
        )
    sys.meta_path.insert(0, _Alias())
