"""The settings of an engine."""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ._settings import _deepspeed
from ._settings._sections import Sections
from ._settings._text_files import suggestion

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
    offload_fraction: float = 1.0
    process_group: dist.ProcessGroup | None = None
    device_mesh: DeviceMesh | tuple[int, int] | None = None
    device: torch.device | str | None = None
    hold_in_no_sync: bool | None = None
    units: tuple[type | str, ...] = ()
    resident_fraction: float = 0.02
    broadcast_buffers: bool | None = None
    # For a host to apply:
    gradient_clipping: float | None = None
    gradient_accumulation_steps: int | None = None
    sections: Sections = field(default_factory=Sections, repr=False, hash=False)  # internal
    source: str | None = field(default=None, compare=False)  # named in the log and in errors

    def __post_init__(self) -> None:
        for name in ("units", "device_mesh"):
            if isinstance(getattr(self, name), list | set):
                object.__setattr__(self, name, tuple(getattr(self, name)))
        self._require("stage", type(self.stage) is int and 1 <= self.stage <= 3, "1, 2 or 3")
        for name in ("param_dtype", "reduce_dtype"):
            valid = getattr(self, name) in (None, *_FLOATS)
            self._require(name, valid, "None, torch.float32, torch.bfloat16 or torch.float16")
        for name in ("bucket_mb", "timeout"):
            self._require(name, _is_number(getattr(self, name)) and getattr(self, name) > 0, "a number above 0")
        for name in ("offload_optimizer", "offload_params"):
            self._require(name, getattr(self, name) != "nvme", "True (host memory) or False: NVMe is not supported")
        for name in ("master_weights", "offload_optimizer", "offload_params"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        for name in ("hold_in_no_sync", "broadcast_buffers"):
            self._require(name, isinstance(getattr(self, name), bool | None), "None, True or False")
        for name in ("resident_fraction", "offload_fraction"):
            valid = _is_number(getattr(self, name)) and 0 <= getattr(self, name) <= 1
            self._require(name, valid, "a number from 0 to 1")
        valid = self.offload_optimizer or self.offload_fraction == 1
        self._require("offload_fraction", valid, "1 unless offload_optimizer=True")
        valid = isinstance(self.units, tuple) and all(isinstance(unit, type | str) for unit in self.units)
        self._require("units", valid, "a tuple of module classes or class names")
        valid = isinstance(self.process_group, dist.ProcessGroup | None)
        self._require("process_group", valid, "None or a process group that this rank belongs to")
        match self.device_mesh:
            case (int(replicas), int(shards)):
                valid = shards > 0 and (replicas > 0 or replicas == -1)
            case mesh:
                valid = mesh is None or (isinstance(mesh, DeviceMesh) and mesh.ndim <= 2)
        self._require("device_mesh", valid, "None, a DeviceMesh of one or two dimensions, or (replicas, shards)")
        self._require("device", isinstance(self.device, torch.device | str | None), "None or a device, such as 'cuda'")
        valid = self.stage == 3 or not self.offload_params
        self._require("offload_params", valid, "False below stage 3")
        valid = self.gradient_clipping is None or (_is_number(self.gradient_clipping) and self.gradient_clipping > 0)
        self._require("gradient_clipping", valid, "None or a number above 0")
        steps = self.gradient_accumulation_steps
        self._require(
            "gradient_accumulation_steps", steps is None or (type(steps) is int and steps > 0), "None or 1, 2, ..."
        )

    @classmethod
    def from_deepspeed(cls, config: str | os.PathLike | Mapping[str, Any]) -> "ZeroConfig":
        """From a ds_config.json, or its contents. "auto" leaves a field at its default, for the host to fill."""
        return cls(**_deepspeed.read(config))

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise ValueError(f"ZeroConfig: {name} must be {expected}, not {getattr(self, name)!r}.")

    def replace(self, **settings: Any) -> "ZeroConfig":
        """A copy with some fields changed."""
        names = [each.name for each in dataclasses.fields(self)]
        for name in settings:
            if name not in names:
                hint = suggestion(name, names) or f" The settings are: {', '.join(names)}."
                raise TypeError(f"plain-zero has no setting {name!r}.{hint}")
        return dataclasses.replace(self, **settings)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
