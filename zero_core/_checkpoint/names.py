"""The names by which a checkpoint knows parameters."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._params.model_params import ModelParams, models_of


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")  # from torch.compile


def parameter_names(optimizer: Optimizer, models: Sequence[nn.Module]) -> tuple[list[str], dict[str, Tensor]]:
    """The optimizer's parameters' names, and those parameters that are in none of the models."""
    known: dict[Tensor, str] = {}
    for number, model in enumerate(models):
        for name, param in model.named_parameters():
            known.setdefault(param, f"model{number}:{plain_name(name)}" if number else plain_name(name))
    params = [param for group in optimizer.param_groups for param in group["params"]]
    loose = {f"loose:{index}": param for index, param in enumerate(p for p in params if p not in known)}
    known |= {param: name for name, param in loose.items()}
    return [known[param] for param in params], loose


def saved_names(saved: dict[str, Any]) -> set[str]:
    """The models' parameters that a saved optimizer trained."""
    return {name for group in saved["param_groups"] for name in group["params"] if name not in saved["loose"]}


def some(names: list[str]) -> str:
    shown = ", ".join(names[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"


def sharded_models_in(modules: Sequence[nn.Module]) -> list[ModelParams]:
    """A sharded model may be wrapped in one of these, as by torch.compile."""
    inner = {id(each) for module in modules for each in module.modules()}
    found = models_of(param for module in modules for param in module.parameters())
    return [model for model in found if id(model.module) in inner]
