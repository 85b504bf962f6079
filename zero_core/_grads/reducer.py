"""Averages gradients over the ranks, bucket by bucket, while backward goes on.

    enqueue()    this rank's own gradient for a parameter waits for the others of its bucket
    launch()     they are joined into one flat tensor, and its reduce-scatter starts
    _collect()   at a later launch, or in drain(): this rank's part of the mean is added to the local shards

A bucket is launched when all that it expects has come, when too many bytes wait, or at the end of backward. What comes
later is one more contribution, so a wrong expectation costs only time.

An adapter may give gradients a *factor*, such as the inverse of a loss scale. It is applied after the reduction and in
fp32, since in 16 bits the product might vanish.
"""

from collections import deque
from collections.abc import Container, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .._base import torch_compile, torch_tensors
from .._base.modes import internal
from .._comm.communicator import Pending
from .._comm.coordinator import Coordinator
from .._params.bucket import Bucket
from .._params.param import ParamState, ZeroParam
from .._storage.streams import ComputeStream, PerDevice
from .dot_grad import SpareGrads, live_shard
from .grad_offload import GradOffload
from .local_shard import GradShard
from .sharded_tensor import ShardedTensor


@dataclass
class Staging:
    """This rank's own gradients for one bucket, until they are reduced."""

    # Maps each parameter that is still awaited to its `.grad`, or if that is None to its entry in `SpareGrads`. None
    # here selects the slow path. `open` fills it once for the bucket, which is quicker than a lookup in each hook.
    expected: dict[ZeroParam, ShardedTensor | None]
    stream: ComputeStream
    factor: float  # for all of them
    under_cuda_graphs: bool
    unreduced: dict[ZeroParam, tuple[GradShard, Tensor]] = field(default_factory=dict)
    in_sum_dtype: bool = False  # True if it holds a sum of gradients, which must travel in at least fp32.


class _InFlight(NamedTuple):
    pending: Pending
    bucket: Bucket
    shards: list[GradShard]
    first_dtype: torch.dtype  # in which the first gradient after zeroing is kept
    factor: float


