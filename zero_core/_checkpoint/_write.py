"""Saves a tree of objects: each rank writes its pieces of the sharded tensors, and the lead everything else.

A save is a request, so any ranks may ask for it while the rest go on. The lowest of the *callers* is the *lead*, whose
tree is saved. The other ranks only supply their shards. `_folder` has what the lead does to the folder.
"""

import contextlib
import functools
import io
import itertools
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from .. import _torch
from .._collectives import Wire
from .._coordinator import Phase
from .._errors import ZeroError, log
from .._layout import Place, lay_out, length, split_by_size
from .._pieces import Piece
from .._sharded import Sharded
from .._slots import SLOTS
from . import _format, _weights
from ._folder import Destination, sync

if TYPE_CHECKING:
    from .._runtime import Runtime

_FILE_BYTES = 2**27  # a synchronous save holds one file in host memory at a time
_SAFETENSORS_DTYPES = {getattr(torch, name) for name in _format.DTYPES}
_thread = ThreadPoolExecutor(1, "plain-zero-save")  # Python waits for it at exit


class _Chunk(NamedTuple):
    key: str
    span: slice
    dtype: torch.dtype
    values: Callable[[], Tensor]


class _Job(NamedTuple):
    """What a caller wants saved."""

    folder: Path
    asynchronous: bool
    tensors: dict[str, dict]
    sources: dict[str, Piece | Tensor]
    skeleton: bytes | Exception  # the pickled tree, less its tensors
    own: Any
    buffers: dict[str, dict[str, Tensor]]


class _Plan(NamedTuple):
    """What the lead tells the other ranks."""

    destination: Destination
    asynchronous: bool
    in_ledger: dict[str, tuple | None]
    weights: dict[str, tuple[int, bool]]
    dtypes: dict[str, torch.dtype]
    buffer_checksums: dict[str, dict[str, int]]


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
def _together_or_abandon(wire: Wire, lead: int, destination: Destination, failure: str) -> Iterator[None]:
    """As `together`. After an error the lead removes what was written, and tells all if another job was the cause."""
    try:
        with together(wire, failure):
            yield
    except ZeroError as error:
        taken_over = wire.rank == lead and destination.was_taken_over()
        if wire.rank == lead:
            destination.abandon()
        heard_by_all = str(error).startswith(failure)  # Otherwise a rank is lost, and would not answer.
        if heard_by_all and wire.exchange(taken_over)[lead]:
            raise ZeroError(
                f"Nothing was saved to {destination.folder}: another job began to save there at the same time, or "
                "something removed this save's files. Give each job a folder of its own."
            ) from error
        raise


