"""Makes the config.json of transformers name the dtype of the weights that are saved beside it.

`save_pretrained` takes that from the live parameters, which we may have cast to 16 bits. `from_pretrained` would then
round the fp32 weights of a `state_dict=` as it loads them.
"""

import contextvars
import functools
from typing import Any

import torch
from torch import nn

from .._base.imports import after_import
from .._params.param import PARAMS

# A model's config, and the dtype that it is to be saved with.
_saving: contextvars.ContextVar[tuple[Any, torch.dtype | None]] = contextvars.ContextVar("saving", default=(None, None))


@functools.cache
def install() -> None:
    after_import("transformers.modeling_utils", _change_savers)


def _change_savers(module: Any) -> None:
    model_class = module.PreTrainedModel
    config_class = getattr(module, "PreTrainedConfig", None) or module.PretrainedConfig  # its name before version 5
    save_model, save_config = model_class.save_pretrained, config_class.save_pretrained

    @functools.wraps(save_model)
    def save_model_noting_dtype(model: Any, *args: Any, **kwargs: Any) -> Any:
        token = _saving.set((model.config, _dtype_before_cast(model, kwargs.get("state_dict") or {})))
        try:
            return save_model(model, *args, **kwargs)
        finally:
            _saving.reset(token)

    @functools.wraps(save_config)
    def save_config_with_dtype(config: Any, *args: Any, **kwargs: Any) -> Any:
        saved, dtype = _saving.get()
        if config is saved and dtype is not None:
            config.dtype = str(dtype).removeprefix("torch.")
        return save_config(config, *args, **kwargs)

    model_class.save_pretrained, config_class.save_pretrained = save_model_noting_dtype, save_config_with_dtype


def _dtype_before_cast(model: nn.Module, state: dict[str, Any]) -> torch.dtype | None:
    """That of the parameter by which transformers goes, if `state` has it so."""
    name, param = next(((name, p) for name, p in model.named_parameters() if p.is_floating_point()), ("", None))
    if (zparam := PARAMS.get(id(param))) is not None and name in state and state[name].dtype == zparam.stored_dtype:
        return zparam.stored_dtype
    return None
