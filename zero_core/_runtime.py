"""What all sharded models on one process group share."""

import os
import weakref

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from . import _torch
from ._checkpoint._write import Saver
from ._collectives import Wire
from ._coordinator import Coordinator
from ._fence import Fence
from ._gradients import Gradients
from ._offload import Offload
from ._pieces import Ledger
from ._window import Window
from .config import ZeroConfig


class Runtime:
    def __init__(self, group: dist.ProcessGroup | None, replicas: int) -> None:
        self.wire = Wire(group, replicas)
        self.coordinator = Coordinator(self.wire)
        self.ledger = Ledger(self)
        self.window = Window(self)
        self.gradients = Gradients(self)
        self.offloads: dict[torch.device, Offload] = {}
        self.saver = Saver(self)
        self.models: weakref.WeakSet = weakref.WeakSet()
        self.optimizers: weakref.WeakSet = weakref.WeakSet()  # their state may stay sharded after their models leave
        self.fence = Fence(self.coordinator, lambda: bool(self.models or self.optimizers), self.saver.wait)

    def offload(self, device: torch.device) -> Offload:
        return self.offloads.get(device) or self.offloads.setdefault(device, Offload(device))


_runtimes: dict[tuple[dist.ProcessGroup | None, int], Runtime] = {}


def runtime_for(config: ZeroConfig, device: torch.device) -> Runtime:
    """Under torchrun this starts the default process group if nobody has."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    group = config.process_group or (dist.group.WORLD if dist.is_initialized() else None)
    key = group, _replicas(config.device_mesh, [0] if group is None else dist.get_process_group_ranks(group))
    if key not in _runtimes:
        _runtimes[key] = Runtime(*key)
    return _runtimes[key]


def _replicas(mesh: DeviceMesh | tuple[int, int] | None, ranks: list[int]) -> int:
    if isinstance(mesh, DeviceMesh):
        if mesh.mesh.flatten().tolist() != ranks:
            raise ValueError(
                f"device_mesh holds the ranks {mesh.mesh.tolist()}, but it must hold all {len(ranks)} ranks of the "
                "process group, in order. Make it with init_device_mesh(device_type, (replicas, shards))."
            )
        return len(ranks) // mesh.shape[-1]
    replicas, shards = mesh or (1, len(ranks))
    if len(ranks) % shards or replicas not in (-1, len(ranks) // shards):
        raise ValueError(f"device_mesh={mesh} does not fit {len(ranks)} ranks: replicas x shards must be that number.")
    return len(ranks) // shards


def known_runtimes() -> list[Runtime]:
    """Those whose process group still exists."""
    for key in [key for key in _runtimes if key[0] is not None and not _torch.group_exists(key[0])]:
        del _runtimes[key]
    return list(_runtimes.values())
