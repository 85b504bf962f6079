"""Parameters at master precision: reading them whole, and bringing the masters up to date for a step."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._base import progress, torch_tensors
from .._base.modes import internal
from .._storage.spill import Spill
from . import init_shards, sleeping
from .bucket import Bucket
from .param import PARAMS, ParamState, ZeroParam
from .writes import judged, reconciled


def exact_values(zparams: Iterable[ZeroParam]) -> Iterator[tuple[ZeroParam, Tensor]]:
    """Whole values, bucket by bucket. One rank alone may ask. A value may alias its parameter."""
    by_bucket: OrderedDict[Bucket | None, list[ZeroParam]] = OrderedDict()
    for zparam in zparams:
        by_bucket.setdefault(zparam.bucket, []).append(zparam)
    while by_bucket:
        bucket, members = by_bucket.popitem(last=False)  # The caller may be emptying the buckets to free them.
        flat = None if bucket is None else _exact_flat(bucket)
        for zparam in members:
            exact = zparam.original if flat is None else zparam.layout.view_in(flat)
            if flat is not None and exact is not None and zparam.is_in_bucket():
                yield zparam, exact
                continue
            current = sleeping.values_of(zparam.param)
            if exact is not None and exact.shape == current.shape:
                current = reconciled(exact.to(current.device), current, bucket.kind.dtype if bucket else None)
            yield zparam, current


def whole_values(zparams: Iterable[ZeroParam]) -> Iterator[tuple[ZeroParam, Tensor]]:
    """Like `exact_values`, but with all the slices of those that tensor parallelism has split."""
    unsplit = []
    for zparam in zparams:
        if zparam.is_split:
            yield zparam, zparam.model.join_slices(zparam)
        else:
            unsplit.append(zparam)
    yield from exact_values(unsplit)


def _exact_flat(bucket: Bucket[ZeroParam]) -> Tensor | None:
    """None if the parameters themselves hold every bit."""
    if bucket.weights.resident and not bucket.weights.has_master:
        return None
    masters, weights, loaded = bucket.request_exact()
    exact = reconciled(masters, weights)
    for zparam in bucket.members:
        span, was_loaded = zparam.layout.span, zparam.layout in bucket.writes.loaded
        if not zparam.is_in_bucket():  # What it has left behind in the bucket no longer counts.
            exact[span] = loaded[span] if was_loaded else masters[span]
        elif was_loaded:
            exact[span] = judged(masters[span], loaded[span], weights[span].to(bucket.kind.dtype))
    return exact


class Assignments:
    """Before a step, takes every write and every assignment to `.data` into the shards. All ranks make one.

    The parameters have just been scanned. Where the program still holds the memory that it assigned, `give_back`
    afterwards copies the update there.
    """

    def __init__(self, zparams: list[ZeroParam]) -> None:
        buckets = {zparam.home for zparam in zparams}
        assigned = [zparam for zparam in zparams if zparam.state is ParamState.ASSIGNED and not zparam.is_in_bucket()]
        for bucket in buckets:
            if not bucket.weights.resident:
                bucket.writes.settle()

        sharing = Counter(torch_tensors.storage_id(zparam.param) for zparam in assigned)
        held = [z for z in assigned if z.memory_is_held(sharing[torch_tensors.storage_id(z.param)])]
        programs_memory = [zparam.param.data for zparam in held]
        for zparam in assigned:
            zparam.home.open_own_shard()
            zparam.take_in_assignment(force=True)
        self._held = [(zparam, memory, zparam.param.data) for zparam, memory in zip(held, programs_memory)]
        self.opened = {zparam.home for zparam in assigned if not zparam.home.weights.resident}  # to be released again
        for bucket in self.opened:
            bucket.writes.settle()

        if any(bucket.writes.loaded for bucket in buckets):
            for zparam in zparams:
                _take_in_load(zparam)

    def give_back(self) -> None:
        while self._held:
            zparam, programs_memory, updated = self._held.pop()
            zparam.assign(programs_memory.copy_(updated))


def _take_in_load(zparam: ZeroParam) -> None:
    writes = zparam.home.writes
    if zparam.layout in writes.loaded:
        zparam.master.copy_(zparam.exact_local())
        del writes.loaded[zparam.layout]
        writes.rounded = None


def whole_state_dict(
    module: nn.Module,
    keep: bool,
    as_stored: bool,
    wanted: Callable[[str], bool] | None = None,
    spill: Spill | None = None,
) -> dict[str, Any]:
    """Plain copies on the CPU, at master precision or `as_stored`. A rank that does not `keep` them gets none.

    A `spill` makes the parameters' copies.
    """

    def copy_of(value: Tensor, dtype: torch.dtype) -> Tensor:
        return value.to("cpu", dtype, copy=True) if spill is None else spill(value, dtype)

    state = module.state_dict(keep_vars=True)
    for name in [name for name in state if wanted is not None and not wanted(name)]:
        del state[name]
    copies: dict[Tensor, Any] = dict.fromkeys(value for value in state.values() if isinstance(value, Tensor))
    zparams = [PARAMS[id(tensor)] for tensor in copies if id(tensor) in PARAMS]
    with internal(), progress.bar("Gathering the weights", sum(zparam.public.nbytes for zparam in zparams)):
        for zparam, value in whole_values(zparams):
            progress.advance(zparam.public.nbytes)
            dtype = value.dtype
            if zparam.bucket is not None and not zparam.no_longer_fits():
                dtype = zparam.stored_dtype if as_stored else torch.promote_types(dtype, zparam.stored_dtype)
            if keep:
                copies[zparam.public] = copy_of(value, dtype)
        if not keep:
            return {}
        for param in filter(init_shards.keeper_of, copies):
            init_shards.gather([param])
            copies[param] = copy_of(param.data, param.dtype)
        for name, value in state.items():  # Tied weights get the same copy, and so stay tied.
            if isinstance(value, Tensor):
                state[name] = value.detach().to("cpu", copy=True) if copies[value] is None else copies[value]
    return state
