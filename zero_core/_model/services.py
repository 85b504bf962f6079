"""Builds the objects that all sharded models on one process group share, and hands each what it uses."""

import os
import weakref

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from .._base.errors import announce
from .._checkpoint.load import Checkpoint
from .._checkpoint.save import Saver
from .._checkpoint.snapshot import Snapshot
from .._comm import launch, mesh
from .._comm.communicator import Communicator
from .._comm.coordinator import Coordinator
from .._comm.fence import Fence
from .._grads.grad_offload import GradOffload
from .._grads.gradients import Gradients
from .._grads.registry import ShardRegistry
from .._optim.agreement import StepAgreement
from .._optim.audit import Audit
from .._optim.fused_adam import FusedAdam
from .._optim.kinds import Sharding, refuse_split_tensors, sharding_of
from .._optim.offloaded_update import OffloadedUpdate
from .._optim.sharded_optimizer import CONVERTED, ShardedOptimizer
from .._optim.state import OptimizerState
from .._optim.state_prefetcher import StatePrefetcher
from .._optim.stepper import Stepper
from .._params.init_keeper import InitKeeper
from .._params.model_params import ModelParams
from .._stage3.gather_on_access import released_class
from .._stage3.unshard_manager import UnshardManager
from .._storage.streams import CopyStreams, PerDevice
from ..config import ZeroConfig


class Offloading:
    """For each device that something is offloaded from."""

    def __init__(self) -> None:
        self.streams = PerDevice(CopyStreams)
        self.prefetchers = PerDevice(StatePrefetcher)
        self.gradients = PerDevice(self._make_gradients)
        self.updates = PerDevice(self._make_update)

    def _make_gradients(self, device: torch.device) -> GradOffload:
        return GradOffload(device, self.streams[device].pipelines[:2], self.prefetchers[device])

    def _make_update(self, device: torch.device) -> OffloadedUpdate:
        return OffloadedUpdate(device, self.streams[device], self.gradients[device], self.prefetchers[device])

    def before_forward(self) -> None:
        for prefetcher in self.prefetchers.values():
            prefetcher.before_forward()

    def drop_prefetched(self) -> None:
        for prefetcher in self.prefetchers.values():
            prefetcher.clear()


class Services:
    """Only this layer and those above it see this object. The lower ones are given its parts."""

    def __init__(self, group: dist.ProcessGroup | None, layout: mesh.Mesh) -> None:
        self.comm = Communicator.over(group, layout)
        self.coordinator = Coordinator(self.comm)
        self.registry = ShardRegistry(self.coordinator)
        self.offloading = Offloading()
        self.unshard = UnshardManager(self.coordinator)
        self.gradients = Gradients(self.coordinator, self.registry, self.offloading.gradients, self.unshard)
        self.unshard.on_use_in_backward = self.gradients.backward_end.expect
        self.init_keeper = InitKeeper(self.coordinator, released_class)
        self.saver = Saver(self.coordinator, self.registry)
        self.models: weakref.WeakSet[ModelParams] = weakref.WeakSet()
        self._optimizers: weakref.WeakSet[ShardedOptimizer] = weakref.WeakSet()
        self.fence = Fence(self.coordinator, self._has_shards, self.init_keeper.gather_all_if_room, self.saver.wait)

    def _has_shards(self) -> bool:
        """An optimizer's state may stay sharded after its models have left."""
        has_state = any(optimizer.is_converted for optimizer in self._optimizers)
        return bool(self.models) or has_state or self.init_keeper.is_needed

    def meet(self, label: str) -> None:
        """Brings all ranks to one point, with complete gradients and nothing gathered."""
        self.gradients.settle()
        self.unshard.commit_writes()
        self.coordinator.meet(label)
        self.unshard.release_all()

    # Optimizers

    def convert(self, optimizer: Optimizer, model: ModelParams) -> ShardedOptimizer:
        """Makes `optimizer` one of the model's. All ranks call it."""
        refuse_split_tensors(optimizer, self.comm.world)
        self.gradients.settle()
        self.coordinator.meet(f"add_optimizer() of {type(optimizer).__name__}")
        converted = CONVERTED.get(id(optimizer)) or self._sharded_optimizer(optimizer)
        is_new = model not in converted.models
        converted.add_model(model)
        if is_new and model.on_new_optimizer is not None:
            model.on_new_optimizer(optimizer)
        return converted

    def _sharded_optimizer(self, optimizer: Optimizer) -> ShardedOptimizer:
        comm, coordinator = self.comm, self.coordinator
        sharding = sharding_of(optimizer, comm.world)
        if sharding is None and comm.world > 1 and comm.rank == 0:
            announce(
                f"{type(optimizer).__name__} is not a known optimizer, so every rank keeps all its state and updates "
                'all weights. To shard it, set optimizer.zero_sharding = "elementwise" if it treats each element on '
                'its own, or "tensorwise" if it treats each tensor on its own.'
            )
        models: list[ModelParams] = []
        state = OptimizerState(optimizer, sharding or Sharding.REPLICATED, coordinator, self.registry)
        audit = Audit(comm)
        agreement = StepAgreement(state, models, coordinator, self.gradients, self.unshard, audit)
        fused = FusedAdam(state, self.offloading.updates)
        stepper = Stepper(state, agreement, fused, audit, coordinator, self.offloading.drop_prefetched)
        converted = ShardedOptimizer(state, stepper, models, coordinator, self.gradients)
        self._optimizers.add(converted)
        return converted

    def join(self) -> int:
        """For a rank that has run out of data. Returns, once all have, the rank that went on for longest."""
        steps_for_others = 0

        def take_part(optimizer: ShardedOptimizer, notes: list) -> None:
            nonlocal steps_for_others
            steps_for_others += 1
            optimizer.step_for_others(notes)

        for model in self.models:
            model.wake()
        self.gradients.settle()
        for optimizer in self._optimizers:
            optimizer.drop_used_gradients()
        self.coordinator.join(take_part)
        counts = self.comm.exchange(steps_for_others)
        return counts.index(min(counts))

    # Checkpoints

    def snapshot(self) -> Snapshot:
        self.unshard.end_pass()
        return Snapshot(self.saver)

    def open_checkpoint(self, folder: str | os.PathLike, trusted: bool, weights_alone: bool = False) -> Checkpoint:
        """All ranks call it."""
        self.meet("loading a checkpoint")
        self.saver.wait()  # This comes only now, since the meeting may have served another rank's save.
        return Checkpoint(folder, trusted, weights_alone, self.coordinator, self.saver)


_services: dict[tuple[dist.ProcessGroup | None, mesh.Mesh], Services] = {}


def services_for(config: ZeroConfig, device: torch.device) -> Services:
    """Under torchrun or srun this starts the default process group if nobody has."""
    launch.connect(device)
    group = config.process_group or (dist.group.WORLD if dist.is_initialized() else None)
    ranks = [0] if group is None else dist.get_process_group_ranks(group)
    key = (group, mesh.read(config.device_mesh, ranks))
    if key not in _services:
        _services[key] = Services(*key)
    return _services[key]


def all_services() -> list[Services]:
    """Those whose process group still exists."""
    for key, services in list(_services.items()):
        if not services.comm.groups.exist():
            del _services[key]
    return list(_services.values())
