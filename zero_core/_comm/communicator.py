"""The collectives, each in the form that is fastest on its backend. Every rank must call them in the same order."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._base import torch_distributed
from .._base.errors import ZeroError
from . import machines
from .diagnosis import Diagnosis
from .groups import PrivateGroups
from .mesh import REPLICAS, SHARDS, SLICES, Mesh
from .messages import Messenger
from .threads import Background, wait_unless

# torch 2.13 has renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class _Work(NamedTuple):
    comm: "Communicator"
    work: Any

    def wait(self) -> None:
        with self.comm.diagnosed():
            self.work.wait()


@dataclass
class Pending:
    """A launched collective. On CUDA `wait` makes the current stream wait, and the CPU goes on."""

    result: Callable[[], Tensor]
    works: list[_Work] = field(default_factory=list)
    follow_ups: list[Callable[[Tensor], "Pending"]] = field(default_factory=list)  # each takes the result so far

    def launch_follow_up(self) -> None:
        if self.follow_ups:
            following = self.follow_ups.pop(0)(self._result_so_far())
            self.result, self.works = following.result, following.works

    def wait(self) -> Tensor:
        while self.follow_ups:
            self.launch_follow_up()
        return self._result_so_far()

    def _result_so_far(self) -> Tensor:
        while self.works:
            self.works.pop().wait()
        result = self.result()
        self.result = lambda: result  # This frees the buffers that it came from.
        return result


class _Grid(NamedTuple):
    """See machines.py."""

    within: "Communicator"
    across: "Communicator"
    order: list[int]  # the ranks, column by column


class Communicator:
    """Links the ranks of a process group. With one rank nothing travels.

    On a mesh, `shards` links the ranks that hold one copy of a tensor between them, and `replicas` links those that
    hold the same shard. Otherwise `shards` is the communicator itself.

                 shards ->
        replicas   0  1  2
           |       3  4  5

    Under tensor parallelism, `slices` links this rank's tensor-parallel group. For a tensor that is not split, those
    are just more replicas. For one that is, `same_slice` takes the place of this communicator.
    """

    def __init__(self, groups: PrivateGroups, diagnosis: Diagnosis | None = None) -> None:
        self.groups = groups
        self.world = len(groups.ranks)
        self.rank = 0 if groups.parent is None else groups.ranks.index(dist.get_rank())
        self.diagnosis = diagnosis or Diagnosis(groups.parent, self.rank, self.world)
        self.shards = self
        self.replicas: Communicator | None = None
        self.slices: Communicator | None = None
        self.same_slice = self
        self._grid: _Grid | None = None
        self._started: Future | None = None  # an exchange that this rank has not waited for

    @staticmethod
    def over(group: dist.ProcessGroup | None, mesh: Mesh | None = None) -> "Communicator":
        ranks = [0] if group is None else dist.get_process_group_ranks(group)
        comm = Communicator(PrivateGroups(group, [ranks]))
        if mesh is None or set(mesh.roles) <= {SHARDS}:
            return comm

        def along(*roles: int) -> Communicator:
            return Communicator(PrivateGroups(group, mesh.teams(ranks, *roles)), comm.diagnosis)

        comm.shards, comm.replicas = along(SHARDS), along(REPLICAS, SLICES)
        if SLICES in mesh.roles:
            comm.slices, comm.same_slice = along(SLICES), comm.shards
        if SLICES in mesh.roles and REPLICAS in mesh.roles:
            comm.same_slice = along(REPLICAS, SHARDS)
            comm.same_slice.shards, comm.same_slice.replicas = comm.shards, along(REPLICAS)
        return comm

    @functools.cached_property
    def name(self) -> str:
        """Tells apart the communicators over one process group. It is the same on all ranks."""
        return str(zlib.crc32(repr((self.shards.groups.teams, self.same_slice.groups.teams)).encode()))

    def differ_within_a_slice(self, by_rank: Sequence[Hashable]) -> bool:
        """Whether any ranks that hold the same slices have different values."""
        value_of = dict(zip(self.groups.ranks, by_rank))
        return any(len({value_of[rank] for rank in team}) > 1 for team in self.same_slice.groups.teams)

    def find_machines(self) -> None:
        """All ranks call it."""
        shards, parent = self.shards, self.groups.parent
        names = self.exchange(machines.name_of_this_machine())
        teams = machines.teams(shards.groups.teams, dict(zip(self.groups.ranks, names)))
        if teams is None:
            shards._grid = None
        elif shards._grid is None or shards._grid.within.groups.teams != teams.within:
            within, across = (Communicator(PrivateGroups(parent, each), self.diagnosis) for each in teams)
            columns = [team for team in teams.across if team[0] in shards.groups.ranks]
            order = [shards.groups.ranks.index(rank) for column in columns for rank in column]
            shards._grid = _Grid(within, across, order)
            self.set_timeout(self.groups.timeout.total_seconds())

    def all_groups(self) -> list[PrivateGroups]:
        grid = self.shards._grid
        parts: tuple = (self, self.shards, self.replicas, self.slices, self.same_slice, self.same_slice.replicas)
        parts += (grid and grid.within, grid and grid.across)
        return [part.groups for part in dict.fromkeys(parts) if part]

    def set_timeout(self, seconds: float) -> None:
        for groups in self.all_groups():
            groups.set_timeout(seconds)

    @contextlib.contextmanager
    def diagnosed(self) -> Iterator[None]:
        """Goes around a wait for other ranks, which fails when it times out or one of them closes its connection."""
        try:
            yield
        except ZeroError:
            raise
        except RuntimeError as error:
            raise self.diagnosis.lost_peer(error, self.groups.timeout.total_seconds()) from error

    def _group_for(self, tensor: Tensor) -> dist.ProcessGroup:
        with self.diagnosed():
            return self.groups.get(tensor.device.type)

    def _launch(self, collective: Callable, *args: Any, **kwargs: Any) -> _Work:
        return _Work(self, collective(*args, **kwargs, async_op=True))

    # Python objects. They travel on the CPU, where waiting for them stalls no GPU.

    def exchange(self, message: Any) -> list[Any]:
        """Every rank's message, by rank."""
        if self.world == 1 or self.groups.simulated:
            return [message] * self.world
        if self._started is not None:  # Messages pair up by their order.
            wait_unless(self._started, None)
        with self.diagnosed():
            return self._messenger.exchange(message, self._messages_timeout())

    def start_exchange(self, message: Any) -> None:
        """It runs on another thread, since this rank must pass on the others' messages whatever it does meanwhile."""
        if self.groups.simulated:
            self._started = Future()
            self._started.set_result([message] * self.world)
            return
        with self.diagnosed():
            exchange = functools.partial(self._messenger.exchange, message, self._messages_timeout())
        self._started = self._background.submit(exchange)

    @property
    def has_started(self) -> bool:
        return self._started is not None

    def finish_exchange(self, gives_up: Callable[[], bool] | None = None) -> list[Any] | None:
        """While it waits it asks `gives_up` now and then. None if that said so; it can then be called again."""
        future = self._started
        assert future is not None
        if not wait_unless(future, gives_up):
            return None
        self._started = None
        with self.diagnosed():
            return future.result()

    @functools.cached_property
    def _messenger(self) -> Messenger:
        return Messenger(self.groups.get("messages"))

    @functools.cached_property
    def _background(self) -> Background:
        return Background()

    def _messages_timeout(self) -> timedelta:
        self.groups.require_alive()
        return self.groups.timeout

    def send(self, message: Any, target: int) -> None:
        with self.diagnosed():
            self._messenger.send(message, target, self._messages_timeout())

    def receive(self, source: int) -> Any:
        with self.diagnosed():
            return self._messenger.receive(source, self._messages_timeout())

    def broadcast_object(self, message: Any, source: int) -> Any:
        """`source`'s message, which may be large."""
        box = [message]
        if self.world > 1 and not self.groups.simulated:
            with self.diagnosed():
                dist.broadcast_object_list(box, group=self.groups.get("messages"), group_src=source)
        return box[0]

    @contextlib.contextmanager
    def raising_on_all(self, failure: str) -> Iterator[None]:
        """An error on any rank is raised on all, after `failure`. It must leave no rank waiting inside the block."""
        error, text = None, None
        try:
            yield
        except Exception as caught:
            error = caught
            text = str(caught) if isinstance(caught, ZeroError) else f"{type(caught).__name__}: {caught}"
        for rank, found in enumerate(self.exchange(text)):
            if found:
                where = f" (rank {rank})" if self.world > 1 else ""
                raise ZeroError(f"{failure}{where}: {found}") from error

    # Tensors

    def broadcast_(self, tensor: Tensor, source: int = 0) -> None:
        if self.world > 1 and tensor.numel():
            dense = tensor.contiguous()
            self._launch(dist.broadcast, _bytes(dense), group=self._group_for(tensor), group_src=source).wait()
            if dense is not tensor:
                tensor.copy_(dense)

    def all_gather_(self, *flats: Tensor) -> Pending:
        """Fills in the other ranks' shards of tensors that are on one device. The result is the first tensor."""
        if self.world == 1:
            return Pending(lambda: flats[0])
        group = self._group_for(flats[0])
        chunked = [_bytes(flat).chunk(self.world) for flat in flats]
        works = []
        if dist.get_backend(group) == "gloo":  # Its all-gather copies through a buffer, and takes twice as long.
            for shards in chunked:
                for rank, shard in enumerate(shards):
                    works.append(self._launch(dist.broadcast, shard, group=group, group_src=rank))
        elif len(flats) == 1:
            works.append(self._launch(_all_gather, _bytes(flats[0]), chunked[0][self.rank], group=group))
        else:
            with torch_distributed.launched_together(group) as work:
                for flat, shards in zip(flats, chunked):
                    _all_gather(_bytes(flat), shards[self.rank], group=group)
            works.append(_Work(self, work))
        return Pending(lambda: flats[0], works)

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dimension."""
        stacked = tensor.expand(self.world, *tensor.shape).contiguous()
        return stacked if self.groups.simulated else self.all_gather_(stacked).wait()

    def reduce_scatter(self, flat: Tensor, in_its_dtype: bool) -> Pending:
        """This rank's shard of the mean over ranks. The sum is in fp32 or wider, unless it is to be `in_its_dtype`."""
        if self.replicas is not None:
            pending = self.shards.reduce_scatter(flat, in_its_dtype)
            pending.follow_ups.append(functools.partial(self.replicas._average, in_its_dtype=in_its_dtype))
            return pending
        if self.world == 1:
            return Pending(lambda: flat)
        group = self._group_for(flat)
        is_gloo = dist.get_backend(group) == "gloo"
        sum_dtype = torch.promote_types(flat.dtype, torch.float32)
        if not is_gloo and not flat.is_complex() and (in_its_dtype or sum_dtype == flat.dtype):
            mean = flat.new_empty(flat.numel() // self.world)
            return Pending(lambda: mean, [self._launch(_reduce_scatter, mean, flat, dist.ReduceOp.AVG, group)])
        # Both of the forms below send straight to each shard's owner. Sums are wider, and must make up for that.
        if (grid := self._grid) is not None and grid.within.world * flat.itemsize > sum_dtype.itemsize:
            shards = flat.chunk(self.world)
            pending = grid.within.reduce_scatter(torch.cat([shards[rank] for rank in grid.order]), in_its_dtype)
            pending.follow_ups.append(functools.partial(grid.across.reduce_scatter, in_its_dtype=in_its_dtype))
            return pending
        if is_gloo and flat.is_cpu:
            return self._reduce_by_pairs(flat, group, sum_dtype)
        # NCCL would sum in 16 bits. An all-to-all sends the same bytes, and leaves the sum to us.
        parts = torch.empty_like(flat)
        work = self._launch(dist.all_to_all_single, _bytes(parts), _bytes(flat), group=group)
        return Pending(lambda: parts.view(self.world, -1).sum(0, dtype=sum_dtype).div_(self.world), [work])

    def _reduce_by_pairs(self, flat: Tensor, group: dist.ProcessGroup, sum_dtype: torch.dtype) -> Pending:
        """Gloo's reduce-scatter sends as much as an all-reduce, and its all-to-all copies the shard that stays."""
        shards = flat.chunk(self.world)
        works, received = [], []
        with self.diagnosed():
            for distance in range(1, self.world):
                source, target = (self.rank - distance) % self.world, (self.rank + distance) % self.world
                received.append(torch.empty_like(shards[0]))
                works.append(dist.irecv(_bytes(received[-1]), group=group, group_src=source))
                works.append(dist.isend(_bytes(shards[target]), group=group, group_dst=target))

        def mean() -> Tensor:
            total = received[0].to(sum_dtype)
            for part in (*received[1:], shards[self.rank]):
                total.add_(part)
            return total.div_(self.world)

        return Pending(mean, [_Work(self, work) for work in works])

    def _average(self, shard: Tensor, in_its_dtype: bool) -> Pending:
        total = shard if in_its_dtype else shard.to(torch.promote_types(shard.dtype, torch.float32))
        work = self._launch(dist.all_reduce, total.div_(self.world), group=self._group_for(total))
        return Pending(lambda: total, [work])

    def all_to_all(self, outgoing: Sequence[Tensor], incoming: Sequence[int]) -> Sequence[Tensor]:
        """Sends each rank its 1-D tensor, and returns those received, which have `incoming` elements each."""
        if self.world == 1:
            return outgoing
        sent = torch.cat(list(outgoing))
        received = sent.new_empty(sum(incoming))
        sizes = list(incoming), [tensor.numel() for tensor in outgoing]
        self._launch(dist.all_to_all_single, received, sent, *sizes, self._group_for(sent)).wait()
        return received.split(list(incoming))


def _bytes(tensor: Tensor) -> Tensor:
    """Backends lack some dtypes, and none of these collectives looks at values."""
    return tensor.view(-1).view(torch.uint8)
