"""What `_for_transformers` needs once a script has asked for DeepSpeed."""

import functools
import os
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from accelerate.utils import DeepSpeedPlugin
from torch import nn
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from accelerate_zero._deepspeed_plugins import readable
from accelerate_zero._trainer_parts import ShardedTrainer, _ArgumentsPlugin, parsed
from zero_core.adapter import deepspeed_files

from ._checkpoints import save_weights


def add_plugin(args: Any) -> None:
    """Sets the two attributes that TrainingArguments has under DeepSpeed."""
    config = parsed(args.deepspeed) or DeepSpeedPlugin().deepspeed_config
    args.deepspeed_plugin = _ArgumentsPlugin(config=config)
    tree = deepspeed_files.read_json(config) if isinstance(config, str | os.PathLike) else config
    args.hf_deepspeed_config = HfTrainerDeepSpeedConfig(readable(tree) if isinstance(tree, Mapping) else {})
    args.hf_deepspeed_config.trainer_config_process(args)  # This fills in "auto", for scripts to read.
    args.deepspeed_plugin.hf_ds_config = args.hf_deepspeed_config
    args.deepspeed_plugin.deepspeed_config = args.hf_deepspeed_config.config


class _Trained(nn.Module):
    """What `trainer.deepspeed` holds after training. Scripts save the model through it."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self.module = trainer.model
        self._accelerator = trainer.accelerator
        self.global_steps = trainer.state.global_step

    def __getattr__(self, name: str) -> Any:
        """As in DeepSpeed's engine, what it lacks is the model's."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any]:
        frozen = {
            name for name, param in self.module.named_parameters(remove_duplicate=False) if not param.requires_grad
        }
        state = self._accelerator.get_state_dict(self.module)
        return {name: value for name, value in state.items() if not (exclude_frozen_parameters and name in frozen)}

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict

    def save_16bit_model(
        self, save_dir: str, save_filename: str = "pytorch_model.bin", exclude_frozen_parameters: bool = False
    ) -> bool:
        state = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
        os.makedirs(save_dir, exist_ok=True)
        self._accelerator.save(state, os.path.join(save_dir, save_filename))
        return True

    def save_checkpoint(self, save_dir: str, tag: Any = None, *args: Any, **kwargs: Any) -> bool:
        """An error here would lose the run's result."""
        warnings.warn(
            f"plain-zero: after train() there is no optimizer state, so {save_dir} gets only the weights. "
            "To resume, use one of the Trainer's checkpoint-N folders.",
            stacklevel=2,
        )
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        save_weights(self.module, self._accelerator.zero_config, save_dir, tag)
        return self.save_16bit_model(save_dir)


class _DeepSpeedTrainer(ShardedTrainer):
    """After `train()` a script finds what it would under DeepSpeed, since it chooses how to save by that.

    The trainer's own methods never do: they would try to drive DeepSpeed's engine.
    """

    def _shows_engine(self) -> bool:
        """To the caller of a property."""
        if not isinstance(vars(self).get("deepspeed"), _Trained):
            return False
        caller = sys._getframe(2)
        # To read a function's locals makes a copy of them, which would keep the models that it goes on to delete.
        has_self = "self" in (*caller.f_code.co_varnames, *caller.f_code.co_freevars)
        return not has_self or caller.f_locals.get("self") is not self

    @property
    def is_deepspeed_enabled(self) -> bool:  # type: ignore[override]
        return self._shows_engine()

    @is_deepspeed_enabled.setter
    def is_deepspeed_enabled(self, value: bool) -> None:
        pass

    @property
    def model_wrapped(self) -> Any:
        return self.deepspeed if self._shows_engine() else vars(self).get("model_wrapped")

    @model_wrapped.setter
    def model_wrapped(self, model: Any) -> None:
        self.__dict__["model_wrapped"] = model

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self.deepspeed: _Trained | None = None  # Old subclasses would call its backward() and step().
        result = super().train(*args, **kwargs)
        self.deepspeed = _Trained(self)
        return result


@functools.cache
def sharded_trainer(stock: type) -> type:
    return type("Trainer", (_DeepSpeedTrainer, stock), {"__module__": stock.__module__, "__doc__": stock.__doc__})
