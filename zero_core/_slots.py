"""The engine's record of one parameter. Nothing is stored on the parameter itself."""

import functools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from . import _torch
from ._checkpoint._read import piece_of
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

    def __init__(self, param: nn.Parameter, name: str, owner: "ShardedModel", loose: bool = False) -> None:
        self.param, self.name, self.owner = param, name, owner
        self.loose = loose  # known from an optimizer, not from the model
        self.id = 0  # set once the ranks have agreed on it
        self.cls = type(param)
        self.stored = param.dtype  # what the user gets back
        self.bucket: Bucket | None = None
        self.data: Tensor | None = None  # what we set `param.data` to; None while the user has set something else
        self.storage: weakref.ref | None = None  # of the last view into the bucket; alive while anyone holds an alias
        self.node: Any = None
        SLOTS[id(param)] = self
        self.watch()

    @property
    def trainable(self) -> bool:
        return self.bucket is not None and self.bucket.trainable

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
                self.node.register_prehook(functools.partial(_on_gradient, id(self.param)))

    def point_at(self, data: Tensor) -> None:
        self.param.data = self.data = data

    def alias(self) -> torch.UntypedStorage | None:
        return self.storage and self.storage()  # type: ignore[return-value]

    def bind(self) -> None:
        """Makes the parameter a view of its bucket's gathered weights."""
        assert self.bucket is not None and self.bucket.flat is not None
        flat, place, storage = self.bucket.flat, self.place, self.alias()
        if storage is None:
            storage = _torch.own_storage(flat, place.offset, place.numel)
            self.storage = weakref.ref(storage)
        self.point_at(flat.new_empty(0).set_(storage, 0, place.shape, place.stride))
        self.bucket.exposed = True

    def at_home(self) -> bool:
        return self.bucket is None or (self.data is not None and self.param.is_set_to(self.data))

    def come_home(self, force: bool = False) -> None:
        """After `param.data = other`: takes the new values into the bucket, which must be gathered.

        Unless forced it waits while the old values are held elsewhere, as in `old = p.data; p.data = ema; ...`.
        """
        assert self.bucket is not None
        self.data = None
        self.watch()
        if self.departed():
            return
        storage, param = self.alias(), self.param
        restored = storage is param.untyped_storage() and param.stride() == self.place.stride
        if not restored:
            if storage is not None and not force:
                return
            if storage is not None:
                self.bucket.reallocate()
            assert self.bucket.flat is not None
            self.place.in_bucket(self.bucket.flat).copy_(param)
        self.bind()

    def exact_piece(self) -> Tensor:
        return reconciled(self.master, self.weight)

    def set_master(self, whole: Tensor) -> None:
        """Keeps the full precision of a value that is about to be copied into the weight."""
        bucket = self.bucket
        if bucket is not None and self.master.dtype != bucket.dtype and whole.shape == self.place.shape:
            self.master.copy_(piece_of(whole, self.place))
            if bucket.flat is not None:  # or the old weight would pass for a write
                bucket.flat[bucket.own][self.place.local] = self.master

    def leave(self, value: Tensor) -> None:
        """Makes the parameter a plain one that holds `value`."""
        param = self.param
        param.__class__ = self.cls
        param.data = value.new_empty_strided(value.shape, dense_stride(value)).copy_(value) if self.bucket else value
        self.bucket = self.data = self.storage = None
        for name in ("weight", "master"):
            vars(self).pop(name, None)


def reconciled(master: Tensor, weight: Tensor) -> Tensor:
    """The master, except where the weight is not its rounding: there the user has written to the weight."""
    if master is weight:
        return master
    weight = weight.to(master.device)
    return torch.where(master.to(weight.dtype) == weight, master, weight)


def _on_gradient(key: int, grads: tuple[Tensor | None]) -> tuple[None] | None:
    """The pre-hook of a parameter's AccumulateGrad node. Returning `(None,)` leaves torch nothing to accumulate."""
    slot = SLOTS.get(key)
    return (None,) if slot is not None and slot.owner.runtime.gradients.arrive(slot, grads[0]) else None
