"""Gives values to a model that was built on the meta device, after it is sharded, so that no rank holds it whole."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from . import _torch
from ._errors import ZeroError
from ._slots import SLOTS

if TYPE_CHECKING:
    from ._model import ShardedModel


def poison(model: nn.Module, device: torch.device) -> set[Tensor]:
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
            if (slot := SLOTS.pop(id(param), None)) is not None:  # known from an optimizer that spans models
                slot.owner.slots.remove(slot)
                slot.node = None
            _torch.renew(param, blank(param))
            blanks.add(param)
    _torch.map_buffers(model, fill)
    return blanks


def initialise(owner: "ShardedModel", blanks: set[Tensor], init: Callable[[nn.Module], Any] | None) -> None:
    """Runs the model's own initialisers on every rank with rank 0's random numbers; each keeps its own pieces."""
    with _rank_0_generator(owner), torch.no_grad():
        if init is not None:
            init(owner.model)
        else:
            _reset(owner.model, blanks, None, set())
    owner.runtime.coordinator.meet("the initialisation of a model from the meta device")
    owner.runtime.window.release_all()
    with _torch.internal():
        for bucket in {slot.bucket for slot in owner.slots if slot.bucket and slot.bucket.unit}:
            bucket.writes.settle()
    if init is None:
        _refuse_blanks(owner, blanks)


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
    own, below = _torch.own_tensors(module), list(module.parameters())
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
def _rank_0_generator(owner: "ShardedModel") -> Iterator[None]:
    """A rank that was seeded differently gets its own state back."""
    generators = [torch.default_generator]
    if owner.device is not None and owner.device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[owner.device.index])
    mine = [generator.get_state() for generator in generators]
    first = owner.runtime.wire.send_to_all(mine, 0)
    for generator, state in zip(generators, first):
        generator.set_state(state)
    yield
    for generator, own, state in zip(generators, mine, first):
        if not own.equal(state):
            generator.set_state(own)


def _refuse_blanks(owner: "ShardedModel", blanks: set[Tensor]) -> None:
    with _torch.internal():
        pieces = {s.name: s.weight if s.bucket else s.param for s in owner.slots if s.param in blanks}
        pieces |= {name: buffer for name, buffer in owner.model.named_buffers() if buffer in blanks}
        missed = [name for name, piece in pieces.items() if piece.isnan().any()]
        missed = sorted({name for names in owner.runtime.wire.exchange(missed) for name in names})
    if missed:
        raise ZeroError(
            f"The model was built on the meta device, and no reset_parameters() or _init_weights() gave values to "
            f"{', '.join(missed[:5])}{' and others' * (len(missed) > 5)}. Add that method to their modules, or pass "
            "shard(..., init=function) with a function that initialises or loads the whole model."
        )
