"""Completes the gradients at the end of backward, and is the door to this layer for all others.

    autograd ─► GradAccumulator ─► GradReducer ─► GradShard ◄─ ShardedTensor, which is `.grad`
                                                      ▲
                                                  GradNorms

One serves all the models on a process group, since one backward may cross several.
"""

from collections.abc import Container, Iterable, Mapping
from typing import Protocol

import torch
from torch import Tensor

from .._base.modes import internal
from .._base.torch_compile import refuse_compiled_autograd
from .._base.torch_tensors import grad_of
from .._comm.coordinator import Coordinator
from .._comm.messages import bit_mask, set_bits
from .._comm.requests import Phase
from .._params.model_params import ModelParams
from .._params.param import PARAMS, ZeroParam
from .._storage.streams import refuse_capture
from .accumulator import GradAccumulator
from .backward_end import BackwardEnd
from .dot_grad import SpareGrads, live_shard
from .grad_offload import GradOffload
from .local_shard import GradShard
from .norms import GradNorms, OverflowLog
from .reducer import GradReducer
from .registry import ShardRegistry


class GatheredWeights(Protocol):
    """What the end of backward needs of stage 3."""

    @property
    def in_forward(self) -> bool: ...
    def end_pass(self) -> None: ...


class Gradients:
    def __init__(
        self,
        coordinator: Coordinator,
        registry: ShardRegistry,
        offloads: Mapping[torch.device, GradOffload],
        gathered: GatheredWeights,
    ) -> None:
        self.id = coordinator.register(self)
        self._coordinator = coordinator
        self._registry = registry
        self._gathered = gathered
        self._spares = SpareGrads(registry, self)
        self.backward_end = BackwardEnd(self._at_start_of_backward, self._at_end_of_backward)
        self.reducer = GradReducer(coordinator, self._spares, offloads)
        self.accumulator = GradAccumulator(self.reducer, self._spares, self.backward_end.expect)
        self.grad_norms = GradNorms(coordinator, registry)
        self.overflows = OverflowLog(coordinator.comm.rank)
        self._some_rank_holds = False  # gradients that it has not sent, as in no_sync
        self._finishing = False

    # After backward

    def settle(self, models: Iterable[ModelParams] = (), refresh: bool = True) -> None:
        """Completes the gradients before they are used, with any that the program has assigned in `models`."""
        self._apply_postponed()
        self.settle_for_meeting(models, refresh)

    def _apply_postponed(self) -> None:
        if self.grad_norms.postponed and not self._finishing:
            self._coordinator.catch_up()

    def settle_for_meeting(self, models: Iterable[ModelParams] = (), refresh: bool = True) -> None:
        """Like `settle`, but it leaves a clip's factor to the round that comes next."""
        if self._finishing:
            return
        with internal():
            if not (refresh and self._is_unfinished()):  # Otherwise `_finish_backward` does this.
                self._collect_assigned(models, refresh=refresh)
            if self._is_unfinished() or self.accumulator.held:
                self._finish_backward(models if refresh else (), everything=True)

    def _is_unfinished(self) -> bool:
        return bool(self.accumulator.reached or self.reducer.staged or self._some_rank_holds)

    def _at_start_of_backward(self) -> None:
        refuse_capture("the backward")
        refuse_compiled_autograd()
        self._apply_postponed()

    def _at_end_of_backward(self) -> None:
        self._finish_backward((), everything=False)

    def _finish_backward(self, more_models: Iterable[ModelParams], everything: bool) -> None:
        """Sends the rest, and waits for the other ranks' backwards. It may run any number of times."""
        accumulator = self.accumulator
        models = list(dict.fromkeys((*accumulator.reached, *more_models)))
        accumulator.reached.clear()
        self.backward_end.reset()
        self._finishing = True
        try:
            with internal():
                self._gathered.end_pass()
                self.reducer.flush()
                self._collect_assigned(models, skip=() if everything else accumulator.arrived)
                accumulator.send_held(also_in_no_sync=everything)
                self.reducer.flush()
                is_steps_last = everything or any(not model.no_sync for model in models)
                if is_steps_last:
                    self._coordinator.request(Phase.BACKWARD_END, self.publish, summary=self._report)
                elif models or not self._gathered.in_forward:
                    self._coordinator.request(Phase.MICRO_END, self.publish, summary=self._report)
        finally:
            self._finishing = False

    def _collect_assigned(
        self, models: Iterable[ModelParams], skip: Container[ZeroParam] = (), refresh: bool = True
    ) -> None:
        """Takes plain tensors out of `.grad`: the program's own, and torch's for parameters that had no bucket."""
        for model in models:
            if refresh:
                model.refresh(skip=skip)
            for zparam in model.zparams:
                is_plain = zparam.trainable and live_shard(zparam) is None and grad_of(zparam.param) is not None
                if is_plain and not zparam.no_longer_fits():
                    self.accumulator.claim(zparam)

    def _arrived(self) -> dict[int, GradShard]:
        return {zparam.id: shard for zparam, shard in self.accumulator.arrived.items() if live_shard(zparam) is shard}

    def _report(self) -> tuple[int, bool]:
        """A bit for each parameter that this rank has had a gradient for, and whether it holds any back."""
        return bit_mask(self._arrived()), bool(self.accumulator.held)

    def publish(self) -> None:
        """A request. Waits for all reductions. A parameter then has a `.grad` on every rank or on none."""
        accumulator, coordinator = self.accumulator, self._coordinator
        self.reducer.drain()
        shards = self._arrived()
        had_none = not shards
        mine = bit_mask(shards)
        accumulator.arrived = {}
        report = (mine, bool(accumulator.held))
        reports = [report] if coordinator.alike else coordinator.comm.exchange(report)
        self._some_rank_holds = any(holds for _, holds in reports)
        self.grad_norms.ranks_are_level()

        only_others = 0
        for theirs, _ in reports:
            only_others |= theirs & ~mine
        if not had_none:
            self.grad_norms.forget_norm()
        elif only_others:
            self.grad_norms.others_ran_backward()
        for key in set_bits(only_others):
            zparam = self._coordinator.find(key)
            if had_none and zparam.param.grad is None:
                self.grad_norms.gradients_appeared += 1
            shards[key] = accumulator.claim(zparam, contributes=False)
        for key, shard in shards.items():
            if shard.key is None:
                self._registry.enter(shard, key, self.reducer.serial)
        self._spares.clear()

    # What operations on `.grad` need

    def before_edit(self, shards: list[GradShard]) -> None:
        self.settle()
        if not self._finishing and self._coordinator.comm.world > 1:
            self.grad_norms.wait_before_edit(shards)

    def contribute(self, shard: GradShard, contribution: Tensor, replace: bool) -> bool:
        """`grad += tensor` or `grad.copy_(tensor)`. The ranks' tensors may differ, so they are averaged."""
        zparam = PARAMS.get(shard.param_id)
        if self._coordinator.comm.world == 1 or zparam is None or live_shard(zparam) is not shard:
            return False
        if replace:
            # Within a sweep, to settle would send the gradients that were replaced before this one, each on its own.
            if self._is_unfinished() or not self.grad_norms.edit_sweep.is_under_way:
                self.before_edit([shard])
            shard.zero()
            shard.unsent = None
        self.accumulator.hold(zparam, self.accumulator.claim(zparam), contribution)
        return True

    def catch_stray(self, shard: GradShard, grad: Tensor) -> bool:
        return self.accumulator.catch_stray(shard, grad)

    def norms(self, shards: list[GradShard], order: float) -> bool:
        grad_norms = self.grad_norms
        before = grad_norms.gradients_appeared
        self.settle()
        measured = grad_norms.request(shards, order)
        if measured and grad_norms.gradients_appeared != before:
            grad_norms.norm_is_short = True
        return measured

    def scale(self, shards: list[GradShard], factor: Tensor) -> None:
        self.settle_for_meeting()
        if self._finishing or self._coordinator.comm.world == 1:
            self.grad_norms.scale(shards, factor)
        else:
            self.grad_norms.scale_after_wait(shards, factor)

    def after_unscale(self, shard: GradShard, finite: bool, found_inf: Tensor, inv_scale: Tensor) -> None:
        if zparam := PARAMS.get(shard.param_id):
            self.overflows.note(zparam, finite, found_inf, inv_scale)
