"""ZeRO for Lightning. Importing it registers the strategies zero1, zero2, zero3, zero2_offload and zero3_offload."""

import importlib
import importlib.util
from typing import Any

from . import _api_check, _load_from_checkpoint
from ._fabric import FabricMixin
from ._trainer import TrainerMixin

__all__ = ["ZeroFabricStrategy", "ZeroStrategy"]

_PRESETS: dict[str, dict[str, Any]] = {
    "zero1": {"stage": 1},
    "zero2": {"stage": 2},
    "zero3": {"stage": 3},
    "zero2_offload": {"stage": 2, "offload_optimizer": True},
    "zero3_offload": {"stage": 3, "offload_optimizer": True, "offload_params": True},
}


def _define(name: str, mixin: type, package: str) -> Any:
    """Lightning ships its classes twice, under `lightning` and on their own, and each tree takes only its own."""
    if importlib.util.find_spec(package.partition(".")[0]) is None:
        return None
    try:
        _api_check.check(package)
    except ImportError:
        if "." in package or importlib.util.find_spec("lightning") is None:
            raise
        return None  # An old standalone tree may lie unused beside `lightning`.
    strategies = importlib.import_module(f"{package}.strategies")
    members = {"__module__": __name__, "__doc__": mixin.__doc__, "_package": package}
    strategy = type(name, (mixin, strategies.DDPStrategy), members)
    registry = strategies.StrategyRegistry if mixin is TrainerMixin else strategies.STRATEGY_REGISTRY
    for preset, settings in _PRESETS.items():
        registry.register(preset, strategy, f"plain-zero: {settings}", override=True, **settings)
    if mixin is TrainerMixin:
        _load_from_checkpoint.install(package)
    return strategy


StandaloneZeroStrategy = _define("StandaloneZeroStrategy", TrainerMixin, "pytorch_lightning")
StandaloneZeroFabricStrategy = _define("StandaloneZeroFabricStrategy", FabricMixin, "lightning_fabric")
ZeroStrategy = _define("ZeroStrategy", TrainerMixin, "lightning.pytorch") or StandaloneZeroStrategy
ZeroFabricStrategy = _define("ZeroFabricStrategy", FabricMixin, "lightning.fabric") or StandaloneZeroFabricStrategy
if ZeroFabricStrategy is None:
    raise ImportError("lightning_zero needs Lightning. Install plain-zero with its `lightning` extra.")
