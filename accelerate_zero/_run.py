"""Runs an unchanged script with the sharded classes in place of Accelerate's Accelerator and transformers' Trainer."""

import importlib.abc
import os
import runpy
import sys
from types import ModuleType
from typing import Any

import accelerate

from ._accelerator import Accelerator
from ._plugin import launch
from ._trainer_parts import ShardedTrainer, accept_deepspeed_files


def _replace_trainer(module: Any) -> None:
    stock = module.Trainer
    module.Trainer = type("Trainer", (ShardedTrainer, stock), {"__module__": module.__name__, "__doc__": stock.__doc__})


_PATCHES = {
    "transformers.trainer": _replace_trainer,
    "transformers.training_args": lambda module: accept_deepspeed_files(module.TrainingArguments),
}


class _PatchOnImport(importlib.abc.MetaPathFinder):
    """The script may set environment variables before it imports transformers, or never import it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _PATCHES:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # deepspeed_zero's has changes to make too.
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _PATCHES[name](module)

            spec.loader.exec_module = execute_and_patch
        return spec


def _connect_cpu_ranks() -> None:
    """A bare PartialState() ignores ACCELERATE_USE_CPU, and would leave each rank on its own."""
    stock = accelerate.PartialState.__init__

    def init(self: Any, cpu: bool = False, **options: Any) -> None:
        stock(self, True, **options)

    accelerate.PartialState.__init__ = init


def main() -> None:
    accelerate.Accelerator = accelerate.accelerator.Accelerator = Accelerator
    sys.meta_path.insert(0, _PatchOnImport())
    if launch()["cpu"]:
        _connect_cpu_ranks()
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        del sys.argv[0]
        sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
