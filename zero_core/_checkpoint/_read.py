"""Opens a checkpoint. Tensors that were sharded come back lazy, so that a rank can read just its own piece."""

import functools
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from .. import _torch
from .._errors import ZeroError
from .._layout import Place, length
from . import _format

_OPEN_FILES = 3  # what was read from an open file stays mapped


class Files:
    """A checkpoint on disk. It communicates with nobody."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, _format.read_manifest(folder)
        self._open = functools.lru_cache(_OPEN_FILES)(lambda name: safe_open(folder / name, "pt"))

    def verify(self, rank: int = 0, world: int = 1, contents: bool = True) -> None:
        """Checks that every file is there, and the contents of this rank's share of them."""
        for index, (name, expected) in enumerate(self.manifest["files"].items()):
            _format.check_file(self.folder, name, expected, contents and index % world == rank)

    def objects(self, name: str, trusted: bool = False) -> Any:
        path = self.folder / self.manifest["data"] / f"{name}.pt"
        try:
            return torch.load(path, "cpu", weights_only=not trusted)
        except pickle.UnpicklingError as error:
            classes = ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))) or "other classes"
            raise ZeroError(
                f"{path} holds objects of {classes}, and loading those could run code. If you trust the checkpoint, "
                "allow them first with torch.serialization.add_safe_globals([...]), or pass weights_only=False "
                "(--trust on the command line)."
            ) from error

    def tree(self, all_lazy: bool = False, trusted: bool = False) -> Any:
        @functools.cache
        def tensor(key: str) -> Tensor:
            stored = Stored.of(self, key)
            return stored if all_lazy or self.manifest["tensors"][key]["sharded"] else stored.whole()

        shared = self.objects("shared", trusted)
        return _format.map_leaves(lambda leaf, _: tensor(leaf[1]) if _format.is_mark(leaf) else leaf, shared)

    def read(self, key: str, span: slice) -> Tensor:
        """Some of a tensor's elements, in memory order, from however many ranks' files they lie in."""
        entry = self.manifest["tensors"][key]
        dtype, names = getattr(torch, entry["dtype"]), {start: name for name, start, _ in entry["chunks"]}
        saved = [_chunk(slice(start, stop)) for _, start, stop in entry["chunks"]]
        metadata = TensorStorageMetadata(
            TensorProperties(dtype), torch.Size([torch.Size(entry["shape"]).numel()]), saved
        )
        elements = torch.empty(length(span), dtype=dtype, device="cpu")
        for item in create_read_items_for_chunk_list(key, metadata, [_chunk(span)]) if length(span) else ():
            assert item.storage_index.offset is not None
            (source,), (target,), (count,) = item.storage_offsets, item.dest_offsets, item.lengths
            chunk = self._open(names[item.storage_index.offset[0]]).get_slice(key)
            elements[target : target + count] = chunk[source : source + count]
        return elements


def _chunk(span: slice) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size([span.start]), torch.Size([length(span)]))


class Stored(Tensor):
    """A tensor that is still on disk. Any operation reads it."""

    files: Files
    key: str
    __torch_function__ = _torch.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def of(files: Files, key: str) -> "Stored":
        entry = files.manifest["tensors"][key]
        dtype = getattr(torch, entry["dtype"])
        tensor: Any = _torch.make_wrapper(
            Stored, entry["shape"], entry["stride"], dtype=dtype, device=torch.device("cpu")
        )
        tensor.files, tensor.key = files, key
        return tensor

    def whole(self) -> Tensor:
        return self.files.read(self.key, slice(0, self.numel())).as_strided(self.shape, self.stride())

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        written = [args[position] for position, _ in _torch.written_arguments(op) if position < len(args)]
        if any(isinstance(leaf, Stored) for leaf in _torch.tree_leaves(written)):
            raise ZeroError("A tensor from a sharded checkpoint cannot be changed in place. Replace it by a clone().")
        if op is torch.ops.aten.detach.default:
            return Stored.of(args[0].files, args[0].key)
        args, kwargs = _torch.tree_map_only(Stored, Stored.whole, (args, kwargs or {}))
        return op(*args, **kwargs)  # type: ignore[arg-type]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Stored({self.key!r}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.whole()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)


def piece_of(whole: Tensor, place: Place) -> Tensor:
    """This rank's piece. Of a stored tensor only that is read."""
    if isinstance(whole, Stored):
        if whole.stride() == place.stride:
            return whole.files.read(whole.key, place.mine)
        whole = whole.whole()
    return place.flattened(whole)[place.mine]
