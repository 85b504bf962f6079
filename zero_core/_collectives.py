"""The collectives, each in the form that is fastest on its backend. Every rank must call them in the same order."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from . import _torch
from ._diagnosis import lost_peer
from ._errors import ZeroError
from ._layout import Place
from ._messages import Exchange

_PRIVATE = "plain_zero_"  # starts the description of each of our groups
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class _Work(NamedTuple):
    wire: "Wire"
    work: Any

    def wait(self) -> None:
        with self.wire.watched():
            self.work.wait()


@dataclass
class Pending:
    """A launched collective. On CUDA `wait` makes the current stream wait, not the host."""

    result: Callable[[], Tensor]
    works: list[_Work] = field(default_factory=list)
    sequel: Callable[[Tensor], "Pending"] | None = None  # launches a second collective on the result

    def advance(self) -> None:
        if (sequel := self.sequel) is not None:
            self.sequel = None
            second = sequel(self.wait())
            self.result, self.works = second.result, second.works

    def wait(self) -> Tensor:
        self.advance()
        while self.works:
            self.works.pop().wait()
        return self.result()


class Wire:
    """Private process groups over the ranks of the user's, so that our collectives never pair up with theirs.

    Messages travel on the CPU, where waiting for them stalls no GPU. With one rank nothing travels.

    On a 2-D mesh `shards` links the ranks that hold one copy of the model between them, and `replicas` those that hold
    the same shard. Otherwise `shards` is the wire itself.
    """

    def __init__(self, group: dist.ProcessGroup | None, replicas: int = 1, teams: Sequence[list[int]] = ()) -> None:
        """With `teams`, which divide the group's ranks, it links only the team of this rank."""
        self.parent, self._teams = group, teams or [[0] if group is None else dist.get_process_group_ranks(group)]
        self.ranks = next(team for team in self._teams if group is None or dist.get_rank() in team)
        self.rank, self.world = 0 if group is None else self.ranks.index(dist.get_rank()), len(self.ranks)
        self.simulated = group is not None and dist.get_backend(group) == "fake"  # one rank stands for all
        self.timeout = timedelta(minutes=30)
        self._groups: dict[str, dist.ProcessGroup] = {}
        self._given_up: Exchange | None = None  # this rank has left it, and the others have yet to come to it
        self.activity = "starting"  # what this rank last asked of the others
        self.whole, self.shards, self.replicas = self, self, None
        if replicas > 1:
            size = self.world // replicas
            self.shards = Wire(group, teams=[self.ranks[i : i + size] for i in range(0, self.world, size)])
            self.replicas = Wire(group, teams=[self.ranks[i::size] for i in range(size)])
            self.shards.whole = self.replicas.whole = self

    def set_timeout(self, seconds: float) -> None:
        self.timeout = timedelta(seconds=seconds)
        for part in (self.shards, self.replicas) if self.replicas else ():
            part.set_timeout(seconds)
        if not self.simulated:
            for group in self._groups.values():
                group.set_timeout(self.timeout)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Around a wait for other ranks, which fails when it times out or one of them closes its connection."""
        try:
            yield
        except RuntimeError as error:
            raise lost_peer(self.whole, error) from error

    def _launch(self, collective: Callable, *args: Any, **kwargs: Any) -> _Work:
        return _Work(self, collective(*args, **kwargs, async_op=True))

    def _group(self, purpose: str) -> dist.ProcessGroup:
        """The group for "messages", or for tensors on a device type."""
        assert self.parent is not None
        if self.simulated and purpose not in self._groups:
            self._groups[purpose] = dist.new_group(self.ranks)
        if not _torch.group_exists(self.parent):
            raise ZeroError(
                "This needs the other ranks' shards, but the process group has been destroyed. Do it before "
                "destroy_process_group(), or call engine.detach() before that."
            )
        if purpose not in self._groups:
            backends = dict(pair.split(":") for pair in dist.get_backend_config(self.parent).split(","))
            backend = "gloo" if purpose in ("messages", "cpu") else backends.get(purpose, "nccl")
            with self.watched(), _polite_threads() if backend == "gloo" else contextlib.nullcontext():
                options: Any = {"timeout": self.timeout, "backend": backend, "group_desc": _PRIVATE + purpose}
                if self.whole.world < dist.get_world_size():
                    self._groups[purpose] = _torch.group_among(self.parent, self.ranks, **options)
                else:
                    made = [dist.new_group(team, **options) for team in self._teams]
                    self._groups[purpose] = made[self._teams.index(self.ranks)]
        return self._groups[purpose]

    def owns(self, group: dist.ProcessGroup) -> bool:
        parts = (self, self.shards, self.replicas) if self.replicas else (self,)
        return any(group is own for part in parts for own in part._groups.values())

    def _for(self, tensor: Tensor) -> tuple[dist.ProcessGroup, bool]:
        """The tensor's group, and whether that is gloo."""
        group = self._group(tensor.device.type)
        return group, dist.get_backend(group) == "gloo"

    def exchange(self, message: Any, gives_up: Callable[[], bool] | None = None) -> list[Any]:
        """Every rank's message, by rank.

        While it waits it asks `gives_up` now and then, and returns an empty list if that says so. The other ranks still
        get this rank's message.
        """
        if self.world == 1 or self.simulated:
            return [message] * self.world
        self.catch_up()
        group = self._group("messages")
        with self.watched():
            exchange = Exchange(group, message)
            if (messages := exchange.finish(gives_up)) is None:
                self._given_up = exchange
        return messages or []

    def catch_up(self, gives_up: Callable[[], bool] | None = None) -> bool:
        """Finishes an exchange that was given up. False if it is given up again."""
        if self._given_up is not None:
            with self.watched():
                if self._given_up.finish(gives_up) is None:
                    return False
            self._given_up = None
        return True

    def send_to_all(self, message: Any, source: int) -> Any:
        """`source`'s message, which may be large."""
        box = [message]
        if self.world > 1 and not self.simulated:
            group = self._group("messages")
            with self.watched():
                dist.broadcast_object_list(box, group=group, group_src=source)
        return box[0]

    def broadcast_(self, tensor: Tensor, source: int = 0) -> None:
        if self.world > 1 and tensor.numel():
            dense = tensor.contiguous()
            self._launch(dist.broadcast, _bytes(dense), group=self._for(tensor)[0], group_src=source).wait()
            if dense is not tensor:
                tensor.copy_(dense)

    def all_gather_(self, *flats: Tensor) -> Pending:
        """Fills in the other ranks' shards of tensors on one device. The result is the first."""
        if self.world == 1:
            return Pending(lambda: flats[0])
        group, gloo = self._for(flats[0])
        shards = [_bytes(flat).chunk(self.world) for flat in flats]
        if gloo:  # its all-gather copies through a buffer and takes over twice as long
            parts = [part for each in shards for part in enumerate(each)]
            works = [self._launch(dist.broadcast, shard, group=group, group_src=rank) for rank, shard in parts]
        elif len(flats) == 1:
            works = [self._launch(_all_gather, _bytes(flats[0]), shards[0][self.rank], group=group)]
        else:
            with _torch.launched_together(group) as work:
                for flat, each in zip(flats, shards):
                    _all_gather(_bytes(flat), each[self.rank], group=group)
            works = [_Work(self, work)]
        return Pending(lambda: flats[0], works)

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dimension."""
        stacked = tensor.expand(self.world, *tensor.shape).contiguous()
        return stacked if self.simulated else self.all_gather_(stacked).wait()

    def gather_pieces(self, piece: Tensor, place: Place) -> Tensor:
        """A whole tensor from each rank's piece of it."""
        elements = piece.new_empty(place.numel)
        elements[place.mine] = piece
        for rank in place.holders:
            self.broadcast_(elements[place.piece(rank)], rank)
        return place.shaped(elements)

    def reduce(self, flat: Tensor, in_its_dtype: bool) -> Pending:
        """This rank's shard of the mean over ranks. The sum is in fp32 or wider unless `in_its_dtype`."""
        if self.replicas is not None:
            pending = self.shards.reduce(flat, in_its_dtype)
            pending.sequel = functools.partial(self.replicas._average, in_its_dtype=in_its_dtype)
            return pending
        if self.world == 1:
            return Pending(lambda: flat)
        group, gloo = self._for(flat)
        wide = torch.promote_types(flat.dtype, torch.float32)
        if not gloo and not flat.is_complex() and (in_its_dtype or wide == flat.dtype):
            mean = flat.new_empty(flat.numel() // self.world)
            return Pending(lambda: mean, [self._launch(_reduce_scatter, mean, flat, dist.ReduceOp.AVG, group)])
        if gloo and flat.is_cpu:
            return self._reduce_by_pairs(flat, group, wide)
        # The same bytes as a reduce-scatter, but the sum is ours to do.
        parts = torch.empty_like(flat)
        work = self._launch(dist.all_to_all_single, _bytes(parts), _bytes(flat), group=group)
        return Pending(lambda: parts.view(self.world, -1).sum(0, dtype=wide).div_(self.world), [work])

    def _reduce_by_pairs(self, flat: Tensor, group: dist.ProcessGroup, wide: torch.dtype) -> Pending:
        """Gloo's reduce-scatter sends as much as an all-reduce, and its all-to-all copies the shard that stays."""
        shards, works, parts = flat.chunk(self.world), [], []
        with self.watched():
            for step in range(1, self.world):
                source, target = (self.rank - step) % self.world, (self.rank + step) % self.world
                parts.append(torch.empty_like(shards[0]))
                works.append(dist.irecv(_bytes(parts[-1]), group=group, group_src=source))
                works.append(dist.isend(_bytes(shards[target]), group=group, group_dst=target))

        def mean() -> Tensor:
            total = parts[0].to(wide)
            for part in (*parts[1:], shards[self.rank]):
                total.add_(part)
            return total.div_(self.world)

        return Pending(mean, [_Work(self, work) for work in works])

    def _average(self, shard: Tensor, in_its_dtype: bool) -> Pending:
        total = shard if in_its_dtype else shard.to(torch.promote_types(shard.dtype, torch.float32))
        work = self._launch(dist.all_reduce, total.div_(self.world), group=self._for(total)[0])
        return Pending(lambda: total, [work])

    def all_to_all(self, outgoing: Sequence[Tensor], incoming: Sequence[int]) -> Sequence[Tensor]:
        """Sends each rank its 1-D tensor, and returns those received, which have `incoming` elements each."""
        if self.world == 1:
            return outgoing
        sent = torch.cat(list(outgoing))
        received = sent.new_empty(sum(incoming))
        sizes = list(incoming), [tensor.numel() for tensor in outgoing]
        self._launch(dist.all_to_all_single, received, sent, *sizes, self._for(sent)[0]).wait()
        return received.split(list(incoming))


def is_private(group: dist.ProcessGroup) -> bool:
    return group.group_desc.startswith(_PRIVATE)


@contextlib.contextmanager
def _polite_threads() -> Iterator[None]:
    """Threads started in here never preempt another when they wake.

    Gloo's socket thread spins while another thread holds a connection's lock. If it has preempted that very thread,
    it spins for a whole time slice, which makes a round several times slower when ranks share cores.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError, OSError):  # Linux only, and a sandbox may forbid it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _bytes(tensor: Tensor) -> Tensor:
    """Backends lack some dtypes, and none of these collectives looks at values."""
    return tensor.view(-1).view(torch.uint8)
