"""From autograd to `.grad`: gradients are staged by bucket, reduced during backward, and added to the pieces.

`param.grad` is the source of truth. A piece counts only while the parameter still holds it, so every way of zeroing
works without a hook. One object serves all models on a process group, since one backward may cross several.

A hook runs with cold caches, at a third of the speed of a loop. So what can be done for a whole bucket is: its `.grad`s
are made when the first gradient comes, and its gradients are copied when the last one does.
"""

import threading
from collections import deque
from collections.abc import Container, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _torch
from ._buckets import Bucket
from ._collectives import Pending
from ._coordinator import Phase
from ._errors import ZeroError, warn_once
from ._pieces import Piece
from ._sharded import Sharded
from ._slots import SLOTS, WATCHED, Slot
from ._streams import Lane

if TYPE_CHECKING:
    from ._model import ShardedModel
    from ._runtime import Runtime

_FACTORS = 8  # the last few are enough to tell that ranks clip differently


@dataclass
class _Staging:
    """This rank's own gradients for one bucket, until they are reduced."""

    waiting: dict[Slot, Sharded | None]  # a guess at what is still to come; its `.grad`, if `_keep` may serve it
    lane: Lane
    wholes: dict[Slot, tuple[Piece, Tensor]] = field(default_factory=dict)
    wide: bool = False  # holds a sum, so it is in fp32


def live(slot: Slot) -> Piece | None:
    """The piece behind the parameter's `.grad`, unless that is None or a tensor of the user's."""
    grad = slot.param.grad
    if type(grad) is not Sharded or not (slot.trainable and grad.is_whole):
        return None
    piece = grad.piece
    return piece if piece.place is slot.place and piece.grad_of == slot.key else None


def whole_gradient(grad: Tensor) -> Tensor:
    """A plain tensor whose mean over ranks is the gradient."""
    if not isinstance(grad, Sharded):
        return grad.detach()
    whole = grad.piece.whole()
    if grad.piece.unsent is not None:
        whole += grad.piece.unsent
    return whole.as_strided(grad.shape, grad.stride(), grad.storage_offset())


