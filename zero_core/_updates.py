"""The two ways to update: the fused Adam kernel, or the optimizer's own code on parameters that are lent to it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import zero_kernels
from zero_kernels import AdamSegment, AdamSettings

from . import _torch
from ._buckets import Bucket
from ._layout import length, split_by_size
from ._offload import from_both_ends
from ._optimizer_kinds import Sharding
from ._optimizer_state import OptimizerState, place_step
from ._pieces import Piece
from ._sharded import Sharded
from ._slots import Slot

_LAUNCH_BYTES = 2**28


class Item(NamedTuple):
    slot: Slot
    group: dict[str, Any]
    grad: Piece | None


Work = dict[Bucket, list[Item]]


def can_fuse(state: OptimizerState) -> bool:
    def plain(group: dict) -> bool:
        on_host = all(not isinstance(x, Tensor) or x.is_cpu for x in (group["lr"], *group["betas"]))
        return on_host and not any(group.get(name) for name in ("amsgrad", "capturable", "differentiable"))

    optimizer = state.optimizer
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and state.sharding is Sharding.ELEMENTWISE
    return is_adam and all(plain(group) for group in optimizer.param_groups)


def together(buckets: Iterable[Bucket]) -> Iterator[list[Bucket]]:
    """Those that are updated, and then gathered, with one launch.

    A GPU's update is far quicker than any link, so little overlap is lost. On the CPU launches cost nothing.
    """
    for device, run in itertools.groupby(buckets, lambda bucket: bucket.device):
        yield from split_by_size(((bucket, bucket.nbytes) for bucket in run), _LAUNCH_BYTES * (device.type != "cpu"))


def fused_order(work: Work) -> list[list[Bucket]]:
    """What `fused_adam` yields."""
    offloaded = [bucket for bucket in work if bucket.offloaded]
    by_device = ([b for b in offloaded if b.device == device] for device in dict.fromkeys(b.device for b in offloaded))
    resident = together(bucket for bucket in work if not bucket.offloaded)
    return [*resident, *([bucket] for buckets in by_device for bucket in from_both_ends(buckets))]


def fused_adam(state: OptimizerState, work: Work) -> Iterator[list[Bucket]]:
    """Yields buckets once their update is launched, so that their gather can overlap with the next update."""
    entries = {bucket: [_adam_state(state, item.slot) for item in items] for bucket, items in work.items()}
    one, settings = torch.ones((), dtype=torch.float32, device="cpu"), {}

    def segments_of(bucket: Bucket) -> list[AdamSegment]:
        counters, segments = [entry["step"] for entry in entries[bucket]], []
        _torch.foreach_add_(counters, one, alpha=1)  # a number would be made a tensor for each
        for (slot, group, grad), entry, step in zip(work[bucket], entries[bucket], map(Tensor.item, counters)):
            assert grad is not None
            if (key := (id(group), step)) not in settings:
                lr, beta1, beta2 = float(group["lr"]), *map(float, group["betas"])
                options = group["eps"], group["weight_decay"], group["decoupled_weight_decay"], group["maximize"]
                settings[key] = AdamSettings(lr, beta1, beta2, *options, step)
            exp_avg, exp_avg_sq = entry["exp_avg"].piece.local, entry["exp_avg_sq"].piece.local
            values = grad.raw() if grad.local is None else grad.local  # the offloaded update waits for it to land
            segments.append(
                AdamSegment(slot.master, slot.weight, values, grad.factor, exp_avg, exp_avg_sq, settings[key])
            )
        return segments

    for buckets in together(bucket for bucket in work if not bucket.offloaded):
        zero_kernels.adam_([segment for bucket in buckets for segment in segments_of(bucket)])
        yield buckets
    offloaded = [bucket for bucket in work if bucket.offloaded]
    for device in dict.fromkeys(bucket.device for bucket in offloaded):
        updates = {bucket: segments_of(bucket) for bucket in offloaded if bucket.device == device}
        yield from ([bucket] for bucket in state.runtime.offload(device).update(updates))


def new_adam_state(state: OptimizerState, slot: Slot) -> dict[str, Any]:
    assert slot.bucket is not None
    moments = {name: state.wrap(slot, slot.bucket.new_state(slot)) for name in ("exp_avg", "exp_avg_sq")}
    return {"step": torch.zeros((), dtype=torch.float32, device="cpu"), **moments}


def _adam_state(state: OptimizerState, slot: Slot) -> dict[str, Any]:
    entry = state.optimizer.state[slot.param]
    if not (isinstance(step := entry["step"], Tensor) and step.is_cpu and step.is_floating_point()):
        entry["step"] = torch.tensor(float(step), dtype=torch.float32, device="cpu")
    return entry


class Loan:
    """For one step the user's parameters hold the masters, and their gradients and state are plain tensors.

    An element-wise optimizer gets this rank's pieces; the others get whole tensors. To lend the parameters themselves
    keeps `param_groups`, the state's keys, and whatever else an optimizer has noted about them.
    """

    open = 0  # while parameters are lent, optimizers that wrap or extend one another run as plain ones

    def __init__(self, state: OptimizerState, work: Work) -> None:
        self.state, self.work, self.wire = state, work, state.runtime.wire.shards
        self._held: dict[Slot, tuple[type, Tensor | None, bool, dict]] = {}
        self.started = False

    def start(self) -> None:
        for bucket, items in self.work.items():
            bucket.rounded = None
            if bucket.offloaded:
                self.state.runtime.offload(bucket.device).stock.clear(reopen=False)
            masters = self._spread(items, lambda item: item.slot.master.copy_(item.slot.exact_piece()))
            grads = self._spread([item for item in items if item.grad], lambda item: item.grad.values())  # type: ignore[union-attr]
            for slot, group, _ in items:
                self._lend(slot, group, masters.get(slot), grads.get(slot))
        self.started = True

    def _spread(self, items: list[Item], piece_of: Callable[[Item], Tensor]) -> dict[Slot, Tensor]:
        """The tensors that this rank's optimizer is to see."""
        if self.state.sharding is Sharding.ELEMENTWISE or not items:
            return {item.slot: piece_of(item) for item in items}
        pieces = {item.slot: piece_of(item) for item in items}
        by_rank = self._by_rank(list(pieces))
        mine, empty = by_rank[self.wire.rank], pieces[items[0].slot][:0]
        sizes = [[length(slot.place.piece(rank)) for slot in mine] for rank in range(self.wire.world)]
        outgoing = [torch.cat([empty, *(pieces[slot] for slot in slots)]) for slots in by_rank]
        parts = [chunk.split(s) for chunk, s in zip(self.wire.all_to_all(outgoing, [sum(s) for s in sizes]), sizes)]
        return {slot: slot.place.shaped(torch.cat([part[i] for part in parts])) for i, slot in enumerate(mine)}

    def _by_rank(self, slots: list[Slot]) -> list[list[Slot]]:
        everywhere = self.state.sharding is Sharding.REPLICATED
        return [[s for s in slots if everywhere or self.state.owner(s.param) == r] for r in range(self.wire.world)]

    def _lend(self, slot: Slot, group: dict, master: Tensor | None, grad: Tensor | None) -> None:
        param, state = slot.param, self.state.optimizer.state.get(slot.param, {})
        wrappers = {name: value for name, value in state.items() if isinstance(value, Sharded)}
        self._held[slot] = (type(param), param.grad, grad is not None, wrappers)
        param.grad = None
        if master is not None:
            param.__class__ = slot.cls
            param.data = master
            param.grad = None if grad is None else grad.to(master.dtype)
            state.update({name: wrapper.piece.values() for name, wrapper in wrappers.items()})
            place_step(state, group, master.device)

    def end(self) -> dict[Slot, tuple[Tensor, Tensor | None]]:
        """Gives the parameters their own data back, without communication. Returns what the optimizer left in them."""
        results = {}
        for slot, (cls, grad, was_lent, wrappers) in self._held.items():
            param, kind = slot.param, (slot.param.dtype, slot.param.device)
            results[slot] = (param.data, param.grad)
            zeroed = was_lent and param.grad is None and self.state.sharding is not Sharding.TENSORWISE
            param.grad = None
            assert slot.data is not None
            param.data = slot.data
            param.__class__ = cls
            param.grad = None if zeroed else grad
            if kind != (param.dtype, param.device):
                slot.watch()
            state = self.state.optimizer.state.get(param, {})
            for name, value in state.items() if self.state.sharding is Sharding.ELEMENTWISE else ():
                if name in wrappers and value is wrappers[name].piece.local:
                    state[name] = wrappers[name]
                elif isinstance(value, Tensor) and value.shape == slot.master.shape and name != "step":
                    state[name] = self.state.wrap(slot, value)
        self._held = {}
        return results

    def collect(self) -> Iterator[list[Bucket]]:
        """Ends the loan and takes in the new values. Yields buckets once their shards are current."""
        results = self.end()
        for buckets in together(self.work):
            for bucket in buckets:
                self._collect(bucket, results)
            yield buckets

    def _collect(self, bucket: Bucket, results: dict[Slot, tuple[Tensor, Any]]) -> None:
        items, sharding = self.work[bucket], self.state.sharding
        if sharding is Sharding.TENSORWISE:
            self._collect_from_owners([item.slot for item in items], results)
        for slot, _, piece in items:
            value, grad = results.pop(slot, (slot.master, None))  # not lent, if memory ran out before
            if sharding is Sharding.REPLICATED:
                slot.master.copy_(slot.place.flattened(value)[slot.place.mine])
                if piece and grad is not None:  # it may have zeroed them
                    piece.values().copy_(slot.place.flattened(grad)[slot.place.mine])
                    piece.norm = None
            elif sharding is Sharding.ELEMENTWISE and not value.is_set_to(slot.master):
                slot.master.copy_(value)
        if replicas := self.state.runtime.wire.replicas:  # an optimizer's own code may be random
            replicas.broadcast_(bucket.shard if bucket.master is None else bucket.master)
        for slot, _, _ in items:
            if slot.weight is not slot.master:
                slot.weight.copy_(slot.master)

    def _collect_from_owners(self, slots: list[Slot], results: dict[Slot, tuple[Tensor, Any]]) -> None:
        by_rank, empty = self._by_rank(slots), slots[0].master[:0]
        wholes = [(slot, slot.place.flattened(results[slot][0])) for slot in by_rank[self.wire.rank]]
        outgoing = [torch.cat([empty, *(w[s.place.piece(r)] for s, w in wholes)]) for r in range(self.wire.world)]
        sizes = [[slot.master.numel() for slot in owned] for owned in by_rank]
        for owned, chunk, size in zip(by_rank, self.wire.all_to_all(outgoing, [sum(s) for s in sizes]), sizes):
            for slot, piece in zip(owned, chunk.split(size)):
                slot.master.copy_(piece)
