"""Has `from_pretrained` shard by itself, for as long as a framework's settings ask for that."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from .._base.imports import after_import
from ..config import ZeroConfig
from . import building

_LOADERS = {
    "transformers.modeling_utils": ("PreTrainedModel", ("from_pretrained", "_from_config")),
    "diffusers.models.modeling_utils": ("ModelMixin", ("from_pretrained",)),
}

_SPLITTING = ("tp_plan", "tp_size", "distributed_config")

_askers = WeakIdKeyDictionary()


def shard_while_loading(holder: Any, settings: Callable[[Any], ZeroConfig | None]) -> None:
    """Every rank calls it. At each load `settings(holder)` decides, for the newest holder that is still alive."""
    _askers.pop(holder, None)
    _askers[holder] = settings
    if (config := settings(holder)) is not None:
        _change_loaders()
        if dist.is_initialized():
            building.expect(config, holder)


def _current_settings() -> ZeroConfig | None:
    for holder, settings in list(_askers.items())[-1:]:
        return settings(holder)
    return None


@functools.cache
def _change_loaders() -> None:
    for module, (class_name, methods) in _LOADERS.items():
        after_import(module, functools.partial(_change_loader, class_name, methods))


def _change_loader(class_name: str, methods: tuple[str, ...], module: Any) -> None:
    cls = getattr(module, class_name)
    for name in methods:
        setattr(cls, name, classmethod(_sharding(getattr(cls, name).__func__)))


def _sharding(load: Callable) -> Callable:
    @functools.wraps(load)
    def sharded_load(*args: Any, **kwargs: Any) -> Any:
        # Scripts load a model once more after `destroy_process_group()`, to merge or upload it.
        if (config := _current_settings()) is None or not (dist.is_initialized() or config.offload_path):
            return load(*args, **kwargs)
        if any(kwargs.get(name) is not None for name in _SPLITTING):  # Each rank then reads only its own slices.
            return load(*args, **kwargs)
        with building.sharding(config, as_rank_0=False):
            return load(*args, **kwargs)

    return sharded_load
