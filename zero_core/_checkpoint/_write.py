"""Saves a tree of objects: each rank writes its pieces of the sharded tensors, and rank 0 everything else.

This is the part that the ranks do together. `_folder` has what rank 0 does to the folder before and after.
"""

import contextlib
import io
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from .. import _torch
from .._collectives import Wire
from .._errors import ZeroError, log
from .._layout import Place, lay_out, length, split_by_size
from .._pieces import Piece
from .._runtime import Runtime
from .._sharded import Sharded
from . import _format
from ._folder import Destination, sync

_FILE_BYTES = 2**27  # a synchronous save holds one file in host memory at a time
_SAFETENSORS_DTYPES = {getattr(torch, name) for name in _format.DTYPES}
_thread = ThreadPoolExecutor(1, "plain-zero-save")  # Python waits for it at exit


class _Chunk(NamedTuple):
    key: str
    span: slice
    itemsize: int
    values: Callable[[], Tensor]


@contextlib.contextmanager
def together(wire: Wire, failure: str) -> Iterator[None]:
    """An error on any rank is raised on all. The block must not communicate."""
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    text = error and (str(error) if isinstance(error, ZeroError) else f"{type(error).__name__}: {error}")
    for rank, found in enumerate(wire.exchange(text)):
        if found:
            raise ZeroError(f"{failure}{f' (rank {rank})' if wire.world > 1 else ''}: {found}") from error


@contextlib.contextmanager
def _together_or_abandon(wire: Wire, destination: Destination, failure: str) -> Iterator[None]:
    """As `together`. After an error rank 0 removes what was written, and tells all if another job was the cause."""
    try:
        with together(wire, failure):
            yield
    except ZeroError as error:
        taken_over = wire.rank == 0 and destination.was_taken_over()
        if wire.rank == 0:
            destination.abandon()
        heard_by_all = str(error).startswith(failure)  # Otherwise a rank is lost, and would not answer.
        if heard_by_all and wire.exchange(taken_over)[0]:
            raise ZeroError(
                f"Nothing was saved to {destination.folder}: another job began to save there at the same time, or "
                "something removed this save's files. Give each job a folder of its own."
            ) from error
        raise


def wait_for_saves(runtime: Runtime) -> None:
    """Raises what a background save raised."""
    pending, runtime.saving = runtime.saving, None
    if pending is not None:
        with contextlib.suppress(RuntimeError):  # at exit the thread has ended already
            _thread.submit(lambda: None).result()  # result() would not wait for callbacks, which may remove folders
        pending.result()


def write(runtime: Runtime, folder: Path, shared: Any, own: Any, asynchronous: bool) -> Future[None]:
    """`shared` is saved as rank 0 has it, `own` once for each rank. All ranks call it."""
    wait_for_saves(runtime)
    wire, failure = runtime.wire, f"Nothing was saved to {folder}, and what was there is unchanged"
    skeleton, tensors, sources = _take_out_tensors(shared)
    objects, unpicklable = {}, None
    try:  # while the others serve, since an object may hold a stage-3 module
        objects[f"rank{wire.rank}.pt"] = _pickled(own)
        objects |= {"shared.pt": _pickled(skeleton)} if wire.rank == 0 else {}
    except Exception as error:
        unpicklable = error
    runtime.coordinator.meet(f"saving to {folder.name}")
    ledger_keys = {key: source.key for key, source in sources.items() if isinstance(source, Piece)}
    destination, ledger_keys = wire.send_to_all((Destination(folder), ledger_keys), 0)
    root, data = destination.root, destination.data
    with together(wire, failure), _torch.internal():
        if unpicklable is not None:
            raise unpicklable
        chunks = [_chunk(key, runtime.ledger.find(name)) for key, name in ledger_keys.items()]
        if wire.rank == 0:
            chunks += [_chunk(key, source) for key, source in sources.items() if key not in ledger_keys]
        chunks = [chunk for chunk in chunks if length(chunk.span) and wire.rank < wire.shards.world]  # of one replica
        if asynchronous:
            copies = [chunk.values().to("cpu", copy=True) for chunk in chunks]
            chunks = [c._replace(values=copy.detach) for c, copy in zip(chunks, copies)]
    with _together_or_abandon(wire, destination, failure):
        if wire.rank == 0:
            destination.claim()

    def finish(wire: Wire) -> None:
        try:
            with _together_or_abandon(wire, destination, failure), _torch.internal():
                report = _write_files(root, data, wire.rank, objects, chunks)
        finally:
            chunks.clear()
        reports = wire.exchange(report)
        with _together_or_abandon(wire, destination, failure):
            if wire.rank == 0:
                destination.write_manifest(_manifest(destination, tensors, reports))
                destination.commit()
        with together(wire, f"The save to {folder} could not be completed"):
            if wire.rank == 0:
                destination.clear_old()

    if not asynchronous:
        finish(wire)
        done: Future[None] = Future()
        done.set_result(None)
        return done
    runtime.background_wire.timeout = wire.timeout
    runtime.background_wire.exchange(None)  # makes its group, which only this thread may do
    runtime.saving = _thread.submit(finish, runtime.background_wire)
    runtime.saving.add_done_callback(_log_failure)
    return runtime.saving


