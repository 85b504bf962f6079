"""Shards of parameters that no model has taken yet, which is what `sharded_init` makes.

Such a parameter has no bucket, master or gradient hook. Its shard only saves the ranks from holding the same bytes:

    whole ──► offered ──► released ──(any use)──► whole ──► ...

A rank *offers* a parameter once the program has gone on to another. When every rank has offered one with the same
contents, whichever it is and whenever that was, each keeps a part and releases the rest. So no value ever changes, and
ranks that build different models, or one after another, lose only the saving.

After a use, a parameter that is unchanged is released again at once. One that was written to, cast or moved is offered
anew. One that runs in a forward, or that a model takes, stays whole for good.

This module has what a rank knows of each parameter. `init_keeper` has what the ranks do together.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import torch_modules
from .._base.modes import internal
from .._storage.offload_store import OffloadStore


class Contents(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str
    device_type: str
    fingerprint: int


class Shard(NamedTuple):
    id: int
    contents: Contents
    part: Tensor  # this rank's bytes
    device: torch.device  # of the parameter


@dataclass(eq=False)
class Entry:
    """One parameter's. It is weak, since until `shard` nothing but the program keeps a parameter alive."""

    keeper: Any  # its `InitKeeper`
    reference: weakref.ref
    own_class: type
    store: OffloadStore
    rank_0_wins: str | None = None  # a new parameter's name, if all ranks are known to be making it
    shard: Shard | None = None
    is_released: bool = False
    aliases: list[weakref.ref] = field(default_factory=list)  # from `alias_of`, until it is next gathered

    @property
    def param(self) -> Any:
        return self.reference()


ENTRIES: dict[int, Entry] = {}  # by id() of the parameter
_ALIASED = "_plain_zero_alias_of"  # the attribute by which such an alias keeps its parameter alive
KEEPERS: weakref.WeakValueDictionary[tuple[str, str], Any] = weakref.WeakValueDictionary()  # the `InitKeeper`s
_about_to_run = contextvars.ContextVar("about to run", default=False)


@contextlib.contextmanager
def about_to_run() -> Iterator[None]:
    """Parameters that are read in the block stay whole, as after a forward."""
    token = _about_to_run.set(True)
    try:
        yield
    finally:
        _about_to_run.reset(token)


def gather(params: Iterable[Any], for_good: bool = False) -> None:
    """Goes before any use of these tensors. One rank alone may call it."""
    if not ENTRIES or not (entries := list(filter(None, map(_entry_of, params)))):
        return
    # A model that is run without `shard` is an ordinary one.
    for_good = for_good or _about_to_run.get() or torch_modules.in_module_forward()
    for keeper in dict.fromkeys(entry.keeper for entry in entries):
        keeper.make_whole([entry for entry in dict.fromkeys(entries) if entry.keeper is keeper], for_good)


def alias_of(param: Tensor) -> Tensor | None:
    """`param.detach()` for a released parameter, or else None. It gathers nothing until it is used.

    Libraries take a whole `state_dict()` just to see its names and shapes.
    """
    if (entry := ENTRIES.get(id(param))) is None or not entry.is_released:
        return None
    with internal():
        alias = param.data
        alias.__class__ = entry.keeper.released_class(Tensor)
    vars(alias)[_ALIASED] = param
    entry.aliases = [*(each for each in entry.aliases if each() is not None), weakref.ref(alias)]
    return alias


def bind_aliases(entry: Entry) -> None:
    """Makes real aliases of those from `alias_of`, once the parameter is whole."""
    while entry.aliases:
        if (alias := entry.aliases.pop()()) is not None:
            del vars(alias)[_ALIASED]
            alias.__class__ = Tensor
            alias.data = entry.param.data


def _entry_of(tensor: Any) -> Entry | None:
    param = vars(tensor).get(_ALIASED, tensor) if isinstance(tensor, Tensor) else tensor
    return ENTRIES.get(id(param))


def add_copy(original: Tensor, copy: Tensor) -> None:
    """A copy of a model, such as a reference model, stays in shards like the original."""
    if (entry := ENTRIES.get(id(original))) is not None:
        entry.keeper.add(copy, entry.store, None)


def keeper_of(param: Tensor) -> Any:
    """None unless the parameter is released."""
    entry = ENTRIES.get(id(param))
    return entry.keeper if entry is not None and entry.is_released else None


def part_of(param: Tensor) -> Tensor | None:
    """This rank's bytes of a released parameter."""
    entry = ENTRIES.get(id(param))
    return entry.shard.part if entry is not None and entry.is_released and entry.shard else None


def shard_name(param: Tensor) -> tuple[tuple[str, str], int] | None:
    """Its keeper's name and its shard's id, if it is released. Ranks that get the same have the same values."""
    entry = ENTRIES.get(id(param))
    return (entry.keeper.name, entry.shard.id) if entry is not None and entry.is_released and entry.shard else None


def exist() -> bool:
    return bool(ENTRIES)


def own_class(param: Tensor) -> type:
    entry = ENTRIES.get(id(param))
    return type(param) if entry is None else entry.own_class


def forget(key: int, _: Any = None, entries: dict[int, Entry] = ENTRIES) -> None:
    """Parameters also die at exit, after Python has cleared this module's names."""
    if (entry := entries.pop(key, None)) is not None:
        entry.keeper.drop_shard(entry)
