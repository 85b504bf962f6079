"""Decides which units are gathered right now.

A unit is *pinned* while its module runs. Otherwise only the last few stay. To release one is always safe: its
parameters gather again on access, autograd keeps only notes of them, and memory that the program holds an alias into
stays until that alias dies. So everything here is a guess that can cost time or memory, but never correctness.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base import torch_autograd, torch_compile, torch_modules, torch_tensors
from .._base.modes import internal
from .._base.torch_autograd import in_backward
from .._comm.coordinator import Coordinator
from .._comm.requests import Phase
from .._params.bucket import Bucket
from .._params.param import ParamState, ZeroParam
from .._storage.gather_buffers import GatherBuffers
from .._storage.streams import PerDevice
from .aliases import AliasedBuckets
from .gather_on_access import released_class
from .prefetch import Prefetcher
from .saved_tensors import SavedTensorHooks


class Unit:
    """The buckets of one module: one for each dtype, frozen or trainable."""

    def __init__(self, manager: "UnshardManager") -> None:
        self.manager = manager
        self.buckets: list[Bucket[ZeroParam]] = []
        self.pins = 0
        self.modules = 0  # whose hooks gather it; a tied weight has several
        self.bound: dict[ZeroParam, int] = {}  # parameters that view the gathered weights, with their storages' ids


class _Scope(NamedTuple):
    """A module's forward, or a `gathered()` block."""

    key: Any
    units: list[Unit]
    pushed_hooks: bool
    error: BaseException | None  # what was being handled on entry


