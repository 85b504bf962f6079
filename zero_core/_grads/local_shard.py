"""This rank's part of a gradient, or of a tensor of optimizer state."""

import weakref
import zlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._base import torch_tensors
from .._storage import deferred, disk
from .._storage.layout import ParamLayout, length
from .._storage.streams import Event

Edit = tuple[str, tuple, dict]  # an in-place aten operator, and its arguments after the first


class Gatherer(Protocol):
    """What a local shard needs of the `ShardRegistry`."""

    def enter(self, shard: "LocalShard", *key: int) -> None: ...
    def wholes(self, shards: Sequence["LocalShard"], device: str | None = None) -> list[Tensor]: ...


class GradientOps(Protocol):
    """What operations on `.grad` need of `Gradients`."""

    def settle(self) -> None: ...
    def before_edit(self, shards: list["GradShard"]) -> None: ...
    def contribute(self, shard: "GradShard", share: Tensor, replace: bool) -> bool: ...
    def catch_stray(self, shard: "GradShard", grad: Tensor) -> bool: ...
    def norms(self, shards: list["GradShard"], order: float) -> bool: ...
    def scale(self, shards: list["GradShard"], factor: Tensor) -> None: ...
    def after_unscale(self, shard: "GradShard", finite: bool, found_inf: Tensor, inv_scale: Tensor) -> None: ...


class LocalShard:
    """It refers to no parameter or model: `param.grad` holds it from C++, where Python could not collect the cycle."""

    __slots__ = ("__weakref__", "device", "dtype", "key", "layout", "local", "registry", "views")

    def __init__(self, registry: Gatherer, layout: ParamLayout, dtype: torch.dtype, device: torch.device) -> None:
        self.registry = registry
        self.layout = layout
        self.dtype = dtype
        self.device = device
        self.key: tuple | None = None  # its name in the registry, which is the same on all ranks
        self.local: Tensor | None = None  # None stands for zeros
        self.views: tuple[weakref.ref, ...] = ()  # aliases that the program has made of a gradient

    def unscaled(self) -> Tensor:
        """Only a gradient has a factor to leave out."""
        return self.values()

    def values(self) -> Tensor:
        """The elements, to read or to write."""
        if self.local is None:
            self.local = torch.zeros(length(self.layout.owned), dtype=self.dtype, device=self.device)
        deferred.wait_for(self.local)
        # State that was fetched ahead is valid while its version holds, and a write inside `__torch_dispatch__`
        # would not change that.
        torch.autograd.graph.increment_version(self.local)
        return self.local

    def whole(self) -> Tensor:
        """A copy of the whole tensor. One rank alone may ask."""
        return self.registry.wholes([self])[0]

    def lasting_copy(self) -> Tensor | None:
        """Whole values for code that reads memory directly, or None if such a copy could go stale."""
        return None

    def zero(self) -> None:
        self.values().zero_()

    def stamp(self) -> tuple[int, int]:
        """Equal on all ranks if they hold parts of the same tensor."""
        return 0, 0

    def edited(self, signature: str, edit: Edit | None) -> None:
        """Tells of a write. `signature` is the same on ranks that wrote alike."""


class Norms(NamedTuple):
    """Of the gradients that were measured together."""

    order: float
    of_all: Tensor
    of_wholes: Tensor  # the same over all slices, for parameters that tensor parallelism has split


class Offloaded(NamedTuple):
    """Of a gradient that has been sent to CPU memory."""

    arrived: Event
    norm: Tensor  # its 2-norm, which the device took on the way
    measured: Event


