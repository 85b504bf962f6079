"""The engine's record of one parameter. Nothing is stored on the parameter itself.

The user keeps their `nn.Parameter`. What changes is the memory behind its `.data`, and `ParamState` says which that is.
Each transition is a method of `ZeroParam`; docs/architecture.md has the diagram.
"""

import functools
import weakref
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base import torch_autograd, torch_tensors
from .._base.errors import warn_once
from .._base.modes import internal
from .._storage import deferred
from .._storage.layout import ParamLayout, dense_stride
from . import init_shards
from .bucket import Bucket
from .split import Split

PARAMS: weakref.WeakValueDictionary[int, "ZeroParam"] = weakref.WeakValueDictionary()  # by id() of the parameter
HOOKED = "plain_zero"  # in the metadata of an autograd node that has our hook


class ParamState(Enum):
    PLAIN = auto()  # It has no bucket, and is as torch made it: new, or frozen and neither cast nor at stage 3.
    GATHERED = auto()  # It is a view of its bucket's flat weights. Below stage 3 this is the usual state.
    RELEASED = auto()  # Stage 3, or asleep: it has a stand-in, and gathers or wakes when it is used.
    ASSIGNED = auto()  # Its memory is not the bucket's: the program gave it, or `enter_bucket` has just run.
    SWAPPED = auto()  # It holds its master, while an optimizer's own code runs.


class SwappedOut(NamedTuple):
    """What a parameter had before `swap_in`."""

    state: ParamState
    cls: type
    grad: Tensor | None


