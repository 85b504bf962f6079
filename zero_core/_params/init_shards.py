"""Shards of parameters that no model has taken yet, which is what `sharded_init` makes.

Such a parameter has no bucket, master or gradient hook. Its shard only saves the ranks from holding the same bytes:

    whole ──► offered ──► released ──(any use)──► whole ──► ...

A rank *offers* a parameter once the program has gone on to another. When every rank has offered one with the same
contents, whichever it is and whenever that was, each keeps a part and releases the rest. So no value ever changes, and
ranks that build different models, or one after another, lose only the saving.

After a use, a parameter that is unchanged is released again at once. One that was written to, cast or moved is offered
anew. One that runs in a forward, or that a model takes, stays whole for good.
"""

import functools
import itertools
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

import zero_kernels

from .._base import torch_modules, torch_tensors
from .._base.errors import DiskError
from .._base.modes import internal, no_subclass_overrides
from .._comm.coordinator import Coordinator
from .._comm.requests import Phase
from .._storage import disk, machine, pinned
from .._storage.layout import dense_stride
from .._storage.offload_store import WEIGHTS, OffloadStore
from . import stand_in

SMALLEST = 2**15  # bytes; a smaller parameter is not worth a round
_WORD = 8  # bytes
_RETRIES = 2  # aliased parameters that are looked at again each time


