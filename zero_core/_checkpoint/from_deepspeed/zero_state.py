"""Puts the ranks' optimizer files together: the masters and the optimizer's state, by parameter name."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._base.errors import ZeroError
from .. import format
from ..read import Stored
from . import partitions


class _Unreadable(Exception):
    """The optimizer's state cannot be taken apart. The weights can still be loaded."""


class ZeroState:
    """`ranks` has each file's path and its "optimizer_state_dict". `shapes` lists the parameters in each partition."""

    def __init__(self, ranks: Sequence[tuple[Path, dict[str, Any]]], shapes: list[partitions.Shapes]) -> None:
        self._paths, self._ranks = zip(*ranks)
        self._shapes = [{name: torch.Size(shape) for name, shape in each.items()} for each in shapes]
        self._is_stage_3 = "fp32_flat_groups" in self._ranks[0]
        self._paddings = self._ranks[0].get("param_alignment_paddings") or [[] for _ in shapes]
        key = "fp32_flat_groups" if self._is_stage_3 else "single_partition_of_fp32_groups"
        self._masters = [rank[key] for rank in self._ranks]

    def masters(self) -> dict[str, Stored]:
        found: dict[str, Stored] = {}
        for path, flats in zip(self._paths, self._masters):
            if len(flats) != len(self._shapes) or not all(isinstance(flat, Tensor) for flat in flats):
                raise format.corrupted(path, "it does not hold the parameter groups that the model's file lists")
        for index, parts in enumerate(zip(*self._masters)):
            if (tensors := self._split(index, parts)) is None:
                sizes = [len(part) for part in parts]
                odd = next((rank for rank, size in enumerate(sizes) if size != sizes[0]), 0)
                raise format.corrupted(self._paths[odd], "its masters do not fit the shapes in the model's file")
            found |= tensors
        return found

    def _split(self, index: int, parts: Sequence[Tensor]) -> dict[str, Stored] | None:
        if any(part.ndim != 1 for part in parts):
            return None
        if self._is_stage_3:
            return partitions.of_split_parameters(self._shapes[index], parts)
        return partitions.of_split_group(self._shapes[index], self._paddings[index], parts)

    def optimizer(self) -> dict[str, Any]:
        """Its "state" and "param_groups", or why it is "unreadable"."""
        try:
            groups, states = self._flat_optimizer()
            named: dict[str, dict] = {}
            for group in groups:
                for index in group["params"]:
                    named |= self._state_by_name(index, [state.get(index, {}) for state in states], group)
        except _Unreadable as problem:
            return {"state": {}, "param_groups": [], "unreadable": str(problem)}
        groups = [group | {"params": [name for i in group["params"] for name in self._shapes[i]]} for group in groups]
        return {"state": named, "param_groups": groups}

    def _flat_optimizer(self) -> tuple[list[dict], list[dict]]:
        """Its groups, and each rank's state. To that optimizer a partition is one parameter."""
        key = "optimizer_state_dict" if self._is_stage_3 else "base_optimizer_state"
        if lacking := [path for path, rank in zip(self._paths, self._ranks) if rank.get(key) is None]:
            raise _Unreadable(f"has had the optimizer's state removed from {lacking[0].name}")
        saved = [rank[key] for rank in self._ranks]
        if isinstance(saved[0], list):  # "elastic_checkpoint" keeps no hyperparameters.
            step = self._ranks[0].get("base_optimizer_state_step")
            groups = [{"params": [index]} | ({"step": step} if step else {}) for index in range(len(saved[0]))]
            return groups, [dict(enumerate(each)) for each in saved]
        groups, expected = saved[0]["param_groups"], list(range(len(self._shapes)))
        listed = [index for group in groups for index in group["params"]]
        if listed != expected or not set(saved[0]["state"]) <= set(expected):
            raise _Unreadable("holds optimizer state that does not follow the partitions, as with ZenFlow")
        for group in groups:
            if len({bool(saved[0]["state"].get(index)) for index in group["params"]}) > 1:
                raise _Unreadable("lacks the optimizer's state for the share that was not offloaded")
        return groups, [each["state"] for each in saved]

    def _state_by_name(self, index: int, states: list[dict], group: dict) -> dict[str, dict]:
        for path, state in zip(self._paths, states):
            if float(state.get("step", 0)) != float(states[0].get("step", 0)):
                raise ZeroError(
                    f"{path} and {self._paths[0].name} are from different steps, as when a save to the same tag was "
                    "cut short. Use an earlier checkpoint."
                )
        by_name: dict[str, dict] = {name: {} for name in self._shapes[index]}
        for key, first in states[0].items():
            if isinstance(first, dict | list) or (isinstance(first, Tensor) and first.ndim):
                values: Any = self._split_state(index, key, [state.get(key) for state in states], group)
            else:  # a counter, which each parameter advances in place from now on
                values = {name: first.clone() if isinstance(first, Tensor) else first for name in by_name}
            for name, value in values.items():
                by_name[name][key] = value
        return by_name if states[0] else {}

    def _split_state(self, index: int, key: str, parts: list, group: dict) -> dict[str, Stored]:
        tensors = None
        if group.get("use_muon") and key == "momentum_buffer" and not self._is_stage_3:
            parts = [torch.empty(0) if part is None else part for part in parts]  # A rank may have only padding.
            size = len(self._masters[0][index])
            tensors = partitions.of_whole_parameters(self._shapes[index], self._paddings[index], size, parts)
        elif all(isinstance(part, Tensor) and part.is_floating_point() for part in parts):
            tensors = self._split(index, parts)
        if tensors is None:
            raise _Unreadable(f"holds optimizer state, {key}, that is not one number for each weight")
        return tensors
