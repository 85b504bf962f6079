"""Reads a file from `torch.save` that may hold objects of any class, and runs no code from it.

DeepSpeed pickles a few classes of its own, and whatever a script hands it as client state. torch's restricted unpickler
does the reading, with an inert stand-in for each class that it does not allow. Afterwards a stand-in becomes

    a SimpleNamespace        if the class is DeepSpeed's
    an object of the class   if the program has imported it, and it pickles as just its attributes and items
    an `Unloaded`            otherwise, which raises when it is used

No module is imported, and no constructor is called but those of `_VALUES`.
"""

import collections
import contextlib
import datetime
import decimal
import enum
import fractions
import pathlib
import pickle
import pickletools
import random
import sys
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy
import torch

from .._base.errors import ZeroError, warn_once

_NUMPY: list = [numpy.ndarray, numpy.dtype, numpy.empty(0).__reduce__()[0], numpy.float64().__reduce__()[0]]
_VALUES = {
    f"{kind.__module__}.{kind.__qualname__}": kind
    for kind in (
        *(bool, bytes, dict, float, frozenset, int, list, range, slice, str, tuple),
        *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
        *(decimal.Decimal, fractions.Fraction, pathlib.PosixPath, pathlib.PurePosixPath, random.Random, *_NUMPY),
    )
}
_VALUES |= {f"numpy.{core}.multiarray.{kind.__name__}": kind for core in ("core", "_core") for kind in _NUMPY[2:]}
# numpy's pickles make objects of these classes without naming them.
_DTYPES = [(type(numpy.dtype(code)), f"numpy dtype {code}") for code in "?bhilqBHILQefdFDSUO"]
_CONTAINERS = (OrderedDict, collections.defaultdict, dict, collections.deque, list)
_TRUST = (
    "If you trust the checkpoint, allow the class first with torch.serialization.add_safe_globals([...]), or pass "
    "weights_only=False (--trust on the command line, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 for load_checkpoint)."
)


class Unloaded:
    """In the place of an object or function that only its own code could bring back."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ZeroError(f"This {self._name} from a checkpoint was not loaded, since that could run code. {_TRUST}")

    __call__ = __getitem__ = __iter__ = __bool__ = __reduce_ex__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def __repr__(self) -> str:
        return f"Unloaded({self._name})"


@dataclass(eq=False)
class _Recipe:
    """What the file says of one object."""

    name: str
    args: tuple
    items: Any = None
    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def load(path: Path, trusted: bool, mmap: bool = False) -> Any:
    """If the file is `trusted` it can run code. It needs no DeepSpeed even then."""
    if trusted:
        module = SimpleNamespace(__name__="pickle", Unpickler=_WithoutDeepSpeed)
        return torch.load(path, "cpu", module, weights_only=False, mmap=mmap)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins = _StandIns(_containers_in(path) if not all(map(_is_deepspeeds, names)) else {})
    try:
        with stand_ins.allowing(names):
            loaded = torch.load(path, "cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        classes = ", ".join(sorted(name for name in names if not _is_deepspeeds(name))) or "other classes"
        raise ZeroError(f"{path} holds objects of {classes}, and loading those could run code. {_TRUST}") from error
    loaded = stand_ins.replaced(loaded)
    if stand_ins.unloaded:
        left_out = ", ".join(sorted(stand_ins.unloaded))
        warn_once(f"{path} holds {left_out}, which is left out because loading it could run code. {_TRUST}")
    return loaded


def _is_deepspeeds(name: str) -> bool:
    return name.startswith("deepspeed.")


class _DeepSpeedObject(SimpleNamespace):
    disabled, optimizer_states, gradients, weights = range(4)  # Some versions of Python pickle the stage by its name.

    def __new__(cls, *args: Any) -> Any:
        return args[0] if args else super().__new__(cls)  # Only its enums take an argument, which is their value.


class _WithoutDeepSpeed(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _DeepSpeedObject if _is_deepspeeds(f"{module}.") else super().find_class(module, name)


class _StandIns:
    def __init__(self, containers: dict[str, type]) -> None:
        self._containers = containers
        self._allowed = contextlib.ExitStack()
        self._names: dict[type, str] = {}
        self._recipes: dict[int, _Recipe] = {}  # by the id of what the unpickler holds
        self._done: dict[int, tuple[Any, Any]] = {}  # It keeps the original too, so that no id is used again.
        self.unloaded: set[str] = set()

    def allowing(self, names: list[str]) -> contextlib.ExitStack:
        """torch's unpickler takes those names until the result is closed."""
        allowed: list = [(_VALUES.get(name) or self._stand_in(name), name) for name in names]
        self._allowed.enter_context(torch.serialization.safe_globals([*allowed, *_DTYPES, (_Recipe, "a recipe")]))
        return self._allowed

    def _stand_in(self, name: str) -> type:
        stand_in = type("StandIn", (), {"__new__": lambda _, *args: self._make(name, args)})
        self._names[stand_in] = name
        return stand_in

    def _make(self, name: str, args: tuple) -> Any:
        if name == "builtins.getattr" and type(args[0]) is type and args[0] in self._names:
            # That is how a nested class is pickled, and in some versions of Python an enum's member.
            inner = self._stand_in(name := f"{self._names[args[0]]}.{args[1]}")
            self._allowed.enter_context(torch.serialization.safe_globals([(inner, f"nested {len(self._names)}")]))
            return inner
        recipe = held = _Recipe(name, args)
        if name in self._containers:  # torch's unpickler puts items only into true lists and dicts.
            recipe.items = held = self._containers[name]()
            recipe.state = getattr(held, "__dict__", None)
        self._recipes[id(held)] = recipe
        return held

    def replaced(self, value: Any) -> Any:
        """`value` without stand-ins. Objects that were shared stay shared."""
        if id(value) in self._done:
            return self._done[id(value)][1]
        if id(value) in self._recipes:
            return self._built(value, self._recipes[id(value)])
        if type(value) is type and value in self._names:
            name = self._names[value]
            if _is_deepspeeds(name):
                return name
            return member if isinstance(member := _imported(name), enum.Enum) else self._unloaded(name)
        if type(value) in (tuple, set, frozenset):
            return type(value)(map(self.replaced, value))
        if type(value) in (dict, OrderedDict, collections.Counter, list):
            self._done[id(value)] = (value, value)
            self._fill(value, type(value), value)
        return value

    def _fill(self, target: Any, base: Any, items: Any) -> None:
        if isinstance(items, dict):
            pairs = [(self.replaced(key), self.replaced(item)) for key, item in items.items()]
            base.clear(target)
            for key, item in pairs:
                base.__setitem__(target, key, item)
        else:
            elements = [self.replaced(item) for item in items]
            base.clear(target)
            base.extend(target, elements)

    def _built(self, held: Any, recipe: _Recipe) -> Any:
        args = self.replaced(recipe.args)
        made = _DeepSpeedObject(*args) if _is_deepspeeds(recipe.name) else _empty(_imported(recipe.name), args)
        self._done[id(held)] = (held, self._unloaded(recipe.name) if made is None else made)
        if made is not None:
            if recipe.items and (base := next((base for base in _CONTAINERS if isinstance(made, base)), None)):
                self._fill(made, base, recipe.items)
            attributes, slots = recipe.state if type(recipe.state) is tuple else (recipe.state, None)
            if attributes and not isinstance(made, enum.Enum):
                vars(made).update({name: self.replaced(value) for name, value in attributes.items()})
            for name, value in (slots or {}).items():
                object.__setattr__(made, name, self.replaced(value))
        return self._done[id(held)][1]

    def _unloaded(self, name: str) -> Unloaded:
        self.unloaded.add(name)
        return Unloaded(name)


