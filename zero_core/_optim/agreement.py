"""The first half of a step: the ranks meet, check that they are about to do the same, and list the work."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from .._base import torch_optim
from .._base.errors import ZeroError, announce, warn_once
from .._base.modes import internal
from .._comm.coordinator import Coordinator
from .._grads.dot_grad import live_shard
from .._grads.gradients import Gradients
from .._grads.local_shard import GradShard
from .._params import buffers
from .._params.exact import Assignments
from .._params.model_params import ModelParams, attached_models
from .._params.param import ParamState, ZeroParam
from .._stage3.unshard_manager import UnshardManager
from .._storage import disk
from .audit import Audit
from .hyperparameters import Hyperparameters, differing
from .kinds import Sharding, refusal_of_split_tensors
from .state import OptimizerState
from .work import Item, Work

Members = list[tuple[dict, ZeroParam]]  # an optimizer's parameters, each after its group


class _Note(NamedTuple):
    """What a rank brings to the meeting. The numbers are digests, so that it stays short."""

    refusal: str | None
    hyperparameters: int
    members: int
    buffers: int
    diverged: list[int]  # the ids of the stage-3 buckets that it has written to alone


class Agreed(NamedTuple):
    work: Work
    assignments: Assignments
    is_routine: bool  # The ranks' summaries were alike, so none holds stage-3 weights, and the audit has passed.


class StepAgreement:
    def __init__(
        self,
        state: OptimizerState,
        models: list[ModelParams],
        coordinator: Coordinator,
        gradients: Gradients,
        unshard: UnshardManager,
        audit: Audit,
    ) -> None:
        """`models` is the optimizer's own list, which changes as it joins and leaves them."""
        self._state = state
        self._models = models
        self._coordinator = coordinator
        self._comm = coordinator.comm
        self._gradients = gradients
        self._unshard = unshard
        self._audit = audit
        self.hyperparameters = Hyperparameters(state.optimizer)
        self._buffers: dict[str, Tensor] | None = None  # between `meet` and `agree`

    def meet(self, members: Members, joinable: int) -> list[Any]:
        """Waits for the other ranks, and returns their notes."""
        zparams = [zparam for _, zparam in members]
        self._unshard.commit_writes()
        with internal():
            trainable = [zparam for zparam in zparams if zparam.trainable]
            refusal = self._disk_refusal() or next(_reasons_to_refuse(trainable), None)
            if self._comm.slices is not None:  # A split parameter may have been unfrozen or added since `shard`.
                refusal = refusal or refusal_of_split_tensors(self._state.optimizer, self._comm.world)
            if self._comm.world == 1:
                return [_Note(refusal, 0, 0, 0, [])]
            self._buffers = self._changed_buffers()
            note = _Note(
                refusal,
                self.hyperparameters.digest(),
                hash(tuple([zparam.id for zparam in zparams])),
                buffers.outline(self._buffers),
                [bucket.id for bucket in {zparam.home for zparam in trainable} if bucket.writes.diverged],
            )
        label = f"step() of {type(self._state.optimizer).__name__} #{self._state.id}"
        summary = None if note.diverged or self._comm.slices else functools.partial(self._summary, trainable)
        return self._coordinator.meet(label, tuple(note), joinable, summary)

    def _summary(self, zparams: list[ZeroParam]) -> tuple | None:
        """All that the ranks would compare in the rest of a routine step."""
        if self._unshard.holds_weights or ParamState.ASSIGNED in [zparam.state for zparam in zparams]:
            return None
        updated = [z for z in zparams if self._state.sharding is Sharding.REPLICATED or live_shard(z)]
        buckets = list(dict.fromkeys([zparam.home for zparam in updated]))
        return self._gradients.grad_norms.summary(zparams), self._audit.preview(buckets)

    def agree(self, members: Members, received: list[Any]) -> Agreed:
        """All ranks call it with the notes. A rank that has run out of data has None there."""
        notes = [None if note is None else _Note(*note) for note in received]
        self._require_same_step(notes)
        members = [(group, zparam) for group, zparam in members if zparam.trainable]
        zparams = [zparam for _, zparam in members]
        grad_norms, is_routine = self._gradients.grad_norms, self._coordinator.alike
        with internal():
            grads = grad_norms.agreed_shards(zparams)
            if self._overflowed([grad for grad in grads if grad]):
                grads = [None] * len(grads)
            self._broadcast_buffers(notes)
            assignments = self._take_in_writes(zparams, {key for note in notes if note for key in note.diverged})
            for model in attached_models():
                model.lost_updates.count_step(model.zparams, model.optimizers)
            work: Work = {}
            for (group, zparam), grad in zip(members, grads):
                # A replicated optimizer may use parameters that have no gradient, as in a sum over all of them.
                if grad is not None or self._state.sharding is Sharding.REPLICATED:
                    self._state.shard(zparam)
                    work.setdefault(zparam.home, []).append(Item(zparam, group, grad))
            if self._comm.world > 1:
                self._audit.sample(list(work), list(grad_norms.gpu_factors), previewed=is_routine)
            grad_norms.gpu_factors.clear()
            grad_norms.forget_norm()
        return Agreed(work, assignments, is_routine)

    def _disk_refusal(self) -> str | None:
        disk.wait_for_all()
        if error := disk.take_error():
            return f"Rank {self._comm.rank}: {error} No weight has changed. Zero the gradients before you go on."
        return next((f"An earlier {model.store.damage}" for model in self._models if model.store.damage), None)

    def _require_same_step(self, notes: list[_Note | None]) -> None:
        present = [note for note in notes if note]
        for note in present:
            if note.refusal:
                raise ZeroError(note.refusal)
        if len(present) < len(notes) or len({note.hyperparameters for note in present}) > 1:
            self.hyperparameters.require_equal(self._comm, [note is not None for note in notes])
        if len({note.members for note in present}) > 1:
            raise differing("their groups have the same sizes, but other parameters")

    def _overflowed(self, grads: list[GradShard]) -> bool:
        """Does what a DeepSpeed file asks about overflow."""
        if not grads:
            return False
        for model in self._models:
            if model.config.sections.precision == "fp16" and model not in self._gradients.overflows.scaled_models:
                warn_once(
                    f"{model.config.source} enables fp16, but no GradScaler has unscaled these gradients, so small "
                    "ones vanish and an overflow reaches the weights. Use torch.amp.GradScaler in the loop, or bf16."
                )
        if not any(model.config.sections.skips_overflow for model in self._models):
            return False
        norms = self._gradients.grad_norms.measure(grads, 2.0)
        overflowed = norms is not None and not norms.isfinite().all()
        if overflowed and self._comm.rank == 0:
            announce("the gradients overflowed, so this step is skipped, as check_grad_overflow asks")
        return overflowed

    def _changed_buffers(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for number, model in enumerate(self._models):
            if model.buffers is not None:
                found |= {f"{number}:{path}": buffer for path, buffer in model.buffers.changed().items()}
        return found

    def _broadcast_buffers(self, notes: list[_Note | None]) -> None:
        changed, self._buffers = self._buffers, None
        if self._comm.world > 1 and any(model.buffers for model in self._models):
            # DDP takes rank 0's, or once some ranks have joined, those of the last rank that has not.
            source = 0 if all(notes) else max(rank for rank, note in enumerate(notes) if note)
            alike = len({note and note.buffers for note in notes}) == 1
            buffers.broadcast(self._changed_buffers() if changed is None else changed, self._comm, source, alike)

    def _take_in_writes(self, zparams: list[ZeroParam], diverged_ids: set[int]) -> Assignments:
        self._unshard.release_all()
        diverged = [self._coordinator.find(key) for key in sorted(diverged_ids)]
        if diverged:
            self._audit.compare_stage_3(diverged)
        assignments = Assignments(zparams)
        for bucket in assignments.opened:
            if not bucket.kind.unit.pins:
                self._unshard.drop(bucket)
        for bucket in diverged:  # A rank that still holds the weights must see what the owners have kept.
            bucket.take_first_replicas_values()
            bucket.launch_gather(keep=bucket.weights.is_gathered)
            bucket.wait()
        return assignments


def _reasons_to_refuse(zparams: list[ZeroParam]) -> Iterator[str]:
    """Why this rank cannot step. The first is told to the others, so that all raise."""
    if len(set(zparams)) < len(zparams):
        twice = next(zparam.name for zparam in zparams if zparams.count(zparam) > 1)
        yield f"{twice} is in the optimizer twice. List a tied parameter once, as model.parameters() does."
    for zparam in zparams:
        if (shard := live_shard(zparam)) and shard.aliases and (problem := shard.lost_write(zparam.name)):
            yield problem
    if zparams and torch_optim.steps_in_backward(zparams[0].param):  # Each such optimizer has one parameter.
        master, param = zparams[0].master, zparams[0].param
        if (master.dtype, master.device) != (param.dtype, param.device):
            yield steps_in_backward_refusal(zparams[0].name)
    if ParamState.ASSIGNED in [zparam.state for zparam in zparams]:  # Settling the gradients has brought it up to date.
        yield from _ties_through_data(zparams)


def steps_in_backward_refusal(name: str) -> str:
    return (
        f"{name} is stepped by _apply_optimizer_in_backward, whose hook torch drops when the weight is cast or "
        "offloaded. Step its optimizer from param.register_post_accumulate_grad_hook, or after backward."
    )


def _ties_through_data(zparams: list[ZeroParam]) -> Iterator[str]:
    spans = []
    for zparam in zparams:
        if not zparam.is_in_bucket():
            spans.append((zparam.param.data_ptr(), zparam.param.nbytes, zparam.name))
        elif (storage := zparam.live_storage()) is not None:
            spans.append((storage.data_ptr(), storage.nbytes(), zparam.name))
    spans = sorted(span for span in spans if span[1])
    for (start, size, first), (next_start, _, second) in itertools.pairwise(spans):
        if next_start < start + size:
            yield (
                f"{first} and {second} share memory since one's .data was assigned, but each has shards of its own, "
                "so one update would overwrite the other. Tie them by using one Parameter in both places "
                "(b.weight = a.weight), or assign a clone()."
            )
