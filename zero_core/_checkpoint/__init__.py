"""Checkpoints: a sharded `torch.save` and `torch.load` (`_write`, `_read`), and what goes into them (`_contents`)."""
