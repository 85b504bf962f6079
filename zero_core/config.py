"""The settings of an engine."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import torch
import torch.distributed as dist
from annotated_types import Ge, Gt, Interval, Predicate
from torch.distributed.device_mesh import DeviceMesh

from ._base.validation import expected, validate
from ._settings import _deepspeed, _overrides
from ._settings._sections import Sections
from ._settings._text_files import suggestion


def _is_float_dtype(dtype: torch.dtype | None) -> bool:
    return dtype in (None, torch.float32, torch.bfloat16, torch.float16)


def _is_usable_path(path: str | os.PathLike | None) -> bool:
    return path is None or (isinstance(path, str) and path.strip() != "" and "\0" not in path)


def _is_usable_mesh(mesh: DeviceMesh | tuple[int, int] | None) -> bool:
    if isinstance(mesh, tuple):
        replicas, shards = mesh
        return shards > 0 and (replicas > 0 or replicas == -1)
    return mesh is None or mesh.ndim <= 2 or mesh.mesh_dim_names is not None


_Flag = Annotated[bool, "True or False"]
_OptionalFlag = Annotated[bool | None, "None, True or False"]
_Positive = Annotated[int | float, Gt(0), "a number above 0"]
_Fraction = Annotated[int | float, Interval(ge=0, le=1), "a number from 0 to 1"]
_Dtype = Annotated[
    torch.dtype | None, Predicate(_is_float_dtype), "None, torch.float32, torch.bfloat16 or torch.float16"
]
_Path = Annotated[str | os.PathLike | None, Predicate(_is_usable_path), "None or the path of a folder"]
_Group = Annotated[dist.ProcessGroup | None, "None or a process group that this rank belongs to"]
_Mesh = Annotated[
    DeviceMesh | tuple[int, int] | None,
    Predicate(_is_usable_mesh),
    "None, a DeviceMesh of one or two dimensions or with names for them, or (replicas, shards)",
]


@dataclass(frozen=True, kw_only=True)
class ZeroConfig:
    """How a model is sharded. docs/settings.md describes each field."""

    stage: Annotated[int, Interval(ge=1, le=3), "1, 2 or 3"] = 2
    param_dtype: _Dtype = None
    master_weights: _Flag = True
    reduce_dtype: _Dtype = None
    bucket_mb: _Positive = 64.0
    timeout: _Positive = 1800.0
    offload_optimizer: _Flag = False
    offload_params: _Flag = False
    offload_fraction: Annotated[_Fraction | Literal["auto"], 'a number from 0 to 1, or "auto"'] = 1.0
    offload_path: _Path = None
    offload_host_gb: Annotated[Annotated[int | float, Ge(0)] | Literal["auto"], 'a number of at least 0, or "auto"'] = 0
    process_group: _Group = None
    device_mesh: _Mesh = None
    device: Annotated[torch.device | str | None, "None or a device, such as 'cuda'"] = None
    hold_in_no_sync: _OptionalFlag = None
    units: Annotated[tuple[type | str, ...], "a tuple of module classes or class names"] = ()
    resident_fraction: _Fraction = 0.02
    broadcast_buffers: _OptionalFlag = None
    # The engine ignores these two. Lightning or Accelerate applies them.
    gradient_clipping: Annotated[_Positive | None, "None or a number above 0"] = None
    gradient_accumulation_steps: Annotated[int | None, Ge(1), "None or 1, 2, ..."] = None
    # What else a DeepSpeed config sets. It is internal to the adapters.
    sections: Sections = field(default_factory=Sections, repr=False, hash=False)
    # Where the settings came from, for the log and for errors.
    source: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        for name, value in _overrides.read().items():
            object.__setattr__(self, name, value)
        if self.device_mesh is None and self.sections.shard_size:
            object.__setattr__(self, "device_mesh", (-1, self.sections.shard_size))
        for name in ("units", "device_mesh"):
            if isinstance(getattr(self, name), list | set):
                object.__setattr__(self, name, tuple(getattr(self, name)))
        for name in ("offload_optimizer", "offload_params"):
            if getattr(self, name) == "nvme":
                raise self._invalid(name, "True or False (for NVMe, add offload_path)")
        if isinstance(self.offload_path, os.PathLike):
            object.__setattr__(self, "offload_path", os.fspath(self.offload_path))

        for name, declared in ZeroConfig.__annotations__.items():
            if name in ("sections", "source"):
                continue
            try:
                object.__setattr__(self, name, validate(getattr(self, name), declared))
            except ValueError:
                raise self._invalid(name, expected(declared)) from None

        if self.offload_fraction != 1 and not self.offload_optimizer:
            raise self._invalid("offload_fraction", "1 unless offload_optimizer=True")
        if self.offload_params and self.stage != 3:
            raise self._invalid("offload_params", "False below stage 3")
        if self.offload_path and not (self.offload_optimizer or self.offload_params):
            raise self._invalid("offload_path", "None unless offload_optimizer or offload_params is True")
        if self.offload_host_gb and not self.offload_path:
            raise self._invalid("offload_host_gb", "0 without an offload_path")

    @classmethod
    def from_deepspeed(cls, config: str | os.PathLike | Mapping[str, Any]) -> "ZeroConfig":
        """From a ds_config.json, or its contents. "auto" leaves a field at its default, for a framework to fill."""
        return cls(**_deepspeed.read(config))

    def _invalid(self, name: str, wanted: str) -> ValueError:
        origin = f" It is set by --zero or {_overrides.variable(name)}." if name in _overrides.read() else ""
        return ValueError(f"ZeroConfig: {name} must be {wanted}, not {getattr(self, name)!r}.{origin}")

    def replace(self, **settings: Any) -> "ZeroConfig":
        """A copy with some fields changed."""
        names = [each.name for each in dataclasses.fields(self)]
        for name in settings:
            if name not in names:
                hint = suggestion(name, names) or f" The settings are: {', '.join(names)}."
                raise TypeError(f"plain-zero has no setting {name!r}.{hint}")
        return dataclasses.replace(self, **settings)
