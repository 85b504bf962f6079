"""What `shard` works out before it changes anything: the device, and how the model stands to those sharded before."""

import gc

import torch
import torch.distributed as dist
from torch import nn

from .._base.errors import ZeroError
from .._comm import launch
from .._comm.communicator import Communicator
from .._optim.sharded_optimizer import ShardedOptimizer
from .._params.param import PARAMS
from ..config import ZeroConfig
from .services import Services, all_services
from .sharded_model import ShardedModel, sharded_model_of


def target_device(model: nn.Module, config: ZeroConfig) -> torch.device | None:
    """Where the model is to go. None if it is to stay."""
    devices = {param.device for param in model.parameters()}
    has_meta = torch.device("meta") in devices
    backends = dist.get_backend_config(config.process_group) if dist.is_initialized() else None
    if config.device is not None:
        device = torch.device(config.device)
    elif accelerators := [device for device in devices if device.type not in ("cpu", "meta")]:
        return accelerators[0] if has_meta else None
    elif backends is not None and "cpu" not in backends:
        device = torch.device("cuda")
    elif has_meta:
        may_use_gpu = backends is None or "nccl" in backends
        device = torch.device("cuda" if torch.cuda.is_available() and may_use_gpu else "cpu")
    else:
        return None
    if device == torch.device("cuda"):
        launch.choose_gpu()
    return torch.empty(0, device=device).device  # as tensors spell it: "cuda:0" for "cuda", "cpu" for "cpu:0"


def require_one_mesh(model: nn.Module, services: Services) -> None:
    """Models on the same ranks share one coordinator, and so one mesh."""
    params, group = set(model.parameters()), services.comm.groups.parent
    others = [other for other in all_services() if other is not services and other.comm.groups.parent is group]

    def has_rival() -> bool:
        return any(not params.issuperset(rival.module.parameters()) for other in others for rival in other.models)

    if has_rival():
        for other in others:
            other.unshard.release_all()
        gc.collect()  # One that the user has dropped does not count.
    if has_rival():
        raise ZeroError(
            "Another sharded model on these ranks has a different device_mesh. Give all models the same one, or call "
            "detach() on the other engine first."
        )


def predecessors(new: ShardedModel) -> list[ShardedModel]:
    """The engines that `new` replaces. One whose model has other parameters too stays, and keeps the shared ones."""
    module, config = new.params.module, new.params.config
    params, found = set(module.parameters()), []
    zparams = [zparam for param in module.parameters() if (zparam := PARAMS.get(id(param))) and not zparam.loose]
    for old_params in dict.fromkeys(zparam.model for zparam in zparams):
        old, old_config = sharded_model_of(old_params), old_params.config
        if params.issuperset(old_params.module.parameters()):
            if old.services is new.services:
                found.append(old)
            elif old_params.id:
                old.detach(None, plain_state=True)
        elif (old.services, old_config.stage, old_config.param_dtype) != (
            new.services,
            config.stage,
            config.param_dtype,
        ):
            name = next(zparam.name for zparam in zparams if zparam.model is old_params)
            raise ZeroError(
                f"{name} also belongs to another sharded model, which has another stage, param_dtype or process "
                "group. Use the same settings for both, or call detach() on the other engine first."
            )
    return found


def summary(config: ZeroConfig, comm: Communicator, optimizers: list[ShardedOptimizer]) -> str:
    """The line that rank 0 logs."""
    ranks = "1 rank" if comm.world == 1 else f"{comm.world} ranks"
    if comm.same_slice.replicas is not None:
        ranks += f" ({comm.same_slice.replicas.world} replicas)"
    if comm.slices is not None:
        ranks += f", in tensor-parallel groups of {comm.slices.world}"
    settings = [f"stage {config.stage} on {ranks}"]
    if config.param_dtype is not None:
        settings.append(f"{str(config.param_dtype).removeprefix('torch.')} weights")
    if config.offload_optimizer:
        settings.append("optimizer and weights offloaded" if config.offload_params else "optimizer offloaded")
    elif config.offload_params:
        settings.append("only frozen weights (offload_optimizer is off) offloaded")
    if config.offload_path:
        settings[-1] += f" to {config.offload_path}"
    if config.source:
        settings.append(f"settings from {config.source}")

    parts = [", ".join(settings), *(optimizer.describe() for optimizer in optimizers)]
    if unused := [name for name in ("optimizer", "scheduler", "scaler") if getattr(config.sections, name)]:
        parts.append(f"without Lightning or Accelerate, your loop makes its own {' and '.join(unused)}")
    return "; ".join(parts)
