"""What turns a Trainer of transformers into a sharded one. It imports no transformers, so the launcher can wait."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from accelerate.utils import InitProcessGroupKwargs
from torch import nn

from zero_core import adapter
from zero_core.adapter import deepspeed_files

from . import _api_check, _deepspeed_plugins
from ._accelerator import Accelerator, _inner
from ._overrides import script_values, warn_of_overrides
from ._parallelism import has_dtensors
from ._peft import is_peft_model, names_to_gather
from ._plugin import ZeroPlugin, launch

_FOLDER = "zero"  # in each checkpoint-N
_GATHER = "gather_sharded_state_dict_for_save"
Base: Any = object


class _ArgumentsPlugin(ZeroPlugin):
    """What `TrainingArguments.deepspeed_plugin` holds."""

    @property
    def zero_stage(self) -> int:
        """Never 3. TRL takes that for DeepSpeed's engine, and works around it in ways that change the result."""
        return min(self.config.stage, 2)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of a module or an instance for the length of the block."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def _is_deepspeeds(checkpoint: Any) -> bool:
    """The stock Trainer would find no optimizer.pt there, and go on with a fresh optimizer without a word."""
    folder = Path(checkpoint)
    return adapter.is_deepspeeds(folder) and not ((folder / _FOLDER).is_dir() or (folder / "optimizer.pt").is_file())


def parsed(config: Any) -> Any:
    """`TrainingArguments(deepspeed=...)` takes a dict, a path, or JSON as text."""
    return json.loads(config) if isinstance(config, str) and config.lstrip().startswith("{") else config


def accept_deepspeed_files(arguments: Any) -> None:
    """Has `TrainingArguments(deepspeed=...)` read the file itself, where it would demand the DeepSpeed package."""
    stock = arguments.__post_init__
    if hasattr(stock, "reads_deepspeed"):
        return

    @functools.wraps(stock)
    def post_init(self: Any) -> None:
        config, self.deepspeed = self.deepspeed, None
        stock(self)
        if config:  # a stock Trainer stumbles over this plugin, where it would otherwise run without ZeRO
            self.deepspeed = config
            self.deepspeed_plugin = _ArgumentsPlugin(config=parsed(config))

    post_init.reads_deepspeed = True  # type: ignore[attr-defined]
    arguments.__post_init__ = post_init


