"""Moves all of a model's state to CPU memory and back, so that something else can have the GPU in between.

Each rank moves its own, without communication, and whatever needs the GPU calls `ModelParams.wake` first. Reads of
gradients, optimizer state and masters do not, since offloading has taught them to take CPU memory. Norms and edits do,
because the CPU rounds differently.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._base import torch_tensors
from .._base.errors import warn_once
from .._base.modes import internal
from .._base.torch_dtensors import local_of
from .._base.torch_tensors import tree_leaves
from .._grads.dot_grad import live_shard
from .._grads.local_shard import GradShard, LocalShard
from .._grads.sharded_tensor import ShardedTensor
from .._params import stand_in
from .._params.bucket import Bucket
from .._params.model_params import ModelParams
from .._params.param import ZeroParam
from .._params.sleeping import SLEEPING, SleepingTensor
from .._stage3.gather_on_access import released_class
from .._storage.layout import dense_stride
from .._storage.pinned import ReusableBlock

DEVICES = ("cuda",)  # whose memory it frees
SMALLEST = 2**12  # bytes; a buffer or an optimizer's own tensor of less stays


class Sleep:
    """One for each model."""

    def __init__(self, model: ModelParams) -> None:
        self._model = model
        self._to_undo: list[Callable[[], None]] = []
        self._blocks: list[ReusableBlock] = []  # They are kept for the next time, because pinning is slow.
        self._next_block: Iterator[int] = itertools.count()
        self._gpus: set[torch.device] = set()

    def begin(self) -> None:
        """No gather or reduction may be under way."""
        model = self._model
        if model.on_wake is not None:
            return
        model.on_wake = self.end
        self._next_block, self._gpus = itertools.count(), set()
        with internal():
            try:
                for bucket in dict.fromkeys(zparam.bucket for zparam in model.zparams if zparam.bucket):
                    self._put_bucket(bucket)
                for tensor in dict.fromkeys(_other_tensors(model)):
                    self._put_tensor(tensor)
            finally:
                self._synchronize()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def end(self) -> None:
        """If the GPU has no room this raises, and the next call goes on from there."""
        self._model.on_wake = None
        with internal():
            try:
                while self._to_undo:
                    self._to_undo[-1]()
                    self._to_undo.pop()
            finally:
                if self._to_undo:
                    self._model.on_wake = self.end
                self._synchronize()  # The program may go on on any stream.

    def _synchronize(self) -> None:
        for device in self._gpus:
            torch.cuda.synchronize(device)

    def _to_cpu(self, tensor: Tensor) -> Tensor:
        """It is filled once the device has been synchronized."""
        if (index := next(self._next_block)) == len(self._blocks):
            self._blocks.append(ReusableBlock())
        if tensor.is_cuda and tensor.device not in self._gpus:
            self._gpus.add(tensor.device)
            self._synchronize()  # Any stream may have been writing to it.
        memory = self._blocks[index].take(tensor.numel(), tensor.dtype, tensor.device)
        return memory.as_strided(tensor.shape, dense_stride(tensor)).copy_(tensor, non_blocking=True)

    # Buckets

    def _put_bucket(self, bucket: Bucket[ZeroParam]) -> None:
        kind, weights = bucket.kind, bucket.weights
        if kind.device.type not in DEVICES:
            return
        if kind.trainable and not kind.offloaded:
            for zparam in bucket.members:
                for shard in local_shards(zparam):
                    self._put_shard(shard)
        if weights.resident:
            self._put_resident(bucket)
        elif weights.is_gathered:
            _warn_of_alias(bucket.members[0].name)
        elif not kind.streamed:
            self._move(bucket, bucket.weights, "shard")
            if bucket.writes.rewritten is not None:
                self._move(bucket, bucket.writes, "rewritten")
        if weights.master is not None and kind.trainable and not kind.offloaded:
            self._move(bucket, bucket.weights, "master")

    def _move(self, bucket: Bucket[ZeroParam], holder: object, form: str) -> None:
        def set_form(tensor: Tensor) -> None:
            setattr(holder, form, tensor)
            for zparam in bucket.members:
                zparam.follow_bucket()

        set_form(self._to_cpu(getattr(holder, form)))
        self._to_undo.append(lambda: set_form(_to_device(getattr(holder, form), bucket.kind.device)))

    def _put_resident(self, bucket: Bucket[ZeroParam]) -> None:
        members, kind = bucket.members, bucket.kind
        if not all(zparam.is_in_bucket() for zparam in members):
            _warn_of_alias(members[0].name)
            return
        flat = self._to_cpu(bucket.weights.gathered)
        sleepers = [SleepingTensor(zparam.param, zparam.layout.view_in(flat), self.end) for zparam in members]
        stand_ins = stand_in.make(sleepers, [zparam.layout.shape for zparam in members], kind.dtype, kind.device)
        for zparam, data in zip(members, stand_ins):
            zparam.release(released_class(zparam.own_class), data)
            zparam.follow_bucket()

        def bind() -> None:
            for zparam in members:
                zparam.param.__class__ = zparam.own_class
                zparam.bind()

        if aliased := [zparam.name for zparam in members if zparam.live_storage() is not None]:
            bind()
            _warn_of_alias(aliased[0])
            return
        bucket.weights.flat = flat
        for zparam, sleeper in zip(members, sleepers):
            zparam.follow_bucket()
            SLEEPING[id(zparam.param)] = sleeper

        def undo() -> None:
            bucket.weights.flat = _to_device(bucket.weights.gathered, kind.device)
            for sleeper in sleepers:
                del SLEEPING[id(sleeper.param)]
            bind()

        self._to_undo.append(undo)

    # Gradients and optimizer state

    def _put_shard(self, shard: LocalShard) -> None:
        if shard.local is not None:  # Even an empty one is a view, and keeps its bucket's memory alive.
            SLEEPING[id(shard)] = sleeper = SleepingTensor(shard, self._to_cpu(shard.local), self.end)
            move_shard(shard, sleeper.values, offloaded=True)
            self._to_undo.append(functools.partial(_wake_shard, sleeper))

    # Tensors that are in no bucket

    def _put_tensor(self, tensor: Any) -> None:
        is_dense = not torch_tensors.is_wrapper(tensor) and tensor.layout == torch.strided
        if not is_dense or tensor.device.type not in DEVICES or tensor.nbytes < SMALLEST or tensor.is_inference():
            return
        if torch_tensors.is_marked(tensor) or torch_tensors.holders(tensor) > 1:
            return
        sleeper, own_class = SleepingTensor(tensor, self._to_cpu(tensor), self.end), type(tensor)
        tensor.data = stand_in.make([sleeper], [tensor.shape], tensor.dtype, tensor.device)[0]
        tensor.__class__ = released_class(own_class)  # type: ignore[arg-type]
        SLEEPING[id(tensor)] = sleeper

        def undo() -> None:
            values = _to_device(sleeper.values, tensor.device)
            del SLEEPING[id(tensor)]
            tensor.__class__ = own_class
            tensor.data = values

        self._to_undo.append(undo)


def local_shards(zparam: ZeroParam) -> list[LocalShard]:
    """Those of its gradient and of its optimizers' state."""
    sharded = [value.shard for value in _optimizer_state(zparam) if isinstance(value, ShardedTensor)]
    return [shard for shard in dict.fromkeys([live_shard(zparam), *sharded]) if shard is not None]


