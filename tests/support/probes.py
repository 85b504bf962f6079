"""Ways to watch what the engine does and says."""

import warnings

import torch

import zero_core
from tests.support.ranks import DEVICE
from zero_core._runtime import runtime_for


def rounds():
    return runtime_for(zero_core.ZeroConfig(), torch.device(DEVICE)).coordinator.rounds


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(warning.message) for warning in caught if "plain-zero" in str(warning.message)]