class ZeroParam:
    """Call its methods inside `internal()`."""

    layout: ParamLayout
    weight: Tensor  # its local shard of the bucket's weights
    _master: Tensor

    def __init__(self, param: nn.Parameter, name: str, model: Any, loose: bool, split: Split | None) -> None:
        self.public = param  # what the model and the optimizers hold
        self.param = param = split.local if split else param  # the same, or the plain parameter inside a DTensor
        self.split = split
        self.name = name
        self.model = model  # the `ModelParams` that it belongs to
        self.loose = loose  # It is known from an optimizer, and is not in the module.
        self.id = 0  # set once the ranks have agreed on it
        self.state = ParamState.PLAIN
        self.bucket: Bucket[ZeroParam] | None = None
        self.trainable = False  # as its bucket is
        self.own_class = init_shards.own_class(param)
        self.stored_dtype = param.dtype  # what the user gets back
        self.original: Tensor | None = None  # of a new parameter that was cast before it got a bucket
        self.assignments = 0  # to `param.data`, which change the values but not the version
        self._data: tuple[Tensor, int] | None = None  # what we set `param.data` to, and on the CPU its address then
        self._storage: weakref.ref | None = None  # of its last view into the bucket; it lives while any alias does
        self._stand_in: Tensor | None = None
        self._node: Any = None  # Torch keeps an AccumulateGrad node, and so our hook, only while someone holds it.
        PARAMS[id(param)] = PARAMS[id(self.public)] = self
        self.hook_autograd()

    @property
    def home(self) -> "Bucket[ZeroParam]":
        """`bucket`, for callers that know that it has one."""
        assert self.bucket is not None
        return self.bucket

    @property
    def master(self) -> Tensor:
        """`weight` at full precision; `weight` itself if that has it."""
        deferred.wait_for(self._master)
        return self._master

    @property
    def is_split(self) -> bool:
        """Whether other ranks hold other slices of it. A DTensor that every rank has all of is not split."""
        return self.split is not None and self.split.pieces > 1

    def wants_training(self) -> bool:
        # A loose parameter may belong to a model that is sharded next, so it waits for its first gradient.
        return (self.param.requires_grad and not self.loose) or torch_tensors.grad_of(self.param) is not None

    def is_in_bucket(self) -> bool:
        """False after `param.data = other`, and after `share_memory_()`, which moves a storage in place.

        Torch tells nobody of either, so `state` becomes ASSIGNED only once someone has asked and acted on it.
        """
        if self._data is None:
            return self.bucket is None
        data, address = self._data
        return self.param.is_set_to(data) and (not address or address == data.data_ptr())

    def no_longer_fits(self) -> bool:
        """Whether it has been cast, moved or resized, so that it needs another bucket."""
        if self.bucket is None:
            return False
        kind, param = self.bucket.kind, self.param
        return param.dtype != kind.dtype or param.shape != self.layout.shape or param.device != kind.device

    def live_storage(self) -> torch.UntypedStorage | None:
        """Its part of the bucket's gathered weights, if the parameter or any alias still uses that."""
        return self._storage and self._storage()  # type: ignore[return-value]

    def hook_autograd(self) -> None:
        """Puts the engine into autograd. Torch makes a new node when the parameter's dtype or device changes."""
        param = self.param
        self._node = None  # The old node remembers the old shape.
        if (param.is_floating_point() or param.is_complex()) and not param.is_inference():
            self._node = torch_autograd.accumulator(param)
            if HOOKED not in self._node.metadata:
                self._node.metadata[HOOKED] = True
                # C++ holds the hook. If that held this object, Python could never free the model.
                self._node.register_prehook(functools.partial(_on_gradient, id(param)))
        if self.split is not None:
            self.split.hook_autograd(functools.partial(_on_split_gradient, id(self.public)), HOOKED)

    def forget(self) -> None:
        """Takes the engine out of autograd again."""
        self._node = None
        del PARAMS[id(self.param)]
        PARAMS.pop(id(self.public), None)

    # Transitions

    def enter_bucket(self, bucket: "Bucket[ZeroParam]", layout: ParamLayout, stand_in: Tensor | None) -> None:
        """The bucket has its values already. `bind` or `release` comes next."""
        self.param.__class__ = self.own_class
        self.state = ParamState.ASSIGNED
        self.bucket = bucket
        self.trainable = bucket.kind.trainable
        self.layout = layout
        self._stand_in = stand_in
        self._data = self._storage = self.original = None
        self._find_local_shards()

    def bind(self) -> None:
        """Makes the parameter a view of its bucket's gathered weights."""
        weights, layout = self.home.weights, self.layout
        flat, storage = weights.gathered, self.live_storage()
        if storage is None:
            storage = torch_tensors.own_storage(flat, layout.offset, layout.numel)
            self._storage = weakref.ref(storage)
        self._set_data(flat.new().set_(storage, 0, layout.shape, layout.stride), ParamState.GATHERED)
        weights.exposed = True
        if weights.resident:  # Over its own storage, so that a tool that adds up storages counts the bytes once.
            self._find_local_shards(layout.local_part(self.param.data))

    def release(self, released_class: type, stand_in: Tensor | None = None) -> None:
        """A resident parameter has no stand-in of its own, and is given one while its model sleeps."""
        data = self._stand_in if stand_in is None else stand_in
        assert data is not None
        self._set_data(data, ParamState.RELEASED)
        self.param.__class__ = released_class

    def follow_bucket(self) -> None:
        """Goes after the bucket's shard or master has moved to other memory."""
        is_bound = self.home.weights.resident and self.state is ParamState.GATHERED
        self._find_local_shards(self.weight if is_bound else None)

    def assign(self, data: Tensor) -> None:
        """Gives the parameter back memory of the program's."""
        self.param.__class__ = self.own_class
        self.param.data = data
        self.state = ParamState.ASSIGNED
        self._data = None

    def note_assignment(self) -> None:
        """The program has set `.data`, while the bucket is not gathered to take the values."""
        self.state = ParamState.ASSIGNED
        self.hook_autograd()

    def take_in_assignment(self, force: bool = False) -> None:
        """Copies the values that the program has assigned into the bucket, which must be gathered, and binds.

        Unless forced, it stays ASSIGNED while the program holds either memory, as in `old = p.data; p.data = ema`.
        """
        bucket, param = self.home, self.param
        self.state = ParamState.ASSIGNED
        self._data = None
        self._find_local_shards()  # Now only the program can keep the old storage alive.
        self.hook_autograd()
        if self.no_longer_fits():
            return
        storage, view = self.live_storage(), self.layout.view_in(bucket.weights.gathered)
        if storage is not None and self.layout.numel and storage.data_ptr() != view.data_ptr():
            storage = self._storage = None  # `share_memory_()` has moved it.
        if storage is not param.untyped_storage() or param.stride() != self.layout.stride:
            if not force and (storage is not None or self.memory_is_held()):
                return
            if storage is not None:
                _move_to_new_memory(bucket)
            if not force and not bucket.weights.resident:
                bucket.writes.watch()
            self.layout.view_in(bucket.weights.gathered).copy_(param)
            self.assignments += 1
        self.bind()

    def swap_in(self, master: Tensor | None, grad: Tensor | None) -> SwappedOut:
        """With no `master`, which is another rank's to update, the parameter only loses its gradient."""
        param = self.param
        before = SwappedOut(self.state, type(param), param.grad)
        param.grad = None
        self.state = ParamState.SWAPPED
        if master is not None:
            param.__class__ = self.own_class
            param.data = master
            param.grad = None if grad is None else grad.to(master.dtype)
        return before

    def swap_out(self, before: SwappedOut) -> None:
        assert self._data is not None
        param = self.param
        swapped_kind = (param.dtype, param.device)
        param.grad = None
        param.data = self._data[0]
        param.__class__ = before.cls
        param.grad = before.grad
        self.state = before.state
        if swapped_kind != (param.dtype, param.device):
            self.hook_autograd()

    def leave(self, value: Tensor) -> None:
        """Makes the parameter a plain one that holds `value`."""
        if self.bucket is not None:  # `value` is then a view of a whole bucket, which it must not keep alive.
            value = value.new_empty_strided(value.shape, dense_stride(value)).copy_(value)
            del self.weight, self._master
        self.param.__class__ = self.own_class
        self.param.data = value
        self.state = ParamState.PLAIN
        self.trainable = False
        self.bucket = self._data = self._storage = self._stand_in = self.original = None

    def _set_data(self, data: Tensor, state: ParamState) -> None:
        self.param.data = data
        self._data = (data, data.data_ptr() if data.is_cpu else 0)
        self.state = state

    def _find_local_shards(self, weight: Tensor | None = None) -> None:
        weights, span = self.home.weights, self.layout.in_shard
        self.weight = weights.shard[span] if weight is None else weight
        self._master = self.weight if weights.master is None else weights.master[span]

    # Values

    def memory_is_held(self, parameters: int = 1) -> bool:
        """Whether anything but so many parameters uses the memory that was assigned to `param.data`."""
        if torch_tensors.holders(self.param) > parameters:
            return True
        # A released parameter holds no memory, and still means to share what it had. Ours is never resizable.
        storage = self.param.untyped_storage()
        if storage.resizable():
            return False
        return any(other.live_storage() is storage and other.is_in_bucket() for other in PARAMS.values())

    def exact_local(self, weight: Tensor | None = None) -> Tensor:
        """Its local shard at master precision, given that of the weight if that is not this rank's own."""
        writes = self.home.writes
        if weight is None and self.is_in_bucket():
            weight = writes.shard[self.layout.in_shard]
        elif weight is None:
            weight = self.layout.local_part(self.param.data)
        return writes.exact_local(self.layout, weight)

    def before_load(self, whole: Tensor) -> None:
        """Keeps the full precision of a value that is about to be copied into the parameter."""
        if self.bucket is not None and whole.shape == self.layout.shape:
            self.bucket.writes.before_load(self.layout, whole)


