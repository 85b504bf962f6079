"""An optimizer's state: keyed by the user's parameters as ever, held in pieces, whole in `state_dict()`."""

import contextlib
import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import _torch
from ._checkpoint._read import piece_of
from ._coordinator import Phase
from ._errors import ZeroError
from ._layout import Place, dense_stride
from ._optimizer_kinds import Sharding
from ._pieces import Piece
from ._sharded import Sharded
from ._slots import SLOTS, Slot

if TYPE_CHECKING:
    from ._runtime import Runtime

_SCALARS = {"step", "eta", "mu", "mu_product"}  # which a 0-dim parameter's shape cannot tell from its moments


class OptimizerState:
    def __init__(self, optimizer: Optimizer, sharding: Sharding, runtime: "Runtime") -> None:
        self.optimizer, self.sharding, self.runtime = optimizer, sharding, runtime
        self.id = runtime.coordinator.register(self)
        self._owners: dict[Tensor, int] = {}
        self._wire = runtime.wire.shards  # each replica has owners of its own
        self._loads = [0] * self._wire.world
        self._made: defaultdict[int, int] = defaultdict(int)
        self._incoming: dict = {}
        self._lazy = False
        self._offered: dict[int, dict] = {}  # keeps the pieces of the last lazy state dict, which another rank may save

    def members(self) -> Iterator[tuple[dict, Tensor]]:
        return ((group, param) for group in self.optimizer.param_groups for param in group["params"])

    def owner(self, param: Tensor) -> int:
        """The rank that holds a tensor-wise optimizer's state for `param`."""
        if param not in self._owners:
            for _, new in self.members():  # in an order that all ranks share
                if new not in self._owners:
                    rank = self._owners[new] = self._loads.index(min(self._loads))
                    self._loads[rank] += new.numel()
        return self._owners[param]

    def wrap(self, slot: Slot, local: Tensor) -> Sharded:
        assert slot.bucket is not None
        piece = Piece(self.runtime, slot.place, local.dtype, slot.bucket.device)
        piece.local = local
        self._made[slot.id] += 1
        self.runtime.ledger.enter(piece, slot.id, self.id, self._made[slot.id])
        return Sharded.over(piece, local.dtype)

    def after_failure(self) -> None:
        """The ranks have made different numbers of tensors, so they start to count afresh from the same number."""
        counts = self.runtime.wire.exchange(max(self._made.values(), default=0))
        self._made = defaultdict(functools.partial(int, max(counts)))

    def shard(self, slot: Slot) -> None:
        """Cuts down whatever is whole, or in the pieces of an earlier layout."""
        state = self.optimizer.state.get(slot.param)
        if not state:
            return
        if self.sharding is Sharding.TENSORWISE and self.owner(slot.param) != self._wire.rank:
            del self.optimizer.state[slot.param]
            return
        for name, value in state.items():
            if name in _SCALARS or (type(value) is Sharded and value.is_whole and value.piece.place is slot.place):
                continue
            if not isinstance(value, Tensor):
                continue
            if self.sharding is not Sharding.ELEMENTWISE or (value.ndim == 0 and slot.place.shape):
                state[name] = self._like_master(slot, value) if value.ndim else value
            elif value.shape == slot.place.shape:
                piece = piece_of(value.clone() if isinstance(value, Sharded) else value, slot.place)
                state[name] = self.wrap(slot, slot.bucket.new_state(slot).copy_(piece))  # type: ignore[union-attr]
            else:
                raise ZeroError(
                    f"The optimizer's {name} for {slot.name} has shape {list(value.shape)}, but the parameter has "
                    f"{list(slot.place.shape)}. Make a new optimizer after you resize a parameter."
                )

    @staticmethod
    def _like_master(slot: Slot, value: Tensor) -> Tensor:
        narrow = value.dtype in (slot.stored, slot.param.dtype)  # made from the parameter, not from its master
        return value.to(slot.master.device, slot.master.dtype if narrow else value.dtype)

    def make_whole(self, params: set[Tensor], device: torch.device | None) -> None:
        """For a plain optimizer over plain parameters. All ranks call it."""
        states = self._whole(params)
        for group, param in self.members():
            if state := states.pop(param, None):
                slot = SLOTS.get(id(param))
                dtype = slot.stored if slot and slot.bucket else param.dtype
                self.optimizer.state[param] = _converted(state, device or param.device, dtype)
                place_step(self.optimizer.state[param], group, device or param.device)

    def _whole(self, params: Container[Tensor]) -> dict[Tensor, dict]:
        """The state of `params`, with what was sharded gathered to the CPU. One rank alone may ask."""
        if self.sharding is Sharding.TENSORWISE:
            indices = tuple(index for index, (_, param) in enumerate(self.members()) if param in params)
            return self.runtime.coordinator.call(Phase.READ, self, "_send", indices)
        states = {p: dict(self.optimizer.state.get(p, {})) for _, p in self.members() if p in params}
        sharded = [(state, name) for state in states.values() for name in state if isinstance(state[name], Sharded)]
        wholes = self.runtime.ledger.wholes([state[name].piece for state, name in sharded], "cpu")
        for (state, name), whole in zip(sharded, wholes):
            state[name] = whole.as_strided(state[name].shape, state[name].stride(), state[name].storage_offset())
        return states

    def _send(self, indices: tuple[int, ...]) -> dict[Tensor, dict]:
        params, wire, states = [param for _, param in self.members()], self._wire, {}
        for param in (params[index] for index in indices):
            own = self.optimizer.state.get(param, {}) if self.owner(param) == wire.rank else {}
            states[param] = wire.send_to_all(_torch.tree_map_only(Tensor, Tensor.cpu, own), self.owner(param))
        return states

    # state_dict() and load_state_dict()

    def install(self, undo: contextlib.ExitStack) -> None:
        if hasattr(self.optimizer, "_optimizer_state_dict_post_hooks"):
            undo.enter_context(self.optimizer.register_state_dict_post_hook(self._after_state_dict, prepend=True))
            undo.enter_context(self.optimizer.register_load_state_dict_pre_hook(self._before_load))
            undo.enter_context(self.optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True))

    def _after_state_dict(self, optimizer: Optimizer, saved: dict) -> None:
        if not self._lazy:
            states = self._whole({param for _, param in self.members()})
            saved["state"] |= {i: states[param] for i, (_, param) in enumerate(self.members()) if states[param]}
        elif self.sharding is Sharding.TENSORWISE:
            saved["state"] |= self.runtime.coordinator.call(Phase.READ, self, "_at_owners")

    def lazy_state_dict(self) -> dict:
        """`state_dict()` with the tensors left where they are. One rank alone may ask."""
        self._lazy = True
        try:
            return self.optimizer.state_dict()
        finally:
            self._lazy = False

    def _at_owners(self) -> dict[int, dict]:
        """A tensor-wise optimizer's state, as sharded tensors of which one rank's piece is everything."""
        wire, states, params = self._wire, {}, [param for _, param in self.members()]
        held = {i: self.optimizer.state.get(p) for i, p in enumerate(params) if self.owner(p) == wire.rank}
        serial = itertools.count()
        outline = _torch.tree_map_only(Tensor, lambda t: t.to("meta" if t.ndim else "cpu"), held)
        for owner, theirs in enumerate(wire.exchange(outline)):
            for index, state in theirs.items():
                own = iter([t for t in _torch.tree_leaves(held.get(index)) if isinstance(t, Tensor)])

                def lazy(
                    like: Tensor, owner: int = owner, own: Iterator = own, param: Tensor = params[index]
                ) -> Tensor:
                    whole, size = next(own, None), max(like.numel(), 1)
                    if not like.is_meta:
                        return like
                    place = Place(like.shape, dense_stride(like), owner * size, size, wire.rank)
                    piece = Piece(self.runtime, place, like.dtype, param.device)
                    piece.local = None if whole is None else place.flattened(whole)
                    self.runtime.ledger.enter(piece, self.id, next(serial))
                    return Sharded.over(piece, piece.dtype)

                if state:
                    states[index] = _torch.tree_map_only(Tensor, lazy, state)
        self._offered = states
        return states

    def _before_load(self, optimizer: Optimizer, saved: dict) -> dict:
        """Torch would put all the state on the device, and round it to the dtype of the 16-bit weights."""
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        params = dict(zip(keys, (param for _, param in self.members())))
        self._incoming = {params[key]: state for key, state in saved["state"].items() if key in params}
        return saved | {"state": {key: state for key, state in saved["state"].items() if key not in params}}

    def _after_load(self, optimizer: Optimizer) -> None:
        incoming, self._incoming = self._incoming, {}
        with _torch.internal():
            for group, param in self.members():
                slot, elsewhere = SLOTS.get(id(param)), self.sharding is Sharding.TENSORWISE
                if param not in incoming or (elsewhere and self.owner(param) != self._wire.rank):
                    continue
                state = optimizer.state[param] = dict(incoming[param])
                if trains := slot is not None and slot.trainable and self.sharding is Sharding.ELEMENTWISE:
                    self.shard(slot)  # type: ignore[arg-type]
                rest = {k: v for k, v in state.items() if not (trains and isinstance(v, Sharded))}
                like = slot.master if slot and slot.trainable else param
                state.update(_converted(copy.deepcopy(rest), like.device, like.dtype))
                place_step(state, group, like.device)


def _converted(state: dict, device: torch.device, dtype: torch.dtype) -> dict:
    def convert(value: Tensor) -> Tensor:
        return value.to(device, dtype if value.is_floating_point() and dtype.is_floating_point else value.dtype)

    return {k: v if k in _SCALARS else _torch.tree_map_only(Tensor, convert, v) for k, v in state.items()}


def place_step(state: dict, group: dict[str, Any], device: torch.device) -> None:
    """Puts the counters where torch's optimizers expect them."""
    on_device = group.get("fused") or group.get("capturable")
    for name in _SCALARS & state.keys():
        if isinstance(state[name], Tensor) and (on_device or name in ("eta", "mu")):
            state[name] = state[name].to(device)
