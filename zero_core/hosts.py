"""What the Lightning and Accelerate adapters share. Internal to plain-zero: these names may change."""

import dataclasses
import os
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ._checkpoint._contents import Checkpoint as Checkpoint
from ._checkpoint._contents import Snapshot as Snapshot
from ._checkpoint._format import is_checkpoint as is_checkpoint
from ._host import free_memory, ranks_here
from ._optimizer import CONVERTED, join_until_all_run_out
from ._runtime import Runtime, known_runtimes, runtime_for
from ._settings._deepspeed import read as read_deepspeed
from ._settings._loss_scaler import LossScaler as LossScaler
from ._settings._sections import Sections
from ._settings._sections import WarmupSchedule as WarmupSchedule
from ._settings._sections import build_optimizer as build_optimizer
from ._settings._text_files import check_depth as check_depth
from ._settings._text_files import read_json as read_json
from ._settings._text_files import read_text as read_text
from ._settings._text_files import suggestion as suggestion
from ._settings._text_files import typed as typed
from ._settings._text_files import unique_keys as unique_keys
from ._slots import SLOTS
from .config import ZeroConfig
from .engine import Engine

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}

# Settings


def make_config(config: ZeroConfig | Mapping | str | os.PathLike | None, **settings: Any) -> ZeroConfig:
    """From a config or a DeepSpeed file, and keywords. A keyword may fill in a file's "auto", but not contradict it."""
    if config is None or isinstance(config, ZeroConfig):
        return (config or ZeroConfig()).replace(**settings)
    fields = read_deepspeed(config, script_stage=settings.get("stage", 0))
    for name in settings.keys() & fields.keys():
        agreed(name, fields[name] or None, fields["source"], settings[name], "the script")
    return ZeroConfig().replace(**fields | settings)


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


def for_engine(config: ZeroConfig, precision: str | None, device: torch.device, autocast: bool = True) -> ZeroConfig:
    """Less what the framework applies itself. Its mixed precision sets the weights' dtype, unless the user has."""
    return dataclasses.replace(
        config,
        param_dtype=config.param_dtype or DTYPES.get(precision or ""),
        device=config.device or device,
        gradient_clipping=None,
        gradient_accumulation_steps=None,
        broadcast_buffers=config.broadcast_buffers is not False,
        sections=Sections(skips_overflow=config.sections.skips_overflow, autocast=autocast and precision in DTYPES),
    )


# Engines


def engine_of(model: nn.Module) -> Engine | None:
    inner = getattr(model, "_orig_mod", model)
    owners = (owner for runtime in known_runtimes() for owner in runtime.models)
    return next((Engine(owner) for owner in owners if owner.model is model or owner.model is inner), None)


def add_optimizer(optimizer: Optimizer) -> None:
    """To each sharded model that it has parameters of and does not know it yet."""
    slots = (SLOTS.get(id(param)) for group in optimizer.param_groups for param in group["params"])
    known = CONVERTED[id(optimizer)].models if id(optimizer) in CONVERTED else ()
    for owner in dict.fromkeys(slot.owner for slot in slots if slot):
        if owner not in known:
            Engine(owner).add_optimizer(optimizer)


def join(config: ZeroConfig, note: Any) -> Any:
    """For a rank that has run out of data. Returns the `note` of the rank that went on for longest."""
    return join_until_all_run_out(runtime(config), note)


def detach_if_room(engine: Engine, device: torch.device) -> bool:
    """Gives users a plain model back after training, unless it is one that only fits sharded."""
    size, wire = sum(param.numel() * 4 for param in engine.model.parameters()), engine._owner.runtime.wire
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory / 2
    else:
        room = (free_memory() or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) / 2 / ranks_here()
    engine.barrier()
    if fits := all(wire.exchange(size < room)):
        engine.detach(device, optimizer_state=False)
    return fits


def stored_state_dict(engine: Engine, keep: bool, wanted: Callable[[str], bool] = lambda name: True) -> dict[str, Any]:
    """The state as `detach` would leave it, on the CPU. A rank that does not `keep` it only helps."""
    return engine._whole_state(keep, wanted, lambda slot, value: slot.stored)


class _Nothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, param: Tensor) -> Tensor:
        return torch.zeros((), device=param.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:  # type: ignore[override]
        return None


def empty_loss(engine: Engine) -> Tensor:
    """A loss whose backward gives no gradient, and still meets the other ranks' backward."""
    return _Nothing.apply(next(param for param in engine.model.parameters() if param.requires_grad))


# Checkpoints


def runtime(config: ZeroConfig) -> Runtime:
    return runtime_for(config, torch.device("cpu"))


def wait_for_saves() -> None:
    for known in known_runtimes():
        known.saver.wait()


def random_state(device: torch.device) -> dict[str, Any]:
    """In types that a restricted unpickler takes."""
    kind, keys, *rest = numpy.random.get_state()
    cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    keys = numpy.asarray(keys).tolist()  # type: ignore[assignment]
    return {"python": random.getstate(), "numpy": (kind, keys, *rest), "torch": torch.get_rng_state(), "cuda": cuda}


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)
