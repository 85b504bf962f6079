"""Reads the checkpoints that DeepSpeed wrote, without DeepSpeed.

`folder` finds and verifies the files, `partitions` says where each tensor's elements lie in them, and `files` presents
it all as one of our own checkpoints. `optimizers` fits the saved optimizer to a live one.
"""
