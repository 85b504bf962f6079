"""Shards, gathers and frees the parameters of `init_shards`, which says when."""

import functools
import itertools
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

import zero_kernels

from .._base import torch_tensors
from .._base.errors import DiskError
from .._base.modes import internal, no_subclass_overrides
from .._comm.coordinator import Coordinator
from .._comm.requests import Phase
from .._storage import disk, machine, pinned
from .._storage.layout import dense_stride
from .._storage.offload_store import WEIGHTS, OffloadStore
from . import init_shards, stand_in
from .init_shards import ENTRIES, KEEPERS, Contents, Entry, Shard, forget

SMALLEST = 2**15  # bytes; a smaller parameter is not worth a round
_WORD = 8  # bytes
_RETRIES = 2  # aliased parameters that are looked at again each time


class InitKeeper:
    """One for each process group."""

    def __init__(self, coordinator: Coordinator, released_class: Callable[[type], type]) -> None:
        self.id = coordinator.register(self)
        self.coordinator = coordinator
        group = coordinator.comm.groups.parent
        self.name = ("" if group is None else group.group_name, coordinator.comm.name)  # the same on all ranks
        KEEPERS[self.name] = self
        self.expected_by = WeakIdKeyDictionary()  # While any of these lives, a rank may make an offer.
        self._comm = coordinator.comm
        self.released_class = released_class
        self._recent: list[Entry] = []  # whole, and not yet looked at
        self._aliased: deque[Entry] = deque()
        self._offered: defaultdict[Contents, list[Entry]] = defaultdict(list)
        self._asking: Entry | None = None  # whose contents were taken a moment ago
        self._last_use: Entry | None = None  # that this rank is asking for, and will then keep whole
        self._is_here = False
        self._ids = itertools.count()
        # A shard stays until no rank needs it: rank 0 may still read a model that the others have deleted.
        self._shards: dict[int, Shard] = {}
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
        if id(param) in ENTRIES:
            return
        with self.coordinator.turn, internal():
            if _can_be_sharded(param):
                self.put_away()
                reference = weakref.ref(param, functools.partial(forget, id(param)))
                ENTRIES[id(param)] = entry = Entry(self, reference, type(param), store, rank_0_wins)
                self._recent.append(entry)

    def put_away(self, but: Iterable[Entry] = (), retries: float = _RETRIES) -> None:
        """Releases or offers the parameters that are whole. One rank alone may call it."""
        with self.coordinator.turn, internal():
            in_use = list(but)
            entries = [self._aliased.popleft() for _ in range(int(min(retries, len(self._aliased))))] + self._recent
            self._recent = in_use
            for entry in dict.fromkeys(entries):
                if entry not in in_use and (param := entry.param) is not None:
                    self._put_away(entry, param)

    def _put_away(self, entry: Entry, param: Tensor) -> None:
        if ENTRIES.get(id(param)) is not entry or entry.is_released:
            return
        if not _can_be_sharded(param):
            forget(id(param))
        elif torch_tensors.holders(param) > 1:  # An alias must go on sharing its memory.
            self._aliased.append(entry)
        elif (contents := _contents(param)) == (entry.shard and entry.shard.contents):
            self._release(entry)
        else:
            self.drop_shard(entry)
            self._offer(entry, contents)

    def _offer(self, entry: Entry, contents: Contents) -> None:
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
        contents = Contents(*fields)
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
        entry.shard = Shard(next(self._ids), contents, part, whole.device)
        self._shards[entry.shard.id] = entry.shard
        self._release(entry)
        if entry.store.folder is not None:
            with self._comm.raising_on_all("The model does not fit under offload_path"):
                if error := disk.take_error():
                    raise DiskError(error)

    def _offered_with(self, contents: Contents) -> Entry | None:
        """The program may have done anything with a parameter since an earlier offer."""
        entries = self._offered.get(contents, [])
        while entries:
            entry, param = entries[-1], entries[-1].param
            if param is not None and ENTRIES.get(id(param)) is entry and not entry.is_released:
                is_free = entry not in self._recent and _can_be_sharded(param) and torch_tensors.holders(param) == 1
                if is_free and (entry is self._asking or _contents(param) == contents):
                    return entry
            entries.pop()
        self._offered.pop(contents, None)
        return None

    def _release(self, entry: Entry) -> None:
        param = entry.param
        param.data = stand_in.make([entry], [param.shape], param.dtype, param.device)[0]
        param.__class__ = self.released_class(entry.own_class)
        entry.is_released = True
        machine.note_freed(param.nbytes)

    def make_whole(self, entries: list[Entry], for_good: bool) -> None:
        """Makes their parameters whole and plain. One rank alone may ask."""
        with self.coordinator.turn, internal():
            self._recent += entries  # This keeps each whole while the next is being gathered.
            for entry in entries:
                self._make_whole(entry, for_good)
            # This comes only now, so that two parameters that are compared by address never have the same.
            self.put_away(but=entries)

    def _make_whole(self, entry: Entry, for_good: bool) -> None:
        param, shard = entry.param, entry.shard
        if entry.is_released and shard is not None:
            self._last_use = entry if for_good else None
            try:
                whole = self.coordinator.request(Phase.READ, self._gather, shard.id)
            finally:
                self._last_use = None
            storage = whole.untyped_storage()
            if len(whole) > param.nbytes:
                storage = torch_tensors.own_storage(whole, 0, param.nbytes)
            param.__class__ = entry.own_class
            param.data = whole.new_empty(0, dtype=param.dtype).set_(storage, 0, param.shape, shard.contents.stride)
            entry.is_released = False
            init_shards.bind_aliases(entry)
        if for_good:
            forget(id(param))

    def _gather(self, shard_id: int) -> Tensor:
        """A request."""
        shard, shards = self._shards[shard_id], self._comm.shards
        nbytes = torch.Size(shard.contents.shape).numel() * getattr(torch, shard.contents.dtype).itemsize
        size = -(-nbytes // (shards.world * _WORD)) * _WORD
        with self._comm.raising_on_all("A parameter from sharded_init() could not be gathered"):
            whole = torch.empty(size * shards.world, dtype=torch.uint8, device=shard.device)
            disk.copy_(whole[shards.rank * size :][: len(shard.part)], shard.part)
        shards.all_gather_(whole).wait()
        # Only now, since other ranks' requests may have come first, and their exchanges would have freed the shard.
        if self._last_use is not None and self._last_use.shard is shard:
            self.drop_shard(self._last_use)
        self._exchange(None)
        return whole

    def drop_shard(self, entry: Entry) -> None:
        if entry.shard is not None:
            self._dropped.append(entry.shard.id)
            entry.shard = None

    def free_dropped(self) -> None:
        """All ranks call it."""
        if self._shards:
            self._exchange(None)

    def gather_all_if_room(self) -> None:
        """Goes before the process group does, since the program may use its models after that."""
        params = [entry.param for entry in list(ENTRIES.values()) if entry.keeper is self and entry.is_released]
        if params and machine.has_room(sum(param.nbytes for param in params), params[0].device):
            for param in params:
                init_shards.gather([param], for_good=True)

    def _exchange(self, message: Any) -> list[Any]:
        """Every rank's message. On the way, it frees the shards that all ranks have dropped."""
        dropped, self._dropped = self._dropped, []
        reports = self._comm.exchange((message, dropped))
        for _, ids in reports:
            self._dropped_by.update(ids)
            for key in [key for key in ids if self._dropped_by[key] == self._comm.world]:
                del self._shards[key], self._dropped_by[key]
        return [message for message, _ in reports]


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


def _contents(param: Tensor) -> Contents:
    data = _bytes(param)
    if data.storage_offset() % _WORD or data.data_ptr() % _WORD or len(data) % _WORD:
        data = torch.cat([data, data.new_zeros(-len(data) % _WORD)])
    blocks = zero_kernels.fingerprints(data.view(torch.float32))  # The GPU's kernel takes only floats.
    fingerprint = zero_kernels.fingerprints(blocks).sum()
    return Contents(*_outline(param), int(fingerprint))  # type: ignore[call-arg]
