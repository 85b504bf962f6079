"""ZeRO for plain PyTorch: `shard(model, optimizer, stage=2)`, then train as before."""

from ._base.errors import ZeroError
from ._checkpoint.export import export
from .config import ZeroConfig
from .engine import Engine, shard, sharded_init

__all__ = ["Engine", "ZeroConfig", "ZeroError", "export", "shard", "sharded_init"]
