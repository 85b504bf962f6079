"""This rank's piece of a gradient or of optimizer state, and the proof that the ranks' pieces belong together.

Zeroing and editing a gradient are local, so ranks that do so differently would hold pieces of different tensors.
Each piece therefore carries a hash of its history, which the ranks compare before they use it together.
"""

import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

import zero_kernels

from . import _torch
from ._coordinator import Phase
from ._errors import ZeroError
from ._layout import Place, length
from ._streams import Mark

if TYPE_CHECKING:
    from ._runtime import Runtime

Edit = tuple[str, tuple, dict]  # an in-place aten operator and its arguments after the first


class _Source(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int

    def was_written(self) -> bool:
        return (tensor := self.tensor()) is not None and _torch.version(tensor) != self.version


class _Copy(NamedTuple):
    """It is held, because the user may write and let go. NumPy bumps no version, so its values are compared."""

    tensor: Tensor
    checksum: int

    def was_written(self) -> bool:
        return _checksum(self.tensor) != self.checksum


def _checksum(dense: Tensor) -> int:
    return zlib.crc32(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).cpu().numpy())  # type: ignore[arg-type]


class Piece:
    """Refers to no slot or engine: `param.grad` holds it from C++, where Python could not collect the cycle."""

    # Each step makes a piece for every gradient.
    __slots__ = """runtime place dtype device grad_of key local factor unsent norm history edits contributed aliases
        views offloaded landed local_norm __weakref__""".split()

    def __init__(
        self, runtime: "Runtime", place: Place, dtype: torch.dtype, device: torch.device, grad_of: int | None = None
    ) -> None:
        self.runtime, self.place, self.dtype = runtime, place, dtype
        self.device = device
        self.grad_of = grad_of  # the id() of the parameter, for a gradient
        self.key: tuple | None = None  # its name in the ledger
        self.local: Tensor | None = None  # None stands for zeros
        self.factor: Tensor | None = None  # unscaling and clipping, left for the update to apply
        self.unsent: Tensor | None = None  # a whole gradient of this rank's own that is yet to be reduced
        self.norm: tuple[float, Tensor, int] | None = None  # its order, a vector of norms, the position there
        self.history = 0
        self.edits: tuple[tuple[int, Edit | None], ...] = ()  # since the last reduction; None if not repeatable
        self.contributed = False
        self.aliases: tuple[_Source | _Copy, ...] = ()  # tensors that would share its memory in plain PyTorch
        self.views: tuple[weakref.ref, ...] = ()  # the sharded tensors over it, other than `.grad` itself
        self.offloaded = False  # a gradient whose `local` is in host memory, although it reports `device`
        self.landed: Mark | None = None  # the end of the copy that fills `local`
        self.local_norm: tuple[Tensor, Mark] | None = None  # the 2-norm of `local`, taken on its way there

    def note_source(self, tensor: Tensor) -> None:
        """The user has assigned `tensor` to the gradient, and its values were copied."""
        self.aliases += (_Source(weakref.ref(_torch.base(tensor)), _torch.version(tensor)),)

    def note_copy(self, copy: Tensor) -> None:
        """The user is given a dense `copy` of the whole gradient, in place of a view."""
        self.aliases += (_Copy(copy, _checksum(copy)),)

    def raw(self) -> Tensor:
        if self.local is None:
            device = "cpu" if self.offloaded else self.device
            self.local = torch.zeros(length(self.place.mine), dtype=self.dtype, device=device)
        elif self.landed is not None:
            self.landed.synchronize()
            self.landed = None
        return self.local

    def values(self) -> Tensor:
        """The piece with its factor applied, to read or write. A first gradient in 16 bits moves to fp32 here."""
        local = self.local = self.raw().to(self.dtype)
        if self.factor is not None:
            local.mul_(self.factor.to(local.device))
        self.factor = self.local_norm = None
        torch.autograd.graph.increment_version(local)  # for `_stock`; inside __torch_dispatch__ a write would not
        return local

    def lasting_copy(self) -> Tensor | None:
        """Whole values for code that reads memory directly, or None if such a copy could go stale."""
        return None

    def whole(self) -> Tensor:
        """A copy of the whole tensor. One rank alone may ask."""
        return self.runtime.ledger.wholes([self])[0]

    def for_norm(self, order: float) -> tuple[Tensor, Tensor | None]:
        """A tensor with the norm of `raw()`, and the factor beside it."""
        if order == 2 and self.local_norm is not None:
            self.local_norm[1].wait()
            return self.local_norm[0], self.factor
        local = self.raw()
        return local, self.factor.cpu() if self.offloaded and self.factor is not None else self.factor

    def stamp(self) -> tuple[int, int]:
        return self.history, self.edits[-1][0] if self.edits else 0

    def reduced(self, serial: int) -> None:
        self.history = hash((self.history, self.edits and self.edits[-1][0], serial))
        self.edits, self.norm = (), None

    def zeroed(self) -> None:
        if self.grad_of is not None:
            self.local = self.local_norm = None
        else:
            self.values().zero_()
        self.history, self.edits, self.norm, self.factor, self.contributed = 0, (), None, None, False
        self.aliases = tuple(alias for alias in self.aliases if isinstance(alias, _Source))

    def edited(self, signature: str, edit: Edit | None) -> None:
        self.norm = None
        if self.grad_of is not None:
            self.edits += ((hash((self.edits and self.edits[-1][0], zlib.crc32(signature.encode()))), edit),)


