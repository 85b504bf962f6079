"""What all sharded models on one process group share."""

import atexit
import contextlib
import functools
import os
import sys
import weakref
from concurrent.futures import Future

import torch
import torch.distributed as dist

from . import _torch
from ._collectives import Wire
from ._coordinator import Coordinator
from ._errors import ZeroError
from ._gradients import Gradients
from ._offload import Offload
from ._pieces import Ledger
from ._window import Window

_EXIT_WAIT = 60.0  # seconds


class Runtime:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.wire = Wire(group)
        self.coordinator = Coordinator(self.wire)
        self.ledger = Ledger(self)
        self.window = Window(self)
        self.gradients = Gradients(self)
        self.offload = functools.cache(Offload)  # by device
        self.background_wire = Wire(group)  # for the thread that saves
        self.saving: Future[None] | None = None
        self.models: weakref.WeakSet = weakref.WeakSet()


_runtimes: dict[dist.ProcessGroup | None, Runtime] = {}


def runtime_for(group: dist.ProcessGroup | None, device: torch.device) -> Runtime:
    """Under torchrun this starts the default process group if nobody has."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    if group is None and dist.is_initialized():
        group = dist.group.WORLD
    if group not in _runtimes:
        _runtimes[group] = Runtime(group)
    return _runtimes[group]


def known_runtimes() -> list[Runtime]:
    """Those whose process group still exists."""
    for group in [group for group in _runtimes if group is not None and not _torch.group_exists(group)]:
        del _runtimes[group]
    return list(_runtimes.values())


@atexit.register
def _serve_until_all_exit() -> None:
    """A script may end with `if rank == 0: save(model)`, for which rank 0 needs the others' shards."""
    if hasattr(sys, "last_value"):  # this rank is dying of an exception
        return
    for runtime in known_runtimes():
        if runtime.models:
            with contextlib.suppress(ZeroError, RuntimeError, ValueError):
                # Short, because the others may be stuck in a collective that only this rank's exit will break.
                runtime.wire.set_timeout(min(_EXIT_WAIT, runtime.wire.timeout.total_seconds()))
                runtime.coordinator.meet("the end of the program")
