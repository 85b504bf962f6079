"""The engine's record of one parameter. Nothing is stored on the parameter itself."""

import functools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from . import _torch
from ._checkpoint._read import piece_of
from ._coordinator import Phase
from ._layout import Place, dense_stride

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
            if not force and (storage is not None or _torch.holders(param) > 1):
                return
            if storage is not None:
                bucket.reallocate()
            self.place.in_bucket(bucket.flat).copy_(param)
            self.assignments += 1
        self.bind()

    def exact_piece(self) -> Tensor:
        if self.at_home():
            return reconciled(self.master, self.weight)
        return reconciled(self.master, self.place.flattened(self.param.data)[self.place.mine])

    def set_master(self, whole: Tensor) -> None:
        """Keeps the full precision of a value that is about to be copied into the weight."""
        bucket = self.bucket
        if bucket is not None and self.master.dtype != bucket.dtype and whole.shape == self.place.shape:
            if bucket.unit is not None:
                bucket.runtime.coordinator.fence(Phase.WRITE, "load_state_dict()")
            self.master.copy_(piece_of(whole, self.place))
            bucket.rounded = None
            if bucket.flat is not None:  # or the old weight would pass for a write
                bucket.flat[bucket.own][self.place.local] = self.master

    def leave(self, value: Tensor) -> None:
        """Makes the parameter a plain one that holds `value`."""
        param = self.param
        param.__class__ = self.cls
        param.data = value.new_empty_strided(value.shape, dense_stride(value)).copy_(value) if self.bucket else value
        self.bucket = self.data = self.storage = self.original = None
        self.trainable = False
        for name in ("weight", "master", "stand_in"):
            vars(self).pop(name, None)


def reconciled(master: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The master, except where the weight is not its rounding: there the user has written to the weight."""
    if master is weight:
        return master
    weight = weight.to(master.device)
    return torch.where(master.to(dtype or weight.dtype) == weight, master, weight)


def _on_gradient(key: int, grads: tuple[Tensor | None]) -> tuple[None] | None:
    """The pre-hook of a parameter's AccumulateGrad node. Returning `(None,)` leaves torch nothing to accumulate."""
    slot = SLOTS.get(key)
    return (None,) if slot is not None and slot.owner.runtime.gradients.on_hook(slot, grads) else None
