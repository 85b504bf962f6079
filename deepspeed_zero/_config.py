"""A DeepSpeed config as the engine reads it: with DeepSpeed's defaults, and all three batch sizes worked out."""

import os
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from zero_core import ZeroConfig
from zero_core.adapter import deepspeed_files

__all__ = ["DeepSpeedConfig"]

GATHER_KEYS = [  # all the spellings of one
    f"zero_optimization.{start}gather_{bits}_weights_on_model_save"
    for start in ("", "stage3_")
    for bits in ("16bit", "fp16")
]
# The engine applies these itself. To the other adapters they mean nothing.
_HONOURED = (
    """steps_per_print tensorboard csv_monitor wandb dataloader_drop_last fp16.auto_cast
managed_gradient_accumulation""".split()
    + GATHER_KEYS
)


class DeepSpeedConfig:
    """Its public attributes have DeepSpeed's names, since scripts read them from `engine._config`."""

    def __init__(self, config: Mapping | str | os.PathLike, mpu: Any = None, mesh_device: Any = None) -> None:
        if not isinstance(config, Mapping | str | os.PathLike):
            raise TypeError(f"A DeepSpeed config is a dict or the path of a JSON file, not {type(config).__name__}.")
        self.zero = ZeroConfig(**deepspeed_files.read(config, honoured=_HONOURED))
        self._param_dict = config if isinstance(config, Mapping) else deepspeed_files.read_json(config)
        if mpu is not None:
            self.world_size = mpu.get_data_parallel_world_size()
        else:
            self.world_size = dist.get_world_size() if dist.is_initialized() else 1
        self._set_batch_sizes()

        stage = self.value("zero_optimization")  # The oldest files have true or false here.
        stage = self.value("zero_optimization.stage") if isinstance(stage, Mapping) else stage
        self.zero_optimization_stage = int(stage or 0)
        self.zero_enabled = self.zero_optimization_stage > 0
        self.zero_config = SimpleNamespace(
            stage=self.zero_optimization_stage,
            offload_optimizer=SimpleNamespace(device="cpu") if self.zero.offload_optimizer else None,
            offload_param=SimpleNamespace(device="cpu") if self.zero.offload_params else None,
        )
        self.gradient_clipping = max(float(self.value("gradient_clipping", 1.0)), 0.0)  # -1 switches it off too.
        self.steps_per_print = self.value("steps_per_print")
        if not isinstance(self.steps_per_print, int | float | None):
            raise ValueError(f"{self.zero.source}: steps_per_print must be a number, not {self.steps_per_print!r:.60}.")

    def value(self, key: str, default: Any = None) -> Any:
        """By its dotted key, as `deepspeed_files.typed` reads it. "auto" counts as absent."""
        found = deepspeed_files.typed(self.text(key))
        return default if found in (None, "auto") else found

    def text(self, key: str) -> Any:
        """As it is written, for paths and names."""
        node: Any = self._param_dict
        for name in key.split("."):
            if not isinstance(node, Mapping):
                return None
            node = deepspeed_files.unique_keys(node.items(), self.zero.source).get(name)
        return node

    def _set_batch_sizes(self) -> None:
        """The batch is the micro-batch times the accumulation steps times the ranks. Any of the three may be absent."""
        total, micro = self.zero.sections.batch_size, self.zero.sections.micro_batch_size
        steps, ranks = self.zero.gradient_accumulation_steps, self.world_size
        self.has_batch_size = bool(total or micro)
        if steps is None:
            steps = max(total // (micro * ranks), 1) if total and micro else 1
        if micro is None:
            micro = max(total // (steps * ranks), 1) if total else 1
        if total not in (None, micro * steps * ranks):
            raise ValueError(
                f"{self.zero.source}: train_batch_size is {total}, but {micro} a device x {steps} accumulation steps x "
                f"{ranks} ranks make {micro * steps * ranks}. Change it, or leave it out and it is worked out."
            )
        self.train_micro_batch_size_per_gpu = micro
        self.gradient_accumulation_steps = steps
        self.train_batch_size = micro * steps * ranks
