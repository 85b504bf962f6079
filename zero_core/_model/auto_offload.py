"""`offload_fraction="auto"`: starts with everything offloaded, and brings back what fits beside the activations.

A bucket changes sides where it is, with no new layout, and the two updates agree bit for bit. So no result shows when
that happened. Only the order in which the step gathers its buckets depends on it, which is why the ranks agree.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._base import torch_autograd
from .._base.errors import announce
from .._comm.requests import Phase
from .._params.bucket import Bucket
from .._params.model_params import ModelParams
from .._params.param import ZeroParam
from .._storage import device_memory, disk
from .._storage.layout import length
from .._storage.offload_store import STATE, WEIGHTS
from .memory import optimizer_bytes
from .services import Services
from .sleep import local_shards, move_shard

_MEASURED_STEPS = 2  # The first has no optimizer state yet, and prefetches none.
_FITS = 2  # The first must assume the worst of the gradients. The next step's peak shows what room that has left.


class AutoOffload:
    """One for each model with that setting. All ranks make one."""

    def __init__(self, model: ModelParams, services: Services) -> None:
        self.id = services.coordinator.register(self)
        self._model = model
        self._services = services
        self._steps: set[int] = set()  # those seen so far, until there have been enough
        self._fits = 0  # how often buckets have been brought in
        self._room_left = math.inf  # beside the first fit's peak, counting only the state that has come since
        self._failures = 0  # the device's out-of-memory errors when buckets were last moved
        self._on_device: list[Bucket[ZeroParam]] = []

    def before_forward(self) -> None:
        """One rank alone may call it."""
        if torch_autograd.in_backward():
            return
        if self._on_device and device_memory.failures(self._on_device[0].kind.device) > self._failures:
            self._services.coordinator.request(Phase.RELAYOUT, self._send_out)
        elif self._fits < _FITS:
            self._steps.update(each.stepped_at for each in self._model.optimizers if each.stepped_at >= 0)
            if len(self._steps) >= (_MEASURED_STEPS + self._fits) * max(len(self._model.optimizers), 1):
                self._services.coordinator.request(Phase.RELAYOUT, self._bring_in)

    def _bring_in(self) -> None:
        """A request. The first buckets come, since their gradients are the last to arrive."""
        self._fits += 1
        buckets = self._prepare()
        # After a shorter batch the peak may still be that from before the last fit, and so not show what came then.
        self._room_left = room = min(self._room_left, device_memory.room(buckets[0].kind.device) if buckets else 0)
        for bucket in [bucket for bucket in buckets if bucket.kind.offloaded]:
            state = _state_bytes(bucket)
            room -= state + length(bucket.layout.own) * bucket.kind.sum_dtype.itemsize  # with a sum of gradients
            try:
                finish = self._copy(bucket, offloaded=False) if room >= 0 else None
            except torch.OutOfMemoryError:
                finish = None
            if not all(self._services.comm.exchange(finish is not None)):
                break
            finish()  # type: ignore[misc]
            self._on_device.append(bucket)
            self._room_left -= state
        self._report(buckets, "beside the activations")

    def _send_out(self) -> None:
        """A request. The program has survived an out-of-memory error, and is probably about to try again."""
        self._fits = _FITS
        buckets = self._prepare()
        self._on_device = [bucket for bucket in self._on_device if bucket in buckets]
        keep = len(self._on_device) // 2
        while len(self._on_device) > keep:
            self._copy(self._on_device.pop(), offloaded=True)()
        self._report(buckets, "after an out-of-memory error")

    def _prepare(self) -> list[Bucket[ZeroParam]]:
        self._model.wake()
        self._services.gradients.publish()
        self._services.unshard.release_all()
        self._services.offloading.drop_prefetched()
        return list(dict.fromkeys(zparam.home for zparam in self._model.zparams if zparam.trainable))

    def _report(self, buckets: list[Bucket[ZeroParam]], why: str) -> None:
        if not buckets:
            return
        self._failures = device_memory.failures(buckets[0].kind.device)
        share = sum(b.layout.numel for b in buckets if b.kind.offloaded) / sum(b.layout.numel for b in buckets)
        if self._services.comm.rank == 0:
            announce(f"offload_fraction is {share:.2f} from now on, {why}")

    def _copy(self, bucket: Bucket[ZeroParam], offloaded: bool) -> Callable[[], None]:
        """Copies a bucket's state to the other side. Nothing changes until the result is called."""
        bucket.wait()
        weights, device = bucket.weights, bucket.kind.device
        can_stream = self._model.config.offload_params and not weights.resident

        def copied(tensor: Tensor, kind: str = STATE) -> Tensor:
            if offloaded:
                return bucket.store.copy_of(tensor, tensor.dtype, device, kind)
            return disk.copy_(torch.empty_like(tensor, device=device), tensor)

        master = None if weights.master is None else copied(weights.master)
        weights_shard = copied(weights.shard, WEIGHTS) if can_stream else None
        shards = [shard for zparam in bucket.members for shard in local_shards(zparam)]
        copies = [None if shard.local is None else copied(shard.unscaled()) for shard in shards]

        def finish() -> None:
            bucket.kind = bucket.kind._replace(offloaded=offloaded, streamed=offloaded and can_stream)
            weights.master = master
            if weights_shard is not None:
                weights.shard = weights_shard
            bucket.writes.rounded = None
            self._services.offloading.gradients[device].forget(bucket)
            for shard, copy in zip(shards, copies):
                move_shard(shard, copy, offloaded)
            for zparam in bucket.members:
                zparam.follow_bucket()
                for converted in self._model.optimizers:
                    converted.state.follow_master(zparam)

        return finish


def _state_bytes(bucket: Bucket[ZeroParam]) -> int:
    """What it would add on the device at all times."""
    weights = bucket.weights
    size = 0 if weights.master is None else weights.master.nbytes
    size += weights.shard.nbytes if bucket.kind.streamed else 0
    return size + sum(map(optimizer_bytes, bucket.members))
