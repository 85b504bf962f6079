"""The private parts of torch.distributed that the core relies on."""

import contextlib
import functools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .torch_tensors import tree_leaves


def group_exists(group: Any) -> bool:
    return group in torch.distributed.distributed_c10d._world.pg_map


def group_includes(group: Any, ranks: list[int]) -> bool:
    members = torch.distributed.distributed_c10d._world.pg_group_ranks.get(group, ())
    return len(members) >= len(ranks) and all(map(members.__contains__, ranks))


_CPU = torch.device("cpu")


def cpu_backend(group: Any) -> Any:
    """It has the group's collectives, and they do not pass through the dispatcher."""
    return group._get_backend(_CPU)


_COLLECTIVES = """allreduce_ allreduce_coalesced_ broadcast_ reduce_ allgather_ _allgather_base_ allgather_coalesced_
allgather_into_tensor_coalesced_ reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ gather_ scatter_
alltoall_ alltoall_base_ barrier monitored_barrier_""".split()
OTHER_CALLS = ("send", "recv", "recv_any_source", "start_coalescing")


@functools.cache
def intercept_collectives(before: Callable[[Any, str, bool], None], before_shutdown: Callable[[Any], None]) -> Any:
    """From now on each collective, send and recv first calls `before` with its group, its name, and whether it blocks.

    `destroy_process_group` shuts the groups down one by one, and calls `before_shutdown` for each.
    """
    library, key = torch.library.Library("c10d", "IMPL"), torch._C.DispatchKey.BackendSelect
    below, group_class = torch._C._dispatch_keyset_full_after(key), torch.distributed.ProcessGroup

    def intercept(op: Any) -> None:
        names = [argument.name for argument in op._schema.arguments]
        name = op.overloadpacket.__name__.strip("_")
        group_at = names.index("process_group")
        async_at = names.index("async_op") if "async_op" in names else None

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            # The dispatcher leaves out last arguments that have their default, which for async_op is True.
            blocking = async_at is None or (async_at < len(args) and not args[async_at])
            before(group_class.unbox(args[group_at]), name, blocking)
            return op.redispatch(keys & below, *args, **kwargs)

        library.impl(op, kernel, "BackendSelect", with_keyset=True)

    for name in (*_COLLECTIVES, "send", "recv_", "recv_any_source_"):
        intercept(getattr(torch.ops.c10d, name).default)

    shut_down, start_coalescing = group_class.shutdown, group_class._start_coalescing

    def start_batch(group: Any, *args: Any) -> None:
        """NCCL holds back all that is launched during a batch, so whatever `before` has to do must come first."""
        before(group, "start_coalescing", False)
        start_coalescing(group, *args)

    def shutdown(group: Any) -> None:
        before_shutdown(group)
        shut_down(group)

    group_class.shutdown = shutdown  # type: ignore[method-assign, assignment]
    group_class._start_coalescing = start_batch  # type: ignore[method-assign, assignment]
    return library  # the cache keeps it, and so the kernels, alive


_groups_made: Counter[str] = Counter()


def group_among(parent: Any, ranks: list[int], **options: Any) -> Any:
    """`new_group`, called by its members alone. Torch would name it by how many groups each has, which may differ."""
    c10d = torch.distributed.distributed_c10d
    family = f"plain_zero_{parent.group_name}_{zlib.crc32(str(ranks).encode())}"
    _groups_made[family] += 1
    stock, name = c10d._process_group_name, f"{family}_{_groups_made[family]}"
    c10d._process_group_name = lambda *_, **__: name  # type: ignore[assignment]
    try:
        return c10d.new_group(ranks, use_local_synchronization=True, **options)
    finally:
        c10d._process_group_name = stock


@contextlib.contextmanager
def without_splitting() -> Iterator[None]:
    """If the default group has a `device_id`, torch splits each new group off it, in a collective of all ranks."""
    default: Any = torch.distributed.group.WORLD
    device, default.bound_device_id = default.bound_device_id, None
    try:
        yield
    finally:
        default.bound_device_id = device


def launched_together(group: Any) -> contextlib.AbstractContextManager:
    """Collectives of one kind in here become one launch. Its value then has their `wait`."""
    return torch.distributed._coalescing_manager(group, async_ops=True)


def wait_for(results: Any) -> None:
    """Waits for the work among a c10d operator's results."""
    for result in tree_leaves(results):
        if isinstance(result, torch.ScriptObject) and (work := torch.distributed.Work.unbox(result)) is not None:
            work.wait()
