"""DeepSpeed's logger and its helpers, through which many scripts print their own messages."""

import functools
import logging
import resource
import sys
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from ._accelerator import get_accelerator

__all__ = ["log_dist", "log_dist_once", "logger", "print_dist", "see_memory_usage", "set_log_level_from_string"]

logger: Any = logging.getLogger("DeepSpeed")
logger.warning_once = functools.cache(logger.warning)
if not logger.handlers:
    logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.handlers[0].setFormatter(logging.Formatter("[%(asctime)s] [%(levelname)s] %(message)s"))
    logger.setLevel(logging.WARNING)
    logger.propagate = False


def _for_this_rank(message: Any, ranks: Sequence[int] | None) -> str | None:
    """Rank -1 stands for all."""
    if not dist.is_initialized():
        return str(message)
    rank = dist.get_rank()
    return f"[Rank {rank}] {message}" if {rank, -1}.intersection(ranks or ()) else None


def log_dist(message: Any, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    if text := _for_this_rank(message, ranks):
        logger.log(level, text)


def log_dist_once(message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    _log_dist_once(message, tuple(ranks or ()), level)


_log_dist_once = functools.cache(log_dist)


def print_dist(message: Any, ranks: Sequence[int] | None = None) -> None:
    if text := _for_this_rank(message, ranks):
        print(text)


def set_log_level_from_string(log_level_str: str, custom_logger: logging.Logger | None = None) -> None:
    (custom_logger or logger).setLevel(log_level_str.upper())


def see_memory_usage(message: str, force: bool = False) -> None:
    if force:
        device = get_accelerator()
        now, peak = device.memory_allocated() / 2**30, device.max_memory_allocated() / 2**30
        on_cpu = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print_dist(f"{message}: GPU {now:.2f} GiB, at most {peak:.2f}; CPU at most {on_cpu:.2f} GiB", ranks=[0])
        device.reset_peak_memory_stats()
