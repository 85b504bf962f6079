"""`deepspeed.checkpointing`, over torch's. Its settings only move activations about, so they are ignored."""

import functools
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

__all__ = [
    "checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "partition_activations_in_checkpoint",
    "reset", "set_num_layers",
]  # fmt: skip

_configured = False


def checkpoint(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """As in DeepSpeed, a list of results comes back as a tuple, and a single one bare."""
    result = torch.utils.checkpoint.checkpoint(functools.partial(function, **kwargs), *args, use_reentrant=False)
    if isinstance(result, list | tuple):
        return result[0] if len(result) == 1 else tuple(result)
    return result


non_reentrant_checkpoint = checkpoint


def configure(mpu_: Any = None, *args: Any, **kwargs: Any) -> None:
    global _configured
    _configured = True


def is_configured() -> bool:
    return _configured


def reset(*args: Any) -> None:
    """There are no buffers of activations to size or to empty."""


partition_activations_in_checkpoint = set_num_layers = reset
