"""ZeRO for Accelerate and for the Trainer of transformers."""

from typing import Any

from zero_core import adapter

from . import _api_check  # noqa: F401  # It comes first, to name what the other imports would stumble over.
from ._accelerator import Accelerator
from ._plugin import ZeroPlugin, use_cpu_ranks_without_a_gpu

__all__ = ["Accelerator", "ZeroPlugin"]  # and, with transformers installed, Trainer and ZeroMixin

adapter.take_rank_from_slurm()  # Accelerate knows only the variables of torchrun and MPI.
use_cpu_ranks_without_a_gpu()


def __getattr__(name: str) -> Any:
    if name in ("Trainer", "ZeroMixin"):
        from . import _trainer

        return getattr(_trainer, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
