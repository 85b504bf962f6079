"""Finds room for what a model offloads, and refuses a job that would fill the memory or the disk."""

import shutil
from collections import Counter
from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from .._base.errors import ZeroError
from .._base.torch_dtensors import local_of
from .._params import init_shards
from .._params.model_params import models_of
from .._params.param import PARAMS
from .._storage import disk, machine
from .._storage.disk_folder import DiskFolder
from .._storage.offload_store import STATE, WEIGHTS, OffloadStore
from ..config import ZeroConfig
from . import estimate
from .services import Services
from .sharded_model import sharded_model_of

_GIB = 2**30
_AUTO_SHARE = 0.5  # of the free memory; the rest is for data, activations and the page cache


def store_for(config: ZeroConfig) -> OffloadStore:
    if config.offload_path is None:
        return OffloadStore()
    return OffloadStore(_folder(config), _kinds_on_disk(config), _memory_allowed(config))


def require(
    model: nn.Module,
    config: ZeroConfig,
    services: Services,
    optimizers: Sequence[Optimizer],
    store: OffloadStore | None = None,
) -> OffloadStore:
    """Returns the model's `store`, or a new one. All ranks call it."""
    if config.offload_optimizer and any(group.get("capturable") for o in optimizers for group in o.param_groups):
        raise ZeroError("An offloaded optimizer runs on the CPU, where it cannot be captured. Use capturable=False.")
    if not (config.offload_optimizer or config.offload_params):
        return store or OffloadStore()
    moments = max(map(estimate.tensors_kept, optimizers), default=0)
    state = estimate.model_state(model, config, services.comm.shards.world, moments)
    sizes = Counter({kind: size for (place, kind), size in state.items() if place == "cpu"})
    held = _held(model)
    if config.offload_path is None:
        _require_memory(sizes, held["cpu"])
        return store or OffloadStore()
    services.gradients.settle()
    services.coordinator.meet("finding room under offload_path")  # Machines differ, and all must refuse if one does.
    with services.comm.raising_on_all("Nothing has changed"):
        store, on_disk = store or store_for(config), _on_disk(sizes, config)
        _require_memory(sizes - on_disk, held["cpu"])
        _require_disk(on_disk, held["disk"], store, config)
    return store


def _held(model: nn.Module) -> Counter[str]:
    """By place, the bytes of this rank that it will reuse or free."""
    held = Counter[str]()
    for param in model.parameters():
        own = part if (part := init_shards.part_of(param)) is not None else local_of(param)
        if own.is_cpu and id(param) not in PARAMS:
            held["disk" if part is not None and disk.holds(part) else "cpu"] += own.nbytes
    for earlier in models_of(model.parameters()):
        for by_place in sharded_model_of(earlier).memory().values():
            held.update(by_place)
    return held


def _folder(config: ZeroConfig) -> DiskFolder:
    try:
        return DiskFolder.under(str(config.offload_path))
    except OSError as error:
        raise ZeroError(
            f"offload_path is {config.offload_path!r}, where no folder can be made: {error.strerror or error}. "
            "Name a folder on a local disk that you may write to."
        ) from error


def _kinds_on_disk(config: ZeroConfig) -> set[str]:
    return {WEIGHTS, STATE}.difference(config.sections.in_memory)


def _memory_allowed(config: ZeroConfig) -> float:
    """This rank's share of `offload_host_gb`, in bytes."""
    if config.offload_host_gb == "auto":
        return OffloadStore.memory_used + (machine.free_memory() or 0) * _AUTO_SHARE / machine.ranks_here()
    return float(config.offload_host_gb) * _GIB / machine.ranks_here()


def _on_disk(sizes: Counter[str], config: ZeroConfig) -> Counter[str]:
    """Tensors take the memory as they are made, which is in this order."""
    memory, on_disk = int(_memory_allowed(config)), Counter[str]()
    for kind in ("weights", "masters", "gradients", "optimizer"):
        if (WEIGHTS if kind == "weights" or not config.offload_optimizer else STATE) in _kinds_on_disk(config):
            on_disk[kind] = max(sizes[kind] - memory, 0)
            memory -= sizes[kind] - on_disk[kind]
    return +on_disk


def _require_memory(sizes: Counter[str], held: int) -> None:
    free, ranks = machine.free_memory(), machine.ranks_here()
    if free is not None and (sizes.total() - held) * ranks > free:
        raise ZeroError(
            f"Offloading needs {_figures(sizes, 'of CPU memory')}, but there is room for {_gib(free + held * ranks)}. "
            "Send it to disk with offload_path, keep a part on the device with offload_fraction, train fewer "
            "parameters, or use more machines. `plain-zero plan` compares the settings."
        )


def _require_disk(sizes: Counter[str], held: int, store: OffloadStore, config: ZeroConfig) -> None:
    assert store.folder is not None
    free, ranks = shutil.disk_usage(store.folder.path).free, machine.ranks_here()
    if (sizes.total() - held) * ranks > free:
        raise ZeroError(
            f"Offloading needs {_figures(sizes, f'of disk under {config.offload_path}')}, but there is room for "
            f"{_gib(free + held * ranks)}. Free some, name another offload_path, or keep more in memory with "
            "offload_host_gb. `plain-zero plan` compares the settings."
        )


def _figures(sizes: Counter[str], of_what: str) -> str:
    ranks = machine.ranks_here()
    who = "the 1 rank" if ranks == 1 else f"the {ranks} ranks"
    parts = ", ".join(f"{kind} {_gib(size)}" for kind, size in sizes.items())
    return f"{_gib(sizes.total() * ranks)} GiB {of_what} for {who} on this machine (GiB a rank: {parts})"


def _gib(nbytes: int) -> str:
    gib = nbytes / _GIB
    return f"{gib:,.1f}" if gib >= 1 else f"{gib:.3f}"
