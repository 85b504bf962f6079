"""ZeRO for plain PyTorch: `shard(model, optimizer, stage=2)`, then train as before."""

from ._base import torch_compile as _torch_compile
from ._base.errors import ZeroError
from ._checkpoint.export import export
from .config import ZeroConfig
from .engine import Engine, shard, sharded_init

__all__ = ["Engine", "ZeroConfig", "ZeroError", "export", "shard", "sharded_init"]

# `autocast` wraps the forward of the model's own layers, which the program may well want compiled.
_torch_compile.never_start_graphs(__name__, but="zero_core._model.autocast")