class GradReducer:
    def __init__(
        self, coordinator: Coordinator, spares: SpareGrads, offloads: Mapping[torch.device, GradOffload]
    ) -> None:
        self._coordinator = coordinator
        self._spares = spares
        self._offloads = offloads
        self.staged: dict[Bucket, Staging] = {}
        self.serial = 0  # counts what all ranks have done to the gradients together
        self._in_flight: deque[_InFlight] = deque()
        self._streams = PerDevice(ComputeStream)  # All work on one backward's gradients runs on one stream.

    def on_stream(self, device: torch.device) -> AbstractContextManager:
        return self._streams[device].entered()

    def open(self, first: ZeroParam, arrived: Container[ZeroParam], factor: float) -> Staging:
        """For the bucket of a parameter whose gradient has just come. Those in `arrived` have had theirs already."""
        bucket = first.home
        expected: dict[ZeroParam, ShardedTensor | None] = {}
        without_grad = []
        with internal():
            self._coordinator.expect_request_for(bucket)
            self.flush(first.model.bucket_bytes)
            is_second_use = first in arrived  # of a block, whose other parameters will then come again too
            for zparam in bucket.members:
                if not zparam.param.requires_grad or (zparam in arrived and not is_second_use):
                    continue
                if zparam.state is ParamState.ASSIGNED and zparam.no_longer_fits():  # Else it has no hook of ours.
                    expected[zparam] = None
                elif torch_tensors.grad_of(zparam.param) is None:
                    without_grad.append(zparam)
                else:
                    shard = live_shard(zparam)
                    expected[zparam] = zparam.param.grad if shard and not shard.aliases else None  # type: ignore[assignment]
            self._spares.make(bucket.kind, without_grad)
        expected.update({zparam: self._spares[zparam] for zparam in without_grad})
        stream = self._streams[bucket.kind.device]
        self.staged[bucket] = staging = Staging(expected, stream, factor, torch_compile.compiles_to_cuda_graphs())
        return staging

    def enqueue(self, staging: Staging, zparam: ZeroParam, shard: GradShard, whole: Tensor) -> None:
        """Nothing else may hold `whole`."""
        staging.unreduced[zparam] = (shard, whole)
        staging.expected.pop(zparam, None)
        if not staging.expected:
            zparam.home.request_reduce(staging.in_sum_dtype, staging.factor)

    def enqueue_sum(
        self, staging: Staging, zparam: ZeroParam, shard: GradShard, grad: Tensor | None, factor: float
    ) -> None:
        """Enqueues `grad`, which others may hold, plus what is staged or unsent for the same shard, which is ours."""
        staged_for, earlier = staging.unreduced.get(zparam, (None, None))
        if shard.unsent is not None and staging.factor != 1:
            shard.unsent.div_(staging.factor)
        is_rescaled = grad is not None and factor != staging.factor
        if grad is not None and is_rescaled:
            grad = grad.to(shard.dtype) * (factor / staging.factor)
        parts = [part for part in (shard.unsent, earlier if staged_for is shard else None, grad) if part is not None]
        is_sum = len(parts) > 1 or shard.unsent is not None or is_rescaled
        if is_sum and _travel_dtype(zparam.home, in_sum_dtype=False) != shard.dtype:
            staging.in_sum_dtype = True
        whole = parts[0].to(shard.dtype if is_sum else parts[0].dtype, copy=parts[0] is grad)
        for part in parts[1:]:
            whole.add_(part)
        shard.unsent = None
        self.enqueue(staging, zparam, shard, whole)

    def flush(self, keep_bytes: float = 0) -> None:
        """Reduces the largest staged buckets. One that waits for an idle parameter goes without it."""
        while sum(bucket.nbytes for bucket in self.staged) > keep_bytes:
            largest = max(self.staged, key=lambda bucket: bucket.nbytes)
            largest.request_reduce(self.staged[largest].in_sum_dtype, self.staged[largest].factor)

    def launch(self, bucket: Bucket[ZeroParam], in_sum_dtype: bool, factor: float) -> None:
        """Reduces what this rank has for the bucket, or zeros. All ranks call it, through `Bucket.reduce`."""
        model, dtype = bucket.model, _travel_dtype(bucket, in_sum_dtype)
        with self.on_stream(bucket.kind.device):
            self._make_room(model.bucket_bytes)
            shards = self._shards_to_reduce(bucket)
            wholes = self._take_staged(bucket, shards, in_sum_dtype, factor)
            flat = bucket.layout.join(wholes, dtype, bucket.kind.device)
            pending = bucket.comm.reduce_scatter(flat, in_its_dtype=model.config.reduce_dtype is not None)
            first_dtype = torch.promote_types(dtype, bucket.kind.dtype)
            self._in_flight.append(_InFlight(pending, bucket, shards, first_dtype, factor))

    def _shards_to_reduce(self, bucket: Bucket[ZeroParam]) -> list[GradShard]:
        self.serial += 1
        shards = [live_shard(zparam) or self._spares[zparam].shard for zparam in bucket.members]
        for shard in shards:
            shard.reduced(self.serial)
        return shards

    def _take_staged(
        self, bucket: Bucket[ZeroParam], shards: list[GradShard], in_sum_dtype: bool, factor: float
    ) -> list[Tensor | None]:
        staging = self.staged.get(bucket)
        # What has another factor waits for this rank's own request. So does a sum, which is never rounded.
        if staging is None or staging.factor != factor or (staging.in_sum_dtype and not in_sum_dtype):
            return []
        staged = self.staged.pop(bucket).unreduced
        wholes = []
        for zparam, shard in zip(bucket.members, shards):
            staged_for, whole = staged.pop(zparam, (None, None))
            wholes.append(whole if staged_for is shard else None)  # Otherwise it has been zeroed since.
        return wholes

    def _make_room(self, bucket_bytes: float) -> None:
        """Beside the next reduction, one more of the usual size may be in flight."""
        flying = self._in_flight
        while len(flying) > 1 or (flying and flying[0].bucket.nbytes > bucket_bytes):
            self._collect(flying.popleft())
        for reduction in flying:
            reduction.pending.launch_follow_up()

    def _collect(self, reduction: _InFlight) -> None:
        pending, bucket, shards, first_dtype, factor = reduction
        mean = pending.wait()
        # A first gradient keeps its factor beside it, as it does that of a clip, and the update applies both.
        noted = None if factor == 1 else torch.full((), factor, dtype=torch.float32, device=mean.device)
        if bucket.kind.offloaded:
            self._offloads[bucket.kind.device].add(bucket, mean, shards, first_dtype, noted)
            return
        all_first = all([shard.local is None for shard in shards])  # Only then may views keep the whole buffer alive.
        if all_first:
            mean = mean.to(first_dtype)
        sums, addends = [], []
        for shard, part in zip(shards, bucket.layout.split_shard(mean)):
            if shard.local is None:
                shard.local = part if all_first else part.to(first_dtype, copy=True)
                shard.factor = noted
            else:
                sums.append(shard.values())
                addends.append(part if factor == 1 else part.to(shard.dtype) * factor)
        if sums:
            torch_tensors.foreach_add_(sums, addends)

    def drain(self) -> None:
        """Finishes every reduction that is in flight. All ranks call it."""
        while self._in_flight:
            with self.on_stream(self._in_flight[0].bucket.kind.device):
                self._collect(self._in_flight.popleft())
        self._streams.clear()
        self.serial += 1


def _travel_dtype(bucket: Bucket[ZeroParam], in_sum_dtype: bool) -> torch.dtype:
    kind = bucket.kind
    if in_sum_dtype or kind.sum_dtype != torch.float32:
        return kind.sum_dtype
    return bucket.model.config.reduce_dtype or kind.dtype
