"""The values that scripts compare the engine's answers with, or pass to it."""

from enum import IntEnum, StrEnum, auto

__all__ = [
    "ADAGRAD_OPTIMIZER", "ADAMW_OPTIMIZER", "ADAM_OPTIMIZER", "LAMB_OPTIMIZER", "LION_OPTIMIZER", "MUON_OPTIMIZER",
    "ROUTE_ENCODE", "ROUTE_EVAL", "ROUTE_PREDICT", "ROUTE_TRAIN", "TORCH_DISTRIBUTED_DEFAULT_PORT",
    "OffloadDeviceEnum", "OffloadStateTypeEnum", "ZeroStageEnum",
]  # fmt: skip

ADAGRAD_OPTIMIZER, ADAM_OPTIMIZER, ADAMW_OPTIMIZER = "adagrad", "adam", "adamw"
LAMB_OPTIMIZER, LION_OPTIMIZER, MUON_OPTIMIZER = "lamb", "lion", "muon"
ROUTE_TRAIN, ROUTE_EVAL, ROUTE_PREDICT, ROUTE_ENCODE = "train", "eval", "predict", "encode"
TORCH_DISTRIBUTED_DEFAULT_PORT = 29500


class ZeroStageEnum(IntEnum):
    disabled = 0
    optimizer_states = 1
    gradients = 2
    weights = max_stage = 3


class OffloadDeviceEnum(StrEnum):
    none = auto()
    cpu = auto()
    nvme = auto()


class OffloadStateTypeEnum(StrEnum):
    optim_states = auto()
    hp_params = auto()
    lp_params = auto()
    lp_grads = auto()
    contiguous_grad_buffer = auto()
