"""What one step is to update."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .._grads.local_shard import GradShard
from .._params.bucket import Bucket
from .._params.param import ZeroParam
from .._storage.layout import split_by_size

_GPU_LAUNCH_BYTES = 2**28
_CPU_LAUNCH_BYTES = 2**20


class Item(NamedTuple):
    zparam: ZeroParam
    group: dict[str, Any]  # its parameter group
    grad: GradShard | None


Work = dict[Bucket, list[Item]]


def launches(buckets: Iterable[Bucket]) -> Iterator[list[Bucket]]:
    """Groups of buckets that are updated, and then gathered, with one launch.

    A GPU's update is far quicker than any link, so large groups lose little overlap. On the CPU only buckets
    that take less time than their launch are grouped.
    """
    for device, run in itertools.groupby(buckets, lambda bucket: bucket.kind.device):
        limit = _CPU_LAUNCH_BYTES if device.type == "cpu" else _GPU_LAUNCH_BYTES
        yield from split_by_size(((bucket, bucket.nbytes) for bucket in run), limit)
