"""All that an adapter for a training framework may call, beside the public `shard`, `Engine` and `ZeroConfig`.

It is internal to plain-zero, so these names may change. An adapter has no collective or shard arithmetic of its own.

    importing     require, after_import
    settings      make_config, for_engine, agreed, accumulation, model_state, take_rank_from_slurm
                  `deepspeed_files` has what a DeepSpeed config describes
    building      shard_while_loading, expect_sharded_init, is_in_shards, gather_for_workers
    training      engine_of, add_optimizer, empty_loss, join, meet, detach_if_room, require_sharding_before_training
    in backward   multiply_gradients, backward_id, at_end_of_backward
    parameters    master_of, set_master, optimizer_state_of, set_optimizer_state, broadcast_weights, of_every_rank,
                  keeping_gathered
    saving        stored_state_dict, full_state_dict, joined_state_dict, copier, snapshot, wait_for_saves, random_state
    loading       is_checkpoint, holds_checkpoint, is_deepspeeds, open_checkpoint, set_random_state
    unsharded     read_alone, read_weights, with_base, reading
"""

import dataclasses
import os
import random
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from . import _settings as deepspeed_files
from ._base.errors import ZeroError
from ._base.imports import after_import, require
from ._base.torch_autograd import at_end_of_backward, backward_id
from ._checkpoint.format import is_checkpoint
from ._checkpoint.load import Checkpoint
from ._checkpoint.locate import holds_checkpoint, is_deepspeeds
from ._checkpoint.read import reading
from ._checkpoint.snapshot import Snapshot
from ._checkpoint.unsharded import read_alone, read_weights, with_base
from ._comm.launch import take_rank_from_slurm
from ._hooks import Hook
from ._model.building import expect as expect_sharded_init
from ._model.estimate import model_state
from ._model.parameter_access import (
    broadcast_weights,
    keeping_gathered,
    master_of,
    of_every_rank,
    optimizer_state_of,
    set_master,
    set_optimizer_state,
)
from ._model.pretrained import shard_while_loading
from ._model.save_pretrained import spill_for
from ._model.services import Services, all_services, services_for
from ._model.sharded_model import sharded_model_of
from ._optim.sharded_optimizer import CONVERTED
from ._params import init_shards
from ._params.exact import whole_state_dict
from ._params.model_params import models_of
from ._params.split import even_numel
from ._settings._sections import Sections
from ._storage import machine
from .config import ZeroConfig
from .engine import Engine

__all__ = [
    "Checkpoint", "Snapshot", "accumulation", "add_optimizer", "after_import", "agreed", "at_end_of_backward",
    "backward_id", "broadcast_weights", "copier", "deepspeed_files", "detach_if_room", "empty_loss", "engine_of",
    "expect_sharded_init", "for_engine", "full_state_dict", "gather_for_workers", "holds_checkpoint", "is_checkpoint",
    "is_deepspeeds", "is_in_shards", "join", "joined_state_dict", "keeping_gathered", "make_config", "master_of",
    "meet", "model_state", "multiply_gradients", "of_every_rank", "open_checkpoint", "optimizer_state_of",
    "random_state", "read_alone", "read_weights", "reading", "require", "require_sharding_before_training",
    "set_master", "set_optimizer_state", "set_random_state", "shard_while_loading", "snapshot", "stored_state_dict",
    "take_rank_from_slurm", "wait_for_saves", "with_base",
]  # fmt: skip

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}

# Settings


def make_config(config: ZeroConfig | Mapping | str | os.PathLike | None, **settings: Any) -> ZeroConfig:
    """From a config or a DeepSpeed file, and keywords. A keyword may fill in a file's "auto", but not contradict it."""
    if config is None or isinstance(config, ZeroConfig):
        return (config or ZeroConfig()).replace(**settings)
    fields = deepspeed_files.read(config, script_stage=settings.get("stage", 0))
    for name in settings.keys() & fields.keys():
        agreed(name, fields[name] or None, fields["source"], settings[name], "the script")
    return ZeroConfig().replace(**fields | settings)