def move_shard(shard: LocalShard, local: Tensor | None, offloaded: bool) -> None:
    shard.local = local
    if isinstance(shard, GradShard):
        shard.offloaded = offloaded


def _wake_shard(sleeper: SleepingTensor) -> None:
    """It may have been zeroed or written to since."""
    shard = sleeper.param
    move_shard(shard, None if shard.local is None else _to_device(shard.local, shard.device), offloaded=False)
    del SLEEPING[id(shard)]


def _optimizer_state(zparam: ZeroParam) -> list[Tensor]:
    states = [converted.optimizer.state.get(zparam.public, {}) for converted in zparam.model.optimizers]
    return [local_of(value) for value in tree_leaves(states) if isinstance(value, Tensor)]


def _other_tensors(model: ModelParams) -> Iterator[Tensor]:
    """Frozen weights below stage 3, the scales of quantised ones, buffers, and state that is not sharded."""
    for zparam in model.zparams:
        if zparam.bucket is None and not zparam.loose:
            yield zparam.param
        scales = vars(zparam.param).get("quant_state")
        if scales is not None and isinstance(scales.absmax, Tensor):
            yield scales.absmax
        yield from _optimizer_state(zparam)
    yield from model.module.buffers()


def _to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=True, copy=True)


def _warn_of_alias(name: str) -> None:
    warn_once(
        f"sleep() leaves the weights around {name} on the GPU, because something else refers to their memory: a "
        "state_dict(), a p.data, or a graph that has not run its backward. Delete that first."
    )