def _imported(name: str) -> Any:
    """Looks without `getattr`, which a lazy module would answer by importing."""
    outer, _, attribute = name.rpartition(".")
    owner = sys.modules.get(outer) or (_imported(outer) if outer else None)
    if isinstance(owner, enum.EnumType):
        return owner.__members__.get(attribute)
    return vars(owner).get(attribute) if isinstance(owner, type | ModuleType) else None


def _empty(cls: Any, args: tuple) -> Any:
    """An object that still lacks its attributes and items. None unless the class is plain data."""
    if not isinstance(cls, type):
        return None
    if issubclass(cls, enum.Enum):
        return next((member for member in cls.__members__.values() if (member.value,) == args), None)
    if cls in (SimpleNamespace, collections.defaultdict, collections.deque):
        return None if any(isinstance(arg, Unloaded) for arg in args) else cls(*args)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return tuple.__new__(cls, args)
    base: Any = next((base for base in (OrderedDict, dict, list) if issubclass(cls, base)), object)
    pickles_as_usual = all(getattr(cls, name) is getattr(base, name) for name in ("__reduce__", "__reduce_ex__"))
    acts = any(name in vars(each) for each in cls.__mro__ for name in ("__setstate__", "__del__", "__call__"))
    if args or acts or not pickles_as_usual or cls.__new__ is not base.__new__:
        return None
    return base.__new__(cls)


def _containers_in(path: Path) -> dict[str, type]:
    """The classes whose objects the file fills with items. It follows the unpickler's stack, in names alone."""
    with zipfile.ZipFile(path) as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
    kinds = {"APPEND": list, "APPENDS": list, "SETITEM": OrderedDict, "SETITEMS": OrderedDict}
    found: dict[str, type] = {}
    stack: list[str | None] = []
    marks, memo = [], {}
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name == "GLOBAL":
            stack.append(str(argument).replace(" ", "."))
        elif opcode.name.endswith("PUT"):
            memo[argument] = stack[-1]
        elif opcode.name.endswith("GET"):
            stack.append(memo[argument])
        else:
            needs = opcode.stack_before
            has_mark = pickletools.markobject in needs
            start = marks.pop() - needs.index(pickletools.markobject) if has_mark else len(stack) - len(needs)
            name = stack[start] if opcode.name in ("REDUCE", "NEWOBJ", "BUILD", *kinds) else None
            if name and opcode.name in kinds:
                found[name] = kinds[opcode.name]
            stack[start:] = [name] * len(opcode.stack_after)
    return found
