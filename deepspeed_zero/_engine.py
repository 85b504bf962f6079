"""DeepSpeed's engine. It counts micro-steps and scales losses; the core does the sharding."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

import zero_core
from zero_core import ZeroError, adapter
from zero_core.adapter import deepspeed_files

from . import _checkpoints, _comm, _data
from ._accelerator import get_accelerator
from ._config import DeepSpeedConfig
from ._getters import Getters
from ._helpers import map_tensors
from ._logging import log_dist
from ._monitors import MonitorMaster
from ._optimizers import optimizer_from
from ._scaling import GradientScale
from ._schedulers import scheduler_from
from ._zero import give_parameters_their_ds_sizes
from ._zero_optimizer import ZeroOptimizer

__all__ = ["DeepSpeedEngine"]


class DeepSpeedEngine(Getters, nn.Module):
    """`initialize` makes it. What it does not have itself, it looks up on `module`."""

    def __init__(
        self,
        args: Any,
        model: nn.Module,
        optimizer: Optimizer | Callable | None = None,
        model_parameters: Any = None,
        training_data: Any = None,
        lr_scheduler: Any = None,
        mpu: Any = None,
        dist_init_required: bool | None = None,
        collate_fn: Callable | None = None,
        config: Any = None,
        config_class: DeepSpeedConfig | None = None,
    ) -> None:
        super().__init__()
        _comm.init_distributed(dist_init_required=dist_init_required)
        self.module = model
        self.training = model.training
        self._config = config_class or DeepSpeedConfig(config, mpu)
        self.config = self._config._param_dict
        self.collate_fn = collate_fn
        self.client_optimizer, self.client_lr_scheduler = optimizer, lr_scheduler
        self._find_ranks(args, mpu)
        self.global_steps = self.global_samples = self.skipped_steps = self.micro_steps = 0
        self._boundary: bool | None = None  # if the script has set it
        self._step_applied = self.is_compiled = False
        self._backwards = 0  # since the last update
        self.losses: Tensor | None = None  # their sum, for the monitors

        # Whatever can be refused is built before the model is sharded.
        self.training_dataloader = None if training_data is None else self.deepspeed_io(training_data)
        self.basic_optimizer = self._basic_optimizer(optimizer, model_parameters)
        self.lr_scheduler = self._scheduler(lr_scheduler)
        self.monitor = MonitorMaster(self._config)
        self.loss_scaler = self._loss_scaler()
        self._scale = GradientScale(self.loss_scaler, model)
        self._updater: ZeroOptimizer | None = None
        if self.basic_optimizer is not None:
            self._updater = ZeroOptimizer(self.basic_optimizer, model, self._config, self._scale)
        self._shard()
        is_plain = not (self.zero_optimization() or self.fp16_enabled() or self.bfloat16_enabled())
        self.optimizer = self.basic_optimizer if is_plain and self.loss_scaler is None else self._updater

    def _find_ranks(self, args: Any, mpu: Any) -> None:
        self.mpu = mpu
        self.data_parallel_group = dist.group.WORLD if mpu is None else mpu.get_data_parallel_group()
        self.global_rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.dp_world_size = dist.get_world_size(self.data_parallel_group)
        self.mp_world_size = 1
        if self.dp_world_size != self.world_size:
            raise ZeroError(
                f"mpu splits the model over {self.world_size // self.dp_world_size} ranks, and plain-zero takes no "
                "model parallelism that way. Set its size to 1, and use stage 3 if the model is too large."
            )
        self.local_rank = _comm.get_local_rank()
        if hasattr(args, "local_rank"):
            args.local_rank = self.local_rank
        self.device = get_accelerator().use_device_of(getattr(args, "device_rank", self.local_rank))

    def _basic_optimizer(self, given: Optimizer | Callable | None, params: Any) -> Optimizer | None:
        """The script's own comes before the config's."""
        if isinstance(given, Optimizer):
            return given.optimizer if isinstance(given, ZeroOptimizer) else given
        params = list(self.module.parameters() if params is None else params)
        if callable(given):
            return given(params)
        if given is not None:
            raise TypeError(f"`optimizer` must be a torch optimizer or make one, not {type(given).__name__}.")
        section, source = self._config.zero.sections.optimizer, self._config.zero.source
        return None if section is None else optimizer_from(section, params, self.module, source)

    def _scheduler(self, given: Any) -> Any:
        section, source = self._config.zero.sections.scheduler, self._config.zero.source
        if self.basic_optimizer is None:
            return None
        if given is not None:
            return given(self.basic_optimizer) if callable(given) else given
        return None if section is None else scheduler_from(section, self.basic_optimizer, source)

    def _loss_scaler(self) -> deepspeed_files.LossScaler | None:
        """It lives on the CPU, so that reading the scale does not wait for the GPU."""
        sections = self._config.zero.sections
        if sections.precision != "fp16" or self.basic_optimizer is None:
            return None
        like_torchs = {"loss_scale_window": 2000, "hysteresis": 1, "min_loss_scale": 0}  # under torch_autocast
        return deepspeed_files.LossScaler("cpu", **(like_torchs if sections.scaler is None else sections.scaler))

    def _shard(self) -> None:
        # DeepSpeed casts no inputs and leaves each rank its own buffers. Overflow is for `ZeroOptimizer` to find.
        config = adapter.for_engine(self._config.zero.replace(broadcast_buffers=False), None, self.device)
        config = config.replace(sections=dataclasses.replace(config.sections, casts_inputs=False, skips_overflow=False))
        if self.basic_optimizer is None:
            # Nothing will be updated, so masters would be wasted, and all weights count as frozen for offloading.
            config = config.replace(master_weights=False, offload_optimizer=config.offload_params, offload_fraction=1)
        optimizers = [] if self.basic_optimizer is None else [self.basic_optimizer]
        self._zero_engine = zero_core.shard(self.module, *optimizers, config=config)
        self._receive_gradients()
        if self.zero_optimization_partition_weights():
            give_parameters_their_ds_sizes()

    @property
    def zero_engine(self) -> zero_core.Engine:
        """The core's engine for `module`. A later `initialize` on the same model replaces it."""
        if not self._zero_engine.attached:
            self._zero_engine = adapter.engine_of(self.module) or self._zero_engine
        return self._zero_engine

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        module = vars(self).get("_modules", {}).get("module")
        if module is not None and not name.startswith("__") and hasattr(module, name):
            return getattr(module, name)
        raise AttributeError(f"Neither plain-zero's DeepSpeedEngine nor its module has an attribute {name!r}.")

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise ZeroError("An engine cannot be copied or pickled. Use engine.module, or engine.save_checkpoint().")

    # Forward and backward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._scale.before_forward()
        self._receive_gradients()
        if self.fp16_auto_cast():
            args = map_tensors(lambda tensor: tensor.half() if tensor.is_floating_point() else tensor, args)
        with self._autocast():
            output = self.module(*args, **kwargs)
        if self.gradient_accumulation_steps() > 1:
            self._scale.divide_native_backward(output, self.gradient_accumulation_steps())
        return output

    def _autocast(self) -> contextlib.AbstractContextManager:
        if self.torch_autocast_enabled():
            return torch.autocast(self.device.type, self.torch_autocast_dtype())
        return contextlib.nullcontext()

    def _receive_gradients(self) -> None:
        """Several engines may share a model. The one that was last used decides the scale of its gradients."""
        adapter.multiply_gradients(self.zero_engine, self._scale.factor)
        if self._updater is not None:
            self._updater.before_pass()

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True, **options: Any) -> Tensor:
        """Returns the loss divided by the accumulation steps."""
        self._receive_gradients()
        self._backwards += 1
        if scale_wrt_gas and self.gradient_accumulation_steps() > 1:
            loss = loss / self.gradient_accumulation_steps()
        is_last = self.is_gradient_accumulation_boundary()
        with self._scale.engine_backward() as scale, contextlib.nullcontext() if is_last else self.no_sync():
            scaled = loss if scale == 1 else loss.float() * scale
            scaled.backward(retain_graph=retain_graph or None, **options)
        if not is_last and self._updater is not None:
            self._updater.keep_accumulated()
        if self.monitor.enabled:
            self.losses = loss.detach().float().mean() + (0 if self.losses is None else self.losses)
        return loss

    def scale(self, loss: Tensor) -> Tensor:
        """For `engine.scale(loss).backward()`."""
        return self._scale.scaled(loss)

    def no_sync(self) -> contextlib.AbstractContextManager:
        return self.zero_engine.no_sync()

    coalesce_grad_reduction = no_sync

    def allreduce_gradients(self, bucket_size: int | None = None) -> None:
        """Nothing is left to do: gradients are averaged before anything can read them."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Above stage 1 it leaves what the earlier micro-steps have accumulated, as in DeepSpeed."""
        if self._updater is None:
            self.module.zero_grad(set_to_none)
        elif not self.zero_optimization_partition_gradients():
            self._updater.forget_accumulated()
            self.module.zero_grad(set_to_none)
        elif not self._updater.spares_gradients():
            self.module.zero_grad()

    # The step

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        if self._boundary is not None:
            return self._boundary
        return self.managed_gradient_accumulation() and (self.micro_steps + 1) % self.gradient_accumulation_steps() == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._boundary = is_boundary

    def step(self, lr_kwargs: dict | None = None) -> None:
        """Call it after each micro-batch."""
        if self._updater is None:
            raise ZeroError(
                "This engine has no optimizer to step. Pass one to initialize(), or add an optimizer section to the "
                "config. An optimizer that you make afterwards works too: call its own step()."
            )
        self._step_applied = False
        if self.is_gradient_accumulation_boundary() or not self.managed_gradient_accumulation():
            self._update(self._updater, lr_kwargs or {})
        else:
            self._updater.before_pass()
            self._updater.keep_accumulated()
        self.micro_steps += 1

    def _update(self, updater: ZeroOptimizer, lr_kwargs: dict) -> None:
        events = [] if self.losses is None else [("Train/Samples/train_loss", self.losses, self.global_samples)]
        updater.step()
        self._step_applied = not updater.overflow
        if updater.overflow:
            self.skipped_steps += 1
        elif self.lr_scheduler is not None:
            self._step_scheduler(lr_kwargs)

        self.global_steps += 1
        micro_batches = self.gradient_accumulation_steps() if self.managed_gradient_accumulation() else self._backwards
        self.global_samples += micro_batches * self.train_micro_batch_size_per_gpu() * self.dp_world_size
        self._backwards = 0
        self.losses = None
        self._report(events)

    def _step_scheduler(self, lr_kwargs: dict) -> None:
        try:
            inspect.signature(self.lr_scheduler.step).bind(**lr_kwargs)
        except TypeError:  # Megatron's schedulers count samples, and need to be told how many.
            self.lr_scheduler.step(self.train_batch_size())
        else:
            self.lr_scheduler.step(**lr_kwargs)

    def _report(self, events: list) -> None:
        if (every := self.steps_per_print()) and self.global_steps % every == 0:
            log_dist(f"step={self.global_steps}, skipped={self.skipped_steps}, lr={self.get_lr()}", ranks=[0])
        if self.monitor.enabled:
            events.append(("Train/Samples/lr", self.get_lr()[0], self.global_samples))
            if self.fp16_enabled():
                events.append(("Train/Samples/loss_scale", self._scale.current, self.global_samples))
            self.monitor.write_events(events)

    def was_step_applied(self) -> bool:
        return self._step_applied

    def get_global_grad_norm(self) -> Tensor | None:
        """That of the last update, before clipping."""
        return None if self._updater is None else self._updater._global_grad_norm

    # Data

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable | None = None,
        num_local_io_workers: int | None = None,
    ) -> _data.DeepSpeedDataLoader:
        if batch_size is None and not self._config.has_batch_size:
            raise ValueError(f"{self._config.zero.source} must set train_micro_batch_size_per_gpu for training_data.")
        return _data.DeepSpeedDataLoader(
            dataset,
            batch_size or self.train_micro_batch_size_per_gpu(),
            pin_memory=pin_memory and self.device.type == "cuda",
            collate_fn=collate_fn or self.collate_fn,
            num_local_io_workers=num_local_io_workers,
            data_sampler=data_sampler,
            dataloader_drop_last=self.dataloader_drop_last(),
            shuffle=route == "train",
        )

    def get_data_parallel_rank(self) -> int:
        return self.global_rank

    def get_model_parallel_rank(self) -> int:
        return 0

    get_tensor_parallel_rank = get_model_parallel_rank

    # Weights and checkpoints

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        state = self.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        for name, param in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not param.requires_grad:
                state.pop(prefix + name, None)
        return state

    def load_module_state_dict(
        self, checkpoint: dict[str, Any], strict: bool = True, custom_load_fn: Callable | None = None, **_: Any
    ) -> None:
        if custom_load_fn is None:
            self.module.load_state_dict(checkpoint["module"], strict)
        else:
            custom_load_fn(src=checkpoint["module"], dst=self.module)

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        """Private in DeepSpeed, but many scripts save with it. Rank 0 gets CPU copies, and the others None."""
        frozen = {name for name, p in self.module.named_parameters(remove_duplicate=False) if not p.requires_grad}
        wanted = (lambda name: name not in frozen) if exclude_frozen_parameters else None
        dtypes = {name: param.dtype for name, param in self.module.named_parameters(remove_duplicate=False)}
        state = adapter.stored_state_dict(self.zero_engine.model, self.global_rank == 0, wanted)
        if self.global_rank != 0:
            return None
        cast: dict[int, Tensor] = {}  # Tied weights stay tied.
        for name in dtypes.keys() & state.keys():
            state[name] = cast.setdefault(id(state[name]), state[name].to(dtypes[name]))
        return state

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict
    save_checkpoint = _checkpoints.save_checkpoint
    load_checkpoint = _checkpoints.load_checkpoint
    save_16bit_model = save_fp16_model = _checkpoints.save_16bit_model

    # The rest

    def compile(self, backend: str = "inductor", compile_kwargs: dict | None = None, *_: Any, **__: Any) -> None:
        self.module.compile(**(compile_kwargs or {}) | {"backend": backend})
        self.is_compiled = True

    def empty_partition_cache(self) -> None:
        """Nothing is left to do: stage 3 releases all weights after each forward and backward."""

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        self.zero_engine.sleep()

    def reload_states(self, non_blocking: bool = False) -> None:
        self.zero_engine.wake()

    def destroy(self) -> None:
        """Lets go of the optimizer and the gradients. The model keeps its weights, and can be initialized again."""
        self.module.zero_grad()
        self.optimizer = self.basic_optimizer = self._updater = self.lr_scheduler = None
        self.client_optimizer = self.client_lr_scheduler = None