class ShardedTrainer(Base):
    _zero: ZeroPlugin | None = None
    _whole_state: dict | None = None

    # The stock Trainer sets this if it finds a DeepSpeed plugin, and would then drive DeepSpeed's engine itself.
    is_deepspeed_enabled = property(lambda self: False, lambda self, value: None)
    # It sets this for a model that has a tp_plan, and would then average gradients itself, and refuse to checkpoint.
    is_distributed_loading_by_transformers = property(lambda self: False, lambda self, value: None)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if stock := [base for base in cls.__mro__[1:] if base.__module__ == "transformers.trainer"]:
            _api_check.check_trainer(stock[-1])

    def create_accelerator_and_postprocess(self) -> None:
        def make(deepspeed_plugin: Any = None, **options: Any) -> Accelerator:
            if self._zero is None and _deepspeed_plugins.deepspeed_is_ours:
                deepspeed_plugin = deepspeed_plugin or _deepspeed_plugins.implied()
                if not isinstance(deepspeed_plugin, ZeroPlugin | None):  # The script made a DeepSpeedPlugin itself.
                    selected = _deepspeed_plugins.FromDeepSpeedPlugins(deepspeed_plugin).selected
                    deepspeed_plugin = ZeroPlugin(config=selected.deepspeed_config)
            if self._zero is not None and deepspeed_plugin is not None:
                raise ValueError("Both zero= and TrainingArguments(deepspeed=...) give the ZeRO settings. Keep one.")
            timeout = InitProcessGroupKwargs(timeout=timedelta(seconds=self.args.ddp_timeout))
            options["kwargs_handlers"] = [*options.get("kwargs_handlers", ()), timeout]
            return Accelerator(zero_plugin=self._zero or deepspeed_plugin, **options)

        with _replaced(sys.modules["transformers.trainer"], "Accelerator", make):
            super().create_accelerator_and_postprocess()
        args, config, script = self.args, self.accelerator.zero_config, "TrainingArguments"
        if args.n_gpu > 1:
            raise ValueError(f"This process sees {args.n_gpu} GPUs. Start one process a GPU, with accelerate launch.")
        steps = args.gradient_accumulation_steps if args.gradient_accumulation_steps != 1 else None
        batches = self.accelerator._batches_at_once
        steps = adapter.accumulation(config, batches, steps, args.per_device_train_batch_size, script)
        args.gradient_accumulation_steps = steps or 1
        clip = args.max_grad_norm if args.max_grad_norm != 1 else None  # the default gives way
        clip = adapter.agreed("Gradient clipping", config.gradient_clipping, config.source, clip, script)
        args.max_grad_norm = 1.0 if clip is None else clip
        if tree := getattr(args.deepspeed_plugin, "deepspeed_config", None) or launch().get("deepspeed"):
            self.accelerator._show_settings(tree, args.gradient_accumulation_steps, args.deepspeed_plugin is not None)
        if _deepspeed_plugins.deepspeed_is_ours and (plugin := self.accelerator.deepspeed_plugin) is not None:
            sizes = args.per_device_train_batch_size, args.gradient_accumulation_steps, batches
            _deepspeed_plugins.fill_in_batch_sizes(plugin, *sizes)

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        """torch's clip takes our mix of DTensors and plain tensors. In 5.17 the Trainer's own counts replicas twice."""
        return False

    def _move_model_to_device(self, model: nn.Module, device: Any) -> None:
        """Sharding moves it, bucket by bucket. Below stage 3 it fits, and some trainers run it before that."""
        if adapter.engine_of(model) is not None:
            return
        if self.accelerator.zero_config.stage < 3:
            super()._move_model_to_device(model, device)
        elif getattr(self.args, "precompute_ref_log_probs", False):
            # TRL's constructors are about to run the model on the device, where it may fit only when sharded.
            self.accelerator._shard(model)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        config = self.accelerator.zero_config
        if self.optimizer is None and config.sections.optimizer is not None:
            params = [param for param in self.model.parameters() if param.requires_grad]
            self.optimizer: Any = deepspeed_files.build_optimizer(
                config.sections.optimizer, params, script_values(self.args), config.source, [self.model]
            )
            vars(self.optimizer)["_from_config"] = True
        # The stock Trainer gives DTensors groups of their own, and the checkpoint would then depend on the mesh.
        with _replaced(sys.modules["transformers.trainer"], "has_mixed_dtensor", lambda _: False):
            return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        config, is_new = self.accelerator.zero_config, self.lr_scheduler is None
        inner = _inner(optimizer or self.optimizer)
        if config.sections.scheduler is not None and not getattr(self.lr_scheduler, "_from_config", False):
            if self.lr_scheduler is not None:
                raise ValueError(f"Both {config.source} and the script define the scheduler. Remove one.")
            script = script_values(self.args, num_training_steps)
            self.lr_scheduler: Any = deepspeed_files.build_scheduler(
                config.sections.scheduler, inner, script, config.source
            )
            vars(self.lr_scheduler)["_from_config"] = True
            self._created_lr_scheduler = True
        if is_new and self.is_world_process_zero():
            warn_of_overrides(config, self.args, num_training_steps, inner)
        return super().create_scheduler(num_training_steps, optimizer)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Leaves a plain model, as DDP does, unless it only fits sharded."""
        folder = resume_from_checkpoint
        if isinstance(folder, str | os.PathLike) and adapter.is_deepspeeds(folder) and adapter.holds_checkpoint(folder):
            resume_from_checkpoint = str(Path(folder).absolute().parent)  # The Trainer's own files are beside the tag.
        result = super().train(resume_from_checkpoint, *args, **kwargs)
        self.accelerator.detach()
        return result

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self.accelerator._models and self.model not in self.accelerator._models:
            self.accelerator.prepare_model(self.model)  # the stock loop does so only if no other model is prepared
        return super().evaluation_loop(*args, **kwargs)

    # Checkpoints: the model's usual files, and in a subfolder the optimizer with the masters.

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        if adapter.is_in_shards(self.model):
            model = engine.model if (engine := adapter.engine_of(self.model)) else self.model
            # No name is left out, because a subclass may write any. A weight that is not gathered here stays in the
            # dict as the parameter itself, which is gathered if it is read.
            state, folder = model.state_dict(keep_vars=True), output_dir or self.args.output_dir
            names = names_to_gather(getattr(model, "_orig_mod", model), state)
            self._whole_state = state | adapter.stored_state_dict(
                model, self.args.should_save, names.__contains__, folder
            )
        elif has_dtensors(self.model):
            self._whole_state = adapter.joined_state_dict(self.model, self.args.should_save)
        try:
            super().save_model(output_dir, *args, **kwargs)
        finally:
            self._whole_state = None

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        with contextlib.ExitStack() as undo:
            if self._whole_state is not None and has_dtensors(self.model):  # Only one rank is here, and has them whole.
                for module in filter(lambda module: hasattr(module, _GATHER), self.model.modules()):
                    undo.enter_context(_replaced(module, _GATHER, lambda model, state, *_, **__: state))
                    undo.enter_context(_replaced(module, "barrier_after_gathered_checkpoint_save", lambda *_: None))
            super()._save(output_dir, self._whole_state if state_dict is None else state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        snapshot = adapter.snapshot(self.accelerator.zero_config)
        tree = {
            "models": [snapshot.model(self.model, "models/0", adapter_only=True)],
            "optimizers": [snapshot.optimizer(_inner(self.optimizer), [self.model])],
            "scheduler": self.lr_scheduler.state_dict(),
        }
        snapshot.save(Path(output_dir, _FOLDER), tree, on_each_machine=self.args.save_on_each_node)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and _is_deepspeeds(checkpoint):
            return self._resume_from_deepspeeds(Path(checkpoint))
        if checkpoint is None or not os.path.isdir(folder := Path(checkpoint, _FOLDER)):  # from a stock Trainer
            return super()._load_optimizer_and_scheduler(checkpoint)
        saved, optimizer = adapter.open_checkpoint(self.accelerator.zero_config, folder), _inner(self.optimizer)
        saved.check_model(self.model, saved.state["models"][0], "models/0")
        saved.check_optimizer(optimizer, saved.state["optimizers"][0], [self.model])
        saved.load_model(self.model, saved.state["models"][0], "models/0")
        saved.load_optimizer(optimizer, saved.state["optimizers"][0], [self.model])
        self.lr_scheduler.load_state_dict(saved.state["scheduler"])

    def _open_deepspeeds(self, folder: Any, weights_alone: bool = False) -> adapter.Checkpoint:
        """With PEFT the Trainer had DeepSpeed leave out the base."""
        saved = adapter.open_checkpoint(self.accelerator.zero_config, folder, weights_alone=weights_alone)
        if not saved.is_deepspeeds:
            raise saved.mismatch("was not saved by a Trainer. Load it the way it was saved.")
        strict = not is_peft_model(getattr(self.model, "_orig_mod", self.model))
        saved.check_model(self.model, saved.state["models"][0], "models/0", strict)
        return saved

    def _resume_from_deepspeeds(self, folder: Path) -> None:
        saved, optimizers = self._open_deepspeeds(folder), [_inner(self.optimizer)]
        matched = saved.match_optimizers(optimizers, saved.state["optimizers"], [self.model])
        progress = saved.state["deepspeed"]
        # A scheduler that DeepSpeed did not step has a file of its own.
        schedule = progress["lr_scheduler"] or saved.read_beside(folder / "scheduler.pt", trusted=False)
        saved.load_model(self.model, saved.state["models"][0], "models/0")
        saved.load_optimizers(optimizers, matched, [self.model])
        self.lr_scheduler.load_state_dict(saved.schedule_for(self.lr_scheduler, schedule))
        if self.accelerator.scaler is not None and progress["loss_scaler"]:
            self.accelerator.scaler.load_state_dict(progress["loss_scaler"])

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()  # rank 0 may still be writing it
        if _is_deepspeeds(best := self.state.best_model_checkpoint):  # from before the run moved here
            saved = self._open_deepspeeds(best, weights_alone=True)
            return saved.load_model(self.model, saved.state["models"][0], "models/0")
        with self._keeping_adapter_parameters(self.model):
            super()._load_best_model()

    def _load_from_checkpoint(self, resume_from_checkpoint: Any, *args: Any, **kwargs: Any) -> None:
        if _is_deepspeeds(resume_from_checkpoint):
            return  # It may have no model file. The weights come with the optimizer, once the model is sharded.
        if has_dtensors(self.model):  # Whole weights can be loaded into those only once it is sharded.
            self.accelerator._shard(self.model)
        with self._keeping_adapter_parameters(self.model):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    @staticmethod
    def _keeping_adapter_parameters(model: Any) -> contextlib.AbstractContextManager:
        """PEFT replaces the 16-bit adapters that it has loaded with fp32 copies, which would lose their masters."""
        model = getattr(model, "_orig_mod", model)
        if adapter.engine_of(model) is None or not is_peft_model(model):
            return contextlib.nullcontext()
        return _replaced(model, "load_adapter", functools.partial(model.load_adapter, autocast_adapter_dtype=False))
