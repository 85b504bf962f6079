"""ZeRO for plain PyTorch: `shard(model, optimizer, stage=2)`, then train as before."""

from ._base.errors import ZeroError
from .config import ZeroConfig
from .engine import Engine, shard

__all__ = ["Engine", "ZeroConfig", "ZeroError", "shard"]
