"""What the ranks say to each other in a step, before and after each has updated its shards.

meet          their hyperparameters' digests, and whether one of them has to refuse
agreed_work   whether their gradients have one history; weights that were written to reach the masters
share         the new weights, and then whether any rank failed
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _buffers, _torch
from ._admission import refuse_step_in_backward
from ._audit import Audit
from ._buckets import Bucket
from ._collectives import Pending
from ._errors import ZeroError, announce, warn_once
from ._gradients import live, lost_write
from ._hyperparameters import Hyperparameters, differing
from ._model import ShardedModel
from ._optimizer_kinds import Sharding
from ._optimizer_state import OptimizerState
from ._pieces import Piece
from ._slots import Slot
from ._updates import Item, Work, new_adam_state

Members = list[tuple[dict, Slot]]  # an optimizer's parameters, each with its group


class _Note(NamedTuple):
    """What a rank brings to the step."""

    refusal: str | None
    hyperparameters: int
    members: int
    buffers: int
    diverged: list[int]  # the ids of stage-3 buckets that it has written to alone


class StepProtocol:
    def __init__(self, state: OptimizerState, models: list[ShardedModel], optimizer_id: int) -> None:
        self._state, self._models, self._runtime = state, models, state.runtime
        self._optimizer_id = optimizer_id
        self.hyperparameters = Hyperparameters(state.optimizer)
        self.calls_closure = False  # the optimizer's own code decides how often the ranks meet in one step
        self._audit = Audit(state.runtime.wire)
        self._buffers: dict[str, Tensor] | None = None  # between `meet` and `agreed_work`
        self._guests: dict[Slot, tuple[Tensor, Tensor]] = {}
        self._stepped_at = -1

    def has_used_gradients(self) -> bool:
        return self._stepped_at == self._runtime.gradients.serial

    # Before the update

    def meet(self, members: Members) -> list[Any]:
        runtime, slots = self._runtime, [slot for _, slot in members]
        runtime.window.commit()
        with _torch.internal():
            refusal = _refusal([slot for slot in slots if slot.trainable])
            if runtime.wire.world == 1:
                return [_Note(refusal, 0, 0, 0, [])]
            buckets = {slot.bucket for slot in slots if slot.bucket and slot.trainable}
            self._buffers = self._changed_buffers()
            note = _Note(
                refusal,
                self.hyperparameters.digest(),
                hash(tuple(slot.id for slot in slots)),
                _buffers.outline(self._buffers),
                [bucket.id for bucket in buckets if bucket.writes.diverged],
            )
        label = f"step() of {type(self._state.optimizer).__name__} #{self._optimizer_id}"
        return runtime.coordinator.meet(label, tuple(note), joinable=0 if self.calls_closure else self._optimizer_id)

    def agreed_work(self, members: Members, received: list[Any]) -> Work:
        """A rank that has joined has no note among those `received`."""
        notes = [note and _Note(*note) for note in received]
        self._require_agreement(notes)
        members = [member for member in members if member[1].trainable]
        slots = [slot for _, slot in members]
        with _torch.internal():
            grads = self._runtime.gradients.checked(slots)
            self._broadcast_buffers(notes)
            self._take_in_writes(slots, {key for note in notes if note for key in note.diverged})
            work: Work = {}
            for (group, slot), grad in zip(members, self._unless_overflowed(grads)):
                if grad is not None or self._state.sharding is Sharding.REPLICATED:
                    assert slot.bucket is not None
                    self._state.shard(slot)
                    work.setdefault(slot.bucket, []).append(Item(slot, group, grad))
            if self._runtime.wire.world > 1:
                self._audit.sample(list(work), list(self._runtime.gradients.factors))
            self._runtime.gradients.factors.clear()
        return work

    def _require_agreement(self, notes: list[_Note | None]) -> None:
        present = [note for note in notes if note]
        for note in present:
            if note.refusal:
                raise ZeroError(note.refusal)
        if len(present) < len(notes) or len({note.hyperparameters for note in present}) > 1:
            self.hyperparameters.require_equal(self._runtime.wire, [note is not None for note in notes])
        if len({note.members for note in present}) > 1:
            raise differing("their groups have the same sizes, but other parameters")

    def _changed_buffers(self) -> dict[str, Tensor]:
        found = (model.buffers.changed() if model.buffers else {} for model in self._models)
        return {f"{number}:{path}": buffer for number, each in enumerate(found) for path, buffer in each.items()}

    def _broadcast_buffers(self, notes: list[_Note | None]) -> None:
        buffers, self._buffers = self._buffers, None
        if len(notes) > 1 and any(model.buffers for model in self._models):
            # DDP takes rank 0's, or once some ranks have joined, those of the last rank that has not.
            source = 0 if all(notes) else max(rank for rank, note in enumerate(notes) if note)
            alike = len({note and note.buffers for note in notes}) == 1
            _buffers.broadcast(
                self._changed_buffers() if buffers is None else buffers, self._runtime.wire, source, alike
            )

    def _take_in_writes(self, slots: list[Slot], diverged_ids: set[int]) -> None:
        self._runtime.window.release_all()
        diverged = [self._runtime.coordinator.find(key) for key in sorted(diverged_ids)]
        if diverged:
            self._audit.compare_stage_3(diverged)
        self._guests = self._models[0].bring_home(slots)
        for bucket in diverged:  # a rank that still holds the weights must see what the owners have kept
            bucket.take_first_replicas()
            bucket.share(keep=bucket.flat is not None)
            bucket.wait()

    def _unless_overflowed(self, grads: list[Piece | None]) -> list[Piece | None]:
        """Does what a DeepSpeed file asks about overflow."""
        for model in self._models:
            config = model.config
            if config.sections.precision == "fp16" and not model.has_scaler and any(grads):
                warn_once(
                    f"{config.source} enables fp16, but no GradScaler has unscaled these gradients, so small ones "
                    "vanish and an overflow reaches the weights. Use torch.amp.GradScaler in the loop, or bf16."
                )
        pieces = [piece for piece in grads if piece]
        if not pieces or not any(model.config.sections.skips_overflow for model in self._models):
            return grads
        self._runtime.ledger.measure(pieces, 2.0)
        if pieces[0].norm[1].isfinite().all():  # type: ignore[index]
            return grads
        if self._runtime.wire.rank == 0:
            announce("the gradients overflowed, so this step is skipped, as check_grad_overflow asks")
        return [None] * len(grads)

    def make_adam_state(self, work: Work) -> None:
        """This is when memory most often runs out. If it does on any rank, all raise, and nothing has changed."""
        states = self._state.optimizer.state
        if new := [item.slot for items in work.values() for item in items if not states.get(item.slot.param)]:
            made: dict[Tensor, Any] = {}
            failure = None
            try:
                made = {slot.param: new_adam_state(self._state, slot) for slot in new}
            except (RuntimeError, MemoryError, OSError) as error:
                failure = error
            self._raise_on_all(self._runtime.wire.exchange(_told(failure)), failure, "No weight has changed.")
            states.update(made)

    # After the update

    def share(
        self,
        work: Work,
        updates: Iterable[list[Bucket]],
        order: Callable[[], list[list[Bucket]]],
        failure: Exception | None = None,
    ) -> None:
        """Gathers new weights wherever a rank holds old ones. Afterwards a rank alone may use those.

        `updates` yields buckets in `order` as their shards become current. If it raises, this rank still makes every
        collective that the others are making, and then all raise.
        """
        wire, failures = self._runtime.wire, [failure] if failure else []
        held = {bucket.id for bucket in work if bucket.unit and bucket.flat is not None}
        if any(bucket.unit for bucket in work):
            held = held.union(*wire.exchange(held))
        gathers: list[Pending | Bucket] = []
        for buckets in _despite_errors(updates, order, failures):
            if resident := [flat for bucket in buckets if bucket.unit is None and (flat := bucket.flat) is not None]:
                gathers.append(wire.shards.all_gather_(*resident))
            for bucket in buckets:
                if bucket.id in held:
                    bucket.share(keep=bucket.flat is not None)
        failure = failures[0] if failures else None
        reports = wire.exchange((_told(failure), self._audit.report()))
        for pending in [*gathers, *work]:
            pending.wait()
        self._return_guests()
        torch.autograd.graph.increment_version([s.param for items in work.values() for s, _, grad in items if grad])
        self._stepped_at = self._runtime.gradients.serial
        advice = "The other shards may have been updated, so load a checkpoint before you go on."
        self._raise_on_all([told for told, _ in reports], failure, advice)
        if self._audit.compare([report for _, report in reports]):
            for bucket in work:
                bucket.take_first_replicas()

    def _return_guests(self) -> None:
        """Parameters go back to the memory that the user gave them."""
        while self._guests:
            slot, (guest, updated) = self._guests.popitem()
            slot.param.__class__, slot.data = slot.cls, None
            slot.param.data = guest.copy_(updated)

    def _raise_on_all(self, told: list[str | None], mine: Exception | None, advice: str) -> None:
        if any(told):
            self._return_guests()
            self._state.after_failure()
            rank = next(rank for rank, text in enumerate(told) if text)
            raise mine or ZeroError(f"step() failed on rank {rank}. {advice} It raised {told[rank]}")


def _told(failure: Exception | None) -> str | None:
    return None if failure is None else f"{type(failure).__name__}: {failure}"


def _despite_errors(
    updates: Iterable[list[Bucket]], order: Callable[[], list[list[Bucket]]], failures: list[Exception]
) -> Iterator[list[Bucket]]:
    done = 0
    try:
        for buckets in updates:
            yield buckets
            done += 1
    except ZeroError:  # a peer is lost
        raise
    except Exception as error:
        failures.append(error)
        yield from order()[done:]


def _refusal(slots: list[Slot]) -> str | None:
    """Why this rank cannot step. It is told to the others, so that all raise."""
    if len(set(slots)) < len(slots):
        twice = next(slot.name for slot in slots if slots.count(slot) > 1)
        return f"{twice} is in the optimizer twice. List a tied parameter once, as model.parameters() does."
    for slot in slots:
        if (piece := live(slot)) and piece.aliases and (problem := lost_write(slot, piece)):
            return problem
    for slot in slots[:1]:
        if (slot.master.dtype, slot.master.device) != (slot.param.dtype, slot.param.device):
            refuse_step_in_backward(slot.name, slot.param)
    return _tied_through_data(slots) if not all(slot.at_home() for slot in slots) else None


def _tied_through_data(slots: list[Slot]) -> str | None:
    spans = []
    for slot in slots:
        if not slot.at_home():
            spans.append((slot.param.data_ptr(), slot.param.nbytes, slot.name))
        elif (storage := slot.alias()) is not None:
            spans.append((storage.data_ptr(), storage.nbytes(), slot.name))
    for (start, size, first), (next_start, _, second) in itertools.pairwise(sorted(s for s in spans if s[1])):
        if next_start < start + size:
            return (
                f"{first} and {second} share memory since one's .data was assigned, but each has shards of its own, "
                "so one update would overwrite the other. Tie them by using one Parameter in both places "
                "(b.weight = a.weight), or assign a clone()."
            )
    return None
