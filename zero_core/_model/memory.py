"""What a rank holds."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._base import torch_tensors
from .._base.modes import internal
from .._base.torch_dtensors import local_of
from .._grads.grad_offload import GradOffload
from .._grads.sharded_tensor import ShardedTensor
from .._params.model_params import ModelParams
from .._params.param import ZeroParam
from .._params.sleeping import SLEEPING
from .._storage import disk

_KINDS = ("weights", "masters", "gradients", "optimizer", "buffers")


class Memory(dict[str, dict[str, int]]):
    """Bytes by kind ("weights", "masters", "gradients", "optimizer", "buffers"), then by device or "disk"."""

    @property
    def total(self) -> int:
        return sum(size for by_device in self.values() for size in by_device.values())

    def __str__(self) -> str:
        rows = [(kind, device, size) for kind, by_device in self.items() for device, size in by_device.items()]
        rows.append(("total", "", self.total))
        return "\n".join(f"{kind:<10} {device:<7} {size / 2**20:>10,.1f} MiB" for kind, device, size in rows)


def measure(model: ModelParams, offloads: Mapping[torch.device, GradOffload]) -> Memory:
    """Each storage counts once, under the first kind that uses it."""
    sizes: dict[str, Counter[str]] = {kind: Counter() for kind in _KINDS}
    seen = set()
    with internal():
        for kind, tensor in _tensors(model, offloads):
            if isinstance(tensor, Tensor):
                tensor = sleeper.values if (sleeper := SLEEPING.get(id(tensor))) else tensor
                has_memory = torch_tensors.storage_id(tensor) and not torch_tensors.is_wrapper(tensor)
                key = (tensor.device, tensor.untyped_storage().data_ptr() if has_memory else id(tensor))
                if key not in seen:
                    seen.add(key)
                    place = "disk" if has_memory and disk.holds(tensor) else str(tensor.device)
                    sizes[kind][place] += tensor.untyped_storage().nbytes() if has_memory else tensor.nbytes
    return Memory({kind: dict(by_device) for kind, by_device in sizes.items()})


def _tensors(model: ModelParams, offloads: Mapping[torch.device, GradOffload]) -> Iterator[tuple[str, Any]]:
    for bucket in dict.fromkeys(zparam.bucket for zparam in model.zparams if zparam.bucket):
        weights = bucket.weights
        yield "weights", weights.flat
        yield "masters", weights.master
        yield "weights" if weights.shard.dtype == weights.dtype else "masters", weights.shard
        yield "weights", bucket.writes.shard
        if bucket.writes.diverged:
            yield "weights", bucket.writes.own_weights
        if offload := offloads.get(bucket.kind.device):  # This memory is kept when the gradients are zeroed.
            yield from (("gradients", block) for block in offload.memory_of(bucket))
    for zparam in model.zparams:
        if zparam.bucket is None or not zparam.is_in_bucket():
            yield "weights", zparam.param
        yield from (("gradients", part) for part in _local_parts(zparam.param.grad))
        for converted in model.optimizers:
            for value in torch_tensors.tree_leaves(converted.optimizer.state.get(zparam.public, {})):
                yield from (("optimizer", part) for part in _local_parts(value))
    yield from (("buffers", buffer) for buffer in model.module.buffers())


def _local_parts(value: Any) -> tuple:
    if isinstance(local_of(value), ShardedTensor):
        return value.shard.local, getattr(value.shard, "unsent", None)
    return (value,)


def optimizer_bytes(zparam: ZeroParam) -> int:
    """This rank's, for one parameter."""
    states = [converted.optimizer.state.get(zparam.public, {}) for converted in zparam.model.optimizers]
    parts = (part for value in torch_tensors.tree_leaves(states) for part in _local_parts(value))
    return sum(part.nbytes for part in parts if isinstance(part, Tensor))
