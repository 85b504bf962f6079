"""The settings of an engine."""

import dataclasses
import difflib
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True, kw_only=True)
class ZeroConfig:
    """How a model is sharded. docs/settings.md describes each field."""

    stage: int = 2
    param_dtype: torch.dtype | None = None
    master_weights: bool = True
    reduce_dtype: torch.dtype | None = None
    bucket_mb: float = 64.0
    timeout: float = 1800.0
    offload_optimizer: bool = False
    offload_params: bool = False
    process_group: dist.ProcessGroup | None = None
    device: torch.device | str | None = None
    hold_in_no_sync: bool | None = None
    units: tuple[type | str, ...] = ()
    resident_fraction: float = 0.02

    def __post_init__(self) -> None:
        if isinstance(self.units, list | set):
            object.__setattr__(self, "units", tuple(self.units))
        self._require("stage", type(self.stage) is int and 1 <= self.stage <= 3, "1, 2 or 3")
        for name in ("param_dtype", "reduce_dtype"):
            valid = getattr(self, name) in (None, *_FLOATS)
            self._require(name, valid, "None, torch.float32, torch.bfloat16 or torch.float16")
        for name in ("bucket_mb", "timeout"):
            self._require(name, _is_number(getattr(self, name)) and getattr(self, name) > 0, "a number above 0")
        for name in ("master_weights", "offload_optimizer", "offload_params"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require("hold_in_no_sync", isinstance(self.hold_in_no_sync, bool | None), "None, True or False")
        valid = _is_number(self.resident_fraction) and 0 <= self.resident_fraction <= 1
        self._require("resident_fraction", valid, "a number from 0 to 1")
        valid = isinstance(self.units, tuple) and all(isinstance(unit, type | str) for unit in self.units)
        self._require("units", valid, "a tuple of module classes or class names")
        valid = isinstance(self.process_group, dist.ProcessGroup | None)
        self._require("process_group", valid, "None or a process group that this rank belongs to")
        self._require("device", isinstance(self.device, torch.device | str | None), "None or a device, such as 'cuda'")
        if self.offload_optimizer or self.offload_params:
            raise NotImplementedError(
                "plain-zero cannot offload to the CPU yet. Leave offload_optimizer and offload_params off; "
                "stage=3 holds the least on each device."
            )

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise ValueError(f"ZeroConfig: {name} must be {expected}, not {getattr(self, name)!r}.")

    def replace(self, **settings: Any) -> "ZeroConfig":
        """A copy with some fields changed."""
        names = [field.name for field in dataclasses.fields(self)]
        for name in settings:
            if name not in names:
                close = difflib.get_close_matches(name, names, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else f"The settings are: {', '.join(names)}."
                raise TypeError(f"plain-zero has no setting {name!r}. {hint}")
        return dataclasses.replace(self, **settings)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
