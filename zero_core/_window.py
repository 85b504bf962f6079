"""Stage 3: which weights are gathered right now.

A *unit* is the buckets of one module, gathered and released together. It is *pinned* while that module runs; otherwise
only the last few units stay. Releasing is always safe: a released parameter gathers when touched (`_guard`), autograd
keeps a note in place of a saved weight, and a buffer *lingers* for as long as anyone holds an alias into it.
"""

import contextlib
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from . import _torch
from ._buckets import Bucket
from ._coordinator import Phase
from ._errors import ZeroError
from ._guard import Guard, guard_class
from ._slots import SLOTS, Slot

if TYPE_CHECKING:
    from ._runtime import Runtime


class Unit:
    def __init__(self) -> None:
        self.buckets: list[Bucket] = []
        self.pins = 0
        self.users = 0  # the modules whose hooks gather it: several for a tied weight
        self.bound: dict[Slot, int] = {}  # parameters that view the buffers, with the ids of their storages
        self.successors: dict[tuple[Phase, int], weakref.ref[Unit]] = {}  # what followed its nth use in the last pass

    def slots(self) -> Iterator[Slot]:
        return (slot for bucket in self.buckets for slot in bucket.slots)


class _Scope(NamedTuple):
    key: Any
    units: Iterable[Unit]
    pushed_hooks: bool
    error: BaseException | None  # what was being handled on entry


class _SavedWeight(NamedTuple):
    """What autograd holds in place of a view of a weight, or of its copy in another dtype."""

    slot: Slot
    dtype: torch.dtype
    geometry: tuple
    version: int | None
    assignments: int


