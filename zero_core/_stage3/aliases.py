"""Released buckets whose gathered weights cannot be freed yet, because the program holds an alias into them."""

import weakref
from collections import deque
from collections.abc import Iterator

from .._params.bucket import Bucket
from .._params.param import ZeroParam


class AliasedBuckets:
    """A held `state_dict()` puts every bucket here. So each watches one alias, and is checked only when that dies."""

    def __init__(self) -> None:
        self._watched: weakref.WeakKeyDictionary[Bucket, weakref.ref] = weakref.WeakKeyDictionary()
        self._to_check: deque[weakref.ref[Bucket]] = deque()

    def __bool__(self) -> bool:
        return bool(self._watched)

    def __iter__(self) -> Iterator[Bucket]:
        return iter(list(self._watched))

    def add_if_aliased(self, bucket: Bucket[ZeroParam]) -> bool:
        for zparam in reversed(bucket.members):  # The last is the least likely to be dropped first.
            if (storage := zparam.live_storage()) is not None:
                to_check, reference = self._to_check, weakref.ref(bucket)
                self._watched[bucket] = weakref.ref(storage, lambda _: to_check.append(reference))  # noqa: B023
                return True
        return False

    def discard(self, bucket: Bucket) -> None:
        self._watched.pop(bucket, None)

    def newly_abandoned(self) -> list[Bucket]:
        """Those whose last alias has died since the previous call."""
        abandoned = []
        while self._to_check:
            bucket = self._to_check.popleft()()
            if bucket is not None and bucket in self._watched and not self.add_if_aliased(bucket):
                abandoned.append(bucket)
        return abandoned

    def all_abandoned(self) -> list[Bucket]:
        self._to_check.clear()
        return [bucket for bucket in self if not self.add_if_aliased(bucket)]
