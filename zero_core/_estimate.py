"""What a rank will hold, worked out from shapes alone."""

from collections import Counter
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from . import _host
from ._errors import ZeroError
from ._offload import LANE_BYTES
from ._units import find_units, resident_limit
from .config import ZeroConfig

_MOMENTS = {"Adamax": 2, "NAdam": 2, "RAdam": 2, "Adadelta": 2, "Adagrad": 1, "RMSprop": 1}


def offloaded(trainable: list[Tensor], config: ZeroConfig) -> set[Tensor]:
    """Those whose optimizer state goes to host memory. The first stay, since their gradients are the last to come."""
    if not config.offload_optimizer:
        return set()
    room, chosen = (1 - config.offload_fraction) * sum(param.numel() for param in trainable), set()
    for param in trainable:
        if param.numel() <= room and config.offload_fraction < 1:
            room -= param.numel()
        else:
            chosen.add(param)
    return chosen


def model_state(
    model: nn.Module, config: ZeroConfig, world: int, moments: int = 2, accumulates: bool = False
) -> Counter[tuple[str, str]]:
    """Bytes after a backward, by place ("device" or "host") and by the kinds of `Engine.memory()`."""
    sizes: Counter[tuple[str, str]] = Counter()
    params = list(model.parameters())
    away = offloaded([param for param in params if param.requires_grad], config)
    small = resident_limit(params, config.resident_fraction)
    for param in params:
        castable = param.is_floating_point() and param.itemsize > 1
        narrow = (config.param_dtype or param.dtype).itemsize if castable else param.itemsize
        share, released = -(-param.numel() // world), config.stage == 3 and param.numel() > small
        home, wide = "host" if param in away else "device", max(param.itemsize, 4) if config.master_weights else narrow
        streamed = released and config.offload_params and (param in away or not param.requires_grad)
        master_is_shard = param.requires_grad and released and param not in away and wide != narrow
        if not master_is_shard:
            sizes["host" if streamed else "device", "weights"] += narrow * (share if released else param.numel())
        if not param.requires_grad:
            sizes["host", "masters"] += param.itemsize * share * (param.itemsize > narrow)
            continue
        sizes[home, "masters"] += wide * share * (wide != narrow or (param in away and not streamed))
        sizes[home, "gradients"] += (max(narrow, 4) if accumulates else narrow) * share
        sizes[home, "optimizer"] += moments * wide * share
    sizes["device", "buffers"] = sum(buffer.nbytes for buffer in model.buffers())
    return +sizes


def working_memory(model: nn.Module, config: ZeroConfig, world: int) -> int:
    """A rough bound on the device's bytes that are in flight: gathered units, whole gradients, offloaded batches."""

    def size(params: Iterable[Tensor]) -> int:
        return sum(param.numel() * (config.param_dtype or param.dtype).itemsize for param in params)

    trained = [size([param]) for param in model.parameters() if param.requires_grad] or [0]
    units = [list(module.parameters(recurse=whole)) for module, whole in find_units(model, config)]
    if config.stage < 3:
        gathered, bucket = 0, max(*trained, min(int(config.bucket_mb * 2**20), sum(trained)))
    else:
        gathered = sum(sorted(map(size, units))[-3:])
        gathered += gathered // world * config.offload_params
        bucket = max(size(param for param in unit if param.requires_grad) for unit in units)
    batches = min(LANE_BYTES, 8 * sum(trained) // world) * config.offload_optimizer
    return max(gathered + (2 if world == 1 else 3) * bucket, batches)


def _tensors_kept(optimizer: Optimizer) -> int:
    """In fp32, for each parameter. An optimizer's own code also needs the gradient in fp32."""
    if type(optimizer).__name__ in ("Adam", "AdamW"):
        return 2
    return 1 + _MOMENTS.get(type(optimizer).__name__, 0) + any(g.get("momentum") for g in optimizer.param_groups)


def require_room(model: nn.Module, config: ZeroConfig, world: int, optimizers: Iterable[Optimizer], held: int) -> None:
    """Refuses a job that the system would kill. `held` is the host memory of this rank that it will reuse or free."""
    if (free := _host.free_memory()) is None:
        return
    moments = max(map(_tensors_kept, optimizers), default=0)
    sizes = {kind: n for (place, kind), n in model_state(model, config, world, moments).items() if place == "host"}
    ranks = _host.ranks_here()
    if (sum(sizes.values()) - held) * ranks > free:
        parts = ", ".join(f"{kind} {size / 2**30:,.1f}" for kind, size in sizes.items())
        raise ZeroError(
            f"Offloading needs {sum(sizes.values()) * ranks / 2**30:,.1f} GiB of host memory for the {ranks} "
            f"rank{'s' * (ranks > 1)} on this machine (GiB a rank: {parts}), but there is room for "
            f"{(free + held * ranks) / 2**30:,.1f}. Keep a part on the device with offload_fraction, train fewer "
            "parameters, or use more machines. `plain-zero plan` compares the settings."
        )
