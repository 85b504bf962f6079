"""An optimizer's state. It is keyed by the user's parameters as ever, held in shards, and whole in `state_dict()`."""

import contextlib
import copy
import itertools
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.errors import ZeroError
from .._base.modes import internal
from .._base.torch_dtensors import laid_out_as, local_of
from .._base.torch_tensors import tree_leaves, tree_map_only
from .._comm.coordinator import Coordinator
from .._comm.requests import Phase
from .._grads.local_shard import LocalShard
from .._grads.registry import ShardRegistry
from .._grads.sharded_tensor import ShardedTensor
from .._grads.split_tensor import SplitTensor
from .._params.model_params import models_of
from .._params.param import PARAMS, ZeroParam
from .._storage.layout import ParamLayout, dense_stride
from .kinds import Sharding

_SCALARS = {"step", "eta", "mu", "mu_product"}  # which a 0-dim parameter's shape cannot tell from its moments


class OptimizerState:
    def __init__(
        self, optimizer: Optimizer, sharding: Sharding, coordinator: Coordinator, registry: ShardRegistry
    ) -> None:
        self.id = coordinator.register(self)
        self.optimizer = optimizer
        self.sharding = sharding
        self._coordinator = coordinator
        self._comm = coordinator.comm.shards  # On a mesh, each replica has all the state.
        self._registry = registry
        self._updating_ranks: dict[Tensor, int] = {}
        self._tensors_made: Counter[int] = Counter()  # for each parameter, to name them in the registry
        self._failures = 0  # after which the ranks have made different numbers of tensors, and start to count afresh
        self._incoming: dict = {}  # between the two hooks of `load_state_dict`
        self._lazy = False
        self._offered: dict[int, dict] = {}  # keeps the shards of the last lazy state dict, which another rank may save

    def members(self) -> list[tuple[dict, Tensor]]:
        return [(group, param) for group in self.optimizer.param_groups for param in group["params"]]

    def params(self) -> list[Tensor]:
        return [param for _, param in self.members()]

    def updating_rank(self, param: Tensor) -> int:
        """Under a tensor-wise optimizer, the rank that updates all of `param` and holds its state."""
        if param not in self._updating_ranks:
            loads = [0] * self._comm.world
            for known, rank in self._updating_ranks.items():
                loads[rank] += known.numel()
            for new in self.params():  # in an order that all ranks share
                if new not in self._updating_ranks:
                    self._updating_ranks[new] = rank = loads.index(min(loads))
                    loads[rank] += new.numel()
        return self._updating_ranks[param]

    def _is_elsewhere(self, param: Tensor) -> bool:
        return self.sharding is Sharding.TENSORWISE and self.updating_rank(param) != self._comm.rank

    def wrap(self, zparam: ZeroParam, local: Tensor) -> Tensor:
        """Gives a local shard of state the parameter's shape. All ranks call it."""
        shard = LocalShard(self._registry, zparam.layout, local.dtype, zparam.home.kind.device)
        shard.local = local
        self._tensors_made[zparam.id] += 1
        self._registry.enter(shard, zparam.id, self.id, self._failures, self._tensors_made[zparam.id])
        sharded = ShardedTensor.over(shard, local.dtype)
        return sharded if zparam.split is None else SplitTensor.over(sharded, zparam.split.public)

    def follow_master(self, zparam: ZeroParam) -> None:
        """Moves the state that is not sharded to where the master now is."""
        if self.sharding is not Sharding.ELEMENTWISE:
            self.shard(zparam)
            self.store_own_tensors(zparam)

    def store_own_tensors(self, zparam: ZeroParam) -> None:
        """Moves to disk what the optimizer's own code has made, or what was loaded whole."""
        bucket = zparam.home
        if bucket.kind.offloaded and bucket.store.folder is not None:
            for value in tree_leaves(self.optimizer.state.get(zparam.public, {})):
                bucket.store.adopt(value)

    def after_failure(self) -> None:
        self._failures += 1
        self._tensors_made.clear()

    def shard(self, zparam: ZeroParam) -> None:
        """Cuts down whatever is whole, or in the shards of an earlier layout."""
        state, layout = self.optimizer.state.get(zparam.public), zparam.layout
        if not state:
            return
        if self._is_elsewhere(zparam.public):
            del self.optimizer.state[zparam.public]
            return
        for name, value in state.items():
            if name == "step":  # `_is_scalar` would say so too, but this runs for each parameter at every step
                continue
            if zparam.split is not None and isinstance(value, Tensor) and value.shape == zparam.public.shape:
                value = value if _is_scalar(name, value) else zparam.split.cut(value)
            if type(value) is ShardedTensor and value.has_param_geometry and value.shard.layout is layout:
                continue
            if not isinstance(value, Tensor) or _is_scalar(name, value):
                continue
            if self.sharding is not Sharding.ELEMENTWISE or (value.ndim == 0 and layout.shape):
                state[name] = _like_master(zparam, value) if value.ndim else value
            elif value.shape == layout.shape:
                local = layout.local_part(value.clone() if isinstance(value, ShardedTensor) else value)
                state[name] = self.wrap(zparam, zparam.home.copy_like_master(local, zparam.master))
            else:
                raise ZeroError(
                    f"The optimizer's {name} for {zparam.name} has shape {list(value.shape)}, but the parameter has "
                    f"{list(layout.shape)}. Make a new optimizer after you resize a parameter."
                )

    def make_whole(self, params: set[Tensor], device: torch.device | None) -> None:
        """For a plain optimizer over plain parameters. All ranks call it."""
        states = self._whole(params)
        for group, param in self.members():
            if state := states.pop(param, None):
                zparam = PARAMS.get(id(param))
                dtype = zparam.stored_dtype if zparam and zparam.bucket else param.dtype
                self.optimizer.state[param] = _converted(state, device or param.device, dtype)
                place_counters(self.optimizer.state[param], group, device or param.device)

    def of(self, param: Tensor) -> dict:
        """One parameter's state, also if another rank holds it. One rank alone may ask."""
        if self.sharding is Sharding.TENSORWISE:
            return self._whole({param}).get(param, {})
        return self.optimizer.state.get(param, {})

    def _whole(self, params: Container[Tensor]) -> dict[Tensor, dict]:
        """The state of `params`, with what was sharded gathered to the CPU. One rank alone may ask."""
        if self.sharding is Sharding.TENSORWISE:
            indices = tuple(index for index, param in enumerate(self.params()) if param in params)
            return self._coordinator.request(Phase.READ, self._send_tensorwise_state, indices)
        states = {param: dict(self.optimizer.state.get(param, {})) for param in self.params() if param in params}
        places = [(state, name) for state in states.values() for name in state]
        sharded = [(state, name) for state, name in places if type(local_of(state[name])) is ShardedTensor]
        wholes = self._registry.wholes([state[name].shard for state, name in sharded], "cpu")
        for (state, name), whole in zip(sharded, wholes):
            value, whole = state[name], local_of(state[name]).viewing(whole)
            state[name] = laid_out_as(value, whole.to(value.device)) if isinstance(value, SplitTensor) else whole
        return states

    def _send_tensorwise_state(self, indices: tuple[int, ...]) -> dict[Tensor, dict]:
        """A request."""
        params, states = self.params(), {}
        for param in (params[index] for index in indices):
            own = {} if self._is_elsewhere(param) else self.optimizer.state.get(param, {})
            states[param] = self._comm.broadcast_object(
                tree_map_only(Tensor, Tensor.cpu, own), self.updating_rank(param)
            )
        return states

    # state_dict() and load_state_dict()

    def install(self, undo: contextlib.ExitStack) -> None:
        if hasattr(self.optimizer, "_optimizer_state_dict_post_hooks"):  # Wrappers often skip Optimizer.__init__.
            undo.enter_context(self.optimizer.register_state_dict_post_hook(self._after_state_dict, prepend=True))
            undo.enter_context(self.optimizer.register_load_state_dict_pre_hook(self._before_load))
            undo.enter_context(self.optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True))

    def _after_state_dict(self, optimizer: Optimizer, saved: dict) -> None:
        if not self._lazy:
            states = self._whole(set(self.params()))
            saved["state"] |= {index: states[param] for index, param in enumerate(self.params()) if states[param]}
        elif self.sharding is Sharding.TENSORWISE:
            saved["state"] |= self._coordinator.request(Phase.READ, self._describe_tensorwise_state)

    def lazy_state_dict(self) -> dict:
        """`state_dict()` with the tensors left where they are. One rank alone may ask."""
        self._lazy = True
        try:
            return self.optimizer.state_dict()
        finally:
            self._lazy = False

    def _describe_tensorwise_state(self) -> dict[int, dict]:
        """A request. A tensor-wise optimizer's state, as sharded tensors of which one rank's shard is everything."""
        params = self.params()
        mine = {i: self.optimizer.state.get(param) for i, param in enumerate(params) if not self._is_elsewhere(param)}
        outlines = tree_map_only(Tensor, lambda tensor: tensor.to("meta" if tensor.ndim else "cpu"), mine)
        serial = itertools.count()
        self._offered = {}
        for holder, theirs in enumerate(self._comm.exchange(outlines)):
            for index, outline in theirs.items():
                if outline:
                    self._offered[index] = self._held_by(holder, outline, mine.get(index), params[index].device, serial)
        return self._offered

    def _held_by(self, holder: int, outline: dict, state: Any, device: torch.device, serial: Iterator[int]) -> dict:
        """`state` is None on all ranks but `holder`."""
        values = iter([leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)])

        def sharded(like: Tensor) -> Tensor:
            whole, size = next(values, None), max(like.numel(), 1)
            if not like.is_meta:
                return like
            layout = ParamLayout(like.shape, dense_stride(like), holder * size, size, self._comm.rank)
            shard = LocalShard(self._registry, layout, like.dtype, device)
            shard.local = None if whole is None else layout.flattened(whole)
            self._registry.enter(shard, self.id, next(serial))
            return ShardedTensor.over(shard, shard.dtype)

        return tree_map_only(Tensor, sharded, outline)

    def _before_load(self, optimizer: Optimizer, saved: dict) -> dict:
        """Torch would put all the state on the device, and round it to the dtype of the 16-bit weights."""
        for model in models_of(self.params()):
            model.wake()
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        params = dict(zip(keys, self.params()))
        self._incoming = {params[key]: state for key, state in saved["state"].items() if key in params}
        return saved | {"state": {key: state for key, state in saved["state"].items() if key not in params}}

    def _after_load(self, optimizer: Optimizer) -> None:
        incoming, self._incoming = self._incoming, {}
        with internal():
            for group, param in self.members():
                if param in incoming and not self._is_elsewhere(param):
                    optimizer.state[param] = dict(incoming[param])
                    self._take_in(param, group)

    def _take_in(self, param: Tensor, group: dict) -> None:
        zparam, state = PARAMS.get(id(param)), self.optimizer.state[param]
        like, rest = param, dict(state)
        if zparam is not None and zparam.trainable:
            like = zparam.master
            if self.sharding is Sharding.ELEMENTWISE:
                self.shard(zparam)
                rest = {name: value for name, value in state.items() if not isinstance(local_of(value), ShardedTensor)}
        state.update(_converted(copy.deepcopy(rest), like.device, like.dtype))
        place_counters(state, group, like.device)
        if zparam is not None and zparam.trainable:
            self.store_own_tensors(zparam)


