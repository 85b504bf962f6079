"""Adam and AdamW by our own kernels: one pass that unscales, clips, updates the master and rounds the weight."""

import contextlib
import math
from collections.abc import Generator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import zero_kernels
from zero_kernels import AdamSegment, AdamSettings

from .._base import torch_tensors
from .._params.bucket import Bucket
from .._params.param import ZeroParam
from .._settings import _optimizers as deepspeed
from .kinds import Sharding
from .offloaded_update import OffloadedUpdate, from_both_ends
from .state import OptimizerState
from .work import Item, Work, launches

_TORCH_ADAMS = (torch.optim.Adam, torch.optim.AdamW)
_DEEPSPEED_ADAMS = (deepspeed.FusedAdam, deepspeed.DeepSpeedCPUAdam)


class FusedAdam:
    def __init__(self, state: OptimizerState, offloaded: Mapping[torch.device, OffloadedUpdate]) -> None:
        self._state = state
        self._offloaded = offloaded

    def fits(self) -> bool:
        """Whether the kernels compute what this optimizer would, with its present settings."""
        optimizer = self._state.optimizer
        if type(optimizer) not in (*_TORCH_ADAMS, *_DEEPSPEED_ADAMS):
            return False
        return self._state.sharding is Sharding.ELEMENTWISE and all(map(_is_plain, optimizer.param_groups))

    def lacking_state(self, work: Work) -> list[ZeroParam]:
        states = self._state.optimizer.state
        return [item.zparam for items in work.values() for item in items if not states.get(item.zparam.public)]

    def new_state(self, zparam: ZeroParam) -> dict[str, Any]:
        state: dict[str, Any] = {"step": torch.zeros((), dtype=torch.float32, device="cpu")}
        for name in ("exp_avg", "exp_avg_sq"):
            state[name] = self._state.wrap(zparam, zparam.home.zeros_like_master(zparam.master))
        return state

    def update(self, work: Work) -> Generator[list[Bucket], None, None]:
        """Yields buckets once their update is launched, so that their gather can overlap with the next update."""
        settings: dict[tuple, AdamSettings] = {}
        for buckets in launches(bucket for bucket in work if not bucket.kind.offloaded):
            zero_kernels.adam_(self._segments([item for bucket in buckets for item in work[bucket]], settings))
            yield buckets
        for device, buckets in _offloaded_by_device(work).items():
            segments = {bucket: self._segments(work[bucket], settings) for bucket in buckets}
            with contextlib.closing(self._offloaded[device].run(segments)) as updated:
                for bucket in updated:
                    yield [bucket]

    def order(self, work: Work) -> list[list[Bucket]]:
        """What `update` yields."""
        order = list(launches(bucket for bucket in work if not bucket.kind.offloaded))
        for buckets in _offloaded_by_device(work).values():
            order += [[bucket] for bucket in from_both_ends(buckets)]
        return order

    def _segments(self, items: list[Item], settings: dict[tuple, AdamSettings]) -> list[AdamSegment]:
        """Counts the step, and says what the kernel is to do for each parameter."""
        states = [self._state.optimizer.state[item.zparam.public] for item in items]
        counters = [_counter_on_cpu(state) for state in states]
        one = torch.ones((), dtype=torch.float32, device="cpu")  # A number would be made a tensor for each counter.
        torch_tensors.foreach_add_(counters, one, alpha=1)
        segments = []
        for (zparam, group, grad), state, step in zip(items, states, map(Tensor.item, counters)):
            assert grad is not None
            if (key := (id(group), step)) not in settings:
                settings[key] = _settings(self._state.optimizer, group, step)
            moments = state["exp_avg"].shard.local, state["exp_avg_sq"].shard.local
            values = grad.unscaled() if grad.local is None else grad.local  # An offloaded update itself waits for it.
            segments.append(AdamSegment(zparam.master, zparam.weight, values, grad.factor, *moments, settings[key]))
        return segments


def _is_plain(group: dict) -> bool:
    on_cpu = all(not isinstance(value, Tensor) or value.is_cpu for value in (group["lr"], *group["betas"]))
    return on_cpu and not any(group.get(name) for name in ("amsgrad", "capturable", "differentiable"))


def _settings(optimizer: Optimizer, group: dict, step: float) -> AdamSettings:
    if isinstance(optimizer, _DEEPSPEED_ADAMS):
        decoupled, maximize = bool(optimizer.adam_w_mode), False
        if not group["bias_correction"]:
            step = math.inf  # The correction divides by 1 - beta**step, which is then 1.
    else:
        decoupled, maximize = group["decoupled_weight_decay"], group["maximize"]
    return AdamSettings(
        lr=float(group["lr"]),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        eps=group["eps"],
        weight_decay=group["weight_decay"],
        decoupled=decoupled,
        maximize=maximize,
        step=step,
    )


def _counter_on_cpu(state: dict[str, Any]) -> Tensor:
    """A loaded state may have it on the GPU, or as a number."""
    step = state["step"]
    if not (isinstance(step, Tensor) and step.is_cpu and step.is_floating_point()):
        step = state["step"] = torch.tensor(float(step), dtype=torch.float32, device="cpu")
    return step


def _offloaded_by_device(work: Work) -> dict[torch.device, list[Bucket]]:
    by_device: dict[torch.device, list[Bucket]] = {}
    for bucket in work:
        if bucket.kind.offloaded:
            by_device.setdefault(bucket.kind.device, []).append(bucket)
    return by_device
