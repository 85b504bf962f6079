"""Accelerate's `ParallelismConfig`, and the models that transformers splits by their `tp_plan`."""

import functools
import os
from typing import Any

from accelerate import ParallelismConfig
from torch import nn
from torch.distributed.tensor import DTensor

from zero_core import ZeroConfig, ZeroError, adapter

from ._plugin import launch


def take(given: dict[str, Any], shared_state: dict[str, Any]) -> ParallelismConfig | None:
    """Keeps it from the stock constructor, which would demand FSDP and a GPU. As there, an earlier one lasts."""
    earlier = shared_state.get("parallelism_config")
    if earlier is not None:
        shared_state["parallelism_config"] = None
    parallelism = given.pop("parallelism_config", None)
    if parallelism is None and (sizes := launch().get("parallelism")):
        parallelism = earlier or ParallelismConfig(**sizes["sizes"])
        if parallelism.cp_handler is not None and sizes["cp_comm_strategy"]:
            parallelism.cp_handler.cp_comm_strategy = sizes["cp_comm_strategy"]
    if os.environ.pop("ACCELERATE_USE_PARALLELISM_CONFIG", "").lower() == "true":
        parallelism = parallelism or ParallelismConfig()
    return parallelism or earlier


def apply(parallelism: ParallelismConfig, state: Any, config: ZeroConfig) -> ZeroConfig:
    """Gives Accelerate's state the mesh, by which its data loaders go. Returns the settings with that mesh."""
    if parallelism.sp_size > 1:
        raise ValueError("plain-zero does not compose with DeepSpeed's sequence parallelism (sp_size). Use cp_size.")
    if parallelism.total_size == 1:
        return config
    if parallelism.total_size != state.num_processes:
        raise ValueError(
            f"The ParallelismConfig's sizes multiply to {parallelism.total_size}, but there are {state.num_processes} "
            "processes. Set dp_shard_size to the processes that are left over."
        )
    if config.device_mesh is not None:
        raise ValueError("Both parallelism_config and the ZeRO settings' device_mesh lay out the ranks. Keep one.")
    state.parallelism_config = parallelism
    state.device_mesh = mesh = parallelism.get_device_mesh(state.device.type)
    if parallelism.tp_enabled or parallelism.cp_enabled:
        return config.replace(device_mesh=mesh)
    return config.replace(device_mesh=(parallelism.dp_replicate_size, parallelism.dp_shard_size))


def has_dtensors(model: nn.Module) -> bool:
    return any(isinstance(param, DTensor) for param in model.parameters())


def refuse_hidden_slices(model: nn.Module) -> None:
    if (getattr(model, "tp_size", None) or 1) > 1 and not has_dtensors(model):
        raise ZeroError(
            "This version of transformers keeps the slices of a tp_plan in plain tensors, so plain-zero cannot tell "
            "them from whole weights. Upgrade transformers, or split the model with torch's parallelize_module."
        )


def leave_data_parallelism_to_us(module: Any) -> None:
    """Beside tensor parallelism, `from_pretrained` puts FSDP2 on the data-parallel ranks, and has no way not to."""
    stock = getattr(module, "apply_fully_sharded_data_parallelism", None)
    if stock is None:
        return

    @functools.wraps(stock)
    def apply_unless_split(model: Any, *args: Any, **kwargs: Any) -> Any:
        settings = model.config.distributed_config
        if settings.tp_size == 1 or getattr(settings, "ep_size", 1) > 1:
            return stock(model, *args, **kwargs)
        adapter.require_sharding_before_training(
            model,
            "This model was loaded with tp_size and fsdp_size while accelerate_zero was imported, so its gradients are "
            "left for plain-zero to average. Pass it to accelerate_zero's Accelerator or Trainer, or to shard().",
        )
        return model

    module.apply_fully_sharded_data_parallelism = apply_unless_split