def for_engine(config: ZeroConfig, precision: str | None, device: torch.device, autocast: bool = True) -> ZeroConfig:
    """What to give `shard`: the config less what the framework applies itself.

    `precision` is the framework's "fp16" or "bf16", if any. It sets the weights' dtype, unless the user has.
    """
    return dataclasses.replace(
        config,
        param_dtype=config.param_dtype or _DTYPES.get(precision or ""),
        device=config.device or device,
        broadcast_buffers=config.broadcast_buffers is not False,
        gradient_clipping=None,
        gradient_accumulation_steps=None,
        sections=Sections(
            skips_overflow=config.sections.skips_overflow,
            in_memory=config.sections.in_memory,
            autocast=autocast and precision in _DTYPES,
        ),
    )


def agreed(what: str, file_value: Any, file: str | None, script_value: Any, script: str) -> Any:
    """The one value that was given, or None. Two different ones are an error."""
    if file_value is not None and script_value is not None and file_value != script_value:
        raise ValueError(
            f"{what} is {file_value} in {file or 'the ZeRO settings'}, but {script_value} in {script}. "
            'Make them the same, or set it in one place only (in a DeepSpeed file, write "auto").'
        )
    return script_value if file_value is None else file_value


def accumulation(config: ZeroConfig, world: int, steps: int | None, micro: int | None, script: str) -> int | None:
    """The accumulation steps, after checking them and the batch sizes against the script's."""
    file, sections = config.source, config.sections
    steps = agreed("gradient_accumulation_steps", config.gradient_accumulation_steps, file, steps, script)
    micro = agreed("The batch size a device", sections.micro_batch_size, file, micro, script)
    if sections.batch_size and micro:
        steps = steps or max(sections.batch_size // (micro * world), 1)
        total = f"{script} ({micro} a device x {steps} accumulation steps x {world} ranks)"
        agreed("train_batch_size", sections.batch_size, file, micro * steps * world, total)
    return steps


# Training


def engine_of(model: nn.Module) -> Engine | None:
    """The engine of a sharded model, also if torch.compile has wrapped that since."""
    inner = getattr(model, "_orig_mod", model)
    for services in all_services():
        for sharded in services.models:
            if sharded.module is model or sharded.module is inner:
                return Engine(sharded_model_of(sharded))
    return None


def add_optimizer(optimizer: Optimizer) -> None:
    """To each sharded model that it has parameters of and does not know it yet. Every rank calls it."""
    known = CONVERTED[id(optimizer)].models if id(optimizer) in CONVERTED else ()
    for model in models_of(param for group in optimizer.param_groups for param in group["params"]):
        if model not in known:
            Engine(sharded_model_of(model)).add_optimizer(optimizer)


def require_sharding_before_training(model: nn.Module, error: str) -> None:
    """Until the model has been sharded, a forward that builds a graph raises `error`."""

    def check(module: nn.Module, args: tuple) -> None:
        if models_of(module.parameters()):
            handle.remove()
        elif torch.is_grad_enabled() and module.training:
            raise ZeroError(error)

    handle = model.register_forward_pre_hook(Hook(check))


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, param: Tensor) -> Tensor:
        return torch.zeros((), device=param.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:  # type: ignore[override]
        return None


def empty_loss(engine: Engine) -> Tensor:
    """A loss whose backward gives no gradient, and still meets the other ranks' backward."""
    return _NoGradient.apply(next(param for param in engine.model.parameters() if param.requires_grad))


def join(config: ZeroConfig, note: Any) -> Any:
    """For a rank that has run out of data. It takes part in the others' steps, and returns the last one's `note`."""
    services = _services(config)
    return services.comm.broadcast_object(note, source=services.join())


def meet(model: nn.Module, label: str, note: Any) -> list[Any]:
    """Every rank's `note`, once all are at `label`. A rank that ran no backward has its gradients by then."""
    engine = engine_of(model)
    return [note] if engine is None else engine._services.coordinator.meet(label, note)


def multiply_gradients(engine: Engine, factor: Callable[[], float]) -> None:
    """From now on, each gradient that a backward adds to a parameter of the model is multiplied by `factor()`.

    That happens in fp32, after the gradient has travelled. The ranks' factors may differ.
    """
    engine._params.gradient_factor = factor


def detach_if_room(engine: Engine, device: torch.device) -> bool:
    """Gives users a plain model back after training, unless it is one that only fits sharded. Every rank calls it."""
    size = sum(even_numel(param) * 4 for param in engine.model.parameters())
    coordinator = engine._services.coordinator
    fits = all(coordinator.meet("the end of training", machine.has_room(size, device)))
    if fits and engine.attached:  # One that has never been whole need not become so just to be saved.
        engine._sharded.detach(device, plain_state=False, lazily=engine._sharded.placer.was_never_whole)
    return fits


# Saving and loading


def stored_state_dict(
    model: nn.Module, keep: bool, wanted: Callable[[str], bool] | None = None, folder: str | os.PathLike | None = None
) -> dict[str, Any]:
    """The state as `detach` would leave it, on the CPU. A rank that does not `keep` it only helps.

    If it is to be saved to `folder`, a large stage-3 model waits there and not in memory.
    """
    spill = None if folder is None else spill_for(model, folder)
    return whole_state_dict(model, keep, as_stored=True, wanted=wanted, spill=spill)


def joined_state_dict(model: nn.Module, keep: bool) -> dict[str, Any]:
    """Of a model that has DTensors and is not sharded, with those whole. Every rank calls it."""
    state = {}
    for name, value in model.state_dict().items():
        whole = value.full_tensor() if isinstance(value, DTensor) else value
        if keep:
            state[name] = whole.cpu() if isinstance(whole, Tensor) else whole
    return state


def copier(model: nn.Module, folder: str | os.PathLike) -> Callable[[Tensor], Tensor]:
    """Copies a tensor of the model to the CPU, to be saved to `folder`. Those of a large stage-3 model wait there."""
    spill = spill_for(model, folder)
    return lambda tensor: tensor.data.to("cpu", copy=True) if spill is None else spill(tensor.data)


def full_state_dict(engine: Engine) -> dict[str, Any]:
    """Like the engine's own. That of a model that has never been whole is mapped from temporary files."""
    folder = os.path.expanduser(engine.config.offload_path or tempfile.gettempdir())
    spill = spill_for(engine.model, folder) if engine._sharded.placer.was_never_whole else None
    return whole_state_dict(engine.model, keep=True, as_stored=False, spill=spill)


def gather_for_workers(config: ZeroConfig) -> None:
    """A DataLoader's workers cannot gather. This makes whole the loaded models that no engine took, if they fit."""
    _services(config).init_keeper.gather_all_if_room()


def is_in_shards(model: nn.Module) -> bool:
    """Whether it has an engine, or parameters that `sharded_init` holds."""
    return engine_of(model) is not None or any(map(init_shards.keeper_of, model.parameters()))


def snapshot(config: ZeroConfig) -> Snapshot:
    """Begins a sharded checkpoint."""
    return _services(config).snapshot()


def open_checkpoint(
    config: ZeroConfig, folder: str | os.PathLike, trusted: bool = False, weights_alone: bool = False
) -> Checkpoint:
    """Every rank calls it. If the folder is `trusted`, its files can run code."""
    return _services(config).open_checkpoint(folder, trusted, weights_alone)


def wait_for_saves() -> None:
    """For those in the background. It raises what they raised."""
    for services in all_services():
        services.saver.wait()


def random_state(device: torch.device) -> dict[str, Any]:
    """In types that a restricted unpickler takes."""
    kind, keys, *rest = numpy.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, numpy.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)


def _services(config: ZeroConfig) -> Services:
    return services_for(config, torch.device("cpu"))
