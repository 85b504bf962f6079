"""Watches a model being built or loaded, and hands each parameter to the `InitKeeper` as it is put into a module."""

import contextlib
import copy
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from .._base import torch_modules
from .._base.imports import after_import
from .._comm import launch
from .._comm.presence import all_ranks_inside
from .._params import init_shards
from .._params.param import PARAMS
from .._storage import machine
from .._storage.offload_store import OffloadStore
from ..config import ZeroConfig
from . import meta_init, room, save_pretrained
from .services import Services, services_for

# transformers would otherwise have threads read and cast every tensor, far ahead of putting them into the model.
_ONE_TENSOR_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"

PATIENCE = 5.0  # seconds that a framework's own load waits for the other ranks to begin theirs

_local = threading.local()


class _Watcher:
    def __init__(self, services: Services, store: OffloadStore, as_rank_0: bool, may_wait: bool) -> None:
        """Unless it `may_wait` for the other ranks, it leaves parameters whole for as long as there is room."""
        self.shards = services.init_keeper
        self.store = store
        self.as_rank_0 = as_rank_0
        self.may_wait = may_wait
        self.modules = WeakIdKeyDictionary()
        self._left_whole = WeakIdKeyDictionary()
        self._bytes_left_whole = 0

    def note(self, name: str, param: Any) -> None:
        if param is None or id(param) in PARAMS or nn.parameter.is_lazy(param) or param.is_meta:
            return
        if isinstance(param, DTensor):  # Tensor parallelism has split it already.
            return
        if not self.may_wait:
            self._bytes_left_whole += param.nbytes
            if machine.has_room(self._bytes_left_whole, param.device):
                self._left_whole[param] = None
                return
            self.may_wait = True
            for earlier in list(self._left_whole):
                self.shards.add(earlier, self.store, None)
        self.shards.add(param, self.store, name if self.as_rank_0 else None)


def _watcher() -> _Watcher | None:
    return getattr(_local, "watcher", None)


class _WatchedParameters(dict):
    """In place of a module's dict of parameters. Accelerate and diffusers write to that directly, past any hook."""

    def __setitem__(self, name: str, param: Any) -> None:
        super().__setitem__(name, param)
        if watcher := _watcher():
            watcher.note(name, param)

    def __deepcopy__(self, memo: dict) -> dict:
        """Stacks of layers are often made by copying one."""
        copies = {}
        for name, param in self.items():
            copies[name] = copy.deepcopy(param, memo)
            if watcher := _watcher():
                watcher.note(name, copies[name])
        return copies

    def __reduce__(self) -> tuple:
        return dict, (dict(self),)


def _watch(module: nn.Module, *_: Any) -> None:
    if (watcher := _watcher()) and torch_modules.keep_parameters_in(module, _WatchedParameters, instead_of=dict):
        watcher.modules[module] = None


def expect(config: ZeroConfig, holder: object) -> Services:
    """For as long as `holder` lives, one rank alone may enter `sharding`. Every rank calls it."""
    on_gpu = torch.cuda.is_available() and torch.device(config.device or "cuda").type == "cuda"
    if on_gpu:
        launch.choose_gpu()
    services = services_for(config, torch.device("cuda" if on_gpu else "cpu"))
    services.init_keeper.expected_by[holder] = None
    if not services.fence.is_on and services.comm.world > 1 and not services.comm.groups.simulated:
        services.comm.set_timeout(config.timeout)
        services.fence.switch_on()
        services.coordinator.meet("sharded_init()")
    return services


@contextlib.contextmanager
def sharding(config: ZeroConfig, as_rank_0: bool) -> Iterator[None]:
    """With `as_rank_0`, ranks that enter together all build rank 0's model. Otherwise no value changes."""
    if _watcher() is not None:
        yield
        return
    with contextlib.ExitStack() as undo:
        services = expect(config, holder=undo)
        undo.callback(services.init_keeper.expected_by.pop, undo)
        store = room.store_for(config) if config.offload_params else OffloadStore()
        if services.comm.groups.simulated or (services.comm.shards.world == 1 and store.folder is None):
            yield
            return
        save_pretrained.install()
        _skip_warm_ups()
        _keep_mapped_models_whole()
        # A script that has not asked for this may have its ranks load in turn, under a lock.
        may_wait = as_rank_0 or undo.enter_context(all_ranks_inside(services.comm, "loading", PATIENCE))
        together = may_wait and services.init_keeper.all_ranks_come()
        if as_rank_0 and together:
            gpu = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None
            undo.enter_context(meta_init.rank_0_generator(gpu, services.comm))
        undo.enter_context(_watching(watcher := _Watcher(services, store, as_rank_0 and together, may_wait)))
        yield
        if watcher.may_wait:
            services.init_keeper.put_away(retries=float("inf"))


@functools.cache
def _skip_warm_ups() -> None:
    """Before they load onto a GPU, these libraries allocate the whole model's size there, to save time later."""

    def change(name: str, module: Any) -> None:
        if (warm_up := getattr(module, name, None)) is not None:
            setattr(module, name, lambda *args, **kwargs: None if _watcher() else warm_up(*args, **kwargs))

    after_import("transformers.modeling_utils", functools.partial(change, "caching_allocator_warmup"))
    after_import("diffusers.models.modeling_utils", functools.partial(change, "_caching_allocator_warmup"))


@functools.cache
def _keep_mapped_models_whole() -> None:
    """`datasets.map` may fork workers, which cannot gather. First it hashes its function, and any model in that."""

    def change(module: Any) -> None:
        if hasattr(module, "dumps"):  # Otherwise such a worker raises, and says what to do.
            module.dumps = init_shards.about_to_run()(module.dumps)

    after_import("datasets.fingerprint", change)


@contextlib.contextmanager
def _watching(watcher: _Watcher) -> Iterator[None]:
    is_ours = _ONE_TENSOR_AT_A_TIME not in os.environ
    os.environ.setdefault(_ONE_TENSOR_AT_A_TIME, "1")
    _local.watcher = watcher
    try:
        with nn.modules.module.register_module_parameter_registration_hook(_watch):
            yield
    finally:
        _local.watcher = None
        if is_ours:
            os.environ.pop(_ONE_TENSOR_AT_A_TIME, None)
        for module in list(watcher.modules):
            torch_modules.keep_parameters_in(module, dict, instead_of=_WatchedParameters)