def hook_swapped_again(zparams: list[ZeroParam]) -> None:
    """`torch.utils.swap_tensors` leaves the hook on the old tensor, also where the memory stays the same."""
    for zparam in zparams:
        if zparam._node is not None and zparam._node.variable is not zparam.param:
            zparam.hook_autograd()


def _move_to_new_memory(bucket: Bucket[ZeroParam]) -> None:
    """Leaves the old memory to whoever holds an alias into it."""
    bound = [z for z in bucket.members if z.is_in_bucket() and z.live_storage() is z.param.untyped_storage()]
    left_behind = {z.name: z._storage for z in bucket.members if z.is_in_bucket() and z._storage}
    bucket.weights.flat = bucket.weights.gathered.clone()
    for zparam in bucket.members:
        zparam._find_local_shards()
        zparam._storage = None
    for zparam in bound:
        zparam.bind()
    if aliased := [name for name, storage in left_behind.items() if storage() is not None]:
        warn_once(
            f"an alias of {aliased[0]} no longer follows it, since a weight beside it has a new .data while the "
            "program still holds the old one. Keep a clone() of the old one instead, or write with copy_()."
        )


def _on_gradient(key: int, grads: tuple[Tensor | None]) -> tuple[Tensor | None] | None:
    """The pre-hook of a parameter's AccumulateGrad node. To return `(None,)` leaves torch nothing to accumulate."""
    zparam = PARAMS.get(key)
    if zparam is None:
        return None
    model = zparam.model
    factor = 1.0 if model.gradient_factor is None else model.gradient_factor()
    if model.on_gradient(zparam, grads, factor):
        return (None,)
    return None if factor == 1 or grads[0] is None else (grads[0] * factor,)


def _on_split_gradient(key: int, grads: tuple[Tensor | None]) -> tuple[Tensor | None] | None:
    """The same for a DTensor's node. The gradient goes to the parameter inside it."""
    zparam = PARAMS.get(key)
    if zparam is None or zparam.split is None:
        return None
    param = zparam.param
    local = (None if grads[0] is None else zparam.split.cut(grads[0]),)
    (left,) = _on_gradient(id(param), local) or local
    if left is not None:  # The parameter has no bucket yet, and torch would add this to the wrong `.grad`.
        with internal():
            param.grad = left.clone() if param.grad is None else param.grad + left
    return (None,)