class UnshardManager:
    """One serves all the models on a process group."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._turn = coordinator.turn
        self.on_use_in_backward: Callable[[], None] = lambda: None
        self.saved_tensors = SavedTensorHooks(self._gather_for_backward, self._in_use)
        self._latest: tuple[Unit | None, int] = (None, -1)  # the unit that was last used, and in which backward
        self._gathered: dict[Unit, bool] = {}  # the oldest first; False for one that waits for its use
        self._scopes: list[_Scope] = []
        self._tied: Unit | None = None  # It stays gathered until the last of its modules has run.
        self._aliased = AliasedBuckets()
        self._prefetcher = Prefetcher()
        self._kept: list[torch.UntypedStorage] = []
        self._buffers: PerDevice[GatherBuffers] | None = None  # only under CUDA graphs

    @property
    def in_forward(self) -> bool:
        return bool(self._scopes)

    @property
    def holds_weights(self) -> bool:
        return bool(self._gathered or self._aliased)

    # Scopes

    def enter(self, key: Any, units: Iterable[Unit], leave_fp32_released: bool = False) -> None:
        """Gathers and pins `units`. The thread keeps its turn until the `exit` with the same key."""
        with self._turn:
            self._kept.clear()
            if not self._scopes and not in_backward():
                self.end_pass()
                if not torch_compile.compiles_to_cuda_graphs():
                    self.free_buffers()
                elif self._buffers is None:
                    self._buffers = PerDevice(GatherBuffers)
            pinned: list[Unit] = []
            self._scopes.append(_Scope(key, pinned, self.saved_tensors.push(), sys.exception()))
            self._turn.__enter__()
        with internal():
            for unit in units:
                self._use(unit)
                unit.pins += 1
                pinned.append(unit)
                for bucket in unit.buckets:
                    bucket.writes.before_forward()
                    if not (leave_fp32_released and bucket.kind.dtype == torch.float32):
                        for zparam in bucket.members:
                            self._bind(unit, zparam)

    def exit(self, key: Any, is_forward: bool = True) -> None:
        """After the outermost scope it serves the ranks that are still in theirs."""
        with self._turn:
            if not any(scope.key is key for scope in self._scopes):  # An earlier hook has raised.
                return
            recomputing = in_backward()
            scope = self._leave_scope(release=not recomputing)
            while scope.key is not key:  # The hooks of inner modules did not run, because of an error.
                scope = self._leave_scope(release=not recomputing)
            if not self._scopes and not recomputing:
                self.release_all()
                if sys.exception() is not scope.error:
                    return
                if is_forward:
                    self._coordinator.end_forward(may_be_trained=torch.is_grad_enabled())
                else:
                    self._coordinator.wait_at(Phase.SCOPE_END, "the end of forward")

    def leave_interrupted(self) -> None:
        """For a module's first hook. After a KeyboardInterrupt torch runs no hooks, so scopes may have stayed open."""
        if not self._scopes or in_backward():
            return
        with self._turn:  # Another thread's forward ends first.
            outer = torch_modules.running_modules()[1:]
            while self._scopes and isinstance(key := self._scopes[-1].key, nn.Module) and key not in outer:
                self._leave_scope(release=False)

    def _leave_scope(self, release: bool) -> _Scope:
        """A unit that was recomputed is not released, because its backward comes next."""
        scope = self._scopes.pop()
        self._turn.__exit__()
        if scope.pushed_hooks and torch_autograd.active_saved_hooks():  # An interrupted backward drops them itself.
            torch_autograd.pop_saved_hooks()
        with internal():
            for unit in scope.units:
                unit.pins -= 1
                if unit.pins:
                    continue
                if not release:
                    for zparam in unit.bound:
                        zparam.param.__class__ = released_class(zparam.own_class)
                elif self._tied in (None, unit) and self._prefetcher.visits(unit, Phase.FORWARD) < unit.modules:
                    self._tied = unit
                    self._gathered[unit] = False
                else:
                    self._commit_and_release(unit)
        return scope

    def after_generate(self) -> None:
        """A rank that has finished generating serves those that have not."""
        if not self._scopes:
            self._coordinator.wait_at(Phase.SCOPE_END, "the end of generate()")

    @contextlib.contextmanager
    def keeping(self, units: list[Unit]) -> Iterator[None]:
        """Keeps units gathered for any code, on any thread."""
        key = object()
        try:
            self.enter(key, units)
            with internal():
                for unit in units:
                    for bucket in unit.buckets:
                        bucket.writes.watch()
            with self._turn.given_up():
                yield
            self.commit_writes()
        finally:
            self.exit(key, is_forward=False)

    # For GatherOnAccess

    @contextlib.contextmanager
    def accessing(self, zparam: ZeroParam) -> Iterator[None]:
        """Makes one released parameter real and plain, for one operation."""
        bucket = zparam.home
        unit = bucket.kind.unit
        with self._turn:
            with internal():
                self._use(unit)
                if self._scopes or in_backward():
                    bucket.writes.before_forward()
                else:
                    bucket.writes.watch()
                self._bind(unit, zparam)
            unit.pins += 1
            pushed_hooks = torch.is_grad_enabled() and self.saved_tensors.push()
            try:
                yield
            finally:
                if pushed_hooks:
                    torch_autograd.pop_saved_hooks()
                unit.pins -= 1
                with internal():
                    if zparam.is_in_bucket():  # Otherwise the operation has assigned to `.data`.
                        zparam.param.__class__ = released_class(zparam.own_class)

    def keep_until_end_of_pass(self, storage: torch.UntypedStorage) -> None:
        self._kept.append(storage)

    @contextlib.contextmanager
    def saving_as_weight(self, copy: Tensor, zparam: ZeroParam) -> Iterator[None]:
        """If autograd saves this copy of a weight in another dtype, it is made again in backward."""
        key = torch_tensors.storage_id(copy)
        self.saved_tensors.weights[key] = (zparam, copy.dtype)
        try:
            yield
        finally:
            del self.saved_tensors.weights[key]

    # Gathering

    def _gather_for_backward(self, bucket: Bucket) -> Tensor:
        with self._turn:
            self._use(bucket.kind.unit)
            return bucket.weights.gathered

    def _in_use(self, bucket: Bucket | None) -> Tensor | None:
        """A unit's weights are unpacked one after another, and only the first needs `_use`."""
        if bucket is None or self._latest != (bucket.kind.unit, torch_autograd.backward_id()):
            return None
        return bucket.weights.flat if bucket.kind.unit and bucket.weights.stream.is_current() else None

    def _use(self, unit: Unit) -> None:
        """Makes the unit's weights ready on the current stream."""
        self._latest = (None, -1)
        is_backward = in_backward()
        if is_backward:
            self.on_use_in_backward()
        if not self._gathered.get(unit):
            phase = Phase.BACKWARD if is_backward else Phase.FORWARD if self._scopes else Phase.ACCESS
            self._first_use(unit, phase)
        del self._gathered[unit]  # to move it to the end
        self._gathered[unit] = True
        for bucket in unit.buckets:
            if not bucket.weights.stream.is_current():
                bucket.weights.stream.hand_over(bucket.weights.gathered)
                self.free_buffers()  # Only torch's allocator knows when the other stream is done with one.
        self._latest = (unit, torch_autograd.backward_id())

    def _first_use(self, unit: Unit, phase: Phase) -> None:
        idle = [other for other in self._gathered if other not in (unit, self._tied) and not other.pins]
        for other in idle[:-1]:  # The latest stays, since an operation may need two units by turns.
            self._commit_and_release(other)
        for bucket in self._aliased.newly_abandoned():
            bucket.writes.commit()
            self.drop(bucket)
        self._fetch(unit, phase)
        if phase != Phase.ACCESS and (successor := self._prefetcher.visit(unit, phase)):
            self._fetch(successor, phase)
        for bucket in unit.buckets:
            with bucket.weights.stream.entered():
                bucket.wait()

    def _fetch(self, unit: Unit, phase: Phase) -> None:
        if unit not in self._gathered:
            # Other uses, such as a `state_dict()`, may hold every unit at once, and the buffers would stay.
            is_for_module = phase == Phase.BACKWARD or (self.in_forward and isinstance(self._scopes[-1].key, nn.Module))
            buffers = self._buffers if is_for_module else None
            for bucket in unit.buckets:  # also one that is aliased, so that all ranks ask for the same things
                bucket.fetch(phase, None if buffers is None else buffers[bucket.kind.device])
                self._aliased.discard(bucket)
            self._gathered[unit] = False

    def _bind(self, unit: Unit, zparam: ZeroParam) -> None:
        if zparam not in unit.bound and zparam.is_in_bucket():
            zparam.bind()
            unit.bound[zparam] = key = torch_tensors.storage_id(zparam.param)
            self.saved_tensors.weights[key] = (zparam, zparam.param.dtype)
        zparam.param.__class__ = zparam.own_class

    # Releasing

    def end_pass(self) -> None:
        """Releases all that is not pinned. It may make requests, so that writes made on all ranks take no memory."""
        self.commit_writes()
        self.release_all()

    def release_all(self) -> None:
        """Like `end_pass`, but without communication."""
        with self._turn:
            self._prefetcher.end_pass()
            self._kept.clear()
            if self.holds_weights:
                with internal():
                    for unit in [unit for unit in self._gathered if not unit.pins]:
                        self._release(unit)
                    for bucket in self._aliased.all_abandoned():
                        self.drop(bucket)

    def unwind(self) -> None:
        """Leaves every scope, as before the weights change places."""
        while self._scopes:
            self._leave_scope(release=False)
        self.release_all()
        self.free_buffers()

    def free_buffers(self) -> None:
        """Those that are kept for CUDA graphs."""
        self._buffers = None

    def commit_writes(self) -> None:
        if self.holds_weights:
            with self._turn, internal():
                for bucket in [*(bucket for unit in self._gathered for bucket in unit.buckets), *self._aliased]:
                    bucket.writes.commit()

    def _commit_and_release(self, unit: Unit) -> None:
        for bucket in list(unit.buckets):
            bucket.writes.commit()
        if unit in self._gathered:  # A request that was served meanwhile may have released it.
            self._release(unit)

    def _release(self, unit: Unit) -> None:
        del self._gathered[unit]
        if unit is self._latest[0]:
            self._latest = (None, -1)
        if unit is self._tied:
            self._tied = None
        for key in unit.bound.values():
            self.saved_tensors.weights.pop(key, None)
        unit.bound = {}
        for bucket in unit.buckets:
            with bucket.weights.stream.entered():
                bucket.wait()
                self.drop(bucket)

    def drop(self, bucket: Bucket[ZeroParam]) -> None:
        """Keeps what was written, and frees the gathered weights unless the program holds an alias into them."""
        if not bucket.weights.is_gathered:
            return
        if bucket.weights.exposed:
            bucket.take_in_assignments()
            for zparam in bucket.members:
                if zparam.state is ParamState.GATHERED:
                    zparam.release(released_class(zparam.own_class))
            bucket.writes.keep()
            if self._aliased.add_if_aliased(bucket):
                bucket.writes.watch()
                return
        bucket.release()
        self._aliased.discard(bucket)

    # When buckets change

    def add_bucket(self, bucket: Bucket[ZeroParam]) -> None:
        """Puts a new bucket into its unit. All ranks call it."""
        unit = bucket.kind.unit
        unit.buckets.append(bucket)
        for zparam in bucket.members:
            zparam.release(released_class(zparam.own_class))
        if any(self._coordinator.comm.exchange(unit in self._gathered)):
            bucket.launch_gather(keep=unit in self._gathered)
            bucket.wait()

    def remove_bucket(self, bucket: Bucket[ZeroParam]) -> None:
        """Takes a bucket that is being emptied out of its unit."""
        self._aliased.discard(bucket)
        unit = bucket.kind.unit
        if unit is not None and bucket in unit.buckets:
            unit.buckets.remove(bucket)
            for zparam in bucket.members:
                self.saved_tensors.weights.pop(unit.bound.pop(zparam, 0), None)
