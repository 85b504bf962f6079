"""Checkpoints: a sharded `torch.save` and `torch.load`.

`snapshot` collects what `weights` and `optimizers` give it, and `save` has the ranks `write` that into a `folder`.
`load` goes the other way, through `read`. `format` describes the files. `locate` decides whether a folder
is ours or `from_deepspeed`.
"""
