"""Gives values to a model that was built on the meta device, after it is sharded, so that no rank holds it whole."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._base import torch_modules, torch_tensors
from .._base.errors import ZeroError
from .._base.modes import internal
from .._comm.communicator import Communicator
from .._comm.coordinator import Coordinator
from .._params.model_params import ModelParams
from .._params.param import PARAMS
from .._stage3.unshard_manager import UnshardManager


def fill_with_nan(model: nn.Module, device: torch.device) -> set[Tensor]:
    """Replaces meta tensors by NaNs, so that one that is never initialised shows. Parameters take no memory yet."""

    def blank(tensor: Tensor) -> Tensor:
        value = torch.nan if tensor.is_floating_point() else 0
        return torch.full((), value, dtype=tensor.dtype, device=device).expand(tensor.shape)

    blanks: set[Tensor] = set()

    def fill(buffer: Tensor) -> Tensor:
        if buffer.is_meta:
            blanks.add(buffer := blank(buffer).clone())
        return buffer

    for param in model.parameters():
        if param.is_meta:
            if (zparam := PARAMS.get(id(param))) is not None:  # It is known from an optimizer that spans models.
                zparam.model.zparams.remove(zparam)
                zparam.forget()
            torch_tensors.renew(param, blank(param))
            blanks.add(param)
    torch_modules.map_buffers(model, fill)
    return blanks


def initialise(
    model: ModelParams,
    blanks: set[Tensor],
    init: Callable[[nn.Module], Any] | None,
    device: torch.device | None,
    coordinator: Coordinator,
    unshard: UnshardManager,
) -> None:
    """Runs the model's own initialisers on every rank with rank 0's random numbers. Each keeps its own shards."""
    with rank_0_generator(device, coordinator.comm), torch.no_grad():
        if init is not None:
            init(model.module)
        else:
            _reset(model.module, blanks, None, set())
    coordinator.meet("the initialisation of a model from the meta device")
    unshard.release_all()
    with internal():
        for bucket in {zparam.bucket for zparam in model.zparams if zparam.bucket}:
            if not bucket.weights.resident:
                bucket.writes.settle()
    if init is None:
        _refuse_blanks(model, blanks, coordinator.comm)


def _reset(module: Any, blanks: set[Tensor], pretrained: Any, seen: set[nn.Module]) -> None:
    if module in seen:
        return
    seen.add(module)
    pretrained = module if callable(getattr(type(module), "_init_weights", None)) else pretrained
    for child in module.children():
        _reset(child, blanks, pretrained, seen)
    if hasattr(module, "reset_lora_parameters"):  # PEFT starts B at zero
        for adapter, layer in (*module.lora_A.items(), *module.lora_embedding_A.items()):
            if any(p in blanks for p in ([layer] if isinstance(layer, Tensor) else layer.parameters())):
                module.reset_lora_parameters(adapter, True)
        return
    # A parent's initialiser may also rewrite its children, so it runs only where that can destroy nothing.
    own, below = torch_modules.own_tensors(module), list(module.parameters())
    if not (any(t in blanks for t in own) or (below and all(p in blanks for p in below))):
        return
    kept = [(t, t.clone()) for t in dict.fromkeys((*own, *below)) if t not in blanks]
    if pretrained is not None:
        pretrained._init_weights(module)
    elif reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
        reset()
    for tensor, value in kept:
        tensor.copy_(value)


@contextlib.contextmanager
def rank_0_generator(device: torch.device | None, comm: Communicator) -> Iterator[None]:
    """A rank that was seeded differently gets its own state back."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index])
    mine = [generator.get_state() for generator in generators]
    first = comm.broadcast_object(mine, 0)
    for generator, state in zip(generators, first):
        generator.set_state(state)
    try:
        yield
    finally:
        for generator, own, state in zip(generators, mine, first):
            if not own.equal(state):
                generator.set_state(own)


def _refuse_blanks(model: ModelParams, blanks: set[Tensor], comm: Communicator) -> None:
    with internal():
        parts = {z.name: z.weight if z.bucket else z.param for z in model.zparams if z.param in blanks}
        parts |= {name: buffer for name, buffer in model.module.named_buffers() if buffer in blanks}
        missed = [name for name, part in parts.items() if part.isnan().any()]
        missed = sorted({name for names in comm.exchange(missed) for name in names})
    if missed:
        raise ZeroError(
            f"The model was built on the meta device, and no reset_parameters() or _init_weights() gave values to "
            f"{', '.join(missed[:5])}{' and others' * (len(missed) > 5)}. Add that method to their modules, or pass "
            "shard(..., init=function) with a function that initialises or loads the whole model."
        )