class Window:
    def __init__(self, runtime: "Runtime") -> None:
        self.runtime = runtime
        self.turn = runtime.coordinator.turn
        self._open: dict[Unit, bool] = {}  # oldest first; False for one that waits for its use
        self._lingering: weakref.WeakKeyDictionary[Bucket, None] = weakref.WeakKeyDictionary()
        self._scopes: list[_Scope] = []
        self._tied: Unit | None = None  # one that stays until the last of its modules has run
        self._visits: Counter[tuple[Unit, Phase]] = Counter()
        self._previous: tuple[Unit, tuple[Phase, int]] | None = None
        self.origins: dict[int, tuple[Slot, torch.dtype]] = {}  # by storage id
        self.held: list[torch.UntypedStorage] = []  # until the end of the pass

    @property
    def in_forward(self) -> bool:
        return bool(self._scopes)

    # Module hooks. They only save time and memory.

    def enter(self, key: Any, units: Iterable[Unit], keep_guards: bool = False) -> None:
        """The thread keeps its turn until the `exit` with the same key."""
        with self.turn:
            self.held.clear()
            if not self._scopes and _torch.backward_id() == -1:
                self.commit()
                self.release_all()
            pinned: list[Unit] = []
            self._scopes.append(_Scope(key, pinned, self.push_hooks(), sys.exception()))
            self.turn.__enter__()
        with _torch.internal():
            for unit in units:
                self._demand(unit)
                unit.pins += 1
                pinned.append(unit)
                for bucket in unit.buckets:
                    bucket.writes.before_forward()
                    if not (keep_guards and bucket.dtype == torch.float32):
                        for slot in bucket.slots:
                            self._expose(unit, slot)

    def exit(self, key: Any, fence: Phase = Phase.FORWARD_END) -> None:
        with self.turn:
            if not any(scope.key is key for scope in self._scopes):  # an earlier hook raised
                return
            in_backward = _torch.backward_id() != -1
            while (scope := self._leave_scope(in_backward)).key is not key:
                pass
            if not self._scopes and not in_backward:
                self.release_all()
                if sys.exception() is scope.error:
                    self.runtime.coordinator.fence(fence, "the end of forward")

    @contextlib.contextmanager
    def keeping(self, units: list[Unit]) -> Iterator[None]:
        """Keeps units gathered for any code, on any thread."""
        key = object()
        try:
            self.enter(key, units)
            with _torch.internal():
                for bucket in (bucket for unit in units for bucket in unit.buckets):
                    bucket.writes.watch()
            with self.turn.given_up():
                yield
            self.commit()
        finally:
            self.exit(key, Phase.SCOPE_END)

    def _leave_scope(self, in_backward: bool) -> _Scope:
        scope = self._scopes.pop()
        self.turn.__exit__()
        if scope.pushed_hooks:
            _torch.pop_saved_hooks()
        with _torch.internal():
            for unit in scope.units:
                unit.pins -= 1
                if not unit.pins and in_backward:  # recomputed, so its backward comes next
                    for slot in unit.bound:
                        slot.param.__class__ = guard_class(slot.cls)
                elif not unit.pins and self._tied in (None, unit) and self._visits[unit, Phase.FORWARD] < unit.users:
                    self._tied, self._open[unit] = unit, False
                elif not unit.pins:
                    self._commit_and_release(unit)
        return scope

    @contextlib.contextmanager
    def touching(self, slot: Slot) -> Iterator[None]:
        """Makes one guarded parameter real and plain."""
        assert slot.bucket is not None and slot.bucket.unit is not None
        unit = slot.bucket.unit
        with _torch.internal():
            self._demand(unit)
            if not self._scopes and _torch.backward_id() == -1:
                slot.bucket.writes.watch()
            else:
                slot.bucket.writes.before_forward()
            self._expose(unit, slot)
        unit.pins += 1
        try:
            yield
        finally:
            unit.pins -= 1
            with _torch.internal():
                if slot.at_home():
                    slot.param.__class__ = guard_class(slot.cls)

    # Gathering and releasing

    def _demand(self, unit: Unit) -> None:
        in_backward = _torch.backward_id() != -1
        if in_backward:
            self.runtime.gradients.expect_end()
        if not self._open.get(unit):
            self._first_use(unit, in_backward)
        del self._open[unit]
        self._open[unit] = True
        for bucket in unit.buckets:
            if not bucket.lane.is_current():
                bucket.lane.lend(bucket.flat)  # type: ignore[arg-type]

    def _first_use(self, unit: Unit, in_backward: bool) -> None:
        phase = Phase.BACKWARD if in_backward else Phase.FORWARD if self._scopes else Phase.TOUCH
        for idle in [other for other in self._open if other not in (unit, self._tied) and not other.pins][:-1]:
            self._commit_and_release(idle)
        for bucket in self._abandoned():
            bucket.writes.commit()
        self._sweep()
        self._fetch(unit, phase)
        if phase != Phase.TOUCH:
            self._prefetch_after(unit, phase)
        for bucket in unit.buckets:
            with bucket.lane.entered():
                bucket.wait()

    def _prefetch_after(self, unit: Unit, phase: Phase) -> None:
        self._visits[unit, phase] += 1
        visit = (phase, self._visits[unit, phase])
        if self._previous is not None and self._previous[1][0] == phase:
            self._previous[0].successors[self._previous[1]] = weakref.ref(unit)
        self._previous = (unit, visit)
        if (reference := unit.successors.pop(visit, None)) and (successor := reference()):
            self._fetch(successor, phase)

    def _fetch(self, unit: Unit, phase: Phase) -> None:
        if unit not in self._open:
            for bucket in unit.buckets:  # also one that lingers, so that all ranks ask for the same things
                bucket.writes.commit()
                bucket.wanted = True
                self.runtime.coordinator.call(phase, bucket, "gather")
                bucket.wanted = False
                self._lingering.pop(bucket, None)
            self._open[unit] = False

    def _expose(self, unit: Unit, slot: Slot) -> None:
        if slot not in unit.bound and slot.at_home():
            slot.bind()
            unit.bound[slot] = key = _torch.storage_id(slot.param)
            self.origins[key] = (slot, slot.param.dtype)
        slot.param.__class__ = slot.cls

    def _commit_and_release(self, unit: Unit) -> None:
        for bucket in list(unit.buckets):
            bucket.writes.commit()
        if unit in self._open:  # a request that was served meanwhile may have released it
            self._release(unit)

    def _release(self, unit: Unit) -> None:
        del self._open[unit]
        self._tied = None if unit is self._tied else self._tied
        for key in unit.bound.values():
            self.origins.pop(key, None)
        unit.bound = {}
        for bucket in unit.buckets:
            with bucket.lane.entered():
                bucket.wait()
                self.drop(bucket)

    def drop(self, bucket: Bucket) -> None:
        """Keeps what was written, and frees the gathered weights unless they have to linger."""
        if bucket.exposed:
            bucket.take_in_assignments()
            for slot in bucket.slots:
                if slot.data is not None and slot.alias() is not None:
                    hide(slot)
            bucket.writes.keep()
            if any(slot.alias() is not None for slot in bucket.slots):
                self._lingering[bucket] = None
                bucket.writes.watch()
                return
        bucket.writes.release()
        bucket.flat, bucket.exposed = None, False
        self._lingering.pop(bucket, None)

    def _abandoned(self) -> list[Bucket]:
        """Those that linger although their last alias is gone."""
        lingering = list(self._lingering) if self._lingering else ()
        return [bucket for bucket in lingering if all(slot.alias() is None for slot in bucket.slots)]

    def _sweep(self) -> None:
        for bucket in self._abandoned():
            self.drop(bucket)

    def commit(self) -> None:
        """Goes before `release_all` wherever requests may be made, so that writes made on all ranks take no memory."""
        if self._open or self._lingering:
            with self.turn, _torch.internal():
                for bucket in [*(bucket for unit in self._open for bucket in unit.buckets), *self._lingering]:
                    bucket.writes.commit()

    def release_all(self) -> None:
        """Ends a pass. Units that are pinned stay."""
        with self.turn:
            self._visits.clear()
            self.held.clear()
            self._previous = None
            if self._open or self._lingering:
                with _torch.internal():
                    for unit in [unit for unit in self._open if not unit.pins]:
                        self._release(unit)
                    self._sweep()

    def unwind(self) -> None:
        """Leaves every scope, as before the weights change places."""
        while self._scopes:
            self._leave_scope(in_backward=True)  # which releases nothing, and so makes no request
        self.release_all()

    def forget(self, bucket: Bucket) -> None:
        """Takes a bucket that is being emptied out of its unit."""
        self._lingering.pop(bucket, None)
        if bucket.unit is not None and bucket in bucket.unit.buckets:
            bucket.unit.buckets.remove(bucket)
            for slot in bucket.slots:
                self.origins.pop(bucket.unit.bound.pop(slot, 0), None)

    def admit(self, bucket: Bucket) -> None:
        """Adds a new bucket to its unit. All ranks call it."""
        unit = bucket.unit
        assert unit is not None
        unit.buckets.append(bucket)
        for slot in bucket.slots:
            hide(slot)
        if any(self.runtime.wire.exchange(unit in self._open)):
            bucket.share(keep=unit in self._open)
            bucket.wait()

    # What autograd saves

    def push_hooks(self) -> bool:
        """True if the caller has to pop them."""
        if not _torch.saved_hooks_allowed():
            return False
        active = _torch.active_saved_hooks()
        if active is None:
            _torch.push_saved_hooks(self.pack, self.unpack)
        elif active[0] == self.pack or isinstance(active[0], _Detaching):
            return False
        else:  # checkpointing or offloading: they decide what is kept
            _torch.push_saved_hooks(_Detaching(active[0]), active[1])
        return True

    def pack(self, tensor: Tensor) -> Any:
        try:  # this runs for every saved tensor, so the usual case calls no function of ours
            if type(tensor) is Tensor and _torch.storage_address(tensor) not in self.origins:
                return tensor.detach(), tensor._version
        except RuntimeError:
            pass
        origin = self.origins.get(_torch.storage_id(tensor))
        if origin is not None and tensor.dtype == origin[1]:
            slot, dtype = origin
            with _torch.unguarded():
                version = _torch.version(slot.param)  # a tensor from `.data` has a counter of its own
                shares_version = _torch.version(tensor) == version or dtype != slot.param.dtype
                geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())
            return _SavedWeight(slot, dtype, geometry, version if shares_version else None, slot.assignments)
        if type(tensor) is not Tensor and isinstance(tensor, Guard):
            slot = SLOTS[id(tensor)]
            geometry = (slot.place.shape, slot.place.stride, 0)  # type: ignore[assignment]
            return _SavedWeight(slot, tensor.dtype, geometry, _torch.version(tensor), slot.assignments)
        return tensor.detach(), _torch.version(tensor)

    def unpack(self, saved: Any) -> Tensor:
        if type(saved) is tuple:
            tensor, version = saved
            return tensor if _torch.version(tensor) == version else _changed_in_place(tensor, version)
        slot, dtype, (shape, stride, offset), version, assignments = saved
        with self.turn, _torch.internal():
            if version is not None and version != _torch.version(slot.param):
                _changed_in_place(slot.param, version)
            bucket = slot.bucket
            if bucket is None or bucket.unit is None:
                whole = slot.param.data
            else:
                self._demand(bucket.unit)
                if bucket.dtype == dtype and assignments == slot.assignments:
                    return bucket.flat.as_strided(shape, stride, slot.place.offset + offset)
                whole = slot.place.in_bucket(bucket.flat)
            if assignments != slot.assignments:
                raise ZeroError(
                    f"{slot.name}.data was replaced between forward and backward, and stage 3 no longer has the values "
                    "that forward used. Assign it after backward, or use stage 2."
                )
            whole = whole.to(dtype)
            return whole.as_strided(shape, stride, whole.storage_offset() + offset)


def hide(slot: Slot) -> None:
    """Points a parameter at a stand-in of its shape, and has it gather when touched."""
    slot.point_at(slot.stand_in)
    slot.param.__class__ = guard_class(slot.cls)


class _Detaching:
    """Someone else's pack hook, which must never be given a parameter: its memory will be swapped for the stand-in."""

    def __init__(self, pack: Any) -> None:
        self.pack = pack

    def __call__(self, tensor: Tensor) -> Any:
        return self.pack(tensor.detach() if isinstance(tensor, nn.Parameter) else tensor)


def _changed_in_place(tensor: Tensor, version: int) -> NoReturn:
    """Autograd checks for this itself only when no hooks are set."""
    raise RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"a tensor of shape {list(tensor.shape)} is at version {tensor._version}; expected version {version}. "
        "torch.autograd.set_detect_anomaly(True) shows the operation that saved it."
    )
