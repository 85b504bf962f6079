"""Rebuilds Lightning's `DeepSpeedStrategy` on top of our strategy.

The class stays the same object, so the registry, a script's subclasses and its `isinstance` tests all hold. It keeps
its constructor, which turns the arguments into a DeepSpeed config in `self.config`, and loses the rest.
"""

import copy
import functools
import importlib
import inspect
from typing import Any

from torch import Tensor, nn

import lightning_zero
from zero_core import ZeroConfig, adapter

_OURS = {
    "lightning.pytorch": lightning_zero.ZeroStrategy,
    "lightning.fabric": lightning_zero.ZeroFabricStrategy,
    "pytorch_lightning": lightning_zero.StandaloneZeroStrategy,
    "lightning_fabric": lightning_zero.StandaloneZeroFabricStrategy,
}
_KEPT = {"__init__", "_load_config", "_create_default_config", "zero_stage_3", "register_strategies"}
_LOSS_SCALING = ("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale")

Strategy: Any = object


class _FromDeepSpeedConfig(Strategy):
    _read: tuple[dict, ZeroConfig] | None = None

    @property
    def zero_config(self) -> ZeroConfig:
        """Scripts change `strategy.config` after they have built the Trainer."""
        tree = self._for_our_strategy({"fp16": {name: getattr(self, name) for name in _LOSS_SCALING}} | self.config)
        if self._read is None or self._read[0] != tree:
            config = adapter.make_config(tree)
            if self._timeout is not None:
                config = config.replace(timeout=self._timeout.total_seconds())
            self._read = copy.deepcopy(tree), config
        return self._read[1]


class _ForTrainer(_FromDeepSpeedConfig):
    """Where the config and the script both set the clipping or the optimizer, Lightning lets the config win."""

    def _for_our_strategy(self, tree: dict[str, Any]) -> dict[str, Any]:
        return tree

    def _apply_config(self, trainer: Any) -> None:
        if "gradient_clipping" in self.config and self.config["gradient_clipping"] != "auto":
            trainer.gradient_clip_val = None
        super()._apply_config(trainer)

    def setup_optimizers(self, trainer: Any) -> None:
        if self.zero_config.sections.optimizer is None:
            return super().setup_optimizers(trainer)
        self.lightning_module.configure_optimizers = lambda: None
        try:
            super().setup_optimizers(trainer)
        finally:
            del self.lightning_module.configure_optimizers


class _ForFabric(_FromDeepSpeedConfig):
    """Under Fabric DeepSpeed's engine accumulates and clips, inside `fabric.backward` and `optimizer.step`."""

    _accumulation, _clipping = 1, None

    def _for_our_strategy(self, tree: dict[str, Any]) -> dict[str, Any]:
        """The script's optimizer wins over the config's, and this class accumulates and clips."""
        taken = ("optimizer", "gradient_accumulation_steps", "train_batch_size", "gradient_clipping")
        return {key: value for key, value in tree.items() if key not in taken}

    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list, scheduler: Any = None) -> tuple:
        whole = ZeroConfig(**adapter.deepspeed_files.read(self.config, quiet=True))
        micro = whole.sections.micro_batch_size or 1  # Fabric fills this in.
        self._accumulation = adapter.accumulation(whole, self.world_size, None, micro, "Fabric") or 1
        self._clipping = whole.gradient_clipping
        return super().setup_module_and_optimizers(module, optimizers, scheduler)

    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        super().backward(tensor / self._accumulation, module, *args, **kwargs)

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        optimizer._micro_steps = (getattr(optimizer, "_micro_steps", 0) + 1) % self._accumulation
        if optimizer._micro_steps:
            return None
        if self._clipping:
            if (scaler := getattr(self.precision, "scaler", None)) is not None:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(list(self.precision.main_params(optimizer)), self._clipping)
        result = super().optimizer_step(optimizer, **kwargs)
        optimizer.zero_grad()
        return result


class _NoStrategy:
    """In place of `DeepSpeedStrategy`, where Lightning would go on to use DeepSpeed's engine."""


@functools.cache
def rebuild(strategy_class: Any, package: str) -> None:
    for name, member in list(vars(strategy_class).items()):
        if name not in _KEPT and (inspect.isfunction(member) or isinstance(member, property)):
            delattr(strategy_class, name)

    def module(name: str) -> Any:
        return importlib.import_module(f"{package}.{name}")

    # Python lets a class change its bases only if the first one keeps its layout.
    same_layout = type("DDPStrategy", (module("strategies").DDPStrategy,), {})
    if package.endswith("fabric"):
        strategy_class.__bases__ = (same_layout, _ForFabric, _OURS[package])
        module("fabric").DeepSpeedStrategy = _NoStrategy
        _keep_unfinished_sums(module("wrappers")._FabricOptimizer)
        _use_stock_precision(module("connector"), "_Connector", "_precision_instance", "_precision_input")
    else:
        strategy_class.__bases__ = (same_layout, _ForTrainer, _OURS[package])
        module("callbacks.model_summary").DeepSpeedSummary = module("utilities.model_summary").ModelSummary
        connector = module("trainer.connectors.accelerator_connector")
        _use_stock_precision(connector, "_AcceleratorConnector", "_precision_plugin_flag", "_precision_flag")


def _keep_unfinished_sums(wrapper_class: Any) -> None:
    """A loop calls `zero_grad()` after each `step()`, also after those that `_ForFabric` only counts."""

    def zero_grad(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        if not getattr(wrapper.optimizer, "_micro_steps", 0):
            super(wrapper_class, wrapper).zero_grad(*args, **kwargs)

    wrapper_class.zero_grad = zero_grad


def _use_stock_precision(module: Any, connector_name: str, plugin_attribute: str, choice_attribute: str) -> None:
    """`DeepSpeedPrecision` leaves backward and the step to DeepSpeed's engine, so Lightning must choose as for DDP."""
    connector_class, strategy_class = getattr(module, connector_name), module.DeepSpeedStrategy
    stock = connector_class._check_and_init_precision

    def choose(connector: Any) -> Any:
        if isinstance(connector.strategy, strategy_class):
            if isinstance(plugin := getattr(connector, plugin_attribute), module.DeepSpeedPrecision):
                vars(connector).update({plugin_attribute: None, choice_attribute: plugin.precision})
            if getattr(connector, choice_attribute) == "16-true" and connector._accelerator_flag != "cpu":
                setattr(connector, choice_attribute, "16-mixed")  # DeepSpeed scales the loss in both.
        return stock(connector)

    connector_class._check_and_init_precision = choose
    module.DeepSpeedStrategy = _NoStrategy
