"""Accelerate's own `DeepSpeedPlugin`, as a source of settings and as something for scripts to read.

Both only while `import deepspeed` gives plain-zero's. A library that finds a plugin goes on to call DeepSpeed.
"""

import copy
import os
import warnings
from collections.abc import Mapping
from typing import Any

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DeepSpeedPlugin, DistributedType
from torch.optim import Optimizer

from zero_core import ZeroConfig, adapter

from ._loading import at_stage_3
from ._plugin import ZeroPlugin, stand_in_for_deepspeed

deepspeed_is_ours = False  # `deepspeed_zero.install()` sets it.

_PATIENCE = 32  # A loop may accumulate by itself, and fp16's first steps overflow.
_SECTIONS = {
    "zero_optimization",
    "offload_optimizer",
    "offload_param",
    "fp16",
    "bf16",
    "optimizer",
    "scheduler",
    "params",
}


class _View(DeepSpeedPlugin):
    """Shows settings that came from elsewhere. Changing it changes nothing."""

    def _deepspeed_config_checks(self) -> None:
        """These are about the stock launcher's file."""


class FromDeepSpeedPlugins(ZeroPlugin):
    """Follows the selected plugin, and what the script changes in its `deepspeed_config` before a `prepare`."""

    def __init__(self, plugins: Any) -> None:
        super().__init__(config=ZeroConfig())
        self.plugins = plugins
        self._all = list(plugins.values()) if isinstance(plugins, dict) else [plugins]
        if not all(isinstance(plugin, DeepSpeedPlugin) for plugin in self._all):
            raise TypeError("deepspeed_plugin must be a DeepSpeedPlugin, or a dict of them.")
        if not any(plugin.selected for plugin in self._all):
            self._all[0]._set_selected(True)
        self._tree: dict[str, Any] | None = None
        self.clipped: set[int] = set()  # the parameters that a plugin clips, whatever the script asks for
        self._backwards, self._has_stepped = 0, False

    @property
    def selected(self) -> Any:
        return next(plugin for plugin in self._all if plugin.selected)

    def set_precision(self, precision: str | None) -> None:
        for plugin in self._all:
            plugin.set_mixed_precision(precision or "no")

    def settings_for_loading(self) -> ZeroConfig | None:
        """It is asked at each load, since a script may change the flag or select another plugin."""
        return at_stage_3(self._resolved()) if self.selected.zero3_init_flag else None

    def accumulation(self, script_steps: int) -> int:
        """As under DeepSpeed, the plugin's figure wins."""
        steps = self._resolved().gradient_accumulation_steps or script_steps
        if script_steps not in (1, steps):
            warnings.warn(
                f"plain-zero: gradient_accumulation_steps is {steps} in the DeepSpeedPlugin, which overrides the "
                f'Accelerator\'s {script_steps}. To use that, write "auto" in the DeepSpeed config.',
                stacklevel=2,
            )
        return steps

    def adopt(self, optimizer: Optimizer) -> None:
        """DeepSpeed zeroes the gradients at each update, so a script that was written for it may not."""

        def after_step(*_: Any) -> None:
            self._has_stepped = True
            optimizer.zero_grad()

        optimizer.register_step_post_hook(after_step)
        if self.config.gradient_clipping:
            self.clipped.update(id(param) for group in optimizer.param_groups for param in group["params"])

    def expect_a_step(self) -> None:
        """Under DeepSpeed `accelerator.backward` updates too, so a script may also leave out `optimizer.step()`."""
        self._backwards += 1
        if self._backwards == _PATIENCE and not self._has_stepped:
            warnings.warn(
                f"plain-zero: no weight has been updated in {_PATIENCE} calls of accelerator.backward(). Unlike "
                "under DeepSpeed, it does not update them: call optimizer.step() after it.",
                stacklevel=3,
            )

    def _resolved(self) -> ZeroConfig:
        """A plugin takes its defaults from the launcher by itself. The batch sizes never change a DataLoader."""
        unread = ("steps_per_print", "train_batch_size", "train_micro_batch_size_per_gpu")
        tree = {key: value for key, value in self.selected.deepspeed_config.items() if key not in unread}
        if tree != self._tree:
            fields = adapter.deepspeed_files.read(tree, "the DeepSpeedPlugin", quiet=self._tree is not None)
            self.config, self._tree = ZeroConfig(**fields), copy.deepcopy(tree)
        return self.config


def of_earlier_accelerator() -> Any:
    plugins = AcceleratorState._shared_state.get("deepspeed_plugins")
    return None if isinstance(plugins, _View) else plugins


def implied() -> Any:
    """The plugins of an Accelerator that is given none."""
    if not deepspeed_is_ours:
        return None
    launcher_asks = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
    return of_earlier_accelerator() or (DeepSpeedPlugin() if launcher_asks else None)


def restore_distributed_type() -> None:
    """Some scripts set it to DEEPSPEED by hand, to make Accelerate use DeepSpeed on one GPU."""
    if deepspeed_is_ours and PartialState._shared_state.get("distributed_type") == DistributedType.DEEPSPEED:
        state = PartialState()
        state.distributed_type = state._prepare_backend(state.device.type == "cpu", False, state.backend)[1]


def readable(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Without the sections that are not objects, such as `"fp16": "auto"`, over which Accelerate's reader stumbles."""
    return {
        key: readable(value) if isinstance(value, Mapping) else value
        for key, value in tree.items()
        if isinstance(value, Mapping) or key not in _SECTIONS
    }


def view(config: ZeroConfig, tree: Mapping[str, Any], steps: int, precision: str) -> Any:
    """`tree` is the DeepSpeed config that `config` was read from, if any."""
    stand_in, tree = stand_in_for_deepspeed(config, steps), readable(tree)
    for name in {"optimizer", "scheduler"} - stand_in.deepspeed_config.keys():
        tree.pop(name, None)  # Scripts take the key for a sign to use DummyOptim, even if its section is empty.
    tree = stand_in.deepspeed_config | tree
    tree["zero_optimization"]["stage"] = config.stage
    tree |= {"gradient_accumulation_steps": steps, "gradient_clipping": config.gradient_clipping or 0.0}
    for name in ("fp16", "bf16"):
        tree[name] = tree.get(name, {}) | {"enabled": precision == name}
    tree.setdefault("train_micro_batch_size_per_gpu", "auto")
    plugin = _View(hf_ds_config=tree, zero3_init_flag=False)
    plugin.gradient_clipping = config.gradient_clipping
    plugin._set_selected(True)
    return plugin


def fill_in_batch_sizes(plugin: Any, micro: int | None, steps: int, world: int) -> None:
    """Scripts read them, or copy the config for `deepspeed.initialize`."""
    tree = plugin.deepspeed_config
    if micro is not None and tree.get("train_micro_batch_size_per_gpu") == "auto":
        tree["train_micro_batch_size_per_gpu"] = micro
    if tree.get("gradient_accumulation_steps") == "auto":
        tree["gradient_accumulation_steps"] = steps
    if tree.get("train_batch_size") == "auto" and isinstance(tree.get("train_micro_batch_size_per_gpu"), int):
        tree["train_batch_size"] = tree["train_micro_batch_size_per_gpu"] * steps * world
