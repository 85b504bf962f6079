"""`load_state` from a folder that Accelerate wrote under DeepSpeed.

Each model has a checkpoint of DeepSpeed's there, with its optimizer. The rest is in Accelerate's usual files.
"""

import random
from pathlib import Path
from typing import Any

import numpy
import torch

from zero_core import ZeroError, adapter


def _numbered(stem: str, index: int, suffix: str = "") -> str:
    return f"{stem}_{index}{suffix}" if index else f"{stem}{suffix}"


def load(accelerator: Any, folder: Path, trusted: bool, options: dict[str, Any]) -> None:
    """`options` are the arguments of DeepSpeed's `load_checkpoint`, to which `load_state` passed them."""
    models, strict = accelerator._models, options.get("load_module_strict", options.get("strict", True))
    resumes = not options.get("load_module_only", False)
    loads_optimizers = resumes and options.get("load_optimizer_states", True)
    wanted = accelerator._optimizers if loads_optimizers else []
    schedulers = accelerator._schedulers if resumes and options.get("load_lr_scheduler_states", True) else []
    if folder.name == "pytorch_model" and not (folder / "pytorch_model").is_dir():
        folder = folder.parent
    # A script may have called the engine's own save_checkpoint, which chooses another tag.
    is_accelerates = (folder / "pytorch_model").is_dir()
    tags = [folder / _numbered("pytorch_model", index) for index in range(len(models))] if is_accelerates else [folder]

    # Everything is read and checked before anything changes.
    loads = []
    for model, tag in zip(models, tags):
        params = set(model.parameters())
        optimizers = [each.optimizer for each in wanted if not params.isdisjoint(_params(each.optimizer))]
        checkpoint = adapter.open_checkpoint(accelerator.zero_config, tag, trusted, weights_alone=not optimizers)
        if not checkpoint.is_deepspeeds:
            raise checkpoint.mismatch("was not saved through DeepSpeed's API. Name that folder itself.")
        checkpoint.check_model(model, checkpoint.state["models"][0], "models/0", strict)
        matched = checkpoint.match_optimizers(optimizers, checkpoint.state["optimizers"], [model])
        loads.append((checkpoint, model, optimizers, matched if loads_optimizers else []))
    if not loads:
        raise ZeroError(f"Nothing was loaded from {folder}: prepare the model before load_state().")
    first = loads[0][0]
    states = _scheduler_states(folder, schedulers, [checkpoint for checkpoint, *_ in loads], trusted)
    states += _registered_states(accelerator, folder, first, trusted)
    own = folder / f"random_states_{accelerator.process_index}.pkl"
    is_same_world = first.state["deepspeed"]["dp_world_size"] == accelerator.num_processes
    randomness = first.read_beside(own, trusted, required=False) if is_same_world else None

    for hook in accelerator._load_model_state_pre_hook.values():
        hook([], str(folder))  # Under DeepSpeed a hook gets no models.
    for checkpoint, model, optimizers, matched in loads:
        checkpoint.load_model(model, checkpoint.state["models"][0], "models/0")
        checkpoint.load_optimizers(optimizers, matched, [model])
    for thing, state in states:
        thing.load_state_dict(state)
    if wanted and accelerator.scaler is not None and (scaler := first.state["deepspeed"]["loss_scaler"]):
        accelerator.scaler.load_state_dict(scaler)
    if randomness:
        _set_randomness(accelerator, randomness)


def _params(optimizer: Any) -> list:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _scheduler_states(folder: Path, schedulers: list, checkpoints: list, trusted: bool) -> list[tuple[Any, Any]]:
    """One that DeepSpeed stepped is in its checkpoint. One that Accelerate stepped has a file."""
    first, states, files = checkpoints[0], [], 0
    inside = [checkpoint.state["deepspeed"]["lr_scheduler"] for checkpoint in checkpoints]
    for index, wrapper in enumerate(schedulers):
        if (state := inside[index] if index < len(inside) else None) is None:
            state = first.read_beside(folder / _numbered("scheduler", files, ".bin"), trusted)
            files += 1
        states.append((wrapper, first.schedule_for(wrapper.scheduler, state)))
    return states


def _registered_states(accelerator: Any, folder: Path, checkpoint: Any, trusted: bool) -> list[tuple[Any, Any]]:
    things, saved = accelerator._custom_objects, len(list(folder.glob("custom_checkpoint_*.pkl")))
    if saved > len(things):
        raise checkpoint.mismatch(f"came with {saved} registered objects, not {len(things)}. Register the same ones.")
    files = [(thing, f"custom_checkpoint_{index}.pkl") for index, thing in enumerate(things)]
    for index, loader in enumerate(accelerator._dataloaders):
        name = _numbered("dl_state_dict", index, ".bin")
        if getattr(loader, "use_stateful_dataloader", False) and (folder / name).exists():
            files.append((loader, name))
    return [(thing, checkpoint.read_beside(folder / name, trusted)) for thing, name in files]


def _set_randomness(accelerator: Any, saved: dict[str, Any]) -> None:
    accelerator.step = saved.get("step", 0)
    random.setstate(saved["random_state"])
    numpy.random.set_state(saved["numpy_random_seed"])
    torch.set_rng_state(saved["torch_manual_seed"])
    device, by_gpu = accelerator.device, saved.get("torch_cuda_manual_seed", ())
    if device.type == "cuda" and (device.index or 0) < len(by_gpu):
        torch.cuda.set_rng_state(by_gpu[device.index or 0], device)
