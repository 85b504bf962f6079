"""Fits an optimizer that was saved through DeepSpeed's API to a live one.

DeepSpeed records no class, and scripts change it freely: FusedAdam becomes DeepSpeedCPUAdam with offload. It also drops
frozen parameters and empty groups. So the entry is rewritten in the live optimizer's own class and groups.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..names import parameter_names, some
from . import partitions

Members = dict[str, Tensor]  # the parameters of one live group, by name

# These belong to the live optimizer's class or to its implementation, and not to the run.
_NOT_CARRIED = {"foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay", "param_names"}
# Which of these a group has tells Adam, Lion, Adagrad, SGD and the rest apart.
_TELLING = {"betas", "eps", "momentum", "alpha", "rho", "max_coeff"}


class Misfit(Exception):
    """Its text ends a sentence about the checkpoint."""


def fitted(optimizer: Optimizer, saved: dict[str, Any], models: Sequence[nn.Module]) -> dict[str, Any]:
    """The entry that `Snapshot.optimizer` would have made of the live optimizer in the saved state."""
    if "unreadable" in saved:
        raise Misfit(saved["unreadable"])
    if saved["class"] is None and type(optimizer).__name__ == "Adafactor" and "by_position" not in saved:
        raise Misfit("holds state for flat partitions, which Adafactor cannot use for whole tensors")
    names = iter(parameter_names(optimizer, models)[0])
    live = [{next(names): param for param in group["params"]} for group in optimizer.param_groups]
    if "by_position" in saved:
        saved = saved | _named(saved, [members for members in live if members])

    saved_groups = {name: group for group in saved["param_groups"] for name in group["params"]}
    params = {name: param for members in live for name, param in members.items()}
    if lacking := [name for name in _trained(params) if name not in saved_groups]:
        raise Misfit(f"holds an optimizer that did not train {some(lacking)}")
    if further := [name for name in saved["state"] if name in saved_groups and name not in params]:
        raise Misfit(f"holds an optimizer that also trained {some(further)}")
    groups = [
        _group(optimizer, own, list(members), [saved_groups[name] for name in members if name in saved_groups])
        for own, members in zip(optimizer.param_groups, live)
    ]
    states = {
        name: _state(optimizer, saved["state"][name], saved_groups[name]) for name in params if name in saved["state"]
    }
    entry = {"class": type(optimizer).__name__, "state": states, "param_groups": groups, "loose": saved["loose"]}
    return entry | {key: saved[key] for key in ("built_with", "masters") if key in saved}


def _trained(members: Members) -> Members:
    return {name: param for name, param in members.items() if param.requires_grad and param.numel()}


def _group(optimizer: Optimizer, own: dict[str, Any], names: list[str], saved: list[dict]) -> dict[str, Any]:
    """`saved` has the saved group of each of its parameters."""
    distinct = {id(group): group for group in saved}.values()
    values = [{k: v for k, v in group.items() if k != "params" and k not in _NOT_CARRIED} for group in distinct]
    old = values[0] if values else {}
    if any(repr(other) != repr(old) for other in values):
        raise Misfit(f"holds an optimizer that had {some(names)} in different parameter groups")
    if "lr" in old and _TELLING & old.keys() != _TELLING & own.keys():
        theirs, ours = (", ".join(sorted(_TELLING & group.keys())) or "lr" for group in (old, own))
        raise Misfit(f"holds another kind of optimizer, with {theirs} where {type(optimizer).__name__} has {ours}")
    if "bias_correction" not in own and not old.pop("bias_correction", True):
        raise Misfit(f"holds an optimizer without bias correction, which {type(optimizer).__name__} always applies")
    if _counts_in_tensors(optimizer):
        old.pop("step", None)
    return own | old | {"params": names}


def _counts_in_tensors(optimizer: Optimizer) -> bool:
    """torch's optimizers and ours do, for each parameter. DeepSpeed's count in a number, and others stay as saved."""
    packages = {cls.__module__.partition(".")[0] for cls in type(optimizer).__mro__ if cls is not Optimizer}
    return bool(packages & {"torch", "zero_core"})


def _state(optimizer: Optimizer, saved: dict[str, Any], group: dict[str, Any]) -> dict[str, Any]:
    state = dict(saved)
    if "step" in group:  # Old releases count only there.
        state.setdefault("step", group["step"])
    if isinstance(optimizer, torch.optim.Adagrad) and "exp_avg_sq" in state:  # DeepSpeedCPUAdagrad's name
        state["sum"] = state.pop("exp_avg_sq")
    elif type(optimizer).__name__ == "DeepSpeedCPUAdagrad" and "sum" in state:
        state["exp_avg_sq"] = state.pop("sum")
    if "step" in state and _counts_in_tensors(optimizer):
        state["step"] = torch.tensor(float(state["step"]), dtype=torch.float32, device="cpu")
    return state


def _named(saved: dict[str, Any], live: list[Members]) -> dict[str, Any]:
    """Gives an optimizer from stage 0 the live one's names, by position as in torch's `load_state_dict`."""
    old_groups = [group for group in saved["param_groups"] if group["params"]]
    if len(old_groups) != len(live):
        raise Misfit(f"holds an optimizer with {len(old_groups)} parameter groups, not {len(live)}")
    groups = []
    states: dict[str, dict] = {}
    masters: dict[str, Tensor] = {}
    for number, (old, members) in enumerate(zip(old_groups, live)):
        if saved.get("flat") or len(members) != len(old["params"]):
            members = _trained(members)
        read = _of_flat_group if saved.get("flat") else _of_group
        if (found := read(saved, old["params"], members)) is None:
            raise Misfit(f"holds an optimizer whose group {number} has other parameters")
        if "step" in old:  # At stage 0 FusedAdam advances the count of a group's last parameter alone.
            step = max((state.get("step", 0) for state in found[0].values()), default=0)
            for state in found[0].values():
                state["step"] = max(step, old["step"])
        groups.append(old | {"params": list(members)})
        states |= found[0]
        masters |= found[1]
    return {"param_groups": groups, "state": states, "masters": masters}


def _of_group(saved: dict[str, Any], positions: list[int], members: Members) -> tuple[dict, dict] | None:
    """The state and the masters by name."""
    pairs = list(zip(members, positions))
    states = {name: dict(saved["state"][position]) for name, position in pairs if position in saved["state"]}
    masters = {name: saved["by_position"][position] for name, position in pairs if saved["by_position"]}
    fits = len(members) == len(positions) and all(masters[name].shape == members[name].shape for name in masters)
    return (states, masters) if fits else None


def _of_flat_group(saved: dict[str, Any], positions: list[int], members: Members) -> tuple[dict, dict] | None:
    shapes, flat = {name: param.shape for name, param in members.items()}, saved["by_position"][positions[0]]
    if len(flat) != sum(shape.numel() for shape in shapes.values()):
        return None
    states: dict[str, dict] = {}
    for key, value in saved["state"].get(positions[0], {}).items():
        is_elementwise = isinstance(value, Tensor) and value.shape == flat.shape
        split = partitions.of_split_group(shapes, [], [value]) if is_elementwise else None
        for name in shapes:
            states.setdefault(name, {})[key] = split[name] if split else value
    return states, partitions.of_split_group(shapes, [], [flat]) or {}


def fitted_schedule(scheduler: Any, state: Any) -> Any:
    """A scheduler that was made after DeepSpeed had dropped the empty groups has no values for them."""
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", [])
    kept = [index for index, group in enumerate(groups) if group["params"]]
    if len(kept) == len(groups) or not isinstance(state, dict):
        return state
    state = dict(state)
    for key, own in scheduler.state_dict().items():
        old = state.get(key)
        if isinstance(own, list) and isinstance(old, list) and (len(own), len(old)) == (len(groups), len(kept)):
            state[key] = [old[kept.index(index)] if index in kept else value for index, value in enumerate(own)]
    return state
