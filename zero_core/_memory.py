"""What a rank holds."""

from collections import Counter
from collections.abc import Iterator

from torch import Tensor

from . import _torch
from ._model import ShardedModel
from ._sharded import Sharded


class Memory(dict[str, dict[str, int]]):
    """Bytes by kind ("weights", "masters", "gradients", "optimizer", "buffers"), then by device. Prints as a table."""

    @property
    def total(self) -> int:
        return sum(size for by_device in self.values() for size in by_device.values())

    def __str__(self) -> str:
        rows = [(kind, device, size) for kind, by_device in self.items() for device, size in by_device.items()]
        return "\n".join(
            f"{k:<10} {d:<7} {size / 2**20:>10,.1f} MiB" for k, d, size in [*rows, ("total", "", self.total)]
        )


def measure(owner: ShardedModel) -> Memory:
    sizes: dict[str, Counter[str]] = {k: Counter() for k in ("weights", "masters", "gradients", "optimizer", "buffers")}
    seen = set()
    with _torch.internal():
        for kind, tensor in _tensors(owner):
            parts = (tensor.piece.local, tensor.piece.unsent) if isinstance(tensor, Sharded) else (tensor,)
            for part in parts:
                if not isinstance(part, Tensor):
                    continue
                plain = _torch.storage_id(part) and not _torch.is_wrapper(part)
                if (key := (part.device, part.untyped_storage().data_ptr() if plain else id(part))) not in seen:
                    seen.add(key)
                    sizes[kind][str(part.device)] += part.untyped_storage().nbytes() if plain else part.nbytes
    return Memory({kind: dict(by_device) for kind, by_device in sizes.items()})


def _tensors(owner: ShardedModel) -> Iterator[tuple[str, Tensor | None]]:
    for slot in owner.slots:
        if (bucket := slot.bucket) is not None:
            yield from (("weights", bucket.flat), ("masters", bucket.master))
            yield "weights" if bucket.shard.dtype == bucket.dtype else "masters", bucket.shard
            yield "gradients", bucket.gradient_memory[slot].block if bucket.offloaded else None  # kept when zeroed
        if slot.bucket is None or not slot.at_home():
            yield "weights", slot.param
        yield "gradients", slot.param.grad
        for optimizer in owner.optimizers:
            yield from (("optimizer", v) for v in _torch.tree_leaves(optimizer.optimizer.state.get(slot.param, {})))
    yield from (("buffers", buffer) for buffer in owner.model.buffers())
