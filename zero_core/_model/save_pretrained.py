"""Lets `save_pretrained` write a model that no rank has room for.

The libraries take a whole `state_dict()` before they write. While they do, its tensors are spilled to the same folder.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._base import torch_tensors
from .._base.imports import after_import
from .._base.modes import internal
from .._params import init_shards
from .._params.param import PARAMS
from .._stage3.gather_on_access import GatherOnAccess
from .._storage.spill import Spill

SMALLEST = 2**25  # bytes; less is simply gathered
_MARGIN = 1.05  # for the library's other files
_SAVERS = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
    "peft.peft_model": "PeftModel",
}


def spill_for(model: nn.Module, folder: str | os.PathLike) -> Spill | None:
    """None unless enough of the model is in shards."""
    if sum(param.nbytes for param in model.parameters() if isinstance(param, GatherOnAccess)) <= SMALLEST:
        return None
    size = sum(buffer.nbytes for buffer in model.buffers())
    for param in model.parameters():
        stored = zparam.stored_dtype if (zparam := PARAMS.get(id(param))) else param.dtype
        size += param.numel() * max(stored.itemsize, param.itemsize)
    return Spill(folder, reserve=int(size * _MARGIN))


@functools.cache
def install() -> None:
    for module, class_name in _SAVERS.items():
        after_import(module, functools.partial(_change_saver, class_name))


def _change_saver(class_name: str, module: Any) -> None:
    cls = getattr(module, class_name)
    cls.save_pretrained = _spilling(cls.save_pretrained)


def _spilling(save: Callable) -> Callable:
    @functools.wraps(save)
    def save_pretrained(model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        spill = spill_for(model, save_directory)
        with contextlib.nullcontext() if spill is None else _spilling_state(model, spill):
            return save(model, save_directory, *args, **kwargs)

    return save_pretrained


@contextlib.contextmanager
def _spilling_state(model: Any, spill: Spill) -> Iterator[None]:
    copies: dict[Tensor, Tensor] = {}  # Tied weights get the same, and so stay tied.
    saves_adapters = hasattr(type(model), "get_base_model") or getattr(model, "_hf_peft_config_loaded", False)

    def after_state_dict(module: nn.Module, state: dict, prefix: str, metadata: Any) -> None:
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            value = state.get(prefix + name)
            if value is None or value is param or torch_tensors.is_wrapper(value) or value.shape != param.shape:
                continue
            if saves_adapters and not param.requires_grad and "lora_" not in prefix + name:
                state[prefix + name] = param  # It will hardly be read, and is gathered if it is.
                continue
            if param not in copies:
                init_shards.gather([value])
                with internal():
                    copies[param] = spill(value)
            state[prefix + name] = copies[param]

    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.enter_context(module.register_state_dict_post_hook(after_state_dict))
        undo.enter_context(_SpillingCopies(spill))
        yield


class _SpillingCopies(TorchFunctionMode):
    """transformers cuts the fused tensors of all experts apart, and keeps every copy until it has the last."""

    def __init__(self, spill: Spill) -> None:
        super().__init__()
        self._spill = spill

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is Tensor.contiguous and len(args) == 1 and not kwargs:
            tensor = args[0]
            if type(tensor) is Tensor and tensor.is_cpu and not (tensor.requires_grad or tensor.is_contiguous()):
                return self._spill(tensor)
        return func(*args, **(kwargs or {}))
