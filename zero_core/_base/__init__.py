"""Errors, logging, and every private torch API that the core uses. tests/base checks each of those."""

from . import torch_check

torch_check.check()