class _Contents(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str
    device_type: str
    fingerprint: int


class _Shard(NamedTuple):
    id: int
    contents: _Contents
    part: Tensor  # this rank's bytes
    device: torch.device  # of the parameter


@dataclass(eq=False)
class _Entry:
    """One parameter's. It is weak, since until `shard` nothing but the program keeps a parameter alive."""

    keeper: "InitShards"
    reference: weakref.ref
    own_class: type
    store: OffloadStore
    rank_0_wins: str | None = None  # a new parameter's name, if all ranks are known to be making it
    shard: _Shard | None = None
    is_released: bool = False
    aliases: list[weakref.ref] = field(default_factory=list)  # from `alias_of`, until it is next gathered

    @property
    def param(self) -> Any:
        return self.reference()


_ENTRIES: dict[int, _Entry] = {}  # by id() of the parameter
_ALIASED = "_plain_zero_alias_of"  # the attribute by which such an alias keeps its parameter alive
KEEPERS: weakref.WeakValueDictionary[tuple[str, int], "InitShards"] = weakref.WeakValueDictionary()  # by name


class InitShards:
    """One for each process group."""

    def __init__(self, coordinator: Coordinator, released_class: Callable[[type], type]) -> None:
        self.id = coordinator.register(self)
        self.coordinator = coordinator
        group = coordinator.comm.groups.parent
        self.name = ("" if group is None else group.group_name, coordinator.comm.shards.world)  # the same on all ranks
        KEEPERS[self.name] = self
        self.expected_by = WeakIdKeyDictionary()  # While any of these lives, a rank may make an offer.
        self._comm = coordinator.comm
        self.released_class = released_class
        self._recent: list[_Entry] = []  # whole, and not yet looked at
        self._aliased: deque[_Entry] = deque()
        self._offered: defaultdict[_Contents, list[_Entry]] = defaultdict(list)
        self._asking: _Entry | None = None  # whose contents were taken a moment ago
        self._is_here = False
        self._ids = itertools.count()
        # A shard stays until no rank needs it: rank 0 may still read a model that the others have deleted.
        self._shards: dict[int, _Shard] = {}
        self._dropped: list[int] = []  # by this rank, since it last told the others
        self._dropped_by: Counter[int] = Counter()

    @property
    def is_needed(self) -> bool:
        """Whether another rank could make a request."""
        return bool(self._shards or self.expected_by)

    def all_ranks_come(self) -> bool:
        """Whether the other ranks are calling this too. If so, they may communicate directly until the next request."""
        self._is_here = True
        try:
            return self.coordinator.request(Phase.RELAYOUT, self._are_all_here)
        finally:
            self._is_here = False

    def _are_all_here(self) -> bool:
        """A request."""
        return all(self._exchange(self._is_here))

    def add(self, param: Tensor, store: OffloadStore, rank_0_wins: str | None) -> None:
        """A parameter that has just been put into a module, and may have yet to be initialised."""
        if id(param) in _ENTRIES:
            return
        with self.coordinator.turn, internal():
            if _can_be_sharded(param):
                self.put_away()
                reference = weakref.ref(param, functools.partial(_forget, id(param)))
                _ENTRIES[id(param)] = entry = _Entry(self, reference, type(param), store, rank_0_wins)
                self._recent.append(entry)

    def put_away(self, but: Iterable[_Entry] = (), retries: float = _RETRIES) -> None:
        """Releases or offers the parameters that are whole. One rank alone may call it."""
        with self.coordinator.turn, internal():
            in_use = list(but)
            entries = [self._aliased.popleft() for _ in range(int(min(retries, len(self._aliased))))] + self._recent
            self._recent = in_use
            for entry in dict.fromkeys(entries):
                if entry not in in_use and (param := entry.param) is not None:
                    self._put_away(entry, param)

    def _put_away(self, entry: _Entry, param: Tensor) -> None:
        if _ENTRIES.get(id(param)) is not entry or entry.is_released:
            return
        if not _can_be_sharded(param):
            _forget(id(param))
        elif torch_tensors.holders(param) > 1:  # An alias must go on sharing its memory.
            self._aliased.append(entry)
        elif (contents := _contents(param)) == (entry.shard and entry.shard.contents):
            self._release(entry)
        else:
            self.drop_shard(entry)
            self._offer(entry, contents)

    def _offer(self, entry: _Entry, contents: _Contents) -> None:
        name, entry.rank_0_wins = entry.rank_0_wins, None
        self._offered[contents].append(entry)
        self._asking = entry
        try:
            self.coordinator.request(Phase.WRITE, self._shard_if_all_offer, tuple(contents))
            if name is not None and not entry.is_released:  # Memory from `torch.empty` differs between ranks.
                entry.rank_0_wins = name
                if self.coordinator.request(Phase.RELAYOUT, self._take_rank_0s, name, contents[:-1]):
                    entry.rank_0_wins = None
                    self._offer(entry, _contents(entry.param))
        finally:
            self._asking = entry.rank_0_wins = None

    def _take_rank_0s(self, name: str, outline: tuple) -> bool:
        """A request."""
        entry = self._asking
        is_same = entry is not None and entry.rank_0_wins == name and _outline(entry.param) == outline
        if all_same := all(self._exchange(is_same)):
            self._comm.broadcast_(_bytes(entry.param))  # type: ignore[union-attr]
            self._offered.clear()  # What was offered before this is no longer there, or will never be matched.
        return all_same

    def _shard_if_all_offer(self, fields: tuple) -> None:
        """A request."""
        contents = _Contents(*fields)
        entry = self._offered_with(contents)
        if not all(self._exchange(entry is not None)):
            return
        assert entry is not None
        del self._offered[contents][-1]
        whole, shards = _bytes(entry.param), self._comm.shards
        size = -(-len(whole) // (shards.world * _WORD)) * _WORD
        values = whole[shards.rank * size :][:size]
        if entry.store.folder is not None:
            part = entry.store.copy_of(values, torch.uint8, torch.device("cpu"), WEIGHTS)
        elif whole.is_cpu and len(values):  # Many small blocks on the heap would keep the freed ones from the system.
            part = pinned.pages(len(values), whole.device).copy_(values)
        else:
            part = values.clone()
        entry.shard = _Shard(next(self._ids), contents, part, whole.device)
        self._shards[entry.shard.id] = entry.shard
        self._release(entry)
        if entry.store.folder is not None:
            with self._comm.raising_on_all("The model does not fit under offload_path"):
                if error := disk.take_error():
                    raise DiskError(error)

    def _offered_with(self, contents: _Contents) -> _Entry | None:
        """The program may have done anything with a parameter since an earlier offer."""
        entries = self._offered.get(contents, [])
        while entries:
            entry, param = entries[-1], entries[-1].param
            if param is not None and _ENTRIES.get(id(param)) is entry and not entry.is_released:
                is_free = entry not in self._recent and _can_be_sharded(param) and torch_tensors.holders(param) == 1
                if is_free and (entry is self._asking or _contents(param) == contents):
                    return entry
            entries.pop()
        self._offered.pop(contents, None)
        return None

    def _release(self, entry: _Entry) -> None:
        param = entry.param
        param.data = stand_in.make([entry], [param.shape], param.dtype, param.device)[0]
        param.__class__ = self.released_class(entry.own_class)
        entry.is_released = True
        machine.note_freed(param.nbytes)

    def gather(self, entry: _Entry, for_good: bool) -> None:
        """Makes a parameter whole and plain. One rank alone may ask."""
        param, shard = entry.param, entry.shard
        if entry.is_released and shard is not None:
            if for_good:  # The request tells the others, so that the shard can go at once.
                self.drop_shard(entry)
            whole = self.coordinator.request(Phase.READ, self._gather, shard.id)
            storage = whole.untyped_storage()
            if len(whole) > param.nbytes:
                storage = torch_tensors.own_storage(whole, 0, param.nbytes)
            param.__class__ = entry.own_class
            param.data = whole.new_empty(0, dtype=param.dtype).set_(storage, 0, param.shape, shard.contents.stride)
            entry.is_released = False
            while entry.aliases:
                if (alias := entry.aliases.pop()()) is not None:
                    del vars(alias)[_ALIASED]
                    alias.__class__ = Tensor
                    alias.data = param.data
        if for_good:
            _forget(id(param))

    def _gather(self, shard_id: int) -> Tensor:
        """A request."""
        shard, shards = self._shards[shard_id], self._comm.shards
        nbytes = torch.Size(shard.contents.shape).numel() * getattr(torch, shard.contents.dtype).itemsize
        size = -(-nbytes // (shards.world * _WORD)) * _WORD
        with self._comm.raising_on_all("A parameter from sharded_init() could not be gathered"):
            whole = torch.empty(size * shards.world, dtype=torch.uint8, device=shard.device)
            disk.copy_(whole[shards.rank * size :][: len(shard.part)], shard.part)
        shards.all_gather_(whole).wait()
        self._exchange(None)
        return whole

    def drop_shard(self, entry: _Entry) -> None:
        if entry.shard is not None:
            self._dropped.append(entry.shard.id)
            entry.shard = None

    def free_dropped(self) -> None:
        """All ranks call it."""
        if self._shards:
            self._exchange(None)

    def gather_all_if_room(self) -> None:
        """Goes before the process group does, since the program may use its models after that."""
        params = [entry.param for entry in list(_ENTRIES.values()) if entry.keeper is self and entry.is_released]
        if params and machine.has_room(sum(param.nbytes for param in params), params[0].device):
            for param in params:
                gather([param], for_good=True)

    def _exchange(self, message: Any) -> list[Any]:
        """Every rank's message. On the way, it frees the shards that all ranks have dropped."""
        dropped, self._dropped = self._dropped, []
        reports = self._comm.exchange((message, dropped))
        for _, ids in reports:
            self._dropped_by.update(ids)
            for key in [key for key in ids if self._dropped_by[key] == self._comm.world]:
                del self._shards[key], self._dropped_by[key]
        return [message for message, _ in reports]


def gather(params: Iterable[Any], for_good: bool = False) -> None:
    """Goes before any use of these tensors. One rank alone may call it."""
    if not _ENTRIES or not (entries := list(filter(None, map(_entry_of, params)))):
        return
    for_good = for_good or torch_modules.in_module_forward()  # A model that is run without `shard` is an ordinary one.
    for keeper in dict.fromkeys(entry.keeper for entry in entries):
        own = [entry for entry in dict.fromkeys(entries) if entry.keeper is keeper]
        with keeper.coordinator.turn, internal():
            keeper._recent += own  # This keeps them whole while the next is being gathered.
            for entry in own:
                keeper.gather(entry, for_good)
            # This comes only now, so that two parameters that are compared by address never have the same.
            keeper.put_away(but=own)


def alias_of(param: Tensor) -> Tensor | None:
    """`param.detach()` for a released parameter, or else None. It gathers nothing until it is used.

    Libraries take a whole `state_dict()` just to see its names and shapes.
    """
    if (entry := _ENTRIES.get(id(param))) is None or not entry.is_released:
        return None
    with internal():
        alias = param.data
        alias.__class__ = entry.keeper.released_class(Tensor)
    vars(alias)[_ALIASED] = param
    entry.aliases = [*(each for each in entry.aliases if each() is not None), weakref.ref(alias)]
    return alias


def _entry_of(tensor: Any) -> _Entry | None:
    param = vars(tensor).get(_ALIASED, tensor) if isinstance(tensor, Tensor) else tensor
    return _ENTRIES.get(id(param))


def add_copy(original: Tensor, copy: Tensor) -> None:
    """A copy of a model, such as a reference model, stays in shards like the original."""
    if (entry := _ENTRIES.get(id(original))) is not None:
        entry.keeper.add(copy, entry.store, None)


def keeper_of(param: Tensor) -> InitShards | None:
    """None unless the parameter is released."""
    entry = _ENTRIES.get(id(param))
    return entry.keeper if entry is not None and entry.is_released else None


def part_of(param: Tensor) -> Tensor | None:
    """This rank's bytes of a released parameter."""
    entry = _ENTRIES.get(id(param))
    return entry.shard.part if entry is not None and entry.is_released and entry.shard else None


def shard_name(param: Tensor) -> tuple[tuple[str, int], int] | None:
    """Its keeper's name and its shard's id, if it is released. Ranks that get the same have the same values."""
    entry = _ENTRIES.get(id(param))
    return (entry.keeper.name, entry.shard.id) if entry is not None and entry.is_released and entry.shard else None


def exist() -> bool:
    return bool(_ENTRIES)


def own_class(param: Tensor) -> type:
    entry = _ENTRIES.get(id(param))
    return type(param) if entry is None else entry.own_class


def _forget(key: int, _: Any = None, entries: dict[int, _Entry] = _ENTRIES) -> None:
    """Parameters also die at exit, after Python has cleared this module's names."""
    if (entry := entries.pop(key, None)) is not None:
        entry.keeper.drop_shard(entry)


def _can_be_sharded(param: Tensor) -> bool:
    if not isinstance(param, nn.Parameter) or nn.parameter.is_lazy(param) or torch_tensors.is_wrapper(param):
        return False
    if param.layout != torch.strided or param.is_meta or param.is_inference() or torch_tensors.is_marked(param):
        return False
    if param.is_cuda and param.device.index != torch.cuda.current_device():  # NCCL cannot reach it from this rank.
        return False
    return param.nbytes > SMALLEST and param.stride() == dense_stride(param)


def _bytes(param: Tensor) -> Tensor:
    with no_subclass_overrides():
        return param.data.as_strided((param.numel(),), (1,)).view(torch.uint8)


def _outline(param: Tensor) -> tuple:
    return tuple(param.shape), param.stride(), str(param.dtype).removeprefix("torch."), param.device.type


def _contents(param: Tensor) -> _Contents:
    data = _bytes(param)
    if data.storage_offset() % _WORD or data.data_ptr() % _WORD or len(data) % _WORD:
        data = torch.cat([data, data.new_zeros(-len(data) % _WORD)])
    fingerprint = zero_kernels.fingerprints(zero_kernels.fingerprints(data)).sum()
    return _Contents(*_outline(param), int(fingerprint))  # type: ignore[call-arg]
