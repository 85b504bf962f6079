"""Makes `import deepspeed` give this package, whether or not DeepSpeed is installed, and steers the frameworks.

`_site/sitecustomize.py` runs this file on its own as Python starts. So it imports only the standard library up here:
a script may set environment variables before it imports torch.
"""

import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGE, _VERSION = "deepspeed_zero", "0.20.3"  # as in `_modules`

# The frameworks' modules that lead to DeepSpeed, each with the function of ours that changes it once it is imported.
_STEERED = {
    "accelerate.utils": "_for_accelerate.steer_utils",
    "accelerate.state": "_for_accelerate.steer_state",
    "accelerate.accelerator": "_for_accelerate.steer_accelerator",
    "accelerate_zero._deepspeed_plugins": "_for_accelerate.allow_plugins",
    "transformers.integrations.deepspeed": "_for_transformers.steer_config",
    "transformers.training_args": "_for_transformers.steer_arguments",
    "transformers.trainer": "_for_transformers.steer_trainer",
    "lightning.fabric.strategies.deepspeed": "_for_lightning.steer_strategy",
    "lightning.pytorch.strategies.deepspeed": "_for_lightning.steer_strategy",
    "lightning_fabric.strategies.deepspeed": "_for_lightning.steer_strategy",
    "pytorch_lightning.strategies.deepspeed": "_for_lightning.steer_strategy",
    "lightning.pytorch.utilities.deepspeed": "_for_lightning.steer_conversion",
    "pytorch_lightning.utilities.deepspeed": "_for_lightning.steer_conversion",
}


class _Distribution(importlib.metadata.Distribution):
    """Libraries ask `importlib.metadata` whether DeepSpeed is there, and in which version."""

    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {_VERSION}\n"
        return {"METADATA": metadata, "top_level.txt": "deepspeed\n"}.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parents[1] / path


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    gives_deepspeed_zero = True  # `isinstance` would miss the class that was made at Python's start.

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] == "deepspeed":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Python returns whatever is in `sys.modules` afterwards, so both names give one object."""
        sys.modules[module.__name__] = importlib.import_module(module.__name__.replace("deepspeed", _PACKAGE, 1))

    def find_distributions(self, context: Any) -> Iterator[_Distribution]:
        if context.name is None or context.name.lower() == "deepspeed":
            yield _Distribution()


class _SteerOnImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _STEERED:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_steer(module: ModuleType) -> None:
                execute(module)
                _steer(name, module)

            spec.loader.exec_module = execute_and_steer
        return spec


def _steer(name: str, module: ModuleType) -> None:
    file, function = _STEERED[name].split(".")
    getattr(importlib.import_module(f"{_PACKAGE}.{file}"), function)(module)


def install() -> None:
    """From now on, in this process, `import deepspeed` and the frameworks' DeepSpeed options lead to plain-zero.

    Call it before anything imports DeepSpeed. The frameworks may be imported before or after.
    """
    if any(hasattr(finder, "gives_deepspeed_zero") for finder in sys.meta_path):
        return
    if sys.modules.get("deepspeed") is not None:
        from zero_core import ZeroError

        raise ZeroError(
            "DeepSpeed has been imported already, perhaps by a library. Move deepspeed_zero.install() above the "
            "script's other imports, or start the script with deepspeed-zero."
        )
    sys.modules.pop("deepspeed", None)  # None is how a program hides a package.
    imported = [name for name in _STEERED if sys.modules.get(name) is not None]
    sys.meta_path[:0] = [_Alias(), _SteerOnImport()]
    for name in imported:
        _steer(name, sys.modules[name])


def install_in_children() -> None:
    """Each Python process that this one starts from now on, directly or not, begins with `install()`."""
    folder = str(Path(__file__).with_name("_site"))
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", folder)]
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *others])
