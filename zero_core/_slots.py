"""The engine's record of one parameter. Nothing is stored on the parameter itself."""

import functools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from . import _torch
from ._checkpoint._read import Stored, piece_of
from ._layout import Place, dense_stride
from ._writes import judged

if TYPE_CHECKING:
    from ._buckets import Bucket
    from ._model import ShardedModel

SLOTS: weakref.WeakValueDictionary[int, "Slot"] = weakref.WeakValueDictionary()  # by id() of the parameter
WATCHED = "plain_zero"  # in the metadata of an autograd node that has our hook


class Slot:
    """A parameter without a bucket (new, or frozen and never cast or released) is left as torch made it.

    Call the methods inside `_torch.internal()`.
    """

    place: Place
    weight: Tensor  # this rank's piece of the bucket's shard
    master: Tensor  # the same at full precision; `weight` itself if that has it
    stand_in: Tensor  # the data of a released parameter: its shape over one NaN

    def __init__(self, param: nn.Parameter, name: str, owner: "ShardedModel", loose: bool = False) -> None:
        self.param, self.name, self.owner = param, name, owner
        self.key = id(param)
        self.loose = loose  # known from an optimizer, not from the model
        self.id = 0  # set once the ranks have agreed on it
        self.cls = type(param)
        self.stored = param.dtype  # what the user gets back
        self.bucket: Bucket | None = None
        self.trainable = False  # as its bucket is
        self.data: Tensor | None = None  # what we set `param.data` to; None while the user has set something else
        self.storage: weakref.ref | None = None  # of the last view into the bucket; alive while anyone holds an alias
        self.node: Any = None
        self.assignments = 0  # to `param.data`, which change the values but not the version
        self.overflows = 0  # steps in a row that a scaler has skipped
        self.original: Tensor | None = None  # of a new parameter that was cast before it got a bucket
        self.loaded: Tensor | None = None  # this rank's piece of what `load_state_dict` was given, until the step
        SLOTS[self.key] = self
        self.watch()

    def wants_training(self) -> bool:
        # A loose parameter may belong to a model that is sharded next, so it waits for its first gradient.
        return self.param.grad is not None or (self.param.requires_grad and not self.loose)

    def departed(self) -> bool:
        """Whether the parameter has changed so that its place no longer fits it."""
        bucket, param = self.bucket, self.param
        return bucket is not None and (
            param.dtype != bucket.dtype or param.shape != self.place.shape or param.device != bucket.device
        )

    def watch(self) -> None:
        """Puts the engine into autograd. Torch makes a new node when the parameter's dtype or device changes."""
        self.node = None  # the old node remembers the old shape
        if (self.param.is_floating_point() or self.param.is_complex()) and not self.param.is_inference():
            self.node = _torch.accumulator(self.param)
            if WATCHED not in self.node.metadata:
                self.node.metadata[WATCHED] = True
                self.node.register_prehook(functools.partial(_on_gradient, self.key))

    def point_at(self, data: Tensor) -> None:
        self.param.data = self.data = data
        self._address = data.data_ptr() if data.is_cpu else None

    def alias(self) -> torch.UntypedStorage | None:
        return self.storage and self.storage()  # type: ignore[return-value]

    def bind(self) -> None:
        """Makes the parameter a view of its bucket's gathered weights."""
        assert self.bucket is not None
        flat, place, storage = self.bucket.flat, self.place, self.alias()
        assert flat is not None
        if storage is None:
            storage = _torch.own_storage(flat, place.offset, place.numel)
            self.storage = weakref.ref(storage)
        self.point_at(flat.new().set_(storage, 0, place.shape, place.stride))
        self.bucket.exposed = True
        if self.bucket.unit is None:
            self.cut(place.flattened(self.param.data)[place.mine])

    def cut(self, weight: Tensor) -> None:
        assert self.bucket is not None
        self.weight = weight
        self.master = weight if self.bucket.master is None else self.bucket.master[self.place.local]

    def at_home(self) -> bool:
        """False after `param.data = other`, and after `share_memory_()`, which moves a storage in place."""
        if (data := self.data) is None:
            return self.bucket is None
        return self.param.is_set_to(data) and (not self._address or self._address == data.data_ptr())

    def memory_is_held(self, parameters: int = 1) -> bool:
        """Whether anything but so many parameters uses the memory that was assigned to `param.data`."""
        if _torch.holders(self.param) > parameters:
            return True
        # A released parameter holds no memory, and still means to share what it had. Ours is never resizable.
        storage = self.param.untyped_storage()
        return not storage.resizable() and any(o.alias() is storage and o.at_home() for o in SLOTS.values())

    def come_home(self, force: bool = False) -> None:
        """Takes the values of a parameter that is not at home into the bucket, which must be gathered.

        Unless forced it waits while the user holds either memory, as in `old = p.data; p.data = ema; ...`.
        """
        bucket, param = self.bucket, self.param
        assert bucket is not None and bucket.flat is not None
        self.data = None
        self.cut(bucket.shard[self.place.local])  # only the user may now keep the old storage alive
        self.watch()
        if self.departed():
            return
        view, storage = self.place.in_bucket(bucket.flat), self.alias()
        if storage is not None and self.place.numel and storage.data_ptr() != view.data_ptr():
            storage = self.storage = None  # moved
        if storage is not param.untyped_storage() or param.stride() != self.place.stride:
            if not force and (storage is not None or self.memory_is_held()):
                return
            if storage is not None:
                bucket.reallocate()
            if bucket.unit is not None and not force:
                bucket.writes.watch()
            self.place.in_bucket(bucket.flat).copy_(param)
            self.assignments += 1
        self.bind()

    def exact_piece(self, weight: Tensor | None = None) -> Tensor:
        """This rank's piece at master precision, given its piece of the weight if that is not the usual one."""
        bucket = self.bucket
        assert bucket is not None
        if weight is None and not self.at_home():
            weight = self.place.flattened(self.param.data)[self.place.mine]
        elif weight is None:
            weight = self.weight if bucket.writes.rewritten is None else bucket.writes.rewritten[self.place.local]
        return judged(self.master, self.loaded, weight if self.loaded is None else weight.to(bucket.dtype))

    def set_master(self, whole: Tensor) -> None:
        """Keeps the full precision of a value that is about to be copied into the weight."""
        bucket = self.bucket
        if bucket is None or self.master.dtype == bucket.dtype or whole.shape != self.place.shape:
            return
        self.loaded = None
        if isinstance(whole, Stored):  # every rank loads a checkpoint, and nobody undoes that
            self.master.copy_(piece_of(whole, self.place))
            bucket.rounded = None
        elif whole.itemsize > bucket.dtype.itemsize:
            self.loaded = piece_of(whole, self.place).to("cpu", self.master.dtype, copy=True)

    def leave(self, value: Tensor) -> None:
        """Makes the parameter a plain one that holds `value`."""
        param = self.param
        param.__class__ = self.cls
        param.data = value.new_empty_strided(value.shape, dense_stride(value)).copy_(value) if self.bucket else value
        self.bucket = self.data = self.storage = self.original = self.loaded = None
        self.trainable = False
        for name in ("weight", "master", "stand_in"):
            vars(self).pop(name, None)


def _on_gradient(key: int, grads: tuple[Tensor | None]) -> tuple[None] | None:
    """The pre-hook of a parameter's AccumulateGrad node. Returning `(None,)` leaves torch nothing to accumulate."""
    slot = SLOTS.get(key)
    return (None,) if slot is not None and slot.owner.runtime.gradients.on_hook(slot, grads) else None
