"""Saves a tree of objects: each rank writes its shards of the sharded tensors, and the lead everything else.

A save is a request, so any ranks may ask for it while the rest go on. The lowest of the *callers* is the *lead*, whose
tree is saved. The other ranks only supply their shards. `folder` has what the lead does to the folder.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._base import torch_tensors
from .._base.errors import ZeroError, log
from .._base.executors import submit
from .._base.modes import internal
from .._comm.communicator import Communicator
from .._comm.coordinator import Coordinator
from .._comm.requests import Phase
from .._grads.local_shard import LocalShard
from .._grads.registry import ShardRegistry
from .._params.param import PARAMS, ZeroParam
from .._storage.layout import length
from . import dtensors, format, relay, weights
from .folder import Destination
from .slices import LazySplit, Slices, SplitName, layout_of
from .write import Chunk, File, files_of, manifest_of, on_cpu, pickled, places_of, take_out_tensors, whole_layout

_thread = ThreadPoolExecutor(1, "plain-zero-save")  # Python waits for it at exit


class SaveOptions(NamedTuple):
    """Those of the lead apply."""

    asynchronous: bool = False
    any_classes: bool = False  # whether `pickles` is to read the objects, where otherwise other classes are refused
    after_commit: Callable[[], None] | None = None  # Who commits calls it, before the save ends on any rank.
    on_each_machine: bool = False  # whether machines that do not share the lead's folder get a copy


class _Job(NamedTuple):
    """What a caller wants saved."""

    folder: Path
    tensors: dict[str, dict]
    sources: dict[str, LocalShard | Tensor]
    skeleton: bytes | Exception  # the pickled tree, less its tensors
    own: Any
    buffers: dict[str, dict[str, Tensor]]
    options: SaveOptions


class _Plan(NamedTuple):
    """What the lead tells the other ranks."""

    destination: Destination
    options: SaveOptions
    in_registry: dict[str, tuple | None]
    weight_names: dict[str, weights.WeightName]
    split_names: dict[str, SplitName]
    dtypes: dict[str, torch.dtype]
    buffer_checksums: dict[str, dict[str, int]]


@contextlib.contextmanager
def _abandoning_on_error(comm: Communicator, lead: int, destination: Destination, failure: str) -> Iterator[None]:
    """Raise an error on all ranks. The lead removes what was written, and says if another job was the cause."""
    try:
        with comm.raising_on_all(failure):
            yield
    except ZeroError as error:
        taken_over = comm.rank == lead and destination.was_taken_over()
        if comm.rank == lead:
            destination.abandon()
        heard_by_all = str(error).startswith(failure)  # Otherwise a rank is lost, and would not answer.
        if heard_by_all and comm.exchange(taken_over)[lead]:
            raise ZeroError(
                f"Nothing was saved to {destination.folder}: another job began to save there at the same time, or "
                "something removed this save's files. Give each job a folder of its own."
            ) from error
        raise


class Saver:
    """One serves all the models on a process group."""

    def __init__(self, coordinator: Coordinator, registry: ShardRegistry) -> None:
        self.id = coordinator.register(self)
        self._coordinator = coordinator
        self._comm = coordinator.comm
        self._registry = registry
        self.slices = Slices(coordinator, registry)
        self._serial = itertools.count()  # names the shards that all ranks make together for a save
        self._background_comm = Communicator.over(self._comm.groups.parent)
        self._job: _Job | None = None
        self._saving: Future[None] | None = None

    def wait(self) -> None:
        """Raises what a background save that this rank asked for raised."""
        pending, self._saving = self._saving, None
        if pending is not None:
            with contextlib.suppress(RuntimeError):  # at exit the thread has ended already
                _thread.submit(lambda: None).result()  # result() would not wait for callbacks, which may remove folders
            pending.result()

    def describe_weight(self, name: str, param: Tensor, last_read: dict) -> LocalShard:
        if (zparam := PARAMS.get(id(param))) is not None and zparam.split is not None:
            if zparam.is_split:
                return LazySplit(self.slices, zparam, None)
            param = zparam.param
        if not isinstance(param, DTensor):
            return weights.LazyWeight(param, self._coordinator, self._registry, last_read)
        self._coordinator.meet("saving a model that has DTensors")
        shard = dtensors.local_shard(name, param, self._comm, self._registry)
        self._registry.enter(shard, self.id, next(self._serial))
        return shard

    def fingerprints(self, tensors: dict[str, Tensor]) -> dict[str, int]:
        """The same in any layout. One rank alone may ask."""
        zparams = {name: PARAMS[id(tensor)] for name, tensor in tensors.items() if id(tensor) in PARAMS}
        zparams = {name: zparam for name, zparam in zparams.items() if not torch_tensors.is_wrapper(zparam.param)}
        ids = {name: zparam.id for name, zparam in zparams.items() if self._coordinator.knows(zparam)}
        sums = self._coordinator.request(Phase.READ, self._fingerprints, tuple(ids.values())) if ids else []
        found = dict(zip(ids, sums))
        for name, tensor in tensors.items():
            if name not in found:
                whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.detach()
                found[name] = format.fingerprint(whole_layout(whole).flattened(whole), 0) % 2**64
        return {name: found[name] for name in tensors}

    def _fingerprints(self, zparam_ids: tuple[int, ...]) -> list[int]:
        """A request."""
        mine = [self._own_fingerprint(self._coordinator.find(key)) for key in zparam_ids]
        return [sum(parts) % 2**64 for parts in zip(*self._comm.shards.exchange(mine))]

    def _own_fingerprint(self, zparam: ZeroParam) -> int:
        if zparam.is_split:
            whole, shards = self.slices.whole(zparam.id, ()), self._comm.shards
            span = layout_of(whole, shards.rank, shards.world).owned
            return format.fingerprint(whole.reshape(-1)[span], span.start)
        share = weights.own_share(zparam, self._comm)
        return format.fingerprint(share.values(), share.span.start)

    def save(
        self, folder: Path, shared: Any, own: Any, buffers: dict[str, dict[str, Tensor]], options: SaveOptions
    ) -> Future[None]:
        """`shared` is saved as the lead has it. `own` is saved for each caller, as are `buffers` that differ."""
        self.wait()
        skeleton, tensors, sources = take_out_tensors(shared)
        try:  # before the request, while the others serve, since an object may hold a stage-3 module
            skeleton = pickled(skeleton)
        except Exception as error:
            skeleton = error
        self._job = _Job(folder, tensors, sources, skeleton, own, buffers, options)
        try:
            return self._coordinator.request(Phase.SAVE, self._save, folder.name)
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
        comm = self._comm
        lead = comm.exchange(job is not None).index(True)
        plan: _Plan = comm.broadcast_object(_plan(job) if job and comm.rank == lead else None, lead)
        destination = plan.destination
        failure = _failure(destination)
        shares = dict(zip(plan.weight_names, weights.shares(list(plan.weight_names.values()), lead, self._coordinator)))
        split_shares = {key: self.slices.share(name) for key, name in plan.split_names.items()}
        with comm.raising_on_all(failure):
            objects = {f"rank{comm.rank}.pt": pickled(_own_objects(job, plan))}
            chunks = self._shared_chunks(plan, shares)
            chunks += [Chunk(key, span, part.dtype, part.detach) for key, (span, part) in split_shares.items()]
            if job and comm.rank == lead:
                if isinstance(job.skeleton, Exception):
                    raise job.skeleton
                objects["shared.pt"] = job.skeleton
                chunks += _leads_chunks(job, plan, shares)
            chunks = [chunk for chunk in chunks if length(chunk.span)]
            if plan.options.asynchronous:
                copies = [on_cpu(chunk) for chunk in chunks]
                chunks = [chunk._replace(values=copy.detach) for chunk, copy in zip(chunks, copies)]
        with _abandoning_on_error(comm, lead, destination, failure):
            if comm.rank == lead:
                destination.claim()

        files = files_of(destination.data, comm.rank, objects, chunks)
        finish = functools.partial(_finish, lead=lead, plan=plan, job=job, files=files)
        if plan.options.asynchronous:
            return self._in_background(finish, asked=job is not None)
        finish(comm)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _shared_chunks(self, plan: _Plan, shares: dict[str, weights.Share | None]) -> list[Chunk]:
        if self._comm.replicas is not None and self._comm.replicas.rank:  # a checkpoint holds the first replica
            return []
        chunks = [Chunk(key, share.span, plan.dtypes[key], share.values) for key, share in shares.items() if share]
        for key, name in plan.in_registry.items():
            if (shard := self._registry.find(name)) is None:
                raise ZeroError(f"{key} is to be saved, but this rank does not have it. Keep the same state on all.")
            chunks.append(Chunk(key, shard.layout.owned, shard.dtype, shard.values))
        return chunks

    def _in_background(self, finish: Callable[[Communicator], None], asked: bool) -> Future[None]:
        def run() -> None:
            try:
                finish(self._background_comm)
            except Exception as error:
                log.error("plain-zero: %s", error)  # nobody may ever ask for the result
                if asked:
                    raise

        self._background_comm.set_timeout(self._comm.groups.timeout.total_seconds())
        self._background_comm.exchange(None)  # makes its group, which only this thread may do
        self._saving = submit(_thread, run)
        return self._saving


def _finish(comm: Communicator, lead: int, plan: _Plan, job: _Job | None, files: list[File]) -> None:
    """Writes the files and commits them. This is the part that may run in the background."""
    destination = plan.destination
    failure, places = _failure(destination), places_of(files)
    sees = comm.exchange(format.is_folder(destination.root / destination.data))
    blind = [rank for rank in range(comm.world) if not sees[rank] and rank != lead]
    try:
        with _abandoning_on_error(comm, lead, destination, failure), internal():
            written = relay.write_through_lead(comm, lead, destination, files, blind)
    finally:
        files.clear()  # They may hold a copy of all this rank's state.
    reports = comm.exchange((written, places))
    with _abandoning_on_error(comm, lead, destination, failure):
        if job and comm.rank == lead:
            destination.write_manifest(manifest_of(destination, job.tensors, reports, job.options.any_classes))
            destination.commit()
    with comm.raising_on_all(f"The save to {destination.folder} could not be completed"):
        if job and comm.rank == lead:
            destination.clear_old()
            if job.options.after_commit is not None:
                job.options.after_commit()
    if plan.options.on_each_machine:
        relay.copy_to_machines(comm, lead, destination, blind, plan.options.after_commit)
    format.look_again(destination.folder)  # The program may look for it next.


def _failure(destination: Destination) -> str:
    return f"Nothing was saved to {destination.folder}, and what was there is unchanged"


def _plan(job: _Job) -> _Plan:
    in_registry, names, split_names = {}, {}, {}
    for key, source in job.sources.items():
        if isinstance(source, weights.LazyWeight):
            if source.name is not None:
                names[key] = source.name
        elif isinstance(source, LazySplit):
            split_names[key] = source.name
        elif isinstance(source, LocalShard):
            in_registry[key] = source.key
    dtypes = {key: job.sources[key].dtype for key in names}
    checksums = {
        path: {name: format.tensor_checksum(buffer) for name, buffer in buffers.items()}
        for path, buffers in job.buffers.items()
    }
    # Other ranks need `after_commit` only to commit a copy.
    options = job.options if job.options.on_each_machine else job.options._replace(after_commit=None)
    return _Plan(Destination(job.folder), options, in_registry, names, split_names, dtypes, checksums)


def _own_objects(job: _Job | None, plan: _Plan) -> dict[str, Any]:
    """Buffers such as BatchNorm's statistics may have drifted apart between ranks."""
    if job is None:
        return {"state": None, "buffers": {}}
    differing = {}
    for path, buffers in job.buffers.items():
        leads = plan.buffer_checksums.get(path, {})
        differing[path] = {name: b for name, b in buffers.items() if format.tensor_checksum(b) != leads.get(name)}
    return {"state": job.own, "buffers": differing}


def _leads_chunks(job: _Job, plan: _Plan, shares: dict[str, weights.Share | None]) -> list[Chunk]:
    chunks = []
    for key, source in job.sources.items():
        if isinstance(source, Tensor):
            values = functools.partial(whole_layout(source).flattened, source)
            chunks.append(Chunk(key, slice(0, source.numel()), source.dtype, values))
        elif isinstance(source, weights.LazyWeight) and shares.get(key) is None:
            share = source.share_of_all()
            chunks.append(Chunk(key, share.span, source.dtype, share.values))
    return chunks