def _log_failure(saving: Future) -> None:
    if error := saving.exception():  # nobody may ever ask for the result
        log.error("plain-zero: %s", error)


def _take_out_tensors(tree: Any) -> tuple[Any, dict[str, dict], dict[str, Piece | Tensor]]:
    """The tree with marks for its tensors, their descriptions, and where their values are. Tied ones are kept once."""
    tensors: dict[str, dict] = {}
    sources: dict[str, Piece | Tensor] = {}
    keys: dict[Any, str] = {}

    def take(leaf: Any, path: str) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        in_pieces = isinstance(leaf, Sharded) and leaf.is_whole and leaf.piece.grad_of is None
        if in_pieces and leaf.dtype in _SAFETENSORS_DTYPES:
            source = identity = leaf.piece  # type: ignore[attr-defined]
            place = source.place
        else:
            source = leaf.clone() if isinstance(leaf, Sharded) else leaf.detach()
            special = type(source) is not Tensor or source.layout != torch.strided or source.is_meta
            if special or source.ndim == 0 or source.dtype not in _SAFETENSORS_DTYPES:
                return source
            identity = (source.device, source.data_ptr(), source.dtype, source.shape, source.stride())
            place = _whole(source)
        if identity not in keys:
            while path in tensors:
                path += "'"
            keys[identity], sources[path] = path, source
            tensors[path] = {
                "shape": list(place.shape),
                "stride": list(place.stride),
                "dtype": str(leaf.dtype).removeprefix("torch."),
                "sharded": isinstance(source, Piece),
                "chunks": [],
            }
        return _format.MARK, keys[identity]

    return _format.map_leaves(take, tree), tensors, sources


def _whole(tensor: Tensor) -> Place:
    return lay_out([tensor], rank=0, world=1)[0]


def _chunk(key: str, source: Piece | Tensor | None) -> _Chunk:
    if source is None:
        raise ZeroError(f"rank 0 saves {key}, which this rank does not have. Save the same state on every rank.")
    if isinstance(source, Piece):
        return _Chunk(key, source.place.mine, source.dtype.itemsize, source.values)
    return _Chunk(key, slice(0, source.numel()), source.itemsize, lambda: _whole(source).flattened(source))


def _pickled(objects: Any) -> bytes:
    torch.save(objects, buffer := io.BytesIO())
    return buffer.getvalue()


def _write_files(
    root: Path, data: str, rank: int, objects: dict[str, bytes], chunks: list[_Chunk]
) -> tuple[dict, list]:
    if not (root / data).is_dir():
        raise ZeroError("this rank does not see the folder that rank 0 made. Use a file system that all ranks share.")
    names, placed = [f"{data}/{name}" for name in objects], []
    for name, content in objects.items():
        (root / data / name).write_bytes(content)
        sync(root / data / name)
    for number, run in enumerate(split_by_size(((c, length(c.span) * c.itemsize) for c in chunks), _FILE_BYTES)):
        names.append(name := f"{data}/rank{rank}-{number}.safetensors")
        save_file({c.key: c.values().to("cpu", copy=True) for c in run}, root / name)  # it refuses shared memory
        shutil.copymode(root / names[0], root / name)  # safetensors ignores the umask
        sync(root / name)
        placed += [(chunk.key, name, chunk.span.start, chunk.span.stop) for chunk in run]
    return {name: _format.describe_file(root / name) for name in names}, placed


def _manifest(destination: Destination, tensors: dict[str, dict], reports: list[tuple[dict, list]]) -> bytes:
    files = {name: described for report in reports for name, described in report[0].items()}
    for name, described in files.items():
        _format.check_file(destination.root, name, described, contents=False)
    for key, *chunk in (entry for report in reports for entry in report[1]):
        tensors[key]["chunks"].append(chunk)
    for key, tensor in tensors.items():
        edges = [0, *(edge for _, start, stop in tensor["chunks"] for edge in (start, stop))]
        if edges[::2] != [*edges[1::2], torch.Size(tensor["shape"]).numel()]:
            raise ZeroError(f"the ranks' pieces of {key} do not fit together. Change the model alike on every rank.")
    body = {"ranks": len(reports), "data": destination.data, "files": files, "tensors": tensors}
    if replaces := destination.unsigned_data():
        body["replaces"] = replaces
    return _format.encode_manifest(body)
