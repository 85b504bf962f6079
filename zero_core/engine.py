"""`shard`, the engine that it returns, and `sharded_init`."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ._base.errors import ZeroError, announce
from ._base.garbage import free_if_dropped
from ._model import admission, building, preparation, room, whole_weights
from ._model.memory import Memory
from ._model.services import services_for
from ._model.sharded_model import ShardedModel
from ._optim.kinds import refuse_split_tensors
from ._optim.sharded_optimizer import CONVERTED
from ._params.exact import whole_state_dict
from ._params.model_params import models_of
from .config import ZeroConfig


def shard(
    model: nn.Module,
    *optimizers: Optimizer,
    config: ZeroConfig | None = None,
    init: Callable[[nn.Module], Any] | None = None,
    **settings: Any,
) -> "Engine":
    """Shards `model` and its `optimizers` in place. Every rank calls it; all start from rank 0's values.

    `settings` are fields of `ZeroConfig` and override `config`. `init` gives values to a model on the meta device;
    by default its modules' own initialisers do.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"shard() takes the model first, then its optimizers; got {type(model).__name__}.")
    if not isinstance(config, ZeroConfig | None):
        raise TypeError(f"`config` must be a ZeroConfig, not {type(config).__name__}.")
    config = (config or ZeroConfig()).replace(**settings)

    # Whatever is refused is refused here, before anything changes.
    admission.check(model, config)
    device = preparation.target_device(model, config)
    services = services_for(config, device or next(model.parameters(), torch.empty(0)).device)
    admission.check_dtensors(model, config, services.comm)
    admission.check_ignored_by_ddp(model, {p for p in model.parameters() if p.requires_grad}, services.comm)
    services.comm.set_timeout(config.timeout)
    for optimizer in optimizers:
        refuse_split_tensors(optimizer, services.comm.world)
    preparation.require_one_mesh(model, services)
    free_if_dropped(zparam.param for earlier in services.models for zparam in earlier.zparams)
    store = room.require(model, config, services, optimizers)

    sharded = ShardedModel(model, config, services, device, store)
    # Optimizer state that was loaded under an earlier engine still waits for its optimizer.
    waiting = (earlier.on_new_optimizer for earlier in models_of(model.parameters()))
    sharded.params.on_new_optimizer = next(filter(None, waiting), None)
    trained = [param for optimizer in optimizers for group in optimizer.param_groups for param in group["params"]]
    sharded.attach(preparation.predecessors(sharded), init, trained)
    converted = [services.convert(optimizer, sharded.params) for optimizer in optimizers]
    # Gradients from before shard() are still local to each rank. Average them now: otherwise the first
    # clip_grad_norm_ would compute a different norm on every rank.
    services.gradients.settle([sharded.params])
    if services.comm.rank == 0:
        announce(preparation.summary(config, services.comm, converted))
    return Engine(sharded)


def sharded_init(config: ZeroConfig | None = None, **settings: Any) -> contextlib.AbstractContextManager[None]:
    """Models that are built or loaded in here are sharded as they appear, so that no rank holds them whole.

    Every rank enters it, and all get rank 0's values. Use the models as usual, and pass them to `shard` with any
    settings. Of the settings here, those count that say over which ranks and where the weights lie.
    """
    if not isinstance(config, ZeroConfig | None):
        raise TypeError(f"`config` must be a ZeroConfig, not {type(config).__name__}.")
    return building.sharding((config or ZeroConfig(stage=3)).replace(**settings), as_rank_0=True)