class Saver:
    """One for each runtime."""

    def __init__(self, runtime: "Runtime") -> None:
        self.runtime = runtime
        self.id = runtime.coordinator.register(self)
        self.serial = itertools.count()  # names pieces that all ranks make together for a save
        self._background_wire = Wire(runtime.wire.parent)
        self._job: _Job | None = None
        self._saving: Future[None] | None = None

    def wait(self) -> None:
        """Raises what a background save that this rank asked for raised."""
        pending, self._saving = self._saving, None
        if pending is not None:
            with contextlib.suppress(RuntimeError):  # at exit the thread has ended already
                _thread.submit(lambda: None).result()  # result() would not wait for callbacks, which may remove folders
            pending.result()

    def fingerprints(self, tensors: dict[str, Tensor]) -> dict[str, int]:
        """The same in any layout. One rank alone may ask."""
        slots = {name: SLOTS.get(id(tensor)) for name, tensor in tensors.items() if not _torch.is_wrapper(tensor)}
        ids = {name: slot.id for name, slot in slots.items() if slot and slot.id and slot.owner.runtime is self.runtime}
        sums = self.runtime.coordinator.call(Phase.READ, self, "_fingerprints", tuple(ids.values())) if ids else []
        found = dict(zip(ids, sums))
        for name, tensor in tensors.items():
            if name not in found:
                whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.detach()
                found[name] = _format.fingerprint(_whole(whole).flattened(whole), 0) % 2**64
        return {name: found[name] for name in tensors}

    def _fingerprints(self, slot_ids: tuple[int, ...]) -> list[int]:
        shares = (_weights.own_share(self.runtime.coordinator.find(key)) for key in slot_ids)
        mine = [_format.fingerprint(share.values(), share.span.start) for share in shares]
        return [sum(parts) % 2**64 for parts in zip(*self.runtime.wire.shards.exchange(mine))]

    def save(
        self, folder: Path, shared: Any, own: Any, buffers: dict[str, dict[str, Tensor]], asynchronous: bool
    ) -> Future[None]:
        """`shared` is saved as the lead has it. `own` is saved for each caller, as are `buffers` that differ."""
        self.wait()
        skeleton, tensors, sources = _take_out_tensors(shared)
        try:  # before the request, while the others serve, since an object may hold a stage-3 module
            skeleton = _pickled(skeleton)
        except Exception as error:
            skeleton = error
        self.runtime.window.commit()
        self._job = _Job(folder, asynchronous, tensors, sources, skeleton, own, buffers)
        try:
            return self.runtime.coordinator.call(Phase.SAVE, self, "_save", folder.name)
        finally:
            self._job = None

    def _save(self, name: str) -> Future[None] | None:
        """A request. A rank that did not ask for it is in the middle of something else, so it raises nothing."""
        with contextlib.suppress(ZeroError):  # it has been logged
            self.wait()
        job = self._job if self._job is not None and self._job.folder.name == name else None
        try:
            return self._write(job)
        except ZeroError as error:
            if job is not None:
                raise
            log.error("plain-zero: %s", error)
            return None

    def _write(self, job: _Job | None) -> Future[None]:
        wire = self.runtime.wire
        lead = wire.exchange(job is not None).index(True)
        plan: _Plan = wire.send_to_all(_plan(job) if job and wire.rank == lead else None, lead)
        destination = plan.destination
        failure = f"Nothing was saved to {destination.folder}, and what was there is unchanged"
        shares = dict(zip(plan.weights, _weights.shares(self.runtime, list(plan.weights.values()), lead)))
        with together(wire, failure):
            objects = {f"rank{wire.rank}.pt": _pickled(_own_objects(job, plan))}
            chunks = self._shared_chunks(plan, shares)
            if job and wire.rank == lead:
                if isinstance(job.skeleton, Exception):
                    raise job.skeleton
                objects["shared.pt"] = job.skeleton
                chunks += _leads_chunks(job, plan, shares)
            chunks = [chunk for chunk in chunks if length(chunk.span)]
            if plan.asynchronous:
                copies = [_on_cpu(chunk) for chunk in chunks]
                chunks = [chunk._replace(values=copy.detach) for chunk, copy in zip(chunks, copies)]
        with _together_or_abandon(wire, lead, destination, failure):
            if wire.rank == lead:
                destination.claim()

        def finish(wire: Wire) -> None:
            try:
                with _together_or_abandon(wire, lead, destination, failure), _torch.internal():
                    report = _write_files(destination.root, destination.data, wire.rank, objects, chunks)
            finally:
                chunks.clear()
            reports = wire.exchange(report)
            with _together_or_abandon(wire, lead, destination, failure):
                if job and wire.rank == lead:
                    destination.write_manifest(_manifest(destination, job.tensors, reports))
                    destination.commit()
            with together(wire, f"The save to {destination.folder} could not be completed"):
                if wire.rank == lead:
                    destination.clear_old()

        if plan.asynchronous:
            return self._in_background(finish, asked=job is not None)
        finish(wire)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _shared_chunks(self, plan: _Plan, shares: dict[str, _weights.Share | None]) -> list[_Chunk]:
        if self.runtime.wire.rank >= self.runtime.wire.shards.world:  # a checkpoint holds the first replica
            return []
        chunks = [_Chunk(key, share.span, plan.dtypes[key], share.values) for key, share in shares.items() if share]
        for key, name in plan.in_ledger.items():
            if (piece := self.runtime.ledger.find(name)) is None:
                raise ZeroError(f"{key} is to be saved, but this rank does not have it. Keep the same state on all.")
            chunks.append(_Chunk(key, piece.place.mine, piece.dtype, piece.values))
        return chunks

    def _in_background(self, finish: Callable[[Wire], None], asked: bool) -> Future[None]:
        def run() -> None:
            try:
                finish(self._background_wire)
            except Exception as error:
                log.error("plain-zero: %s", error)  # nobody may ever ask for the result
                if asked:
                    raise

        self._background_wire.timeout = self.runtime.wire.timeout
        self._background_wire.exchange(None)  # makes its group, which only this thread may do
        try:
            self._saving = _thread.submit(run)
        except RuntimeError:  # a rank that serves at exit can start no more work on a thread
            run()
            self._saving = Future()
            self._saving.set_result(None)
        return self._saving


def _plan(job: _Job) -> _Plan:
    in_ledger, weights = {}, {}
    for key, source in job.sources.items():
        if isinstance(source, _weights.WeightPiece):
            if source.slot_id:
                weights[key] = (source.slot_id, source.slot is not None)
        elif isinstance(source, Piece):
            in_ledger[key] = source.key
    dtypes = {key: job.sources[key].dtype for key in weights}
    checksums = {
        path: {name: _format.tensor_checksum(buffer) for name, buffer in buffers.items()}
        for path, buffers in job.buffers.items()
    }
    return _Plan(Destination(job.folder), job.asynchronous, in_ledger, weights, dtypes, checksums)


def _own_objects(job: _Job | None, plan: _Plan) -> dict[str, Any]:
    """Buffers such as BatchNorm's statistics may have drifted apart between ranks."""
    if job is None:
        return {"state": None, "buffers": {}}
    differing = {}
    for path, buffers in job.buffers.items():
        leads = plan.buffer_checksums.get(path, {})
        differing[path] = {name: b for name, b in buffers.items() if _format.tensor_checksum(b) != leads.get(name)}
    return {"state": job.own, "buffers": differing}


def _leads_chunks(job: _Job, plan: _Plan, shares: dict[str, _weights.Share | None]) -> list[_Chunk]:
    chunks = []
    for key, source in job.sources.items():
        if isinstance(source, Tensor):
            values = functools.partial(_whole(source).flattened, source)
            chunks.append(_Chunk(key, slice(0, source.numel()), source.dtype, values))
        elif isinstance(source, _weights.WeightPiece) and shares.get(key) is None:
            share = source.share_of_all()
            chunks.append(_Chunk(key, share.span, source.dtype, share.values))
    return chunks


def _on_cpu(chunk: _Chunk) -> Tensor:
    return chunk.values().to("cpu", chunk.dtype, copy=True)  # a copy, since safetensors refuses shared memory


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


def _pickled(objects: Any) -> bytes:
    torch.save(objects, buffer := io.BytesIO())
    return buffer.getvalue()


def _write_files(
    root: Path, data: str, rank: int, objects: dict[str, bytes], chunks: list[_Chunk]
) -> tuple[dict, list]:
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
        save_file({chunk.key: _on_cpu(chunk) for chunk in run}, root / name)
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
