"""Takes parameters from `sharded_init` into a model, a bucket at a time."""

import torch
from torch import Tensor

from .._comm.communicator import Communicator
from .._comm.requests import Phase
from .._params import init_shards
from .._params.param import ZeroParam


class Arrivals:
    """For parameters that are about to be placed. All ranks make one, and call its methods alike."""

    def __init__(self, zparams: list[ZeroParam], comm: Communicator) -> None:
        """A rank that has read such a parameter alone may have it whole, so the ranks compare what they have."""
        self._comm = comm
        names = (init_shards.shard_name(zparam.param) for zparam in zparams)
        mine = {index: name for index, name in enumerate(names) if name}
        by_rank = comm.exchange(mine)
        self._keepers = {zparams[index]: name for theirs in by_rank for index, (name, _) in theirs.items()}
        self.alike = {zparams[i] for i in mine if all(theirs.get(i) == mine[i] for theirs in by_rank)}

    def gather(self, zparams: list[ZeroParam]) -> None:
        """Makes them whole and plain."""
        init_shards.gather([zparam.param for zparam in zparams], for_good=True)
        for name in sorted({self._keepers[zparam] for zparam in zparams if zparam in self._keepers}):
            init_shards.KEEPERS[name].coordinator.wait_at(Phase.BACKWARD_END, "shard()")

    def make_alike(self, zparams: list[ZeroParam], values: list[Tensor], device: torch.device) -> bool:
        """If some `values` are known to be the same on all ranks, it replaces the rest by rank 0's, and says so."""
        if self.alike.isdisjoint(zparams):
            return False
        for index, zparam in enumerate(zparams):
            if zparam not in self.alike:
                values[index] = values[index].to(device, copy=True)
                self._comm.broadcast_(values[index])
        return True
