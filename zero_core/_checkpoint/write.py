"""What one rank does to write its files. `save` has what the ranks do together."""

import io
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save, save_file
from torch import Tensor

from .._base import progress
from .._base.errors import ZeroError
from .._grads.local_shard import GradShard, LocalShard
from .._grads.sharded_tensor import ShardedTensor
from .._storage import disk
from .._storage.layout import ParamLayout, lay_out, length, split_by_size
from . import format
from .folder import Destination, sync

_FILE_BYTES = 2**27  # a synchronous save works on one file in CPU memory at a time
_SAFETENSORS_DTYPES = {getattr(torch, name) for name in format.DTYPES}


class Chunk(NamedTuple):
    key: str
    span: slice
    dtype: torch.dtype
    values: Callable[[], Tensor]


class File(NamedTuple):
    """It holds either pickled objects or chunks."""

    name: str  # within the checkpoint
    objects: bytes | None
    chunks: list[Chunk]

    def size(self) -> int:
        return len(self.objects or b"") + sum(length(chunk.span) * chunk.dtype.itemsize for chunk in self.chunks)

    def tensors(self) -> dict[str, Tensor]:
        return {chunk.key: on_cpu(chunk) for chunk in self.chunks}

    def content(self) -> bytes:
        return save(self.tensors()) if self.objects is None else self.objects


Written = dict[str, dict[str, int]]  # the manifest's entry for each file, by its name
Place = tuple[str, str, int, int]  # a chunk's key, its file's name, and its start and stop


def on_cpu(chunk: Chunk) -> Tensor:
    """A copy, since safetensors refuses shared memory."""
    values = chunk.values()
    if disk.holds(values):
        return disk.in_memory(values).to(chunk.dtype)
    return values.to("cpu", chunk.dtype, copy=True)


def take_out_tensors(tree: Any) -> tuple[Any, dict[str, dict], dict[str, LocalShard | Tensor]]:
    """The tree with marks for its tensors, their descriptions, and where their values are. Tied ones are kept once."""
    tensors: dict[str, dict] = {}
    sources: dict[str, LocalShard | Tensor] = {}
    keys: dict[Any, str] = {}

    def take(leaf: Any, path: str) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        in_shards = (
            isinstance(leaf, ShardedTensor) and leaf.has_param_geometry and not isinstance(leaf.shard, GradShard)
        )
        if in_shards and leaf.dtype in _SAFETENSORS_DTYPES:
            source = identity = leaf.shard  # type: ignore[attr-defined]
            layout = source.layout
        else:
            source = leaf.clone() if isinstance(leaf, ShardedTensor) else leaf.detach()
            special = type(source) is not Tensor or source.layout != torch.strided or source.is_meta
            if special or source.ndim == 0 or source.dtype not in _SAFETENSORS_DTYPES:
                return source
            identity = (source.device, source.data_ptr(), source.dtype, source.shape, source.stride())
            layout = whole_layout(source)
        if identity not in keys:
            while path in tensors:
                path += "'"
            keys[identity], sources[path] = path, source
            tensors[path] = {
                "shape": list(layout.shape),
                "stride": list(layout.stride),
                "dtype": str(leaf.dtype).removeprefix("torch."),
                "sharded": isinstance(source, LocalShard),
                "chunks": [],
            }
        return format.MARK, keys[identity]

    return format.map_leaves(take, tree), tensors, sources


def whole_layout(tensor: Tensor) -> ParamLayout:
    return lay_out([tensor], rank=0, world=1)[0]


def pickled(objects: Any) -> bytes:
    torch.save(objects, buffer := io.BytesIO())
    return buffer.getvalue()


def files_of(data: str, rank: int, objects: dict[str, bytes], chunks: list[Chunk]) -> list[File]:
    runs = split_by_size(((chunk, length(chunk.span) * chunk.dtype.itemsize) for chunk in chunks), _FILE_BYTES)
    files = [File(f"{data}/{name}", content, []) for name, content in objects.items()]
    return files + [File(f"{data}/rank{rank}-{number}.safetensors", None, list(run)) for number, run in enumerate(runs)]


def places_of(files: list[File]) -> list[Place]:
    return [(chunk.key, file.name, chunk.span.start, chunk.span.stop) for file in files for chunk in file.chunks]


def write_files(root: Path, files: list[File]) -> Written:
    """The first must hold objects."""
    written = {}
    with progress.bar("Saving", sum(file.size() for file in files)):
        for file in files:
            path = root / file.name
            if file.objects is not None:
                write_whole(path, file.objects)
            else:
                save_file(file.tensors(), path)
                shutil.copymode(root / files[0].name, path)  # safetensors ignores the umask
                sync(path)
            written[file.name] = format.describe_file(path)
            progress.advance(file.size())
    return written


def write_whole(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    sync(path)


def manifest_of(
    destination: Destination, tensors: dict[str, dict], reports: list[tuple[Written, list[Place]]], any_classes: bool
) -> bytes:
    files = {name: described for written, _ in reports for name, described in written.items()}
    for name, described in files.items():
        format.check_file(destination.root, name, described, contents=False)
    for key, *chunk in (place for _, places in reports for place in places):
        tensors[key]["chunks"].append(chunk)
    for key, tensor in tensors.items():
        edges = [0, *(edge for _, start, stop in tensor["chunks"] for edge in (start, stop))]
        if edges[::2] != [*edges[1::2], torch.Size(tensor["shape"]).numel()]:
            raise ZeroError(f"the ranks' shards of {key} do not fit together. Change the model alike on every rank.")
    body = {"ranks": len(reports), "data": destination.data, "files": files, "tensors": tensors}
    if replaces := destination.unsigned_data():
        body["replaces"] = replaces
    if any_classes:
        body["any_classes"] = True
    return format.encode_manifest(body)
