"""What one rank does to write its files. `save` has what the ranks do together."""

import io
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from .._base.errors import ZeroError
from .._grads.local_shard import GradShard, LocalShard
from .._grads.sharded_tensor import ShardedTensor
from .._storage import disk
from .._storage.layout import ParamLayout, lay_out, length, split_by_size
from . import format
from .folder import Destination, sync

_FILE_BYTES = 2**27  # a synchronous save holds one file in CPU memory at a time
_SAFETENSORS_DTYPES = {getattr(torch, name) for name in format.DTYPES}


class Chunk(NamedTuple):
    key: str
    span: slice
    dtype: torch.dtype
    values: Callable[[], Tensor]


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


def write_files(root: Path, data: str, rank: int, objects: dict[str, bytes], chunks: list[Chunk]) -> tuple[dict, list]:
    format.look_again(root)
    if not (root / data).is_dir():
        raise ZeroError(
            "this rank does not see the folder that another rank made. Use a file system that all ranks share."
        )
    names, placed = [f"{data}/{name}" for name in objects], []
    for name, content in objects.items():
        (root / data / name).write_bytes(content)
        sync(root / data / name)
    for number, run in enumerate(split_by_size(((c, length(c.span) * c.dtype.itemsize) for c in chunks), _FILE_BYTES)):
        names.append(name := f"{data}/rank{rank}-{number}.safetensors")
        save_file({chunk.key: on_cpu(chunk) for chunk in run}, root / name)
        shutil.copymode(root / names[0], root / name)  # safetensors ignores the umask
        sync(root / name)
        placed += [(chunk.key, name, chunk.span.start, chunk.span.stop) for chunk in run]
    return {name: format.describe_file(root / name) for name in names}, placed


def manifest_of(
    destination: Destination, tensors: dict[str, dict], reports: list[tuple[dict, list]], any_classes: bool
) -> bytes:
    files = {name: described for report in reports for name, described in report[0].items()}
    for name, described in files.items():
        format.check_file(destination.root, name, described, contents=False)
    for key, *chunk in (entry for report in reports for entry in report[1]):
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
