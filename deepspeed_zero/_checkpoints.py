"""The engine's `save_checkpoint`, `load_checkpoint` and `save_16bit_model`.

SAVE_DIR/TAG/ is a checkpoint in plain-zero's format. As under DeepSpeed, SAVE_DIR also gets `latest`, which holds the
tag, and the script `zero_to_fp32.py`.
"""

import functools
import logging
import os
import secrets
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import zero_core
from zero_core import adapter

from ._modules import DEEPSPEED_VERSION

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCRIPT = '''#!/usr/bin/env python
"""Writes a checkpoint's weights in fp32, as in `python zero_to_fp32.py . output_dir`. It needs plain-zero."""

from deepspeed_zero.utils.zero_to_fp32 import *

if __name__ == "__main__":
    main()
'''

log = logging.getLogger("plain_zero")


class Engine(Protocol):
    """What these functions need of the engine."""

    module: nn.Module
    basic_optimizer: Optimizer | None
    lr_scheduler: Any
    loss_scaler: adapter.deepspeed_files.LossScaler | None
    global_steps: int
    global_samples: int
    skipped_steps: int
    global_rank: int
    world_size: int
    config: dict[str, Any]

    @property
    def zero_engine(self) -> zero_core.Engine: ...
    def zero_gather_16bit_weights_on_model_save(self) -> bool: ...


def save_checkpoint(
    engine: Engine,
    save_dir: str | os.PathLike,
    tag: Any = None,
    client_state: Mapping[str, Any] | None = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
) -> bool:
    """One rank alone may call it. Stage 3 keeps each rank's `client_state`, and the others keep the lowest rank's."""
    if not save_dir:
        raise ValueError(f"save_dir must name a folder, not {save_dir!r}.")
    tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
    config, model, optimizer = engine.zero_engine.config, engine.module, engine.basic_optimizer
    client_state = dict(client_state or {})

    snapshot = adapter.snapshot(config)
    progress = {name: getattr(engine, name) for name in _COUNTERS} | {
        "dp_world_size": engine.world_size,
        "lr_scheduler": None if engine.lr_scheduler is None else engine.lr_scheduler.state_dict(),
        "loss_scaler": None if engine.loss_scaler is None else engine.loss_scaler.state_dict(),
        "ds_config": engine.config,
        "ds_version": DEEPSPEED_VERSION,
    }
    tree = {
        "models": [snapshot.model(model, "models/0", adapter_only=exclude_frozen_parameters)],
        "optimizers": [] if optimizer is None else [snapshot.optimizer(optimizer, [model]) | {"deepspeed": True}],
        "extra": client_state,
        "deepspeed": progress,
    }
    own = {"extra": client_state} if config.stage == 3 and engine.global_rank else None
    folder = Path(save_dir).expanduser().absolute()
    finish = functools.partial(_write_beside_tags, folder, tag if save_latest else None)
    on_each_machine = bool((engine.config.get("checkpoint") or {}).get("use_node_local_storage"))
    snapshot.save(
        os.path.join(save_dir, tag), tree, own, any_classes=True, after_commit=finish, on_each_machine=on_each_machine
    )
    return True


def save_weights(model: nn.Module, config: zero_core.ZeroConfig, save_dir: str | os.PathLike, tag: str) -> None:
    """A checkpoint without an optimizer, of a model that need not be sharded."""
    snapshot = adapter.snapshot(config)
    tree = {"models": [snapshot.model(model, "models/0")], "optimizers": [], "extra": {}}
    finish = functools.partial(_write_beside_tags, Path(save_dir).expanduser().absolute(), tag)
    snapshot.save(os.path.join(save_dir, tag), tree, after_commit=finish)


def _write_beside_tags(folder: Path, latest: str | None) -> None:
    _replace(folder / "zero_to_fp32.py", lambda path: path.write_text(_SCRIPT), mode=0o777)
    if latest is not None and not (folder / "latest").is_dir():  # The tag itself may be "latest".
        _replace(folder / "latest", lambda path: path.write_text(latest))


