"""Optimizers: their kinds, their state, the update and its offload."""