class Ledger:
    """Finds the same piece on every rank, and runs the collectives that need more than one rank's piece."""

    def __init__(self, runtime: "Runtime") -> None:
        self.runtime = runtime
        self.id = runtime.coordinator.register(self)
        self._pieces: dict[tuple, weakref.ref[Piece]] = {}  # a WeakValueDictionary costs ten times as much
        self._sweep_at = 0

    def enter(self, piece: Piece, *key: int) -> None:
        piece.key = key
        self._pieces[key] = weakref.ref(piece)
        if len(self._pieces) > self._sweep_at:
            self._pieces = {key: reference for key, reference in self._pieces.items() if reference() is not None}
            self._sweep_at = 2 * len(self._pieces)

    def find(self, key: tuple | None) -> Piece | None:
        return reference() if (reference := self._pieces.get(key or ())) else None

    def wholes(self, pieces: Sequence[Piece], device: str | None = None) -> list[Tensor]:
        """Copies of the whole tensors. One rank alone may ask."""
        if self.runtime.wire.world == 1 or not pieces:
            return [piece.place.shaped(piece.values().to(device or piece.device, copy=True)) for piece in pieces]
        phase = Phase.READ if pieces[0].grad_of is None else Phase.READ_GRAD
        return self.runtime.coordinator.call(phase, self, "_gather", tuple(p.key or () for p in pieces), device or "")

    def _gather(self, keys: tuple, device: str) -> list[Tensor]:
        pieces, wire = [self.find(key) for key in keys], self.runtime.wire.shards
        self.check(pieces, lambda _: "a tensor that is being read")
        wholes = (wire.gather_pieces(piece.values().to(piece.device), piece.place) for piece in pieces if piece)
        return [whole.to(device or None) for whole in wholes]

    def measure(self, pieces: Sequence[Piece], order: float) -> None:
        """Sets each piece's `norm` to that of its whole tensor, in one collective. All ranks call it."""
        if pieces:
            tensors, factors = zip(*[piece.for_norm(order) for piece in pieces])
            norms = zero_kernels.norms(tensors, factors, order).to(pieces[0].device)
            if self.runtime.wire.shards.world > 1:
                norms = torch.linalg.vector_norm(self.runtime.wire.shards.stack(norms), order, dim=0)
            for position, piece in enumerate(pieces):
                piece.norm = (order, norms, position)

    def check(self, pieces: Sequence[Piece | None], name: Callable[[int], str]) -> None:
        """Raises unless the ranks' pieces have one history. All ranks call it."""
        wire = self.runtime.wire
        if wire.world == 1:
            return
        stamps = [piece.stamp() if piece else () for piece in pieces]
        if len(set(wire.exchange(hash(tuple(stamps))))) == 1:
            return
        # A rank that skipped backward had no gradients to clip. It catches up on what the others did to them.
        reports = wire.exchange([piece and (piece.stamp(), piece.contributed, _portable(piece)) for piece in pieces])
        verdicts = [_missed_edits(by_rank) for by_rank in zip(*reports)]
        if None in verdicts:
            raise ZeroError(
                f"The ranks hold pieces of different versions of {name(verdicts.index(None))}: between backward and "
                "this point they did not zero, clip or edit it alike. Make the same calls on every rank, with the "
                "same bounds and factors. A rank with nothing to train on can run backward on a zero loss, such as "
                "0 * next(model.parameters()).sum()."
            )
        for piece, edits in zip(pieces, verdicts):
            if piece and edits and not piece.edits:
                for _, (op, args, kwargs) in edits:
                    getattr(torch.ops.aten, op)(piece.values(), *args, **kwargs)
                piece.edits, piece.norm = tuple(edits), None


def _portable(piece: Piece) -> list[tuple[int, Any]]:
    def to_cpu(values: Any) -> list:
        return [value.cpu() if isinstance(value, Tensor) else value for value in values]

    return [(stamp, e and (e[0], to_cpu(e[1]), dict(zip(e[2], to_cpu(e[2].values()))))) for stamp, e in piece.edits]


def _missed_edits(reports: Sequence[Any]) -> list | None:
    """The edits that bring idle ranks level with the rest, or None if the ranks differ in any other way."""
    if len({report and report[0] for report in reports}) == 1:
        return []
    if None in reports or len({history for (history, _), _, _ in reports}) > 1:
        return None
    active = [(stamp, edits) for stamp, contributed, edits in reports if contributed or edits]
    if len({stamp for stamp, _ in active}) > 1 or any(edit is None for _, edit in active[0][1]):
        return None
    return active[0][1]
