"""Opens a checkpoint. Tensors that were sharded come back lazy, so that a rank can read just its own part."""

import contextlib
import functools
import pickle
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from .._base import progress, torch_tensors
from .._base.errors import ZeroError
from .._base.torch_tensors import tree_leaves, tree_map_only
from .._storage.layout import OnDisk, ParamLayout, length
from . import format, pickles

_OPEN_FILES = 3  # what was read from an open file stays mapped


class Files:
    """A checkpoint on disk. It communicates with nobody."""

    def __init__(self, folder: Path, keeper: object = None) -> None:
        """A temporary folder lasts for as long as its `keeper`."""
        self.folder, self.manifest = folder, format.read_manifest(folder)
        self._keeper = keeper
        self._recent = functools.lru_cache(_OPEN_FILES)(lambda name: safe_open(folder / name, "pt"))
        self._held: dict[str, Any] = {}
        self.ranks: int = self.manifest["ranks"]
        self.main_file = folder / format.MANIFEST

    def sizes(self) -> list[int]:
        return [file["bytes"] for file in self.manifest["files"].values()]

    def describe(self) -> str:
        return f"format version {self.manifest['version']}"

    def contents(self) -> int:
        """The same for all copies of one save, whatever their data folders are called."""
        return zlib.crc32(repr(sorted(file["crc32"] for file in self.manifest["files"].values())).encode())

    def _open(self, name: str) -> Any:
        return self._held[name] if name in self._held else self._recent(name)

    def hold(self, tree: Any) -> None:
        """Keeps the stored tensors in `tree` readable even if the folder is replaced or removed.

        Their files are mapped, which takes neither memory nor file descriptors until they are read.
        """
        keys = {leaf.key for leaf in tree_leaves(tree) if isinstance(leaf, Stored)}
        names = {name for key in keys for name, _, _ in self.manifest["tensors"][key]["chunks"]}
        self._held = {name: safe_open(self.folder / name, "pt") for name in names}
        self._recent.cache_clear()

    def release(self) -> None:
        self._held = {}

    def verify(self, rank: int = 0, world: int = 1, contents: bool = True) -> None:
        """Checks that every file is there, and the contents of this rank's share of them."""
        listed: dict[str, dict] = defaultdict(dict)
        for key, entry in self.manifest["tensors"].items():
            for name, start, stop in entry["chunks"]:
                listed[name][key] = (format.DTYPES[entry["dtype"]], [stop - start])
        with progress.bar("Checking the files", sum(self.sizes()[rank::world])):
            for index, (name, expected) in enumerate(self.manifest["files"].items()):
                mine, objects = index % world == rank, name.endswith(".pt")
                format.check_file(self.folder, name, expected, mine and (contents or objects))  # all objects get read
                if mine and not objects:
                    self._check_header(name, listed[name])
                elif mine and not zipfile.is_zipfile(self.folder / name):
                    raise format.corrupted(self.folder / name, "it is not a whole file from torch.save")

    def _check_header(self, name: str, listed: dict[str, tuple]) -> None:
        """After this no read can fail halfway through a load, or allocate more than the files hold."""
        try:
            file = self._open(name)
            found = {key: ((part := file.get_slice(key)).get_dtype(), part.get_shape()) for key in file.offset_keys()}
        except SafetensorError as error:
            raise format.corrupted(self.folder / name, "its header does not describe it") from error
        if wrong := [key for key in found | listed if found.get(key) != listed.get(key)]:
            raise format.corrupted(self.folder, f"{name} and {format.MANIFEST} disagree about {wrong[0]}")

    def own(self, rank: int, trusted: bool) -> dict[str, Any]:
        return self._objects(f"rank{rank}", trusted)

    def _objects(self, name: str, trusted: bool) -> Any:
        path = self.folder / self.manifest["data"] / f"{name}.pt"
        if self.manifest.get("any_classes"):
            return pickles.load(path, trusted)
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
            if key not in self.manifest["tensors"]:
                raise format.corrupted(self.folder / format.MANIFEST, f"it has no entry for {key}")
            entry, read = self.manifest["tensors"][key], functools.partial(self.read, key)
            stored = Stored.of(key, entry["shape"], entry["stride"], getattr(torch, entry["dtype"]), read)
            return stored if all_lazy or entry["sharded"] else stored.whole()

        shared = self._objects("shared", trusted)
        return format.map_leaves(lambda leaf, _: tensor(leaf[1]) if format.is_mark(leaf) else leaf, shared)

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


class Stored(OnDisk):
    """A tensor that is still on disk. Any operation reads it."""

    key: str
    read: Callable[[slice], Tensor]  # gives a copy of some elements, in memory order
    __torch_function__ = torch_tensors.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def of(
        key: str, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, read: Callable[[slice], Tensor]
    ) -> "Stored":
        tensor: Any = torch_tensors.make_wrapper(Stored, shape, stride, dtype=dtype, device=torch.device("cpu"))
        tensor.key, tensor.read = key, read
        return tensor

    def whole(self) -> Tensor:
        progress.advance(self.nbytes)
        return self.read(slice(0, self.numel())).as_strided(self.shape, self.stride())

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        """torch would return this tensor itself. Users of DeepSpeed's `lazy_mode` call it to read one."""
        return self.whole().contiguous(*args, **kwargs)

    def read_local_part(self, layout: ParamLayout) -> Tensor:
        if self.stride() == layout.stride:
            progress.advance(self.nbytes)  # The other ranks read the rest meanwhile.
            return self.read(layout.owned)
        return layout.local_part(self.whole())

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        written = [args[position] for position, _ in torch_tensors.written_arguments(op) if position < len(args)]
        if any(isinstance(leaf, Stored) for leaf in tree_leaves(written)):
            raise ZeroError("A tensor from a sharded checkpoint cannot be changed in place. Replace it by a clone().")
        if op is torch.ops.aten.detach.default:
            return Stored.of(args[0].key, args[0].shape, args[0].stride(), args[0].dtype, args[0].read)
        args, kwargs = tree_map_only(Stored, Stored.whole, (args, kwargs or {}))
        return op(*args, **kwargs)  # type: ignore[arg-type]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Stored({self.key!r}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.whole()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)


def reading(doing: str, tree: Any) -> contextlib.AbstractContextManager:
    """A progress bar for a block that reads the stored tensors in `tree`."""
    return progress.bar(doing, sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, Stored)))
