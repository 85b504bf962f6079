"""A model's weights, whole and one after another, as an inference engine takes them."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._base.errors import ZeroError
from .._base.modes import internal
from .._checkpoint.names import plain_name
from .._params import sleeping
from .._params.bucket import Bucket
from .._params.exact import exact_values, whole_values
from .._params.param import PARAMS, ZeroParam
from .admission import is_unusual
from .placement import is_quantised

_PEFT_WRAPPING = "base_model.model."


def iter_weights(model: nn.Module, dtype: torch.dtype | None, merge_adapters: bool) -> Iterator[tuple[str, Tensor]]:
    """One rank alone may ask."""
    state = {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    layers = dict(_adapter_layers(model, "")) if merge_adapters else {}
    wrappers = _peft_models(model) if merge_adapters else []
    for outer in wrappers:  # Some adapters, such as VeRA, keep tensors beside the model.
        state = {
            name: t
            for name, t in state.items()
            if name.startswith(outer + _PEFT_WRAPPING) or not name.startswith(outer)
        }
    reader = _Reader(state.values())

    def entry(name: str, value: Tensor, own_dtype: torch.dtype, is_packed: bool) -> tuple[str, Tensor]:
        for prefix in wrappers:
            name = prefix + name.removeprefix(prefix + _PEFT_WRAPPING) if name.startswith(prefix) else name
        is_cast = dtype is not None and value.is_floating_point() and not is_packed
        return plain_name(name), value.to(dtype if is_cast else own_dtype)

    merged: set[str] = set()
    for name, tensor in state.items():
        prefix = _prefix_among(name, layers)
        if prefix is None:
            yield entry(name, reader.read(tensor), tensor.dtype, _is_packed(name, tensor))
        elif prefix not in merged:
            merged.add(prefix)
            base = getattr(layers[prefix], "get_base_layer", lambda: None)()
            weight = getattr(base, "weight", None)
            for inner, value in _merged(layers[prefix], reader).items():
                own_dtype = weight.dtype if inner in ("weight", "bias") and _is_float(weight) else value.dtype  # type: ignore[union-attr]
                yield entry(prefix + inner, value.detach(), own_dtype, _is_packed(inner, value))


class _Reader:
    """Gives copies at master precision. A bucket is gathered once, and kept until all of it has been read."""

    def __init__(self, to_read: Iterable[Tensor]) -> None:
        zparams = (PARAMS.get(id(tensor)) for tensor in to_read)
        self._left = Counter(zparam.bucket for zparam in zparams if zparam and zparam.bucket)
        self._gathered: dict[Bucket, dict[ZeroParam, Tensor]] = {}

    def read(self, tensor: Tensor) -> Tensor:
        zparam = PARAMS.get(id(tensor))
        with internal():
            if zparam is not None and zparam.split is not None:
                return next(whole_values([zparam]))[1].to(tensor.device, copy=True)
            if zparam is None or (bucket := zparam.bucket) is None:
                return sleeping.values_of(tensor).to(tensor.device, copy=True)
            if bucket not in self._gathered:
                self._gathered[bucket] = dict(exact_values(bucket.members))
            value = self._gathered[bucket][zparam]
            self._left[bucket] -= 1
            if self._left[bucket] <= 0:
                del self._gathered[bucket]
            return value.to(tensor.device, copy=True)


def _is_float(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_floating_point() and not is_quantised(tensor)


def _is_packed(name: str, tensor: Tensor) -> bool:
    """A quantised weight, or one of the scales that bitsandbytes lists after it."""
    return is_quantised(tensor) or ".weight." in f".{name}" or tensor.itemsize == 1


def _prefix_among(name: str, prefixes: dict[str, nn.Module]) -> str | None:
    ends = (index + 1 for index, character in enumerate(name) if character == ".")
    return next((name[:end] for end in ends if name[:end] in prefixes), None)


# PEFT is known by its methods, since the core does not import it.


def _adapter_layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that `merge_and_unload` would replace."""
    for name, child in module.named_children():
        cls = type(child)
        if hasattr(cls, "unload_and_optionally_merge_module") or hasattr(cls, "get_base_layer"):
            yield f"{prefix}{name}.", child
        else:
            yield from _adapter_layers(child, f"{prefix}{name}.")


def _peft_models(model: nn.Module) -> list[str]:
    prefixes = []
    for name, module in model.named_modules():
        if hasattr(type(module), "get_base_model"):
            if module.active_peft_config.is_prompt_learning:
                raise ZeroError("A learned prompt cannot be merged into the weights. Pass merge_adapters=False.")
            prefixes.append(f"{name}." if name else "")
    return prefixes


def _merged(layer: Any, reader: _Reader) -> dict[str, Tensor]:
    """PEFT's own merge, on a plain copy of one layer."""
    copies: dict[int, Any] = {}
    for param in layer.parameters():
        zparam = PARAMS.get(id(param))
        if not is_quantised(param) and not is_unusual(zparam.param if zparam else param):
            value = reader.read(param).to(zparam.stored_dtype if zparam and zparam.bucket else param.dtype)
            copies[id(param)] = nn.Parameter(value, requires_grad=False)
    layer = copy.deepcopy(layer, copies)
    is_off = getattr(layer, "disable_adapters", False)
    with torch.no_grad():
        if hasattr(layer, "unload_and_optionally_merge_module"):
            if is_off and hasattr(layer, "original_module"):
                return layer.original_module.state_dict(keep_vars=True)
            plain = layer.unload_and_optionally_merge_module(merge=not is_off, safe_merge=False, adapter_names=None)
            return plain.state_dict(keep_vars=True)
        if not is_off and not set(layer.active_adapters) <= set(layer.merged_adapters):
            layer.merge()
        return layer.get_base_layer().state_dict(keep_vars=True)