def _replace(path: Path, write: Callable[[Path], Any], mode: int = 0o666) -> None:
    """A kill or a full disk leaves the earlier file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial-{secrets.token_hex(6)}")
    try:
        partial.touch(mode, exist_ok=False)
        write(partial)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load_checkpoint(
    engine: Engine,
    load_dir: str | os.PathLike,
    tag: Any = None,
    load_module_strict: bool = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
    custom_load_fn: Callable[..., Any] | None = None,
) -> tuple[str | None, dict[str, Any] | None]:
    """Every rank calls it. Returns the path of a file in the checkpoint and the client state, or two Nones."""
    engine.zero_engine.barrier()  # Another rank may still be saving what this one is about to look for.
    folder = Path(load_dir).expanduser()
    if tag is not None:
        folder /= str(tag)
    elif _on_any_rank(engine, (folder / "latest").exists()):
        folder /= "latest"
    elif not _on_any_rank(engine, adapter.holds_checkpoint(folder)):
        if engine.global_rank == 0:
            log.warning("plain-zero: nothing was loaded, since no tag was given and %s is not there", folder / "latest")
        return None, None

    model, optimizer = engine.module, engine.basic_optimizer
    optimizers = [optimizer] if optimizer is not None and load_optimizer_states and not load_module_only else []
    checkpoint = adapter.open_checkpoint(engine.zero_engine.config, folder, is_trusted(), weights_alone=not optimizers)
    checkpoint.as_one_engines()
    tree = checkpoint.state
    (state,) = tree["models"]
    if custom_load_fn is None:
        checkpoint.check_model(model, state, "models/0", load_module_strict)
    elif optimizers:
        checkpoint.check_model(model, masters := _trained_in(model, state), "models/0", strict=False)
    matched = checkpoint.match_optimizers(optimizers, tree["optimizers"], [model])[: len(optimizers)]

    if custom_load_fn is None:
        checkpoint.load_model(model, state, "models/0")
    else:
        if optimizers:  # Where the function then loads the rounding of a master, the master stands.
            checkpoint.load_model(model, masters, "models/0")
        custom_load_fn(src=state, dst=model)
    checkpoint.load_optimizers(optimizers, matched, [model])

    progress = tree.get("deepspeed", {})  # `Engine.save` writes none.
    returned = {"global_samples", "ds_config", "ds_version"}  # DeepSpeed adds these to the client state.
    if load_module_only:
        returned |= {"global_steps", "skipped_steps", "dp_world_size"}
    elif progress:
        _resume(engine, checkpoint, progress, load_lr_scheduler_states, bool(optimizers))
    if not load_lr_scheduler_states:
        returned.add("lr_scheduler")
    extra = checkpoint.own["extra"] if progress and checkpoint.own else tree["extra"]
    client_state = extra if isinstance(extra, dict) else {}
    return str(checkpoint.main_file), {key: progress[key] for key in progress if key in returned} | client_state


def _on_any_rank(engine: Engine, found: bool) -> bool:
    """Machines may have folders of their own. The load then says which rank lacks the checkpoint."""
    return any(adapter.meet(engine.module, "load_checkpoint()", found))


def is_trusted() -> bool:
    """DeepSpeed's functions have no `weights_only`, so this takes torch's switch for code that passes none."""
    return os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")


def _trained_in(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    trained = ((name, param) for name, param in model.named_parameters() if param.requires_grad)
    return {name: state[name] for name, param in trained if name in state and state[name].shape == param.shape}


def _resume(engine: Engine, checkpoint: adapter.Checkpoint, progress: dict, scheduler: bool, scaler: bool) -> None:
    for name in _COUNTERS:
        if progress[name] is not None:  # Old releases lack `global_samples`.
            setattr(engine, name, progress[name])
    if scaler and engine.loss_scaler is not None and progress["loss_scaler"]:
        engine.loss_scaler.load_state_dict(progress["loss_scaler"])
    if scheduler and engine.lr_scheduler is not None:
        if progress["lr_scheduler"] is None:
            warnings.warn(f"plain-zero: {checkpoint.folder} has no scheduler, so that starts afresh.", stacklevel=4)
        else:
            engine.lr_scheduler.load_state_dict(checkpoint.schedule_for(engine.lr_scheduler, progress["lr_scheduler"]))


def save_16bit_model(
    engine: Engine,
    save_dir: str | os.PathLike,
    save_filename: str = "pytorch_model.bin",
    exclude_frozen_parameters: bool = False,
) -> bool:
    """Rank 0 writes the state dict in the dtype that the model computes in. At stage 3 the config has to allow that."""
    path = Path(save_dir, save_filename)
    if engine.zero_engine.config.stage == 3 and not engine.zero_gather_16bit_weights_on_model_save():
        if engine.global_rank == 0:
            log.warning("plain-zero: %s was not saved, since stage3_gather_16bit_weights_on_model_save is off", path)
        return False
    if engine.global_rank == 0:  # The others serve it, whatever they do next.
        state = engine.module.state_dict(keep_vars=True)
        on_cpu = functools.cache(adapter.copier(engine.module, save_dir))  # Tied weights stay tied.
        for name, value in list(state.items()):
            if exclude_frozen_parameters and isinstance(value, nn.Parameter) and not value.requires_grad:
                del state[name]
            elif isinstance(value, Tensor):
                state[name] = on_cpu(value)
        _replace(path, functools.partial(_save_as_stream, state))
    return True


def _save_as_stream(state: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:  # Given a path, torch would record the temporary name inside the file.
        torch.save(state, file)
