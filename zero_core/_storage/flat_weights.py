"""The memory of one bucket's weights."""

import torch
from torch import Tensor

from . import deferred
from .layout import BucketLayout
from .offload_store import WEIGHTS, OffloadStore
from .streams import ComputeStream


class FlatWeights:
    """The weights take up to three forms:

        flat     the whole bucket in the compute dtype; the parameters are views of it
        shard    this rank's part of the bucket, which a gather sends
        master   the same part at full precision, if `shard` does not have that

    A *resident* bucket always has `flat`, and its shard is a view of that. A stage-3 bucket has `flat` only while it is
    gathered. If it is trainable and not offloaded, its shard is itself the master, and each gather rounds it.
    """

    def __init__(self, layout: BucketLayout, dtype: torch.dtype, device: torch.device, resident: bool) -> None:
        self.layout = layout
        self.dtype = dtype
        self.device = device
        self.resident = resident
        self.exposed = False  # whether the program can have written to `flat`
        self.stream = ComputeStream(device)  # on which `flat` was last gathered
        self._master: Tensor | None = None
        self._shard: Tensor | None = None
        self._flat: Tensor | torch.UntypedStorage | None = None

    def fill(self, exact: Tensor, trainable: bool, offloaded: bool, streamed: bool, store: OffloadStore) -> None:
        """Takes its first values, at master precision: the whole bucket's, or if it is not resident just its shard's.

        The master of an `offloaded` bucket is in the `store`. So is the shard of a `streamed` one.
        """
        own = exact[self.layout.own] if len(exact) == self.layout.numel else exact
        shard_is_master = trainable and not self.resident and not offloaded
        shard_dtype = exact.dtype if shard_is_master else self.dtype
        if offloaded and not (streamed and exact.dtype == shard_dtype):
            self.master = store.copy_of(own, own.dtype, self.device)
        elif exact.dtype != shard_dtype and trainable:
            self.master = own.clone()
        elif exact.dtype != shard_dtype:  # A frozen master is only there to be saved, so it need not be on the device.
            self.master = store.copy_of(own, own.dtype, torch.device("cpu"), WEIGHTS)
        if self.resident:
            self.flat = exact.to(self.dtype)
        elif streamed:
            self._shard = store.copy_of(own.to(shard_dtype), shard_dtype, self.device, WEIGHTS)
        else:
            self._shard = own.to(shard_dtype, copy=own is not exact)

    @property
    def flat(self) -> Tensor | None:
        if isinstance(self._flat, torch.UntypedStorage):
            return torch.empty(0, dtype=self.dtype, device=self._flat.device).set_(self._flat)
        return self._flat

    @flat.setter
    def flat(self, flat: Tensor | None) -> None:
        # Resident weights are kept as bare memory. Their parameters have storages of their own over it, so a tool
        # that adds up the storages of all live tensors would otherwise count them twice.
        self._flat = flat.untyped_storage() if flat is not None and self.resident else flat

    @property
    def is_gathered(self) -> bool:
        return self._flat is not None

    @property
    def gathered(self) -> Tensor:
        """`flat`, for callers that know that it is there."""
        flat = self.flat
        assert flat is not None
        return flat

    @property
    def shard(self) -> Tensor:
        return self.gathered[self.layout.own] if self._shard is None else self._shard

    @shard.setter
    def shard(self, shard: Tensor) -> None:
        """Only for a bucket that is not resident."""
        self._shard = shard

    @property
    def has_master(self) -> bool:
        return self._master is not None

    @property
    def master(self) -> Tensor | None:
        deferred.wait_for(self._master)
        return self._master

    @master.setter
    def master(self, master: Tensor | None) -> None:
        self._master = master

    @property
    def exact_shard(self) -> Tensor:
        """Whichever of `master` and `shard` has full precision."""
        return self.shard if self.master is None else self.master

    def new_flat(self, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(self.layout.numel, dtype=dtype or self.dtype, device=self.device)
