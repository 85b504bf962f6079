"""The strategy for Lightning's Trainer."""

import contextlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import torch
from torch.optim import Optimizer

import zero_core
from zero_core import adapter
from zero_core.adapter import deepspeed_files

from ._common import CommonMixin
from ._requeue import Requeue


class TrainerMixin(CommonMixin):
    """ZeRO for the Trainer. Takes any field of `ZeroConfig`; docs/lightning.md describes the other arguments."""

    engine: zero_core.Engine | None = None  # while the model is sharded
    _checkpoint: adapter.Checkpoint | None = None
    _saving: Future | None = None
    _requeue: Requeue | None = None
    _asynchronous: bool
    _failed = _skipped = False
    model: Any
    lr_scheduler_configs: list
    _optimizers: list

    # Setting up and tearing down

    def setup_environment(self) -> None:
        self.engine, self._checkpoint, self._failed = None, None, False
        super().setup_environment()
        if self.device_mesh is not None:
            self.lightning_module._device_mesh = self.device_mesh

    def _shard_once(self) -> None:
        if self.engine is None:
            trainer = self.lightning_module.trainer
            if trainer.state.fn == "fit" and self._layer_sync:
                self.model = self._layer_sync.apply(self.model)
            self.precision_plugin.convert_module(self.model)
            self.engine = self._shard(self.model, self.precision_plugin)

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        self._shard_once()
        if trainer.state.fn == "fit":
            self._apply_config(trainer)
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:  # only now: Lightning has checked the schedulers
                self.engine.add_optimizer(optimizer)  # type: ignore[union-attr]
        self.setup_precision_plugin()

    def _apply_config(self, trainer: Any) -> None:
        config, script = self.zero_config, "the Trainer"
        steps = trainer.accumulate_grad_batches if trainer.accumulate_grad_batches != 1 else None
        steps = adapter.accumulation(config, self._batches_at_once, steps, None, script) or 1
        clip = adapter.agreed(
            "Gradient clipping", config.gradient_clipping, config.source, trainer.gradient_clip_val, script
        )
        if not self.lightning_module.automatic_optimization and (clip or steps > 1):
            raise ValueError(
                f"{config.source or 'The ZeRO config'} sets clipping or accumulation, which a module with manual "
                "optimization does itself. Remove the setting."
            )
        trainer.accumulate_grad_batches, trainer.gradient_clip_val = steps, clip

    def setup_optimizers(self, trainer: Any) -> None:
        config, sections = self.zero_config, self.zero_config.sections
        if sections.optimizer is None:
            super().setup_optimizers(trainer)
        elif self._import("utilities.model_helpers").is_overridden("configure_optimizers", self.lightning_module) and (
            self.lightning_module.configure_optimizers() is not None
        ):
            raise ValueError(
                f"Both {config.source} and configure_optimizers() define the optimizer. "
                "Remove the section, or have the method return None."
            )
        else:
            params = [param for param in self.lightning_module.parameters() if param.requires_grad]
            self.optimizers, self.lr_scheduler_configs = (
                [
                    deepspeed_files.build_optimizer(
                        sections.optimizer, params, {}, config.source, [self.lightning_module]
                    )
                ],
                [],
            )
        if sections.scheduler is not None:
            if self.lr_scheduler_configs or len(self.optimizers) != 1:
                raise ValueError(
                    f"{config.source} defines a scheduler, so configure_optimizers() must return one optimizer and "
                    "no scheduler. Remove one of the two."
                )
            optimizer = self.optimizers[0]
            script = {"total_num_steps": trainer.estimated_stepping_batches, "warmup_max_lr": optimizer.defaults["lr"]}
            scheduler = deepspeed_files.build_scheduler(sections.scheduler, optimizer, script, config.source)
            self.lr_scheduler_configs = [self._import("utilities.types").LRSchedulerConfig(scheduler, interval="step")]

    def tensor_init_context(self, empty_init: bool | None = None) -> contextlib.AbstractContextManager:
        return (
            self._stage_3_init(empty_init) if self.zero_config.stage == 3 else super().tensor_init_context(empty_init)
        )

    def on_exception(self, exception: BaseException) -> None:
        self._failed = True
        if isinstance(exception, zero_core.ZeroError) and "at different points" in str(exception):
            trainer = self.lightning_module.trainer
            if trainer.state.fn == "fit":
                exception.add_note(
                    "Under Lightning, the usual cause is that the ranks have different numbers of training batches "
                    f"(this rank has {trainer.num_training_batches} an epoch). Even them out, or set "
                    "limit_train_batches to the smallest."
                )

    def teardown(self) -> None:
        """Leaves a plain model on the CPU, as DDP does. After an error, or if it would not fit, it stays sharded."""
        module = self.lightning_module
        if not self._failed:
            adapter.wait_for_saves()
            if self.engine is None or adapter.detach_if_room(self.engine, torch.device("cpu")):
                self.engine = None
        optimizers, self._optimizers = self._optimizers, []  # their state stays where it is, in shards
        if self.engine is not None:
            self._lightning_module = None  # likewise
        try:
            super().teardown()
        finally:
            self._optimizers, self._lightning_module = optimizers, module
            self._checkpoint = self._snapshot = self._saving = self._requeue = None

    # Training

    def on_train_start(self) -> None:
        super().on_train_start()
        self._requeue = Requeue.take_over(self.cluster_environment)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        is_between_steps = batch_idx % self.lightning_module.trainer.accumulate_grad_batches == 0
        if self._requeue is not None and is_between_steps and self._requeue.is_due(self.lightning_module):
            # The job is killed as soon as this save returns, so it cannot go on in the background.
            asynchronous, self._asynchronous = self._asynchronous, False
            self._requeue.save_and_requeue()
            self._asynchronous = asynchronous

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().training_step(*args, **kwargs)
        self._skipped = output is None and self.world_size > 1 and self.lightning_module.automatic_optimization
        return adapter.empty_loss(self.engine) if self._skipped else output  # type: ignore[arg-type]

    def optimizer_step(self, optimizer: Optimizer, closure: Callable, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            """None, which keeps the gradient scaler out of it, if no rank had a loss."""
            loss = closure()
            grads = (param.grad for group in optimizer.param_groups for param in group["params"])
            return None if self._skipped and all(grad is None for grad in grads) else loss

        return super().optimizer_step(optimizer, run, *args, **kwargs)

    def block_backward_sync(self) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext() if self.engine is None else self.engine.no_sync()

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._sharded_checkpoints:
            return self._snapshot_for().model(self.lightning_module, "state_dict", self._adapter_only)
        return super().lightning_module_state_dict() if self.engine is None else self.engine.full_state_dict()

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        if self._snapshot is None:
            return super().optimizer_state(optimizer)
        return self._snapshot.optimizer(getattr(optimizer, "_optimizer", optimizer), [self.lightning_module])

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self._sharded_checkpoints:
            self._saving = self._save(checkpoint, filepath, storage_options)
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        """Not before the checkpoint that replaces it is whole."""
        remove = super().remove_checkpoint
        if self._saving is None:
            remove(filepath)
        else:
            self._saving.add_done_callback(lambda saving: saving.exception() or remove(filepath))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        is_fitting = self.lightning_module.trainer.state.fn == "fit"
        self._checkpoint = self._open(checkpoint_path, weights_only, weights_alone=not is_fitting)
        if self._checkpoint is None:
            return super().load_checkpoint(checkpoint_path, weights_only=weights_only)
        self._checkpoint.as_lightnings()
        if "state_dict" not in self._checkpoint.state:
            raise self._checkpoint.mismatch("was not saved by a Trainer. Load it the way it was saved.")
        return self._checkpoint.state

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._shard_once()  # first, so that the masters get every bit
        if self._checkpoint is None:
            super().load_model_state_dict(checkpoint, strict)
        else:
            self._checkpoint.check_model(self.lightning_module, checkpoint["state_dict"], "state_dict", strict)
            self._checkpoint.load_model(self.lightning_module, checkpoint["state_dict"], "state_dict")

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"]):
            if self._checkpoint is None:
                optimizer.load_state_dict(state)
            else:
                self._checkpoint.check_optimizer(optimizer, state, [self.lightning_module])
                self._checkpoint.load_optimizer(optimizer, state, [self.lightning_module])
        if self._checkpoint is not None and self._checkpoint.own is not None:
            adapter.set_random_state(self._checkpoint.own, self.root_device)
        self._checkpoint = None
