"""What a rank will hold, worked out from shapes alone."""

import math
from collections import Counter
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from .._params.split import even_numel
from .._stage3.units import find_units, resident_limit
from .._storage.layout import BATCH
from .._storage.streams import PIPELINES
from ..config import ZeroConfig

# How many tensors of a parameter's size an optimizer keeps, and the options that add one.
_MOMENTS = {
    "Adam": 2, "AdamW": 2, "Adamax": 2, "NAdam": 2, "RAdam": 2, "Adadelta": 2, "Rprop": 2,
    "Adagrad": 1, "RMSprop": 1, "ASGD": 1, "Lion": 1,
    "FusedAdam": 2, "DeepSpeedCPUAdam": 2, "FusedLamb": 2, "MuonWithAuxAdam": 2,
    "FusedLion": 1, "DeepSpeedCPULion": 1, "DeepSpeedCPUAdagrad": 1,
}  # fmt: skip
_ONE_MORE = ("momentum", "amsgrad", "centered")


def offloaded(trainable: list[Tensor], config: ZeroConfig) -> set[Tensor]:
    """Those whose optimizer state goes to CPU memory. The first stay, since their gradients are the last to come."""
    if not config.offload_optimizer:
        return set()
    fraction = 1 if config.offload_fraction == "auto" else config.offload_fraction  # It starts with all.
    room, chosen = (1 - fraction) * sum(param.numel() for param in trainable), set()
    for param in trainable:
        if param.numel() <= room and fraction < 1:
            room -= param.numel()
        else:
            chosen.add(param)
    return chosen


def model_state(
    model: nn.Module, config: ZeroConfig, world: int, moments: int = 2, accumulates: bool = False
) -> Counter[tuple[str, str]]:
    """Bytes after a backward, by place ("device" or "cpu") and by the kinds of `Engine.memory()`."""
    sizes: Counter[tuple[str, str]] = Counter()
    params = list(model.parameters())
    in_cpu_memory = offloaded([param for param in params if param.requires_grad], config)
    small = resident_limit(params, config.resident_fraction)
    for param in params:
        trains, is_offloaded = param.requires_grad, param in in_cpu_memory
        is_released = config.stage == 3 and param.numel() > small
        is_streamed = is_released and config.offload_params and (is_offloaded or not trains)
        is_castable = param.is_floating_point() and param.itemsize > 1
        weight_size = (config.param_dtype or param.dtype).itemsize if is_castable else param.itemsize
        master_size = max(param.itemsize, 4) if config.master_weights else weight_size
        share = math.ceil(even_numel(param) / world)

        shard_is_master = trains and is_released and not is_offloaded and master_size != weight_size
        if not shard_is_master:
            sizes["cpu" if is_streamed else "device", "weights"] += weight_size * (
                share if is_released else even_numel(param)
            )
        if not trains:
            if param.itemsize > weight_size:  # The original values are kept, to be saved.
                sizes["cpu", "masters"] += param.itemsize * share
            continue
        place = "cpu" if is_offloaded else "device"
        if master_size != weight_size or (is_offloaded and not is_streamed):
            sizes[place, "masters"] += master_size * share
        sizes[place, "gradients"] += (max(weight_size, 4) if accumulates else weight_size) * share
        sizes[place, "optimizer"] += moments * master_size * share
    sizes["device", "buffers"] = sum(buffer.nbytes for buffer in model.buffers())
    return +sizes


def working_memory(model: nn.Module, config: ZeroConfig, world: int) -> int:
    """A rough bound on the device's bytes that are in flight: gathered units, whole gradients, offloaded batches."""

    def size(params: Iterable[Tensor]) -> int:
        return sum(even_numel(param) * (config.param_dtype or param.dtype).itemsize for param in params)

    trained = [size([param]) for param in model.parameters() if param.requires_grad] or [0]
    units = [list(module.parameters(recurse=whole)) for module, whole in find_units(model, config)]
    if config.stage < 3:
        gathered, bucket = 0, max(*trained, min(int(config.bucket_mb * 2**20), sum(trained)))
    else:
        gathered = sum(sorted(map(size, units))[-3:])
        if config.offload_params:  # The device keeps a second copy of its shards, to notice writes.
            gathered += gathered // world
        bucket = max(size(param for param in unit if param.requires_grad) for unit in units)
    batches = min(16 * BATCH * PIPELINES, 8 * sum(trained) // world) if config.offload_optimizer else 0
    return max(gathered + (2 if world == 1 else 3) * bucket, batches)


def tensors_kept(optimizer: Optimizer) -> int:
    """In fp32, for each parameter. An optimizer's own code also needs the gradient in fp32."""
    name = type(optimizer).__name__
    options = [option for option in _ONE_MORE if any(group.get(option) for group in optimizer.param_groups)]
    is_fused = name in ("Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam") and not options
    return _MOMENTS.get(name, 0) + len(options) + (0 if is_fused else 1)