class Gradients:
    def __init__(self, runtime: "Runtime") -> None:
        self.runtime = runtime
        self.id = runtime.coordinator.register(self)
        self._lock = threading.RLock()  # autograd has a thread for each device
        self.serial = 0
        self._backwards: set[int] = set()  # those that will tell us of their end
        self._models: dict[ShardedModel, None] = {}  # those that the unfinished backward has reached
        self._arrived: dict[Slot, Piece] = {}
        self._staged: dict[Bucket, _Staging] = {}
        self._flying: deque[tuple[Pending, Bucket, list[Piece], torch.dtype]] = deque()
        self._unclaimed: dict[Slot, Sharded] = {}  # becomes `.grad` if some rank has a gradient
        self._unsent: dict[Slot, Piece] = {}
        self._owed = False  # some rank has unsent gradients
        self._finishing = False
        self._edited: set[int] = set()  # ids of pieces, since this rank last waited for the others
        self._normed: set[int] = set()  # likewise
        self.latecomers = 0  # gradients that appeared while this rank only served other ranks' backwards
        self.short_norm = False  # some did so during its last norm, whose list of gradients was made without them
        self.factors: deque[Tensor] = deque(maxlen=_FACTORS)  # on a GPU, that have scaled gradients since the last step
        self._lanes: dict[torch.device, Lane] = {}
        self._unshared = _torch.references_of_new_gradients()

    def _lane(self, device: torch.device) -> Lane:
        """All work on one backward's gradients runs on one stream."""
        return self._lanes.get(device) or self._lanes.setdefault(device, Lane(device))

    def _on_lane(self, device: torch.device) -> AbstractContextManager:
        return self._lane(device).entered()

    # During backward

    def on_hook(self, slot: Slot, grads: tuple[Any]) -> bool:
        with self._lock, _torch.unseen():
            if slot.trainable and _torch.references(grads) in self._unshared and self._keep(slot, grads[0]):
                return True
            return self.arrive(slot, grads[0])

    def _keep(self, slot: Slot, grad: Tensor) -> bool:
        """The usual case of `arrive`, for a gradient that nothing else holds and so needs no copy."""
        param, owner = slot.param, slot.owner
        if not param.requires_grad or grad.requires_grad or (owner.no_sync and owner.holds_gradients):
            return False
        self._models[owner] = None
        self.expect_end()
        staging = self._staged.get(slot.bucket) or self._open(slot)  # type: ignore[arg-type]
        if (sharded := staging.waiting.get(slot)) is None or not staging.lane.is_current():
            return False
        piece = sharded.piece
        if piece.unsent is not None:
            return False
        if param.grad is not sharded:
            if param.grad is not None or self._unclaimed.get(slot) is not sharded:
                return False
            param.grad = self._unclaimed.pop(slot)
        piece.contributed = True
        self._add(staging, slot, piece, grad)
        return True

    def arrive(self, slot: Slot, grad: Tensor | None) -> bool:
        """Takes a gradient from autograd. False leaves it to torch, and the end of backward picks it up."""
        keeps_graph = grad is not None and grad.requires_grad and torch.is_grad_enabled()
        with self._lock, _torch.internal():
            self._models[slot.owner] = None
            self.expect_end()
            if grad is None:
                return True
            if not slot.param.requires_grad:
                warn_once(
                    "a parameter was frozen between its forward and backward, so its gradient is dropped, as in plain "
                    "PyTorch. PEFT's set_adapter() freezes the other adapters: unfreeze them before backward."
                )
                return True
            _refuse_unsupported(slot, grad, keeps_graph)
            if not slot.trainable or slot.departed():
                if isinstance(slot.param.grad, Sharded):
                    slot.param.grad = whole_gradient(slot.param.grad).to(grad)
                return False
            piece = self._claim(slot)
            with self._on_lane(piece.device):
                (self._hold if slot.owner.holds_gradients else self._stage)(slot, piece, grad)
            return True

    def caught_stray(self, piece: Piece, grad: Tensor) -> bool:
        """Takes a gradient that torch is adding to `.grad` itself, from a node made behind our back."""
        node: Any = _torch.running_node()
        if piece.grad_of is None or id(getattr(node, "variable", None)) != piece.grad_of or WATCHED in node.metadata:
            return False
        if (slot := SLOTS.get(piece.grad_of)) is None or live(slot) is not piece:
            return False
        slot.watch()
        return self.arrive(slot, grad)

    def contribute(self, piece: Piece, share: Tensor, replace: bool) -> bool:
        """`grad += tensor` or `grad.copy_(tensor)`. The ranks' tensors may differ, so they are averaged."""
        slot = SLOTS.get(piece.grad_of or 0)
        if self.runtime.wire.world == 1 or slot is None or live(slot) is not piece:
            return False
        if replace:
            if self._models or self._staged or self._owed or not self._edited:
                self.before_edit([piece])
            piece.zeroed()
            piece.unsent = None
        self._hold(slot, self._claim(slot), share)
        return True

    def expect_end(self) -> None:
        if (backward := _torch.backward_id()) not in self._backwards and backward != -1:
            self._backwards.add(backward)
            _torch.at_end_of_backward(self._on_end)

    def _on_end(self) -> None:
        node: Any = _torch.running_node()
        if node is None:
            self._finish(everything=False)
            return

        def wait_for_outer_backward(*_: Any) -> None:
            handle.remove()
            self.expect_end()

        handle = node.register_hook(wait_for_outer_backward)

    def _claim(self, slot: Slot, own: bool = True) -> Piece:
        """The parameter's piece, made if need be. A tensor that the user put in `.grad` counts as this rank's share."""
        if (foreign := slot.param.grad) is None or (piece := live(slot)) is None:
            piece = self._unclaimed_of(slot).piece
            grad = self._unclaimed.pop(slot)
            if slot.param.grad_dtype not in (None, grad.dtype):  # the parameter was cast since it was made
                grad = Sharded.over(piece, slot.param.dtype)
            if foreign is not None:
                _refuse_unsupported(slot, foreign, keeps_graph=False)
                self._hold(slot, piece, whole_gradient(foreign))
                piece.note_source(foreign)
            slot.param.grad = grad
        elif piece.aliases and (problem := lost_write(slot, piece)):
            raise ZeroError(problem)
        piece.contributed |= own
        return piece

    def _unclaimed_of(self, slot: Slot) -> Sharded:
        if (grad := self._unclaimed.get(slot)) is None:
            bucket, param = slot.bucket, slot.param
            assert bucket is not None
            piece = Piece(self.runtime, slot.place, bucket.sum_dtype, bucket.device, slot.key)
            piece.offloaded = bucket.offloaded
            dtype = piece.dtype if param.grad_dtype is None else param.dtype  # GradScaler refuses fp16 gradients
            grad = self._unclaimed[slot] = Sharded.over(piece, dtype)
        return grad

    def _hold(self, slot: Slot, piece: Piece, grad: Tensor) -> None:
        if piece.unsent is None:
            piece.unsent = grad.to(piece.device, piece.dtype, copy=True)
        else:
            piece.unsent.add_(grad.to(piece.device))
        self._unsent[slot] = self._arrived[slot] = piece

    def _open(self, first: Slot) -> _Staging:
        bucket, waiting = first.bucket, dict[Slot, Any]()
        assert bucket is not None
        with _torch.internal():
            self._keep_budget(first.owner.bucket_bytes)
            again = first in self._arrived  # a block that is used twice: its other parameters will come again too
            for slot in bucket.slots:
                if not slot.param.requires_grad or (slot in self._arrived and not again):
                    continue
                if slot.departed():
                    waiting[slot] = None
                elif slot.param.grad is None:
                    waiting[slot] = self._unclaimed_of(slot)
                else:
                    waiting[slot] = slot.param.grad if (piece := live(slot)) and not piece.aliases else None
        staging = self._staged[bucket] = _Staging(waiting, self._lane(bucket.device))
        return staging

    def _stage(self, slot: Slot, piece: Piece, grad: Tensor | None) -> None:
        """Stages the sum of `grad`, which others may hold, and what is staged or unsent, which is ours."""
        bucket = slot.bucket
        assert bucket is not None
        staging = self._staged.get(bucket) or self._open(slot)
        staged_for, earlier = staging.wholes.get(slot, (None, None))
        first, *rest = (
            part for part in (piece.unsent, earlier if staged_for is piece else None, grad) if part is not None
        )
        is_sum = bool(rest) or first is piece.unsent
        staging.wide |= is_sum and _wire_dtype(bucket, wide=False) != piece.dtype
        whole = first.to(piece.dtype if is_sum else first.dtype, copy=first is grad)
        for part in rest:
            whole.add_(part)
        piece.unsent = None
        self._add(staging, slot, piece, whole)

    def _add(self, staging: _Staging, slot: Slot, piece: Piece, whole: Tensor) -> None:
        staging.wholes[slot], self._arrived[slot] = (piece, whole), piece
        staging.waiting.pop(slot, None)
        if not staging.waiting:
            self._reduce(slot.bucket)  # type: ignore[arg-type]

    def _keep_budget(self, limit: float) -> None:
        """A bucket that waits for an idle parameter is reduced without it."""
        while sum(bucket.nbytes for bucket in self._staged) > limit:
            self._reduce(max(self._staged, key=lambda bucket: bucket.nbytes))

    def _reduce(self, bucket: Bucket) -> None:
        self.runtime.coordinator.call(Phase.BACKWARD, bucket, "reduce", self._staged[bucket].wide)

    def launch(self, bucket: Bucket, wide: bool) -> None:
        """Reduces what this rank has for the bucket, or zeros. All ranks call it."""
        with self._on_lane(bucket.device):
            self._launch(bucket, wide)

    def _launch(self, bucket: Bucket, wide: bool) -> None:
        owner, dtype = bucket.slots[0].owner, _wire_dtype(bucket, wide)
        while len(self._flying) > 1 or (self._flying and self._flying[0][1].nbytes > owner.bucket_bytes):
            self._land()
        for pending, *_ in self._flying:
            pending.advance()
        staging = self._staged.get(bucket)
        # A sum is never rounded: it waits for its own request.
        staged = {} if staging is None or staging.wide > wide else self._staged.pop(bucket).wholes
        self.serial += 1
        pieces, wholes = [], []
        for slot in bucket.slots:
            piece = live(slot) or self._unclaimed_of(slot).piece
            staged_for, whole = staged.pop(slot, (None, None))
            piece.reduced(self.serial)
            pieces.append(piece)
            wholes.append(whole if staged_for is piece else None)
        flat = bucket.joined(wholes, dtype)
        pending = self.runtime.wire.reduce(flat, in_its_dtype=owner.config.reduce_dtype is not None)
        self._flying.append((pending, bucket, pieces, torch.promote_types(dtype, bucket.dtype)))

    def _land(self) -> None:
        pending, bucket, pieces, first_dtype = self._flying.popleft()
        mean = pending.wait()
        if bucket.offloaded:
            self.runtime.offload(bucket.device).land(bucket, mean, pieces, first_dtype)
            return
        all_first = all(piece.local is None for piece in pieces)  # only then may views keep the whole buffer alive
        if all_first:
            mean = mean.to(first_dtype)
        sums, parts = [], []
        for piece, part in zip(pieces, bucket.pieces_of(mean)):
            if piece.local is None:
                piece.local, piece.factor = part if all_first else part.to(first_dtype, copy=True), None
            else:
                sums.append(piece.values())
                parts.append(part)
        if sums:
            _torch.foreach_add_(sums, parts)

    def drain(self) -> None:
        while self._flying:
            with self._on_lane(self._flying[0][1].device):
                self._land()

    # After backward

    def settle(self, models: Iterable["ShardedModel"] = (), refresh: bool = True) -> None:
        """Completes the gradients before they are used, with any that the user has assigned in `models`."""
        if self._finishing:
            return
        with _torch.internal():
            unfinished = bool(self._models or self._staged or self._owed)
            if not (unfinished and refresh):
                unfinished |= self._collect(models, refresh=refresh)
            if unfinished:
                self._models.update(dict.fromkeys(models if refresh else ()))
                self._finish(everything=True)

    def before_edit(self, pieces: list[Piece]) -> None:
        """Waits for the other ranks' backwards, once for each sweep over the gradients."""
        self.settle()
        if not self._finishing and self.runtime.wire.world > 1:
            keys = set(map(id, pieces))
            if not self._edited or keys & self._edited:
                self.runtime.coordinator.fence(Phase.EDIT_GRAD, "editing a gradient")
                self._edited = set()
            self._edited |= keys

    def _collect(self, models: Iterable["ShardedModel"], seen: Container[Slot] = (), refresh: bool = True) -> bool:
        for model in models:
            if refresh:
                model.refresh(skip=seen)
            for slot in model.slots:
                if slot.trainable and live(slot) is None and slot.param.grad is not None and not slot.departed():
                    self._claim(slot)
        return bool(self._unsent)

    def _finish(self, everything: bool) -> None:
        """Sends the rest and agrees on which parameters got a gradient. It may run any number of times."""
        models, self._models, self._backwards = list(self._models), {}, set()
        with _torch.internal():
            self._finishing = True
            try:
                self.runtime.window.commit()
                self.runtime.window.release_all()
                self._keep_budget(0)
                self._collect(models, seen=() if everything else self._arrived)
                for slot, piece in list(self._unsent.items()):
                    if live(slot) is not piece or piece.unsent is None:
                        del self._unsent[slot]
                    elif everything or not slot.owner.holds_gradients:
                        with self._on_lane(piece.device):
                            self._stage(slot, self._unsent.pop(slot), None)
                self._keep_budget(0)
                last = everything or any(not model.no_sync for model in models)
                if models or last or not self.runtime.window.in_forward:
                    self.runtime.coordinator.call(Phase.BACKWARD_END if last else Phase.MICRO_END, self, "publish")
            finally:
                self._finishing = False

    def publish(self) -> None:
        """The skip-mask: a parameter has a `.grad` on every rank or on none. All ranks call it."""
        self.drain()
        self.serial += 1
        mine = {slot.id: piece for slot, piece in self._arrived.items() if live(slot) is piece}
        mask = sum([1 << key for key in mine])
        reports = self.runtime.wire.exchange((mask, bool(self._unsent)))
        self._owed, others = any(unsent for _, unsent in reports), 0
        for theirs, _ in reports:
            others |= theirs & ~mask
        self._arrived, self._lanes = {}, {}
        self._level()
        while others:
            others ^= 1 << (key := others.bit_length() - 1)
            slot = self.runtime.coordinator.find(key)
            self.latecomers += not mask and slot.param.grad is None
            mine[key] = self._claim(slot, own=False)
        for key, piece in mine.items():
            if piece.key is None:
                self.runtime.ledger.enter(piece, key, self.serial)
        self._unclaimed = {}

    def _level(self) -> None:
        """All ranks are at this point, so a new sweep over the gradients begins."""
        self._edited, self._normed, self.short_norm = set(), set(), False

    def measure(self, pieces: list[Piece], order: float) -> bool:
        """Sets each `norm`, unless a piece is no parameter's gradient. One collective serves a whole model.

        A wait may bring another rank's extra backward, which voids the norms known before. So each sweep waits once.
        """
        keys = set(map(id, pieces))
        if (not self._normed or keys & self._normed) and not _unmeasured(pieces, order):
            self.runtime.coordinator.fence(Phase.NORM, "taking the gradient norm")
            self._normed = set()
        while missing := _unmeasured(pieces, order):
            slot = SLOTS.get(missing[0].grad_of or 0)
            if slot is None or live(slot) is not missing[0]:
                return False
            self.runtime.coordinator.call(Phase.NORM, self, "_measure", slot.owner.id, order)
        self._normed |= keys
        return True

    def _measure(self, model: int, order: float) -> None:
        pieces = self.checked([slot for slot in self.runtime.coordinator.find(model).slots if slot.trainable])
        self.runtime.ledger.measure(_unmeasured(filter(None, pieces), order), order)

    def checked(self, slots: list[Slot]) -> list[Piece | None]:
        """Each slot's gradient, known to be the same one on every rank. All ranks call it."""
        self._level()
        pieces = [live(slot) for slot in slots]
        self.runtime.ledger.check(pieces, lambda index: f"the gradient of {slots[index].name}")
        return pieces


