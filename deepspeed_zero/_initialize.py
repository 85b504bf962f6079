"""The entry points at the top of DeepSpeed's package."""

import argparse
import math
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from zero_core import ZeroError

from ._comm import DEFAULT_PORT, init_distributed
from ._engine import DeepSpeedEngine

__all__ = ["add_config_arguments", "init_distributed", "initialize"]


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable | None = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = DEFAULT_PORT,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable | None = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple[DeepSpeedEngine, Any, Any, Any]:
    """Shards the model. Returns the engine, its optimizer, its data loader and its scheduler. Every rank calls it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"initialize() needs model=, a torch module, and got {type(model).__name__}.")
    if mesh_param and math.prod(mesh_param[1:]) > 1:
        raise ZeroError("mesh_param asks for DeepSpeed's sequence parallelism, which plain-zero lacks. Leave it out.")
    config = _the_config(args, config_params if config is None else config)
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    if isinstance(model, DeepSpeedEngine):  # as in `model, *_ = initialize(model=model)`, run a second time
        model = model.module
    engine = DeepSpeedEngine(
        args, model, optimizer, model_parameters, training_data, lr_scheduler, mpu, collate_fn=collate_fn, config=config
    )
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def _the_config(args: Any, given: Any) -> Any:
    from_flag = getattr(args, "deepspeed_config", None) or getattr(args, "deepscale_config", None)
    if from_flag is None and given is None:
        raise ValueError("initialize() has no config. Pass config=, or start the script with --deepspeed_config FILE.")
    if from_flag is not None and given is not None and from_flag != given:
        raise ValueError("Both --deepspeed_config and initialize(config=...) give a config. Keep one.")
    return from_flag if given is None else given


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="For the script's own use.")
    group.add_argument("--deepspeed_config", help="The JSON file of settings.")
    group.add_argument("--deepscale", action="store_true", help="The former name of --deepspeed.")
    group.add_argument("--deepscale_config", help="The former name of --deepspeed_config.")
    return parser
