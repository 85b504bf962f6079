"""The engine's many small methods that tell a setting."""

from types import SimpleNamespace
from typing import Any

import torch

from ._config import GATHER_KEYS, DeepSpeedConfig


class Getters:
    _config: DeepSpeedConfig
    optimizer: Any

    # Batches

    def train_batch_size(self) -> int:
        return self._config.train_batch_size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._config.train_micro_batch_size_per_gpu

    def gradient_accumulation_steps(self) -> int:
        return self._config.gradient_accumulation_steps

    def managed_gradient_accumulation(self) -> bool:
        return bool(self._config.value("managed_gradient_accumulation", True))

    def dataloader_drop_last(self) -> bool:
        return bool(self._config.value("dataloader_drop_last"))

    def get_batch_info(self) -> tuple[int, int, int]:
        return self.train_batch_size(), self.train_micro_batch_size_per_gpu(), self.gradient_accumulation_steps()

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """By changing the accumulation steps."""
        least = self.train_micro_batch_size_per_gpu() * self._config.world_size
        if train_batch_size < least or train_batch_size % least:
            raise ValueError(f"The batch size must be a multiple of {least}, the micro-batch times the ranks.")
        self._config.gradient_accumulation_steps = train_batch_size // least
        self._config.train_batch_size = train_batch_size

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._config.train_micro_batch_size_per_gpu = micro_batch_size
        self._config.train_batch_size = micro_batch_size * self.gradient_accumulation_steps() * self._config.world_size

    # Precision

    def fp16_enabled(self) -> bool:
        return self._config.zero.param_dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._config.zero.param_dtype == torch.bfloat16

    def fp16_auto_cast(self) -> bool:
        return self.fp16_enabled() and bool(self._config.value("fp16.auto_cast"))

    def torch_autocast_enabled(self) -> bool:
        return bool(self._config.value("torch_autocast.enabled"))

    def torch_autocast_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self._config.zero.sections.precision == "bf16" else torch.float16

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """Of the weights, and of the sums of gradients."""
        return self._config.zero.param_dtype or torch.float32, torch.float32

    @property
    def communication_data_type(self) -> torch.dtype:
        return self._config.zero.reduce_dtype or self.get_data_types()[0]

    def loss_scale(self) -> float:
        """The fixed scale of the config, or 0 for a dynamic one. `optimizer.cur_scale` is the scale now."""
        return float(self._config.value("fp16.loss_scale", 0)) if self.fp16_enabled() else 0.0

    def dynamic_loss_scale(self) -> bool:
        return self.loss_scale() == 0

    def initial_dynamic_scale(self) -> float:
        return 2 ** self._config.value("fp16.initial_scale_power", 16)

    # ZeRO

    def zero_optimization_stage(self) -> int:
        return self._config.zero_optimization_stage

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() == 3

    def zero_use_cpu_optimizer(self) -> bool:
        return self._config.zero.offload_optimizer

    zero_cpu_offload = zero_use_cpu_optimizer

    def zero_offload_optimizer(self) -> SimpleNamespace | None:
        return self._config.zero_config.offload_optimizer

    def zero_offload_param(self) -> SimpleNamespace | None:
        return self._config.zero_config.offload_param

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return any(self._config.value(key) for key in GATHER_KEYS)

    # The optimizer and the schedule

    def gradient_clipping(self) -> float:
        return self._config.gradient_clipping

    def optimizer_name(self) -> str | None:
        name = self._config.text("optimizer.type")
        return name and name.lower()

    def optimizer_params(self) -> dict | None:
        return self._config.text("optimizer.params")

    def scheduler_name(self) -> str | None:
        return self._config.text("scheduler.type")

    def scheduler_params(self) -> dict | None:
        return self._config.text("scheduler.params")

    def get_lr(self) -> list:
        return self._of_each_group("lr")

    def get_mom(self) -> list:
        has_betas = self.optimizer is not None and "betas" in self.optimizer.param_groups[0]
        return self._of_each_group("betas" if has_betas else "momentum")

    def get_type(self) -> list:
        return self._of_each_group("type")

    def _of_each_group(self, key: str) -> list:
        """DeepSpeed drops empty groups."""
        groups = [] if self.optimizer is None else self.optimizer.param_groups
        return [group.get(key, 0.0) for group in groups if group["params"]]

    # Logging

    def steps_per_print(self) -> int | None:
        return self._config.steps_per_print

    def wall_clock_breakdown(self) -> bool:
        """Never, since the engine has no timers for a script to read."""
        return False

    memory_breakdown = flops_profiler_enabled = wall_clock_breakdown