class GradShard(LocalShard):
    """To zero or edit a gradient is local, so ranks that do so differently would hold parts of different tensors.

    Each shard therefore carries a hash of its history, which the ranks compare before they use it together.
    """

    # Each step makes one for every gradient.
    __slots__ = (
        "aliases",
        "contributed",
        "edits",
        "factor",
        "gradients",
        "history",
        "norm_index",
        "norms",
        "offloaded",
        "param_id",
        "unsent",
    )  # fmt: skip

    def __init__(
        self,
        registry: Gatherer,
        gradients: GradientOps,
        layout: ParamLayout,
        dtype: torch.dtype,
        device: torch.device,
        param_id: int,
        offloaded: bool,
    ) -> None:
        LocalShard.__init__(self, registry, layout, dtype, device)
        self.gradients = gradients
        self.param_id = param_id  # the id() of its parameter
        self.factor: Tensor | None = None  # unscaling and clipping, left for the update to apply
        self.unsent: Tensor | None = None  # a whole gradient of this rank's own that is yet to be reduced
        self.norms: Norms | None = None  # They include that of the whole gradient,
        self.norm_index = 0  # at this position.
        self.history = 0
        self.edits: tuple[tuple[int, Edit | None], ...] = ()  # since the last reduction; None if not repeatable
        self.contributed = False  # whether this rank has had a gradient of its own since the last zeroing
        self.aliases: tuple[_Source | _Copy, ...] = ()  # tensors that would share its memory in plain PyTorch
        self.offloaded: Offloaded | bool = offloaded  # If it is not False, `local` is in CPU memory.

    def unscaled(self) -> Tensor:
        """The elements without `factor`. A first gradient after zeroing may still be in 16 bits."""
        if self.local is None:
            device = "cpu" if self.offloaded else self.device
            self.local = torch.zeros(length(self.layout.owned), dtype=self.dtype, device=device)
        elif self.offloaded:
            deferred.wait_for(self.local)
            if isinstance(self.offloaded, Offloaded):
                self.offloaded.arrived.synchronize()
                disk.wait_for(self.local)
        return self.local

    def values(self) -> Tensor:
        self.local = self.unscaled().to(self.dtype)
        if self.factor is not None:
            self.local.mul_(self.factor.to(self.local.device))
            self.factor = None
        self.offloaded = bool(self.offloaded)  # The caller may write, so the norm from the device is void.
        return LocalShard.values(self)

    def for_norm(self, order: float) -> tuple[Tensor, Tensor | None]:
        """A tensor that has the norm of `unscaled()`, and the factor, on one device."""
        if order == 2 and isinstance(self.offloaded, Offloaded):
            self.offloaded.measured.wait()
            return self.offloaded.norm, self.factor
        if self.offloaded and self.factor is not None:
            return self.unscaled(), self.factor.cpu()
        return self.unscaled(), self.factor

    def zero(self) -> None:
        self.local = self.norms = self.factor = None
        self.offloaded = bool(self.offloaded)
        self.history = 0
        self.edits = ()
        self.contributed = False
        self.aliases = tuple(alias for alias in self.aliases if isinstance(alias, _Source))

    # Its history

    def stamp(self) -> tuple[int, int]:
        return self.history, self.edits[-1][0] if self.edits else 0

    def reduced(self, serial: int) -> None:
        self.history = hash((self.history, self.edits[-1][0] if self.edits else 0, serial))
        self.edits = ()
        self.norms = None

    def close_edits(self) -> None:
        """Moves them into the history. All ranks do so together, once they know that they made the same ones."""
        self.history, self.edits = hash(self.stamp()), ()

    def edited(self, signature: str, edit: Edit | None) -> None:
        edited_alike([self], signature, edit)

    # Writes that would not reach it

    def note_source(self, tensor: Tensor) -> None:
        """The program has assigned `tensor` to the gradient, and its values were copied."""
        self.aliases += (_Source(weakref.ref(torch_tensors.base(tensor)), torch_tensors.version(tensor)),)

    def note_copy(self, copy: Tensor) -> None:
        """The program is given a dense `copy` of the whole gradient, in place of a view."""
        self.aliases += (_Copy(copy, _checksum(copy)),)

    def lost_write(self, name: str) -> str | None:
        """What to tell the user if the program has written to one of those."""
        if not any(alias.was_written() for alias in self.aliases):
            return None
        return (
            f"A tensor or array that was assigned to {name}.grad has been written to since, or one that was made from "
            "it by numpy(), cpu() or a view of another dtype. It does not share the shards' memory, so the write is "
            "lost. Write to param.grad itself, and zero with zero_grad()."
        )


def edited_alike(shards: Sequence[GradShard], signature: str, edit: Edit | None) -> None:
    """`edited` for many gradients. Neighbours that had the same edits before share the new list too."""
    checksum = zlib.crc32(signature.encode())
    before, after = None, None
    for shard in shards:
        if after is None or shard.edits is not before:
            before = shard.edits
            after = (*before, (hash((before[-1][0] if before else 0, checksum)), edit))
        shard.edits = after
        shard.norms = None


class _Source(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int

    def was_written(self) -> bool:
        tensor = self.tensor()
        return tensor is not None and torch_tensors.version(tensor) != self.version


class _Copy(NamedTuple):
    """It is held, because the program may write and let go. NumPy bumps no version, so its values are compared."""

    tensor: Tensor
    checksum: int

    def was_written(self) -> bool:
        return _checksum(self.tensor) != self.checksum


def _checksum(dense: Tensor) -> int:
    return zlib.crc32(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).cpu().numpy())  # type: ignore[arg-type]
