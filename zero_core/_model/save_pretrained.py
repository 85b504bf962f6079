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
from .._stage3.gather_on_access import GatherOnAccess
from .._storage.spill import spilled

SMALLEST = 2**25  # bytes; less is simply gathered
_SAVERS = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
    "peft.peft_model": "PeftModel",
}


def is_worth_spilling(model: nn.Module) -> bool:
    return sum(param.nbytes for param in model.parameters() if isinstance(param, GatherOnAccess)) > SMALLEST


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
        with _state_in(save_directory, model) if is_worth_spilling(model) else contextlib.nullcontext():
            return save(model, save_directory, *args, **kwargs)

    return save_pretrained


@contextlib.contextmanager
def _state_in(folder: str | os.PathLike, model: Any) -> Iterator[None]:
    copies: dict[Tensor, Tensor] = {}  # Tied weights get the same, and so stay tied.
    saves_adapters = hasattr(type(model), "get_base_model") or getattr(model, "_hf_peft_config_loaded", False)

    def spill(module: nn.Module, state: dict, prefix: str, metadata: Any) -> None:
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            value = state.get(prefix + name)
            if value is None or value is param or torch_tensors.is_wrapper(value) or value.shape != param.shape:
                continue
            if saves_adapters and not param.requires_grad and "lora_" not in prefix + name:
                state[prefix + name] = param  # It will hardly be read, and is gathered if it is.
                continue
            if param not in copies:
                with internal():
                    copies[param] = spilled(value, value.dtype, folder)
            state[prefix + name] = copies[param]

    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.enter_context(module.register_state_dict_post_hook(spill))
        undo.enter_context(_SpillingCopies(folder))
        yield


class _SpillingCopies(TorchFunctionMode):
    """transformers cuts the fused tensors of all experts apart, and keeps every copy until it has the last."""

    def __init__(self, folder: str | os.PathLike) -> None:
        super().__init__()
        self._folder = folder

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is Tensor.contiguous and len(args) == 1 and not kwargs:
            tensor = args[0]
            if type(tensor) is Tensor and tensor.is_cpu and not (tensor.requires_grad or tensor.is_contiguous()):
                return spilled(tensor.contiguous(), tensor.dtype, self._folder)
        return func(*args, **(kwargs or {}))
