"""From autograd to `.grad`: accumulating, reducing, measuring and clipping gradients."""

from . import shard_ops, sharded_tensor

sharded_tensor.SHORTCUTS.append(shard_ops.shortcut_for)
