"""Notices at a step that the ranks hold different weights, or have scaled their gradients by different factors.

Both show only in values on the device. Waiting for those would leave a GPU idle, so there they are copied out in the
background and compared at the next step.
"""

import itertools
import warnings
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

import zero_kernels

from .._base.errors import CLIP_OF_OUTSIDERS, ZeroError
from .._comm.communicator import Communicator
from .._comm.diagnosis import describe
from .._params.bucket import Bucket
from .._storage.streams import Event


class _Sample(NamedTuple):
    names: list[str]
    checksums: Tensor | None  # of the weights with those names
    is_split: list[bool]  # whether each is one slice under tensor parallelism, and so differs between some ranks
    factors: Tensor | None
    copied: Event


class _Report(NamedTuple):
    weights: int = 0
    split_weights: int = 0
    factor_count: int = 0
    factors: int = 0


class Audit:
    """One for each optimizer. All ranks make the same calls."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._due: _Sample | None = None
        self._named: set[str] = set()  # weights that a warning has been given for
        self._on_its_way: _Sample | None = None

    def preview(self, buckets: list[Bucket]) -> tuple:
        """Before the ranks meet. If they all get the same from it, this step's `compare` would find nothing."""
        is_due_now = _device_of(buckets).type == "cpu"
        return _report(_sample(buckets, []) if is_due_now else None), _report(self._on_its_way)

    def sample(self, buckets: list[Bucket], factors: list[Tensor], previewed: bool) -> None:
        """Before the update: of the resident weights in `buckets`, and the factors that gradients were scaled by."""
        if _device_of(buckets).type == "cpu":
            self._due, self._on_its_way = None if previewed else _sample(buckets, factors), None
        else:
            self._due, self._on_its_way = None if previewed else self._on_its_way, _sample(buckets, factors)

    def report(self) -> tuple:
        """For `compare`, which takes those of all ranks."""
        return _report(self._due)

    def compare(self, received: list[tuple]) -> bool:
        """True if the weights differed."""
        due, self._due = self._due, None
        reports, factors = [_Report(*each) for each in received], _values(due and due.factors)
        most = max(report.factor_count for report in reports)  # a rank that skipped backward has clipped less often
        if len({report.factors for report in reports if report.factor_count == most}) > 1:
            raise ZeroError(
                "In the step before this one, the ranks did not clip or scale their gradients alike (the factors were "
                f"{describe(self._comm.exchange(factors[:3]))}). Use the same bound and factors on every rank. "
                f"{CLIP_OF_OUTSIDERS}"
            )
        unsplit, split = [report.weights for report in reports], [report.split_weights for report in reports]
        if due is None or not (self._differ(unsplit, is_split=False) or self._differ(split, is_split=True)):
            return False
        self._warn_of_differences(due.names, due.is_split, _values(due.checksums))
        return True

    def _differ(self, by_rank: list[int], is_split: bool) -> bool:
        return self._comm.differ_within_a_slice(by_rank) if is_split else len(set(by_rank)) > 1

    def compare_stage_3(self, buckets: list[Bucket]) -> None:
        """For buckets that some rank has written to alone."""
        checksums = [checksum for bucket in buckets for checksum in self._checksums_as_written(bucket)]
        self._warn_of_differences(*_members(buckets), checksums)

    def _warn_of_differences(self, names: list[str], is_split: list[bool], checksums: list[int]) -> None:
        by_name = zip(names, is_split, *self._comm.exchange(checksums))
        differing = [name for name, split, *by_rank in by_name if self._differ(by_rank, split)]
        differing = [name for name in differing if name not in self._named]
        self._named.update(differing)
        if differing:
            more = f" and {len(differing) - 3} more" if len(differing) > 3 else ""
            warnings.warn(
                f"plain-zero: at a step, the ranks had written different values to {', '.join(differing[:3])}{more}. "
                "Each part of a weight then takes the values of the rank that holds its shard. Write the same on "
                "every rank, or undo the write before the step.",
                stacklevel=2,
            )

    @staticmethod
    def _checksums_as_written(bucket: Bucket) -> list[int]:
        shared = bucket.launch_gather(keep=False)
        weights = bucket.writes.own_weights.to(bucket.kind.device) if bucket.writes.diverged else shared
        return zero_kernels.checksums(bucket.layout.split_into_words(weights)).tolist()


def _device_of(buckets: list[Bucket]) -> torch.device:
    """The buckets decide when a sample is due, since they are the same on all ranks. A rank may have no factors."""
    return next((bucket.kind.device for bucket in buckets if bucket.kind.device.type != "cpu"), torch.device("cpu"))


def _sample(buckets: list[Bucket], factors: list[Tensor]) -> _Sample:
    resident = [bucket for bucket in buckets if bucket.weights.resident]
    resident = [bucket for bucket in resident if bucket.kind.device == resident[0].kind.device]
    parts = [part for bucket in resident for part in bucket.layout.split_into_words(bucket.writes.own_weights)]
    checksums = zero_kernels.checksums(parts) if parts else None
    stacked = torch.stack([factor.to(factors[0].device, torch.float32) for factor in factors]) if factors else None
    device = _device_of(buckets)
    copies = [None if t is None else t.to("cpu", non_blocking=t.device == device) for t in (checksums, stacked)]
    names, is_split = _members(resident)
    return _Sample(names, copies[0], is_split, copies[1], Event(device))


def _members(buckets: list[Bucket]) -> tuple[list[str], list[bool]]:
    names = [zparam.name for bucket in buckets for zparam in bucket.members]
    return names, [bucket.kind.pieces > 1 for bucket in buckets for _ in bucket.members]


def _report(sample: _Sample | None) -> tuple:
    if sample is None:
        return tuple(_Report())
    sample.copied.synchronize()
    checksums, factors = _values(sample.checksums), _values(sample.factors)
    unsplit = [checksum for checksum, is_split in zip(checksums, sample.is_split) if not is_split]
    split = list(itertools.compress(checksums, sample.is_split))
    return tuple(_Report(_digest(unsplit), _digest(split), len(factors), _digest(factors)))


def _digest(values: list) -> int:
    return zlib.crc32(repr(values).encode())


def _values(tensor: Any) -> list:
    return [] if tensor is None else tensor.tolist()
