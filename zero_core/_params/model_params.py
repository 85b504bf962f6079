"""The parameters that one sharded model has now. Programs add, replace, unfreeze and cast them as they go."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._base import torch_modules
from .._base.modes import internal
from .._storage.offload_store import OffloadStore
from ..config import ZeroConfig
from .buffers import BufferBroadcast
from .late_masters import LateMasters
from .lost_updates import LostUpdates
from .module_tree import ModuleTree
from .param import PARAMS, ZeroParam
from .split import Split

_MODELS: weakref.WeakSet["ModelParams"] = weakref.WeakSet()


class ModelParams:
    """What the layers for gradients, optimizers and checkpoints know of a model."""

    def __init__(
        self,
        module: nn.Module,
        config: ZeroConfig,
        store: OffloadStore,
        bucket_bytes: float,
        on_gradient: Callable[[ZeroParam, tuple, float], bool],
        request_relayout: Callable[[], None],
        link: Callable[[Tensor], Split | None],
        join_slices: Callable[[ZeroParam], Tensor],
    ) -> None:
        self.module = module
        self.config = config
        self.store = store
        self.bucket_bytes = bucket_bytes
        self.on_gradient = on_gradient  # `GradAccumulator.on_gradient`; True if it has taken the gradient
        self._request_relayout = request_relayout  # `ShardedModel._ask_relayout`
        self._link = link  # gives a DTensor its local parameter
        self.join_slices = join_slices  # `Slices.request_weight`
        self.id = 0  # 0 before it is attached and after it is detached
        self.zparams: list[ZeroParam] = []
        self.optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # `ShardedOptimizer`s
        self.on_new_optimizer: Callable[[Optimizer], None] | None = None  # All ranks call it, once it is converted.
        self.gradient_factor: Callable[[], float] | None = None  # an adapter's, asked for each gradient that arrives
        self.on_wake: Callable[[], None] | None = None  # `Sleep.end`, while the model sleeps
        self.late_masters = LateMasters()
        self.lost_updates = LostUpdates()
        self.buffers: BufferBroadcast | None = None
        self.no_sync = False
        self.scanned = False  # by a forward, since the last backward or step
        self.tree = ModuleTree()
        _MODELS.add(self)

    @property
    def holds_gradients(self) -> bool:
        """Whether gradients are to stay whole on this rank for now."""
        if not self.no_sync:
            return False
        if self.config.hold_in_no_sync is not None:
            return self.config.hold_in_no_sync
        return self.config.stage == 1 and not self.config.offload_optimizer

    def wake(self) -> None:
        if self.on_wake is not None:
            self.on_wake()

    def live_optimizers(self) -> list[Any]:
        """The same on every rank: one that the user has dropped is gone, whenever Python would have noticed."""
        if self.optimizers:
            gc.collect()
        return list(self.optimizers)

    def refresh(self, search: bool = False, skip: Container[ZeroParam] = ()) -> None:
        """Gives new, unfrozen, resized or recast parameters a bucket. One rank alone may find that necessary."""
        self.scanned = False
        if self.id and self.scan(search, skip):
            self._request_relayout()

    def scan(self, search: bool = False, skip: Container[ZeroParam] = ()) -> bool:
        """Notices what the program did to the parameters, without communication. True if some need a new bucket."""
        self.wake()
        needs_relayout = False
        with internal():
            if search or (self.tree.has_changed and not torch_modules.in_functional_call()):
                self._search()
            for zparam in self.zparams:
                if zparam in skip:
                    continue
                if zparam.bucket is not None and not zparam.is_in_bucket():
                    if zparam.bucket.weights.is_gathered:
                        zparam.take_in_assignment()
                    else:
                        zparam.note_assignment()
                    needs_relayout |= zparam.no_longer_fits()
                if not zparam.id or (not zparam.trainable and zparam.wants_training()):
                    zparam.hook_autograd()
                    needs_relayout = True
        return needs_relayout or bool(self.late_masters.wanted)

    def members(self) -> dict[Tensor, tuple[str, bool]]:
        """The parameters of the module and of its optimizers, with their names, and whether they are loose."""
        found: dict[Tensor, tuple[str, bool]] = {p: (name, False) for name, p in self.module.named_parameters()}
        for number, optimizer in enumerate(self.optimizers):
            for index, param in enumerate(optimizer.params()):
                found.setdefault(param, (f"optimizer{number}.param{index}", True))
        return found

    def _search(self) -> None:
        found = self.members()
        self.late_masters.want(param for optimizer in self.optimizers for param in optimizer.params())
        self.tree.remember(self.module)
        self.zparams = [z for z in self.zparams if z.id or z.bucket or z.public in found]
        for param, (name, loose) in found.items():
            if (zparam := PARAMS.get(id(param))) is None:
                self.zparams.append(ZeroParam(param, name, self, loose, self._link(param)))  # type: ignore[arg-type]
            elif zparam.model is self and not loose:
                zparam.name = name
                zparam.loose = False
        # The ranks may have come upon new parameters at different times, and must list them in the same order.
        position = {param: index for index, param in enumerate(found)}
        self.zparams.sort(key=lambda z: (0, z.id) if z.id else (1, position.get(z.public, -1)))


def attached_models() -> list[ModelParams]:
    return [model for model in _MODELS if model.id]


def search_all_again() -> None:
    """For when a model has let go of parameters that others may share."""
    for model in _MODELS:
        model.tree.has_changed = True


def models_of(params: Any) -> list[ModelParams]:
    """The sharded models that any of these parameters belong to."""
    return list(dict.fromkeys(zparam.model for param in params if (zparam := PARAMS.get(id(param)))))


@contextlib.contextmanager
def locals_in_place(modules: Iterable[nn.Module]) -> Iterator[None]:
    """In here these modules hold the local parameter in place of each linked DTensor."""
    with contextlib.ExitStack() as undo:
        for own in map(torch_modules.parameter_table, modules):
            for name, param in own.items():
                if (zparam := PARAMS.get(id(param))) is not None and zparam.split is not None:
                    own[name] = zparam.param
                    undo.callback(own.__setitem__, name, param)
        yield
