"""Runs an unchanged script with the sharded classes in place of Accelerate's Accelerator and transformers' Trainer."""

import os
import runpy
import sys
from typing import Any

import accelerate

from zero_core import adapter

from ._accelerator import Accelerator
from ._loading import follow_training_arguments
from ._plugin import launch
from ._trainer_parts import ShardedTrainer, accept_deepspeed_files


def _replace_trainer(module: Any) -> None:
    stock = module.Trainer
    module.Trainer = type("Trainer", (ShardedTrainer, stock), {"__module__": module.__name__, "__doc__": stock.__doc__})


def _change_arguments(module: Any) -> None:
    accept_deepspeed_files(module.TrainingArguments)
    follow_training_arguments(module.TrainingArguments)


def _connect_cpu_ranks() -> None:
    """A bare PartialState() ignores ACCELERATE_USE_CPU, and would leave each rank on its own."""
    stock = accelerate.PartialState.__init__

    def init(self: Any, cpu: bool = False, **options: Any) -> None:
        stock(self, True, **options)

    accelerate.PartialState.__init__ = init


def main() -> None:
    accelerate.Accelerator = accelerate.accelerator.Accelerator = Accelerator
    adapter.after_import("transformers.trainer", _replace_trainer)
    adapter.after_import("transformers.training_args", _change_arguments)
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
