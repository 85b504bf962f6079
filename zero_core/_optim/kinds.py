"""How much of the model an optimizer must see to give its usual result."""

from enum import StrEnum

import torch
from torch.optim import Optimizer

from .._base.errors import ZeroError
from .._params.split import pieces_of


class Sharding(StrEnum):
    ELEMENTWISE = "elementwise"  # each rank updates its local shards
    TENSORWISE = "tensorwise"  # each tensor is updated whole, by one rank
    REPLICATED = "replicated"  # every rank updates everything


_ELEMENTWISE = "SGD Adam AdamW Adamax NAdam RAdam RMSprop Rprop Adagrad Adadelta ASGD".split()
_DEEPSPEED_ELEMENTWISE = "FusedAdam DeepSpeedCPUAdam FusedLion DeepSpeedCPULion DeepSpeedCPUAdagrad".split()
_KNOWN = {  # by package and exact class: a subclass may do anything
    **{("torch", name): Sharding.ELEMENTWISE for name in _ELEMENTWISE},
    ("lion_pytorch", "Lion"): Sharding.ELEMENTWISE,
    **{("zero_core", name): Sharding.ELEMENTWISE for name in _DEEPSPEED_ELEMENTWISE},
    ("zero_core", "FusedLamb"): Sharding.TENSORWISE,
    ("zero_core", "MuonWithAuxAdam"): Sharding.TENSORWISE,
    ("torch", "Muon"): Sharding.TENSORWISE,
    ("torch", "Adafactor"): Sharding.TENSORWISE,
    ("transformers", "Adafactor"): Sharding.TENSORWISE,
    ("torch_optimizer", "Lamb"): Sharding.TENSORWISE,
}


def sharding_of(optimizer: Optimizer, world: int) -> Sharding | None:
    """None for a class that is neither known nor declared."""
    cls = type(optimizer)
    if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise TypeError(f"Expected an optimizer, got {cls.__name__}. Settings are keywords, as in stage=2.")
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise ZeroError("SparseAdam needs sparse gradients, which plain-zero cannot shard. Use Adam and sparse=False.")
    if isinstance(optimizer, torch.optim.LBFGS) and world > 1:
        raise ZeroError(
            "LBFGS cannot run on several ranks: it steers by the closure's loss, and each rank sees only its own. "
            "Run it in one process, or use another optimizer."
        )
    if (declared := getattr(optimizer, "zero_sharding", None)) is not None:
        if declared not in list(Sharding):
            raise ValueError(f"{cls.__name__}.zero_sharding must be one of {', '.join(Sharding)}, not {declared!r}.")
        return Sharding(declared)
    package = cls.__module__.partition(".")[0]
    return Sharding.TENSORWISE if package == "bitsandbytes" else _KNOWN.get((package, cls.__name__))


def refusal_of_split_tensors(optimizer: Optimizer, world: int) -> str | None:
    """Only an element-wise optimizer gives its usual result on the slices of tensor parallelism."""
    if (sharding := sharding_of(optimizer, world)) is Sharding.ELEMENTWISE:
        return None
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        if pieces_of(param) > 1 and param.requires_grad:
            kind = "works on whole tensors" if sharding else "is not known to treat each element on its own"
            return (
                f"{type(optimizer).__name__} {kind}, but tensor parallelism has split one of its parameters (shape "
                f"{list(param.shape)}). Give the split ones to an element-wise optimizer such as AdamW, or if this is "
                'one, set optimizer.zero_sharding = "elementwise".'
            )
    return None


def refuse_split_tensors(optimizer: Optimizer, world: int) -> None:
    if refusal := refusal_of_split_tensors(optimizer, world):
        raise ZeroError(refusal)
