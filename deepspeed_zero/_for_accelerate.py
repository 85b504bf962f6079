"""Leads Accelerate's DeepSpeed options to `accelerate_zero`.

The classes are changed in place, because a script may have imported them, or derived from them, before `install()`.
An object that asks for DeepSpeed becomes one of ours as it is built. Any other stays as it is.
"""

import contextlib
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

_VARIABLE = "ACCELERATE_USE_DEEPSPEED"


def launcher_asks() -> bool:
    """Whether the stock launcher was given `--use_deepspeed`, or a file with `distributed_type: DEEPSPEED`."""
    return os.environ.get(_VARIABLE, "").lower() == "true"


def state_has_plugins() -> bool:
    """Whether an earlier Accelerator was given plugins, which hold for the later ones too."""
    ours = sys.modules.get("accelerate_zero._deepspeed_plugins")
    return ours is not None and bool(ours.of_earlier_accelerator())


@contextlib.contextmanager
def hidden_from_stock_code() -> Iterator[None]:
    """Accelerate and transformers would take their paths for DeepSpeed's engine if they saw the launcher's variable."""
    value = os.environ.pop(_VARIABLE, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[_VARIABLE] = value


@functools.cache
def combined(own: type, added: type) -> type:
    """If both derive from a stock class, `added` comes between the script's `own` and that."""
    if issubclass(added, own):
        return added
    return type(own.__name__, (own, added), {"__module__": own.__module__, "__doc__": own.__doc__})


def steer_utils(utils: Any) -> None:
    """It exports these only if it found DeepSpeed when it was imported."""
    source = importlib.import_module("accelerate.utils.deepspeed")
    for name, value in vars(source).items():
        if getattr(value, "__module__", None) == source.__name__:
            vars(utils).setdefault(name, value)


def steer_state(module: Any) -> None:
    stock = module.PartialState.__init__

    @functools.wraps(stock)
    def init(state: Any, cpu: bool = False, **options: Any) -> None:
        # A bare PartialState() would leave CPU ranks unconnected.
        if launcher_asks() or os.environ.get("ACCELERATE_USE_CPU") == "true":
            cpu = cpu or not torch.accelerator.is_available()
        with hidden_from_stock_code():
            stock(state, cpu, **options)

    module.PartialState.__init__ = init

    # The stock methods demand that `distributed_type` be DEEPSPEED, which would turn all of Accelerate that way.
    state = module.AcceleratorState
    state.deepspeed_plugin = property(_selected_plugin)
    state.get_deepspeed_plugin = _get_plugin
    state.select_deepspeed_plugin = _select_plugin


def _selected_plugin(state: Any) -> Any:
    plugins = vars(state).get("deepspeed_plugins")
    return next(plugin for plugin in plugins.values() if plugin.selected) if isinstance(plugins, dict) else plugins


def _get_plugin(state: Any, name: str) -> Any:
    plugins = vars(state).get("deepspeed_plugins")
    if not isinstance(plugins, dict):
        raise ValueError(f"There is no DeepSpeed plugin {name!r}. Pass a dict to Accelerator(deepspeed_plugins=...).")
    return plugins[name]


def _select_plugin(state: Any, name: str) -> None:
    selected = _get_plugin(state, name)
    for plugin in state.deepspeed_plugins.values():
        plugin._set_selected(plugin is selected)


def allow_plugins(module: Any) -> None:
    module.deepspeed_is_ours = True


def steer_accelerator(module: Any) -> None:
    stock = module.Accelerator.__init__

    @functools.wraps(stock)
    def init(accelerator: Any, *args: Any, **kwargs: Any) -> None:
        if hasattr(accelerator, "zero_config"):  # It is ours, and has come up to its base class.
            with hidden_from_stock_code():
                return stock(accelerator, *args, **kwargs)
        given = inspect.signature(stock).bind(accelerator, *args, **kwargs).arguments
        if given.get("deepspeed_plugin") or given.get("deepspeed_plugins") or launcher_asks() or state_has_plugins():
            from accelerate_zero import Accelerator

            accelerator.__class__ = combined(accelerator.__class__, Accelerator)
            return Accelerator.__init__(accelerator, *args, **kwargs)
        stock(accelerator, *args, **kwargs)
        accelerator.state.deepspeed_plugins = None  # An earlier, sharding Accelerator has left its settings there.

    module.Accelerator.__init__ = init
