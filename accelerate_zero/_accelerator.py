"""Accelerate has no plugin mechanism, so this is a subclass of its Accelerator."""

import contextlib
import functools
import inspect
import math
import os
from collections.abc import Iterator
from typing import Any

import accelerate
import torch
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import InitProcessGroupKwargs
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

import zero_core
from zero_core import ZeroConfig, ZeroError, adapter
from zero_core.adapter import deepspeed_files

from . import _api_check, _compiled, _deepspeed_plugins, _deepspeed_state, _loading, _parallelism, _state
from ._deepspeed_plugins import FromDeepSpeedPlugins
from ._plugin import ZeroPlugin, launch, stand_in_for_deepspeed

Stock: Any = accelerate.Accelerator
_RIVALS = "deepspeed_plugin deepspeed_plugins fsdp_plugin megatron_lm_plugin".split()

# Accelerate exports these only when DeepSpeed is installed.
vars(accelerate.utils).update(DummyOptim=DummyOptim, DummyScheduler=DummyScheduler)
adapter.after_import("transformers.distributed.mixin", _parallelism.leave_data_parallelism_to_us)


def _inner(optimizer: Any) -> Any:
    return optimizer.optimizer if isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer) else optimizer


class _StateWithPlugin(accelerate.state.AcceleratorState):
    """Scripts that were written for DeepSpeed ask `state.deepspeed_plugin` whether to use DummyOptim."""

    deepspeed_plugin = property(lambda self: vars(self).get("zero_stand_in"))


