"""`save_state` and `load_state`: everything that the Accelerator has prepared, as one sharded checkpoint."""

import re
import shutil
from pathlib import Path
from typing import Any

from zero_core import ZeroError, adapter


def _numbered(accelerator: Any) -> list[Path]:
    found = Path(accelerator.project_dir, "checkpoints").glob("checkpoint_*")
    return sorted((p for p in found if re.fullmatch(r"checkpoint_\d+", p.name)), key=lambda p: int(p.name[11:]))


def numbers_taken(accelerator: Any) -> set[int]:
    folders = _numbered(accelerator) if accelerator.project_dir is not None else []
    return {int(folder.name.removeprefix("checkpoint_")) for folder in folders if adapter.is_checkpoint(folder)}


def _count_saves_of_others(accelerator: Any) -> None:
    """Saves that other ranks made without this one use up numbers too. Otherwise the next save of all would collide."""
    project = accelerator.project_configuration
    unknown = numbers_taken(accelerator) - accelerator._known_checkpoints
    project.iteration = max([project.iteration, *(number + 1 for number in unknown)])
    accelerator._known_checkpoints |= unknown


def _others(accelerator: Any) -> dict[str, list]:
    """What saves itself through `state_dict()`."""
    scalers = [accelerator.scaler] if accelerator.scaler is not None else []
    return {
        "schedulers": accelerator._schedulers,
        "scalers": scalers,
        "registered objects": accelerator._custom_objects,
    }


def _stateful_loaders(accelerator: Any) -> list:
    return [loader for loader in accelerator._dataloaders if getattr(loader, "use_stateful_dataloader", False)]


def _masters(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """A hook that saves a model by itself reads 16-bit weights. Without these, a resumed run would start rounded."""
    trained = ((name, param) for name, param in model.named_parameters() if param.requires_grad and name in state)
    return {name: state[name] for name, param in trained if state[name].dtype != param.dtype}


def save(accelerator: Any, output_dir: Any) -> Path:
    project, plugin, models = accelerator.project_configuration, accelerator.zero_plugin, accelerator._models
    adapter.wait_for_saves()
    if project.automatic_checkpoint_naming:
        _count_saves_of_others(accelerator)
        output_dir = Path(accelerator.project_dir, "checkpoints", f"checkpoint_{accelerator.save_iteration}")
        if adapter.is_checkpoint(output_dir):
            raise ValueError(f"{output_dir} exists already. Set project_configuration.iteration to a higher number.")
        accelerator._known_checkpoints.add(accelerator.save_iteration)
    elif output_dir is None:
        raise ValueError("save_state() needs a folder, unless automatic_checkpoint_naming is on.")
    elif "://" in str(output_dir):  # Its hooks, and load_state(), take only folders.
        raise ZeroError(f"{output_dir} is a URL, and save_state() needs a folder. Copy the folder there afterwards.")

    snapshot = adapter.snapshot(accelerator.zero_config)
    states = [snapshot.model(model, f"models/{i}", plugin.adapter_only) for i, model in enumerate(models)]
    masters = [_masters(model, state) for model, state in zip(models, states)]
    kept = list(states)  # a hook takes out the models that it saves in its own way
    for hook in accelerator._save_model_state_pre_hook.values():
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        hook(models, kept, str(output_dir))
    if len(kept) == len(states):
        states = kept
    is_kept = [any(state is other for other in kept) for state in states]
    tree = {
        "models": [state if keep else None for state, keep in zip(states, is_kept)],
        "masters": [{} if keep else values for values, keep in zip(masters, is_kept)],
        "optimizers": [snapshot.optimizer(wrapper.optimizer, models) for wrapper in accelerator._optimizers],
        "step": accelerator.step,
    } | {kind: [thing.state_dict() for thing in things] for kind, things in _others(accelerator).items()}
    own = {
        "random": adapter.random_state(accelerator.device),
        "loaders": [loader.state_dict() for loader in _stateful_loaders(accelerator)],
    }
    saving = snapshot.save(output_dir, tree, own, plugin.async_checkpoints, on_each_machine=project.save_on_each_node)

    def remove_old(_: Any) -> None:
        if saving.exception() is None:
            others = [folder for folder in _numbered(accelerator) if folder != output_dir]
            for old in others[: max(len(others) + 1 - project.total_limit, 0)]:
                shutil.rmtree(old)

    if project.automatic_checkpoint_naming and project.total_limit is not None and accelerator.is_main_process:
        saving.add_done_callback(remove_old)
    project.iteration += 1
    return Path(output_dir)


def folder_to_load(accelerator: Any, input_dir: Any) -> Path:
    adapter.wait_for_saves()
    return _latest(accelerator) if input_dir is None else Path(input_dir).expanduser()


def is_deepspeeds(folder: Path) -> bool:
    """Under DeepSpeed, Accelerate writes its usual random_states files, but no optimizer.bin."""
    return adapter.is_deepspeeds(folder) and not (folder / "optimizer.bin").exists()


def _latest(accelerator: Any) -> Path:
    if not accelerator.project_configuration.automatic_checkpoint_naming:
        raise ValueError("load_state() needs a folder, unless automatic_checkpoint_naming is on.")
    whole = [p for p in _numbered(accelerator) if adapter.is_checkpoint(p) or any(p.glob("random_states_*.pkl"))]
    if not whole:
        raise ValueError(f"There is no finished checkpoint in {Path(accelerator.project_dir, 'checkpoints')}.")
    return whole[-1]


def load(accelerator: Any, folder: Path, trusted: bool, strict: bool) -> None:
    checkpoint = adapter.open_checkpoint(accelerator.zero_config, folder, trusted)
    tree, models, others = checkpoint.state, accelerator._models, _others(accelerator)
    optimizers = [wrapper.optimizer for wrapper in accelerator._optimizers]
    for kind, things in ({"models": models} | others).items():
        saved = len(tree.get(kind, ()))
        if saved != len(things) and (things or kind == "registered objects") and kind != "scalers":
            raise checkpoint.mismatch(f"holds {saved} {kind}, not {len(things)}. Prepare the same objects as then.")
    stored = [(m, s, f"models/{i}") for i, (m, s) in enumerate(zip(models, tree["models"])) if s is not None]
    for model, state, path in stored:
        checkpoint.check_model(model, state, path, strict)
    matched = checkpoint.match_optimizers(optimizers, tree["optimizers"], models)

    # These go first. Where a hook then loads the rounding of a master, the master stands.
    for i, (model, masters) in enumerate(zip(models, tree.get("masters", ()))):
        if masters:
            checkpoint.load_model(model, masters, f"models/{i}")
    kept = list(models)
    for hook in accelerator._load_model_state_pre_hook.values():
        hook(kept, str(folder))
    for model, state, path in stored:
        checkpoint.load_model(model, state, path) if model in kept else None
    checkpoint.load_optimizers(optimizers, matched, models)
    for kind, things in others.items():
        for thing, state in zip(things, tree.get(kind, ())):
            thing.load_state_dict(state)
    accelerator.step = tree.get("step", 0)
    if checkpoint.own is not None:
        adapter.set_random_state(checkpoint.own["random"], accelerator.device)
        for loader, state in zip(_stateful_loaders(accelerator), checkpoint.own["loaders"]):
            loader.load_state_dict(state)


def number_after(accelerator: Any, folder: Path) -> None:
    """The next save must not collide with the one that was loaded."""
    if found := re.fullmatch(r"checkpoint_(\d+)", folder.name):
        project = accelerator.project_configuration
        project.iteration = max(project.iteration, int(found[1]) + 1)
