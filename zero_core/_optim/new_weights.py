"""The second half of a step: each rank's new shards go to the others, and all learn whether any rank failed."""

from collections.abc import Callable, Iterable, Iterator

import torch

from .._base.errors import DiskError, ZeroError
from .._comm.communicator import Communicator, Pending
from .._comm.coordinator import Coordinator
from .._params.bucket import Bucket
from .agreement import Agreed
from .audit import Audit

Order = Callable[[], list[list[Bucket]]]


def share_new_weights(
    agreed: Agreed,
    updates: Iterable[list[Bucket]],
    order: Order,
    coordinator: Coordinator,
    audit: Audit,
    failure: Exception | None = None,
    is_safe: bool = False,
) -> Exception | None:
    """Gathers new weights wherever a rank holds old ones. Afterwards a rank alone may use those.

    `updates` yields buckets in `order` as their shards become current. If it raises, or there was a `failure` before,
    this rank still makes every collective that the others are making. Every rank then gets an error to raise.

    An update that `is_safe` needs no new memory, and so is not worth a round that asks whether it failed. If it does
    fail, the other ranks raise in their next round.
    """
    work, comm = agreed.work, coordinator.comm
    failures = [failure] if failure else []
    held = set() if agreed.is_routine else _held_by_any_rank([b for b in work if not b.weights.resident], comm)
    gathers: list[Pending] = []
    for buckets in _despite_errors(updates, order, failures):
        if resident := [bucket.weights.gathered for bucket in buckets if bucket.weights.resident]:
            gathers.append(comm.shards.all_gather_(*resident))
        for bucket in buckets:
            if bucket.id in held:
                bucket.launch_gather(keep=bucket.weights.is_gathered)

    failure = failures[0] if failures else None
    asks = not (is_safe and agreed.is_routine)
    reports = comm.exchange((describe_failure(failure), audit.report())) if asks else []
    for gather in gathers:
        gather.wait()
    for bucket in work:
        bucket.wait()
    agreed.assignments.give_back()
    # A graph that saved the old weights must refuse its backward, as it would in plain PyTorch.
    torch.autograd.graph.increment_version(
        [item.zparam.public for items in work.values() for item in items if item.grad]
    )

    advice = "The other shards may have been updated, so load a checkpoint before you go on."
    if not asks:
        if failure is not None:
            coordinator.failure = f"step() failed on rank {comm.rank}. {advice} It raised {describe_failure(failure)}"
            raise failure
        return None
    if error := error_to_raise([text for text, _ in reports], failure, advice):
        if isinstance(error, DiskError):  # A save would put this over the checkpoint that is now needed.
            for bucket in work:
                bucket.store.damage = str(error)
        return error
    if audit.compare([report for _, report in reports]):
        for bucket in work:
            bucket.take_first_replicas_values()
    return None


def _held_by_any_rank(stage_3: list[Bucket], comm: Communicator) -> set[int]:
    """The ids of the buckets that some rank still has gathered, as for a `state_dict()` that it holds."""
    if not stage_3:
        return set()
    return set().union(*comm.exchange({bucket.id for bucket in stage_3 if bucket.weights.is_gathered}))


def _despite_errors(updates: Iterable[list[Bucket]], order: Order, failures: list[Exception]) -> Iterator[list[Bucket]]:
    done = 0
    try:
        for buckets in updates:
            yield buckets
            done += 1
    except Exception as error:
        if type(error) is ZeroError:  # A peer is lost, so there is nobody to keep in step with.
            raise
        failures.append(error)
        yield from order()[done:]


def describe_failure(failure: Exception | None) -> str | None:
    return None if failure is None else f"{type(failure).__name__}: {failure}"


def error_to_raise(by_rank: list[str | None], own: Exception | None, advice: str) -> Exception | None:
    """A rank that failed raises its own error, and the others one that quotes it."""
    for rank, text in enumerate(by_rank):
        if text and text.startswith(f"{DiskError.__name__}: "):
            return DiskError(f"step() failed on rank {rank}: {text.partition(': ')[2]} {advice}")
        if text:
            return own or ZeroError(f"step() failed on rank {rank}. {advice} It raised {text}")
    return None
