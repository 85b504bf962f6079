"""What the Trainer needs to know of PEFT in order to save and load a sharded model."""

import sys
import warnings
from typing import Any

import torch


def is_peft_model(model: Any) -> bool:
    peft = sys.modules.get("peft")  # It need not be installed, and whoever has such a model has imported it.
    return peft is not None and isinstance(model, peft.PeftModel)


def _saved_adapters(model: Any) -> list[str]:
    """The adapters that `save_pretrained` writes in place of the whole model.

    A `peft_config` does not tell: a model from `inject_adapter_in_model` has one, and is saved whole.
    """
    if is_peft_model(model):
        return list(model.peft_config)
    added_by_transformers = getattr(model, "_hf_peft_config_loaded", False)
    return model.active_adapters() if added_by_transformers else []


def names_to_gather(model: Any, state: dict[str, Any]) -> set[str]:
    """The names in `state`, which is `model.state_dict(keep_vars=True)`, less a frozen base that PEFT leaves out."""
    if not (adapters := _saved_adapters(model)):
        return set(state)
    from peft import get_peft_model_state_dict

    # PEFT's choice depends on the method, its options and the base model's vocabulary, so ask PEFT. It renames what it
    # picks, but hands back the same objects. Its warnings will come again when it saves.
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        picked = [value for name in adapters for value in get_peft_model_state_dict(model, dict(state), name).values()]
    ids = set(map(id, picked))
    # Some methods, such as AdaLoRA, save what they compute from their trainable weights.
    return {name for name, value in state.items() if id(value) in ids or getattr(value, "requires_grad", False)}