class Accelerator(Stock):
    """Shards what it prepares. Without `zero_plugin`, the settings are those of the launcher's config file."""

    gradient_accumulation_steps: int
    scaler: torch.amp.GradScaler | None

    def __init__(self, *args: Any, zero_plugin: ZeroPlugin | None = None, **kwargs: Any) -> None:
        given = inspect.signature(Stock.__init__).bind(self, *args, **kwargs).arguments
        del given["self"]
        if zero_plugin is None and _deepspeed_plugins.deepspeed_is_ours:
            plugins = given.pop("deepspeed_plugin", None) or given.pop("deepspeed_plugins", None)
            if plugins := plugins or _deepspeed_plugins.implied():
                zero_plugin = FromDeepSpeedPlugins(plugins)
        for name in _RIVALS:
            if given.get(name) is not None:
                raise ValueError(f"plain-zero takes the place of {name}. Pass zero_plugin=ZeroPlugin(...) instead.")
        if not isinstance(zero_plugin, ZeroPlugin | None):
            raise TypeError(f"zero_plugin must be a ZeroPlugin, not {type(zero_plugin).__name__}.")
        self.zero_plugin = zero_plugin or ZeroPlugin()
        launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        wanted = str(given.get("mixed_precision") or "") or (None if launched == "no" else launched)
        if isinstance(zero_plugin, FromDeepSpeedPlugins):
            zero_plugin.set_precision(wanted)
        self.zero_config = config = self.zero_plugin._resolved()
        self._pending: list[Optimizer] = []  # of the running prepare()
        self._clipped: set[int] = set()  # by the script, since their optimizer's last step
        self._saving_to: Any = None  # the folder of a running save_model()

        in_file, script = config.sections.precision, "the script or the launcher's mixed_precision"
        given["mixed_precision"] = adapter.agreed("The precision", in_file, config.source, wanted, script)
        _deepspeed_plugins.restore_distributed_type()
        handlers = [each for each in given.get("kwargs_handlers") or () if isinstance(each, InitProcessGroupKwargs)]
        # Without one of the script's, a handler has NCCL's ten minutes, which would be too few for a large save.
        timeouts = [each.timeout for each in handlers if each.timeout != InitProcessGroupKwargs().timeout]
        parallelism = _parallelism.take(given, accelerate.state.AcceleratorState._shared_state)
        super().__init__(**given | ({"cpu": True} if launch().get("cpu") else {}))
        _api_check.check_accelerator(self)
        self._known_checkpoints = _state.numbers_taken(self)  # from before this run, or saved by this rank
        # The script's own GradScalerKwargs win over the file.
        if self.scaler is not None and self.scaler_handler is None and config.sections.scaler is not None:
            self.scaler = deepspeed_files.LossScaler(self.device.type, **config.sections.scaler)

        if self.num_processes != int(os.environ.get("WORLD_SIZE") or self.num_processes):
            raise ZeroError(
                f"The launcher started {os.environ['WORLD_SIZE']} processes, but Accelerate's state was made without "
                "connecting them. On a machine without GPUs, create this Accelerator before any PartialState()."
            )
        self._parallelism = parallelism
        self._timeout = timeouts[0] if timeouts else None
        self.zero_config = config = self._with_own_settings(config)
        if isinstance(zero_plugin, FromDeepSpeedPlugins):
            self.state.deepspeed_plugins = zero_plugin.plugins
            self._follow_deepspeed_plugin(trains=True)
            self.state.zero_plugin = zero_plugin  # As with DeepSpeed, this lasts for as long as the state does.
            adapter.shard_while_loading(zero_plugin, FromDeepSpeedPlugins.settings_for_loading)
            return
        _loading.follow_launcher(self, config)
        if given.get("gradient_accumulation_plugin") is None:  # a Trainer passes one, and accumulates by itself
            steps = self.gradient_accumulation_steps if self.gradient_accumulation_steps != 1 else None
            self.gradient_accumulation_steps = (
                adapter.accumulation(config, self._batches_at_once, steps, None, "the script") or 1
            )
            has_sections = config.sections.optimizer or config.sections.scheduler
            if (has_sections or launch().get("was_deepspeed")) and not _deepspeed_plugins.deepspeed_is_ours:
                self.state.__class__ = _StateWithPlugin
                self.state.zero_stand_in = stand_in_for_deepspeed(config, self.gradient_accumulation_steps)
        self._show_settings(launch().get("deepspeed") or {}, self.gradient_accumulation_steps)

    def _with_own_settings(self, config: ZeroConfig) -> ZeroConfig:
        """Adds Accelerate's mesh, and its timeout unless the ZeRO settings have one."""
        if self._timeout is not None and config.timeout == ZeroConfig.timeout:
            config = config.replace(timeout=self._timeout.total_seconds())
        return config if self._parallelism is None else _parallelism.apply(self._parallelism, self.state, config)

    @property
    def _batches_at_once(self) -> int:
        """The ranks of a tensor- or context-parallel group share one."""
        return self.num_processes if self.parallelism_config is None else self.parallelism_config.data_parallel_size

    def _show_settings(self, tree: dict[str, Any], steps: int, asked_for_deepspeed: bool = False) -> None:
        """As `AcceleratorState().deepspeed_plugin`. A launch that never spoke of DeepSpeed gets none."""
        config = self.zero_config
        asked = asked_for_deepspeed or config.sections.optimizer or config.sections.scheduler
        if _deepspeed_plugins.deepspeed_is_ours and (asked or launch().get("names_deepspeed", True)):
            plugin = _deepspeed_plugins.view(config, tree, steps, self.mixed_precision)
            self.state.deepspeed_plugins = _deepspeed_plugins.of_earlier_accelerator() or plugin

    def _follow_deepspeed_plugin(self, trains: bool) -> None:
        """The plugin of a model that only runs, such as a teacher, has no say in the accumulation."""
        if isinstance(source := self.zero_plugin, FromDeepSpeedPlugins):
            self.zero_config = self._with_own_settings(source._resolved())
            self.deepspeed_config = source.selected.deepspeed_config
            if trains:
                self.gradient_accumulation_steps = source.accumulation(self.gradient_accumulation_steps)

    # Preparing

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        self._follow_deepspeed_plugin(trains=any(isinstance(x, Optimizer | DummyOptim) for x in args))
        if _deepspeed_plugins.deepspeed_is_ours and (plugin := self.deepspeed_plugin) is not None:
            sizes = [x.batch_size for x in args if isinstance(x, DataLoader) and x.batch_size]
            micro = min(sizes) // (self.num_processes if self.split_batches else 1) if sizes else None
            _deepspeed_plugins.fill_in_batch_sizes(plugin, micro, self.gradient_accumulation_steps, self.num_processes)
        objects = [self._built_optimizer(x, args) if isinstance(x, DummyOptim) else x for x in args]
        self._refuse_twice_defined(args)
        self._pending = [_inner(x) for x in objects if isinstance(x, Optimizer)]
        try:
            prepared = super().prepare(*objects, device_placement=device_placement)
        finally:
            self._pending = []
        self._before_workers_start()
        results = list(prepared) if len(objects) > 1 else [prepared]
        results = [self._built_scheduler(x) if isinstance(x, DummyScheduler) else x for x in results]
        return tuple(results) if len(results) > 1 else results[0]

    def _prepare_tp(self, *args: Any) -> tuple:
        """The stock one readies the model for FSDP. Sharding takes DTensors and plain parameters as they are."""
        return args

    def _before_workers_start(self) -> None:
        """A collator may run a model that `from_pretrained` has loaded in shards, and that nobody will prepare."""
        has_workers = any(getattr(loader, "num_workers", 0) for loader in self._dataloaders)
        if has_workers and self._models and self._optimizers:
            adapter.gather_for_workers(self.zero_config)

    def _refuse_twice_defined(self, objects: tuple) -> None:
        sections, source = self.zero_config.sections, self.zero_config.source
        for kind, cls in (("optimizer", Optimizer), ("scheduler", torch.optim.lr_scheduler.LRScheduler)):
            own = [x for x in objects if isinstance(x, cls) and not getattr(_inner(x), "_from_config", False)]
            if own and getattr(sections, kind) is not None:
                raise ValueError(
                    f"Both {source} and the script define the {kind}. Remove the section, or pass "
                    f"accelerate.utils.Dummy{'Optim' if kind == 'optimizer' else 'Scheduler'} to prepare()."
                )

    def _built_optimizer(self, dummy: Any, prepared_with: tuple) -> Optimizer:
        section, source = self.zero_config.sections.optimizer, self.zero_config.source
        if section is None:
            raise ValueError(f"DummyOptim needs an optimizer section in a DeepSpeed config, and {source} has none.")
        script = {"lr": dummy.lr, "weight_decay": dummy.weight_decay} | dummy.kwargs
        models = [x for x in (*self._models, *prepared_with) if isinstance(x, nn.Module)]
        dummy.built = deepspeed_files.build_optimizer(section, dummy.params, script, source, models)
        dummy.built._from_config = True
        return dummy.built

    def _built_scheduler(self, dummy: Any) -> Any:
        section, source = self.zero_config.sections.scheduler, self.zero_config.source
        optimizer = _inner(getattr(dummy.optimizer, "built", dummy.optimizer))
        if section is not None:
            total = dummy.total_num_steps
            if total is not None and not self.split_batches:
                # The script counts the batches of the whole loader, and each rank gets only its share of them.
                total = math.ceil(total / self.num_processes)
            script = {"warmup_num_steps": dummy.warmup_num_steps, "total_num_steps": total}
            script |= {"warmup_max_lr": optimizer.defaults["lr"]} | dummy.kwargs
            scheduler = deepspeed_files.build_scheduler(section, optimizer, script, source)
        elif dummy.lr_scheduler_callable is not None:
            scheduler = dummy.lr_scheduler_callable(optimizer)
        else:
            raise ValueError(f"DummyScheduler needs a scheduler section in a DeepSpeed config, and {source} has none.")
        wrappers = [wrapper for wrapper in self._optimizers if wrapper.optimizer is optimizer]
        self._schedulers.append(AcceleratedScheduler(scheduler, wrappers, split_batches=True))  # one step an update
        return self._schedulers[-1]

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if isinstance(scheduler, deepspeed_files.schedules.Schedule):
            prepared.split_batches = True  # DeepSpeed's own take one step an update, and not one for each process.
        return prepared

    def _shard(self, model: nn.Module, device_placement: bool | None = None) -> None:
        """Does nothing to a model that is sharded with these settings already."""
        _parallelism.refuse_hidden_slices(model)
        config = adapter.for_engine(self.zero_config, self.mixed_precision if self.native_amp else None, self.device)
        if device_placement is False or not self.device_placement:
            config = config.replace(device=self.zero_config.device)
        if self.zero_config.broadcast_buffers is None and self.ddp_handler is not None:
            config = config.replace(broadcast_buffers=self.ddp_handler.broadcast_buffers is not False)
        engine = adapter.engine_of(model)
        if engine is None or engine.config != config:
            params = set(model.parameters())
            own = [o for o in self._pending if any(p in params for group in o.param_groups for p in group["params"])]
            zero_core.shard(model, *own, config=config)
            if vars(model).pop("_is_accelerate_prepared", None) or "_original_forward" in vars(model):
                model.forward = vars(model).pop("_original_forward", model.forward)  # type: ignore[method-assign]
            self._models = [other for other in self._models if other is not model]  # type: ignore[has-type]

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        self._follow_deepspeed_plugin(trains=False)
        self._shard(model, device_placement)
        for optimizer in self._optimizers:
            adapter.add_optimizer(_inner(optimizer))
        prepared = super().prepare_model(model, device_placement=False, evaluation_mode=True)  # all but the DDP wrapper
        if prepared is not model:
            _compiled.accept_plain_names(prepared)
        return prepared

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        adapter.add_optimizer(inner := _inner(optimizer))
        if (max_norm := self.zero_config.gradient_clipping) and inner is optimizer:
            inner.register_step_pre_hook(functools.partial(self._clip_as_configured, max_norm))
        if isinstance(self.zero_plugin, FromDeepSpeedPlugins) and inner is optimizer:
            self.zero_plugin.adopt(inner)
        return super().prepare_optimizer(optimizer, device_placement=False)

    def engine(self, model: nn.Module) -> zero_core.Engine:
        """The engine of a prepared model, for `memory()`, `gathered()` and the like."""
        if (engine := adapter.engine_of(model)) is None:
            raise ValueError("This model is not sharded. Pass it to prepare() first.")
        return engine

    # Training

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        super().backward(loss, **kwargs)
        if isinstance(self.zero_plugin, FromDeepSpeedPlugins) and self.sync_gradients:
            self.zero_plugin.expect_a_step()

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager:
        engine = adapter.engine_of(model)
        return engine.no_sync() if engine else super().no_sync(model)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if isinstance(self.zero_plugin, FromDeepSpeedPlugins):
            if not self.zero_plugin.clipped.isdisjoint(map(id, parameters)):
                max_norm = float("inf")  # As under DeepSpeed, the call then only measures.
        elif max_norm != float("inf") and (config := self.zero_config).gradient_clipping:
            self._clipped.update(map(id, parameters))
            adapter.agreed("Gradient clipping", config.gradient_clipping, config.source, max_norm, "the script")
        return super().clip_grad_norm_(parameters, max_norm, norm_type)

    def _clip_as_configured(self, max_norm: float, optimizer: Optimizer, args: tuple, kwargs: dict) -> Any:
        def clip(loss: Any = None) -> Any:
            params = [param for group in optimizer.param_groups for param in group["params"]]
            if not self._clipped.issuperset(map(id, params)):
                nn.utils.clip_grad_norm_(params, max_norm)
            self._clipped.difference_update(map(id, params))
            return loss

        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        return clip() if closure is None else ((args[0], lambda: clip(closure())), {})

    @contextlib.contextmanager
    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Iterator[None]:
        """A rank that runs out of batches goes on updating its shards for the others, and its schedulers catch up."""
        others = [each for each in joinables if not isinstance(each, Optimizer) and adapter.engine_of(each) is None]
        if others:
            raise ValueError(f"join_uneven_inputs() takes prepared models, and {type(others[0]).__name__} is not one.")
        samplers = [getattr(loader, "batch_sampler", None) for loader in self._dataloaders]
        before = {sampler: sampler.even_batches for sampler in samplers if hasattr(sampler, "even_batches")}  # type: ignore[union-attr]
        try:
            for sampler in before if even_batches is not None else ():
                sampler.even_batches = even_batches  # type: ignore[union-attr]
            yield
        finally:
            for sampler, value in before.items():
                sampler.even_batches = value  # type: ignore[union-attr]
        followers = [*self._schedulers, *([self.scaler] if self.scaler is not None else [])]
        rates = [[group["lr"] for group in optimizer.param_groups] for optimizer in self._optimizers]
        states, rates = adapter.join(self.zero_config, ([each.state_dict() for each in followers], rates))
        for follower, state in zip(followers, states):
            follower.load_state_dict(state)
        for optimizer, of_groups in zip(self._optimizers, rates):
            for group, rate in zip(optimizer.param_groups, of_groups):
                group["lr"] = rate

    def detach(self) -> None:
        """Makes the prepared models plain again, unless they only fit sharded. Every rank calls it."""
        adapter.wait_for_saves()
        for model in self._models:
            if (engine := adapter.engine_of(model)) and adapter.detach_if_room(engine, self.device):
                vars(model).pop("_is_accelerate_prepared", None)  # or a stock Accelerator would leave out DDP

    def end_training(self) -> None:
        self.detach()  # the process group goes next
        super().end_training()

    # Saving

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        if self._saving_to is not None and adapter.is_in_shards(model):
            on_each_node = self.project_configuration.save_on_each_node
            saves = self.is_local_main_process if on_each_node else self.is_main_process
            inner = engine.model if (engine := adapter.engine_of(model)) else getattr(model, "_orig_mod", model)
            return adapter.stored_state_dict(inner, saves, folder=self._saving_to) or None
        if (engine := adapter.engine_of(model)) is None:
            return super().get_state_dict(model, unwrap)
        return adapter.full_state_dict(engine)

    def save_model(self, model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        self._saving_to = save_directory
        try:
            super().save_model(model, save_directory, *args, **kwargs)
        finally:
            self._saving_to = None

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **_: Any) -> Any:
        return _state.save(self, output_dir)

    def load_state(self, input_dir: Any = None, load_kwargs: dict | None = None, **options: Any) -> None:
        folder = _state.folder_to_load(self, input_dir)
        trusted = (load_kwargs or {}).get("weights_only") is False
        if _state.is_deepspeeds(folder):
            _deepspeed_state.load(self, folder, trusted, options)
        elif any(folder.glob("random_states_*.pkl")) and not adapter.is_checkpoint(folder):  # from stock Accelerate
            return super().load_state(str(folder), load_kwargs, **options)
        else:
            _state.load(self, folder, trusted, options.get("strict", options.get("load_module_strict", True)))
        _state.number_after(self, folder)
