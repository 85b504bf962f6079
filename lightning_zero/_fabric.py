"""The strategy for Fabric."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from zero_core import adapter

from ._common import CommonMixin


class _SyncControl:
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager:
        engine = adapter.engine_of(module)
        return engine.no_sync() if enabled and engine else contextlib.nullcontext()


class FabricMixin(CommonMixin):
    """ZeRO for Fabric. Takes any field of `ZeroConfig`; docs/lightning.md describes the other arguments."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_package" in vars(cls):  # This holds once for each of Lightning's two packages, and not for a user's class.
            _leave_moving_to_sharding(importlib.import_module(cls._package).Fabric)

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.zero_config.stage == 3:  # One rank alone may build a model in `init_module`.
            adapter.expect_sharded_init(self.zero_config, holder=self)

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        if self.zero_config.stage == 3:
            with self._stage_3_init(empty_init), self.precision.module_init_context():
                yield
        else:
            with super().module_init_context(empty_init):
                yield

    def setup_module(self, module: nn.Module) -> nn.Module:
        return self.setup_module_and_optimizers(module, [])[0]

    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list, scheduler: Any = None) -> tuple:
        config, sections = self.zero_config, self.zero_config.sections
        accumulates = (adapter.accumulation(config, self._batches_at_once, None, None, "the script") or 1) > 1
        if config.gradient_clipping or accumulates or sections.optimizer or sections.scheduler:
            raise ValueError(
                f"{config.source or 'The ZeRO config'} sets clipping, accumulation, an optimizer or a scheduler, but "
                "with Fabric those belong to your loop. Remove them, and use fabric.clip_gradients() and "
                "fabric.no_backward_sync()."
            )
        self._backward_sync_control = _SyncControl()
        self._shard(module, self.precision, *optimizers)
        return module, optimizers, scheduler

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        adapter.add_optimizer(optimizer)  # If its model is set up later, the first step converts it.
        return optimizer

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        engine = adapter.engine_of(module)
        return engine.full_state_dict() if engine else super().get_module_state_dict(module)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        if not self._sharded_checkpoints:
            return super().save_checkpoint(path, state, storage_options, filter)
        snapshot = self._snapshot_for()
        tree = {}
        for key, value in state.items():
            if isinstance(value, nn.Module):
                value = snapshot.model(value, key, self._adapter_only)
            elif isinstance(value, Optimizer):
                value = snapshot.optimizer(value, _modules_for(value, state))
            elif hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
                value = value.state_dict()
            if keep := (filter or {}).get(key):
                if isinstance(value, dict):
                    value = {name: item for name, item in value.items() if keep(name, item)}
                elif not keep(key, value):
                    continue
            tree[key] = value
        self._save(tree, path, storage_options)

    def load_checkpoint(self, path: Any, state: Any = None, strict: bool = True, weights_only: Any = None) -> dict:
        resumes = isinstance(state, dict) and any(isinstance(value, Optimizer) for value in state.values())
        checkpoint = self._open(path, weights_only, weights_alone=not resumes)
        if checkpoint is None:
            return super().load_checkpoint(path, state, strict, weights_only=weights_only)
        if isinstance(state, nn.Module | Optimizer):
            raise checkpoint.mismatch("is a sharded checkpoint. Use fabric.load(path, {name: object}), not load_raw().")
        if state is None:
            state = {}
        saved, paths = _keyed_like(state, checkpoint.state) if checkpoint.is_deepspeeds else (checkpoint.state, {})
        missing = [key for key in state if key not in saved]
        if missing and strict:
            raise checkpoint.mismatch(f"has no {missing[0]!r}, only {', '.join(saved)}. Pass strict=False to skip it.")
        wanted = {key: value for key, value in state.items() if key in saved}
        # Check everything before loading anything, so that a mismatch leaves all the objects as they were.
        for key, value in wanted.items():
            if isinstance(value, nn.Module):
                checkpoint.check_model(value, saved[key], paths.get(key, key), strict)
            elif isinstance(value, Optimizer):
                checkpoint.check_optimizer(value, saved[key], _modules_for(value, state))
        for key, value in wanted.items():
            if isinstance(value, nn.Module):
                checkpoint.load_model(value, saved.pop(key), paths.get(key, key))
            elif isinstance(value, Optimizer):
                checkpoint.load_optimizer(value, saved.pop(key), _modules_for(value, state))
            elif hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
                value.load_state_dict(saved.pop(key))
            else:
                state[key] = saved.pop(key)
        if checkpoint.is_deepspeeds:
            scaler, scale = getattr(self.precision, "scaler", None), checkpoint.state["deepspeed"]["loss_scaler"]
            if resumes and scaler is not None and scale:
                scaler.load_state_dict(scale)
        elif checkpoint.own is not None and any(isinstance(value, Optimizer) for value in wanted.values()):
            adapter.set_random_state(checkpoint.own, self.root_device)
        return saved


def _keyed_like(state: dict[str, Any], tree: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """DeepSpeed saved one model and its optimizer without their keys. Returns all entries, and that model's path."""
    saved = dict(tree["extra"])
    if tree["deepspeed"]["lr_scheduler"] is not None:  # The script's key was the same as DeepSpeed's own.
        saved.setdefault("lr_scheduler", tree["deepspeed"]["lr_scheduler"])

    def key_for(kind: type) -> str | None:
        return next((key for key, value in state.items() if isinstance(value, kind) and key not in saved), None)

    model, optimizer = key_for(nn.Module) or "module", key_for(Optimizer)
    saved[model] = tree["models"][0]
    if optimizer and tree["optimizers"]:
        saved[optimizer] = tree["optimizers"][0]
    return saved, {model: "models/0"}


def _leave_moving_to_sharding(fabric_class: Any) -> None:
    """Keeps `fabric.setup` from moving the whole model to a GPU that it may not fit on. Sharding moves it in buckets.

    The strategy's `module_to_device` cannot do this, because `fabric.to_device(module)` calls it too, and must move.
    """
    stock = fabric_class._move_model_to_device

    @functools.wraps(stock)
    def move(fabric: Any, model: nn.Module, optimizers: list[Optimizer]) -> nn.Module:
        if isinstance(fabric.strategy, FabricMixin):
            return model
        return stock(fabric, model, optimizers)

    fabric_class._move_model_to_device = move


def _modules_for(optimizer: Optimizer, state: dict[str, Any]) -> list[nn.Module]:
    """The modules that name its parameters, whatever else is in `state` and in whichever order."""
    params = {param for group in optimizer.param_groups for param in group["params"]}
    modules = (state[key] for key in sorted(state) if isinstance(state[key], nn.Module))
    return [module for module in modules if not params.isdisjoint(module.parameters())]