class Engine:
    """A handle on a sharded model. Training needs none of it: `loss.backward()` and `optimizer.step()` do the work."""

    def __init__(self, sharded: ShardedModel) -> None:
        self._sharded = sharded
        self._params = sharded.params
        self._services = sharded.services

    @property
    def model(self) -> nn.Module:
        return self._params.module

    @property
    def config(self) -> ZeroConfig:
        return self._params.config

    @property
    def attached(self) -> bool:
        """False after `detach()`, or once a later `shard()` has taken the model over."""
        return bool(self._params.id)

    def _require_attached(self) -> None:
        if not self.attached:
            raise ZeroError(
                "This engine was detached, or its model was sharded again. Use the engine of the last shard()."
            )

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Converts an optimizer in place. Every rank calls it."""
        self._require_attached()
        services, is_new = self._services, id(optimizer) not in CONVERTED
        room.require(self.model, self.config, services, [optimizer], self._params.store)
        converted = services.convert(optimizer, self._params)
        if is_new and services.comm.rank == 0:
            announce(converted.describe())

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """The same as `loss.backward()`."""
        loss.backward(*args, **kwargs)

    def step(self, *args: Any, **kwargs: Any) -> None:
        raise ZeroError("The engine does not step or count steps. Call optimizer.step() and optimizer.zero_grad().")

    def barrier(self) -> None:
        """Waits for all ranks while serving those that still need this one. Call it before a `recv` or the like."""
        coordinator = self._services.coordinator
        coordinator.meet("barrier()")

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Marks backwards that are not the step's last. Only with `hold_in_no_sync` do gradients stay local in it."""
        previous, self._params.no_sync = self._params.no_sync, True
        try:
            yield
        finally:
            self._params.no_sync = previous

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """Keeps all stage-3 weights gathered, which is faster for many reads or for generation. Writes last."""
        self._require_attached()
        with self._sharded.keeping_gathered():
            yield

    def full_state_dict(self, rank0_only: bool = False) -> dict[str, Any]:
        """The model's state as plain CPU copies, at master precision. With `rank0_only` other ranks get `{}`."""
        comm = self._services.comm
        return whole_state_dict(self.model, keep=not rank0_only or comm.rank == 0, as_stored=False)

    def iter_weights(
        self, dtype: torch.dtype | None = None, merge_adapters: bool = False
    ) -> Iterator[tuple[str, Tensor]]:
        """The names of `state_dict()`, each with a whole copy on its device. It gathers a bucket at a time.

        Floating-point tensors have `dtype`, or else the one that the model computes with. With `merge_adapters` the
        names and values are those after PEFT's `merge_and_unload()`. One rank alone may call it, also while asleep.
        """
        self._require_attached()
        if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
            raise TypeError(f"`dtype` must be None or a floating-point torch.dtype, not {dtype!r}.")
        return whole_weights.iter_weights(self.model, dtype, merge_adapters)

    def sleep(self) -> None:
        """Moves this rank's weights, gradients and optimizer state to CPU memory, and frees the GPU's."""
        self._require_attached()
        self._sharded.sleep()

    def wake(self) -> None:
        """Brings back what `sleep` has moved. The next use of the model would do so too."""
        self._params.wake()

    def save(
        self,
        folder: str | os.PathLike,
        *others: "Engine",
        extra: Any = None,
        adapter_only: bool = False,
        asynchronous: bool = False,
    ) -> Future[None]:
        """Saves the model and its optimizers, and those of `others`, atomically. One rank alone may call it.

        `extra` is the lowest caller's own data, which `load` returns.
        `adapter_only` leaves out weights that were never trainable.
        With `asynchronous` it returns once the state is in CPU memory; the future's `result()` waits for the rest.
        """
        models, optimizers = self._together_with(others)
        snapshot = self._services.snapshot()
        tree = {
            "models": [snapshot.model(model, f"models/{i}", adapter_only) for i, model in enumerate(models)],
            "optimizers": [snapshot.optimizer(optimizer, models) for optimizer in optimizers],
            "extra": extra,
        }
        return snapshot.save(folder, tree, asynchronous=asynchronous)

    def load(
        self, folder: str | os.PathLike, *others: "Engine", optimizers: bool = True, weights_only: bool = True
    ) -> Any:
        """Loads what `save` wrote, in any layout, and returns its `extra`. Every rank calls it.

        Everything is checked before anything changes. The state of an optimizer that has not been added yet waits
        for it; `optimizers=False` loads the weights alone. Of DeepSpeed's checkpoints it returns the client state.
        `weights_only` is as in `torch.load`: without it, the files can run code.
        """
        models, live = self._together_with(others)
        checkpoint = self._services.open_checkpoint(folder, trusted=not weights_only, weights_alone=not optimizers)
        tree = checkpoint.state
        if not (isinstance(tree, dict) and {"models", "optimizers"} <= tree.keys()):
            raise checkpoint.mismatch("was saved through Lightning. Load it there, or use `plain-zero export`.")
        if len(tree["models"]) != len(models):
            raise checkpoint.mismatch(f"holds {len(tree['models'])} models. Pass the same engines as to save().")
        for index, (model, state) in enumerate(zip(models, tree["models"])):
            checkpoint.check_model(model, state, f"models/{index}")
        matched = checkpoint.match_optimizers(live, tree["optimizers"], models) if optimizers else []
        for index, (model, state) in enumerate(zip(models, tree["models"])):
            checkpoint.load_model(model, state, f"models/{index}")
        checkpoint.load_optimizers(live, matched, models)
        return tree.get("extra")

    def _together_with(self, others: tuple["Engine", ...]) -> tuple[list[nn.Module], list[Optimizer]]:
        if not all(isinstance(other, Engine) for other in others):
            raise TypeError("After the folder come other engines. Data of your own goes in `extra=`.")
        engines = (self, *others)
        for engine in engines:
            engine._require_attached()
        if any(engine._services is not self._services for engine in engines):
            raise ZeroError("Models on different process groups cannot share a checkpoint. Save each on its own.")
        optimizers = (converted.optimizer for engine in engines for converted in engine._params.live_optimizers())
        return [engine.model for engine in engines], list(dict.fromkeys(optimizers))

    def memory(self) -> Memory:
        """This rank's bytes, by kind and device."""
        self._require_attached()
        return self._sharded.memory()

    def detach(self, device: torch.device | str | None = None, *, optimizer_state: bool = True) -> None:
        """Makes the model and its optimizers plain again, whole on every rank and on `device`. Every rank calls it.

        With `optimizer_state=False` that state stays sharded until it is read or the optimizer steps.
        """
        if self.attached:
            self._sharded.detach(None if device is None else torch.device(device), optimizer_state)
