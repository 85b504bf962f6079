"""Leads `TrainingArguments(deepspeed=...)` to `accelerate_zero`, and keeps transformers off DeepSpeed's internals."""

import functools
import inspect
import types
import weakref
from typing import Any

from zero_core import ZeroConfig, adapter

from ._for_accelerate import combined, hidden_from_stock_code, launcher_asks, state_has_plugins
from ._zero import settings_for_building


def steer_config(module: Any) -> None:
    """`is_deepspeed_zero3_enabled()` stays false, so that transformers, PEFT and scripts treat weights as whole.

    To them they are. A `HfDeepSpeedConfig` itself still tells its stage, and `deepspeed_config()` gives its dict.
    While one for stage 3 is in force, `from_pretrained` loads in shards.
    """

    def set_hf_deepspeed_config(config: Any) -> None:
        reference = weakref.ref(config)

        def current() -> Any:
            alive = reference()
            return None if alive is None else types.SimpleNamespace(config=alive.config, is_zero3=lambda: False)

        module._hf_deepspeed_config_weak_ref = current

    module.set_hf_deepspeed_config = set_hf_deepspeed_config
    if earlier := module._hf_deepspeed_config_weak_ref and module._hf_deepspeed_config_weak_ref():
        set_hf_deepspeed_config(earlier)
    _shard_while_loading(module, earlier)
    if module.DeepSpeedConfig is object:
        _give_base_class(module)


def _shard_while_loading(module: Any, earlier: Any) -> None:
    def settings(config: Any) -> ZeroConfig | None:
        is_in_force = module.deepspeed_config() is config.config
        return settings_for_building(config.config) if is_in_force and config.is_zero3() else None

    stock = module.HfDeepSpeedConfig.__init__

    @functools.wraps(stock)
    def init(config: Any, *args: Any, **kwargs: Any) -> None:
        stock(config, *args, **kwargs)
        adapter.shard_while_loading(config, settings)

    module.HfDeepSpeedConfig.__init__ = init
    if hasattr(earlier, "config"):
        adapter.shard_while_loading(earlier, settings)


def _give_base_class(module: Any) -> None:
    """Where transformers was imported without DeepSpeed, its two config classes derive from `object` and cannot work.

    Python does not let those change their bases, so new classes take their names, and their objects move over.
    """
    from accelerate.utils.deepspeed import HfDeepSpeedConfig as Base

    stock = module.HfDeepSpeedConfig.__init__

    @functools.wraps(stock)
    def init(config: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(config, Base):
            config.__class__ = combined(config.__class__, Base)
        stock(config, *args, **kwargs)

    module.HfDeepSpeedConfig.__init__ = init
    for name in ("HfDeepSpeedConfig", "HfTrainerDeepSpeedConfig"):  # Pickle finds a class by its name.
        setattr(module, name, combined(getattr(module, name), Base))


def steer_arguments(module: Any) -> None:
    stock = module.TrainingArguments.__post_init__

    @functools.wraps(stock)
    def post_init(args: Any) -> None:
        if not args.deepspeed and not launcher_asks():
            return stock(args)
        from ._transformers_parts import add_plugin  # This imports accelerate_zero, which connects CPU ranks.

        config, args.deepspeed = args.deepspeed, None
        with hidden_from_stock_code():
            stock(args)
        args.deepspeed = config
        add_plugin(args)

    post_init.reads_deepspeed = True  # type: ignore[attr-defined]  # so accelerate_zero adds no wrapper of its own
    module.TrainingArguments.__post_init__ = post_init


def steer_trainer(module: Any) -> None:
    # `accelerate-zero launch` may have put its subclass there.
    trainer_class = next(cls for cls in reversed(module.Trainer.__mro__) if cls.__module__ == module.__name__)
    stock = trainer_class.__init__

    @functools.wraps(stock)
    def init(trainer: Any, *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(stock).bind(trainer, *args, **kwargs).arguments.get("args")
        asks = getattr(arguments, "deepspeed_plugin", None) is not None or launcher_asks() or state_has_plugins()
        if asks and not hasattr(trainer, "_zero"):
            from ._transformers_parts import sharded_trainer

            trainer.__class__ = combined(trainer.__class__, sharded_trainer(trainer_class))
        stock(trainer, *args, **kwargs)

    trainer_class.__init__ = init