def _unmeasured(pieces: Iterable[Piece], order: float) -> list[Piece]:
    return [piece for piece in pieces if piece.norm is None or piece.norm[0] != order]


def _wire_dtype(bucket: Bucket, wide: bool) -> torch.dtype:
    if wide or bucket.sum_dtype != torch.float32:
        return bucket.sum_dtype
    return bucket.slots[0].owner.config.reduce_dtype or bucket.dtype


def lost_write(slot: Slot, piece: Piece) -> str | None:
    """What to tell the user if they have written to a tensor that plain PyTorch would share with the gradient."""
    if not any(alias.was_written() for alias in piece.aliases):
        return None
    return (
        f"A tensor or array that was assigned to {slot.name}.grad has been written to since, or one that was made from "
        "it by numpy(), cpu() or a view of another dtype. It does not share the shards' memory, so the write is lost. "
        "Write to param.grad itself, and zero with zero_grad()."
    )


def _refuse_unsupported(slot: Slot, grad: Tensor, keeps_graph: bool) -> None:
    if grad.layout != torch.strided:
        raise ZeroError(
            f"{slot.name} got a sparse gradient, which plain-zero cannot shard. Build its layer with sparse=False."
        )
    if keeps_graph:
        raise ZeroError(
            f"backward(create_graph=True) reached {slot.name}, but a gradient that is averaged over ranks has no "
            "graph. Use torch.autograd.grad(loss, inputs, create_graph=True) for the gradients that you differentiate."
        )
