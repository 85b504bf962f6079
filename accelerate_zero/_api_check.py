"""Refuses, by name and at import, an Accelerate or a transformers that lacks what this package overrides or calls.

An override of a method that the framework has renamed would never run, and nothing else would say so.
"""

from typing import Any

import accelerate

from zero_core import adapter

ACCELERATE = """
Accelerator._prepare_tp ParallelismConfig state.AcceleratorState._shared_state utils.DeepSpeedPlugin._set_selected
""".split()
ACCELERATOR = """
_models _optimizers _schedulers _dataloaders _custom_objects _save_model_state_pre_hook _load_model_state_pre_hook
""".split()  # These exist only once an Accelerator does.
TRAINER = """
_load_best_model _load_from_checkpoint _load_optimizer_and_scheduler _move_model_to_device _save
_save_optimizer_and_scheduler create_accelerator_and_postprocess
""".split()


def check_accelerator(accelerator: Any) -> None:
    adapter.require(accelerator, ACCELERATOR, "accelerate")


def check_trainer(trainer_class: type) -> None:
    adapter.require(trainer_class, TRAINER, "transformers")


adapter.require(accelerate, ACCELERATE, "accelerate")
