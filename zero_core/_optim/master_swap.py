"""Runs any optimizer's own code on the masters.

For one step the user's parameters hold their masters, and their gradients and state are plain tensors. To swap the
parameters' own data keeps `param_groups`, the state's keys, and whatever else an optimizer has noted about them.

    elementwise   each rank sees its local shards, flattened
    tensorwise    each tensor is sent whole to one rank, and its new values are sent back
    replicated    every rank sees every tensor whole, and keeps its own part of the result
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.torch_dtensors import local_of
from .._comm.communicator import Communicator
from .._grads.sharded_tensor import ShardedTensor
from .._params.bucket import Bucket
from .._params.param import PARAMS, SwappedOut, ZeroParam
from .._storage.layout import length
from .kinds import Sharding
from .state import OptimizerState, place_counters
from .work import Work, launches


class _Swapped(NamedTuple):
    before: SwappedOut
    had_gradient: bool
    sharded_state: dict[str, ShardedTensor]


class _Result(NamedTuple):
    """What the optimizer left in a parameter."""

    data: Tensor
    grad: Tensor | None


class MasterParamSwap:
    """Call its methods inside `internal()`, and the optimizer's code outside."""

    open = 0  # While any is, optimizers that wrap or extend one another run as plain ones.

    def __init__(self, state: OptimizerState, work: Work, comm: Communicator) -> None:
        self.work = work
        self._state = state
        self._comm = comm.shards
        self._dtensors_out = contextlib.ExitStack()
        self._swapped: dict[ZeroParam, _Swapped] = {}
        self._started = False
        MasterParamSwap.open += 1

    @property
    def is_level_with_peers(self) -> bool:
        """False if `start` raised in the middle of its collectives, which this rank cannot take up again."""
        return self._started or self._state.sharding is Sharding.ELEMENTWISE

    def start(self) -> None:
        for bucket, items in self.work.items():
            bucket.writes.rounded = None
            masters = self._for_optimizer({z: z.master.copy_(z.exact_local()) for z, _, _ in items})
            grads = self._for_optimizer({z: grad.values() for z, _, grad in items if grad})
            for zparam, group, _ in items:
                self._swap_in(zparam, group, masters.get(zparam), grads.get(zparam))
        self._hide_dtensors()
        self._started = True

    def _hide_dtensors(self) -> None:
        """A DTensor cannot hold a flat shard, so for this step its local parameter takes its place in the optimizer."""
        optimizer = self._state.optimizer

        def replace(params: list[Tensor], index: int, new: Tensor) -> None:
            if params[index] in optimizer.state:
                optimizer.state[new] = optimizer.state.pop(params[index])
            params[index] = new

        for params in (group["params"] for group in optimizer.param_groups):
            for index, param in enumerate(params):
                if (zparam := PARAMS.get(id(param))) is not None and zparam.split is not None:
                    replace(params, index, zparam.param)
                    self._dtensors_out.callback(replace, params, index, param)

    def _for_optimizer(self, local: dict[ZeroParam, Tensor]) -> dict[ZeroParam, Tensor]:
        """From local shards, the tensors that this rank's optimizer is to see."""
        if self._state.sharding is Sharding.ELEMENTWISE or not local:
            return local
        by_rank = self._by_updating_rank(list(local))
        mine, empty = by_rank[self._comm.rank], next(iter(local.values()))[:0]
        outgoing = [torch.cat([empty, *(local[zparam] for zparam in zparams)]) for zparams in by_rank]
        sizes = [[length(zparam.layout.owned_by(rank)) for zparam in mine] for rank in range(self._comm.world)]
        received = self._comm.all_to_all(outgoing, [sum(each) for each in sizes])
        parts_by_rank = [chunk.split(each) for chunk, each in zip(received, sizes)]
        return {zparam: zparam.layout.shaped(torch.cat(parts)) for zparam, *parts in zip(mine, *parts_by_rank)}

    def _by_updating_rank(self, zparams: list[ZeroParam]) -> list[list[ZeroParam]]:
        if self._state.sharding is Sharding.REPLICATED:
            return [zparams] * self._comm.world
        return [[z for z in zparams if self._state.updating_rank(z.public) == rank] for rank in range(self._comm.world)]

    def _swap_in(self, zparam: ZeroParam, group: dict, master: Tensor | None, grad: Tensor | None) -> None:
        state = self._state.optimizer.state.get(zparam.public, {})
        sharded = {name: value for name, value in state.items() if isinstance(local_of(value), ShardedTensor)}
        self._swapped[zparam] = _Swapped(zparam.swap_in(master, grad), grad is not None, sharded)
        if master is not None:
            state.update({name: value.shard.values() for name, value in sharded.items()})
            place_counters(state, group, master.device)

    def end(self) -> dict[ZeroParam, _Result]:
        """Gives the parameters their own data back, without communication."""
        MasterParamSwap.open -= 1
        self._dtensors_out.close()
        results = {}
        for zparam, (before, had_gradient, sharded) in self._swapped.items():
            results[zparam] = result = _Result(zparam.param.data, zparam.param.grad)
            # Only its updating rank would know that a tensor-wise optimizer has dropped a gradient, so there it stays.
            dropped_gradient = had_gradient and result.grad is None and self._state.sharding is not Sharding.TENSORWISE
            zparam.swap_out(before._replace(grad=None) if dropped_gradient else before)
            self._state.store_own_tensors(zparam)
            if self._state.sharding is Sharding.ELEMENTWISE:
                self._wrap_state(zparam, sharded)
        self._swapped = {}
        return results

    def _wrap_state(self, zparam: ZeroParam, before: dict[str, ShardedTensor]) -> None:
        state = self._state.optimizer.state.get(zparam.public, {})
        for name, value in state.items():
            if name in before and value is before[name].shard.local:
                state[name] = before[name]
            elif isinstance(value, Tensor) and value.shape == zparam.master.shape and name != "step":
                state[name] = self._state.wrap(zparam, value)

    def take_in(self, results: dict[ZeroParam, _Result]) -> Iterator[list[Bucket]]:
        """Puts what `end` returned into the shards. Yields buckets once theirs are current."""
        for buckets in self.order():
            for bucket in buckets:
                self._take_in(bucket, results)
            yield buckets

    def order(self) -> list[list[Bucket]]:
        return list(launches(self.work))

    def _take_in(self, bucket: Bucket, results: dict[ZeroParam, _Result]) -> None:
        items, sharding = self.work[bucket], self._state.sharding
        if sharding is Sharding.TENSORWISE:
            self._fetch_from_updating_ranks([item.zparam for item in items], results)
        for zparam, _, grad_shard in items:
            if zparam not in results:  # Memory ran out before its turn.
                continue
            data, grad = results.pop(zparam)
            if sharding is Sharding.REPLICATED:
                zparam.master.copy_(zparam.layout.local_part(data))
                if grad_shard and grad is not None:  # The optimizer may have zeroed it.
                    grad_shard.values().copy_(zparam.layout.local_part(grad))
                    grad_shard.norms = None
            elif sharding is Sharding.ELEMENTWISE and not data.is_set_to(zparam.master):
                zparam.master.copy_(data)
        if bucket.comm.replicas is not None:  # An optimizer's own code may be random.
            bucket.comm.replicas.broadcast_(bucket.weights.exact_shard)
        for zparam, _, _ in items:
            if zparam.weight is not zparam.master:
                zparam.weight.copy_(zparam.master)

    def _fetch_from_updating_ranks(self, zparams: list[ZeroParam], results: dict[ZeroParam, _Result]) -> None:
        by_rank, empty = self._by_updating_rank(zparams), zparams[0].master[:0]
        updated = {zparam: zparam.layout.flattened(results[zparam].data) for zparam in by_rank[self._comm.rank]}
        outgoing = [
            torch.cat([empty, *(whole[zparam.layout.owned_by(rank)] for zparam, whole in updated.items())])
            for rank in range(self._comm.world)
        ]
        sizes = [[zparam.master.numel() for zparam in owned] for owned in by_rank]
        received = self._comm.all_to_all(outgoing, [sum(each) for each in sizes])
        for owned, chunk, each in zip(by_rank, received, sizes):
            for zparam, local in zip(owned, chunk.split(each)):
                zparam.master.copy_(local)
