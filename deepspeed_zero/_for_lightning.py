"""Leads Lightning's `DeepSpeedStrategy`, and so the names such as "deepspeed_stage_2", to `lightning_zero`."""

import functools
import os
import sys
from typing import Any

import torch

from zero_core import adapter


def steer_strategy(module: Any) -> None:
    """The class is rebuilt when it is first used, so that other scripts never import `lightning_zero`."""
    strategy_class, package = module.DeepSpeedStrategy, module.__name__.removesuffix(".strategies.deepspeed")
    stock = strategy_class.__init__

    @functools.wraps(stock)
    def init(strategy: Any, *args: Any, **kwargs: Any) -> None:
        from ._lightning_strategies import rebuild

        rebuild(strategy_class, package)
        stock(strategy, *args, **kwargs)
        strategy._adapter_only = strategy.exclude_frozen_parameters

    strategy_class.__init__ = init
    # Lightning may have looked for DeepSpeed before `install()`, and it keeps the answer.
    for requirement in (module._DEEPSPEED_AVAILABLE, module._DEEPSPEED_GREATER_EQUAL_0_16):
        vars(requirement).pop("available", None)


def steer_conversion(module: Any) -> None:
    """Scripts turn the checkpoint's folder into one file after `fit`."""
    stock = module.convert_zero_checkpoint_to_fp32_state_dict

    @functools.wraps(stock)
    def convert(checkpoint_dir: Any, output_file: Any, tag: str | None = None) -> dict[str, Any]:
        adapter.wait_for_saves()
        if not adapter.is_checkpoint(checkpoint_dir):
            return stock(checkpoint_dir, output_file, tag)
        # Lightning's own function unpickles any class too, and hyperparameters often hold some.
        checkpoint, _ = adapter.read_alone(checkpoint_dir, "cpu", trusted=True)
        checkpoint.pop("optimizer_states", None)
        partial = f"{output_file}.{os.getpid()}.partial"  # Often every rank calls this.
        torch.save(checkpoint, partial)
        os.replace(partial, output_file)
        return checkpoint

    for holder in (module, sys.modules["__main__"]):  # The script may have imported it before `install()`.
        vars(holder).update({name: convert for name, value in vars(holder).items() if value is stock})