def _is_scalar(name: str, value: Any) -> bool:
    """Whether it is a counter or the like. Some optimizers give the same names to their moments."""
    is_moment = isinstance(local_of(value), ShardedTensor) or (isinstance(value, Tensor) and value.ndim > 0)
    return name == "step" or (name in _SCALARS and not is_moment)


def _like_master(zparam: ZeroParam, value: Tensor) -> Tensor:
    is_like_weight = value.dtype in (zparam.stored_dtype, zparam.param.dtype)  # It was made before sharding.
    return value.to(zparam.master.device, zparam.master.dtype if is_like_weight else value.dtype)


def _converted(state: dict, device: torch.device, dtype: torch.dtype) -> dict:
    def convert(value: Tensor) -> Tensor:
        return value.to(device, dtype if value.is_floating_point() and dtype.is_floating_point else value.dtype)

    return {
        name: value if _is_scalar(name, value) else tree_map_only(Tensor, convert, value)
        for name, value in state.items()
    }


def place_counters(state: dict, group: dict[str, Any], device: torch.device) -> None:
    """Puts the counters where torch's optimizers expect them."""
    on_device = group.get("fused") or group.get("capturable")
    for name in _SCALARS & state.keys():
        if isinstance(state[name], Tensor) and (on_device or name in ("eta", "mu")):
            state[name] = state[name].to(device)
