"""Ranks that differ in their model or settings are told so, before their collectives could stop matching."""

import dataclasses

from torch import nn

from .._base.errors import ZeroError
from .._comm.communicator import Communicator
from .._comm.diagnosis import describe
from ..config import ZeroConfig

_MAY_DIFFER = ("process_group", "device_mesh", "device", "timeout", "source", "offload_path", "offload_host_gb")


def require_same(what: str, lines: list[str], comm: Communicator) -> None:
    reports = comm.exchange(lines)
    for index in range(max(map(len, reports))):
        found = [report[index] if index < len(report) else "nothing" for report in reports]
        if len(set(found)) > 1:
            raise ZeroError(
                f"The ranks have different {what}. The first difference is: {describe(found)}. "
                "Build and change the model, its settings and its optimizers alike on every rank."
            )


def require_same_model(module: nn.Module, config: ZeroConfig, comm: Communicator) -> bool:
    """Returns whether rank 0's model has tensors without values."""
    names = [field.name for field in dataclasses.fields(config) if field.name not in _MAY_DIFFER]
    settings = [f"{name}={getattr(config, name)!r}" for name in names]
    settings.append(f"a device_mesh of {comm.shards.world} shards")
    settings.append("an offload_path" if config.offload_path else "no offload_path")
    require_same("settings", settings, comm)
    tensors = [*module.named_parameters(), *module.named_buffers()]
    require_same("models", [f"{name} {list(tensor.shape)} {tensor.dtype}" for name, tensor in tensors], comm)
    on_meta = comm.exchange([name for name, tensor in tensors if tensor.is_meta])
    if on_meta[0] and any(theirs != on_meta[0] for theirs in on_meta):
        raise ZeroError(
            "Rank 0's model is on the meta device, but not every other rank's is. Ranks start from rank 0's "
            "values: load the weights there, or build the model on the meta device everywhere."
        )
    return bool(on_meta[0])
