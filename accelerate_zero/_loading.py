"""Where DeepSpeed or FSDP would have `from_pretrained` load a model in shards, so does plain-zero."""

import functools
from typing import Any

from zero_core import ZeroConfig, adapter

from ._plugin import ZeroPlugin, launch, launched_fields


def at_stage_3(config: ZeroConfig) -> ZeroConfig | None:
    return config if config.stage == 3 else None


def follow_launcher(holder: Any, config: ZeroConfig) -> None:
    """For `zero3_init_flag` and `fsdp_cpu_ram_efficient_loading`. It lasts for as long as `holder` does."""
    if launch().get("loads_sharded") and config.stage == 3:
        adapter.shard_while_loading(holder, lambda _: config)


def follow_training_arguments(arguments: Any) -> None:
    """A script makes its TrainingArguments before it loads the model, and its Trainer only afterwards."""
    stock = arguments.__post_init__
    if hasattr(stock, "loads_sharded"):
        return

    @functools.wraps(stock)
    def post_init(self: Any) -> None:
        stock(self)
        if hasattr(self, "hf_deepspeed_config"):  # deepspeed_zero has made it, and follows it.
            return
        if isinstance(plugin := self.deepspeed_plugin, ZeroPlugin):
            adapter.shard_while_loading(plugin, lambda plugin: at_stage_3(plugin.config))
        else:
            follow_launcher(self, ZeroConfig(**launched_fields(0, quiet=True)))

    post_init.loads_sharded = True  # type: ignore[attr-defined]
    arguments.__post_init__ = post_init
