"""Reads a DeepSpeed config into fields of `ZeroConfig`. `_keys` says which keys are honoured, not needed or refused."""

import math
import os
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from .._base.errors import announce
from .._base.validation import expected, validate
from . import _keys, _sections
from ._keys import ZERO
from ._text_files import check_depth, path_or_none, read_json, typed, unique_keys


class _Values:
    """The config as dotted keys. A key that is absent, null or "auto" reads as None."""

    def __init__(self, tree: Any, source: str) -> None:
        self.source = source
        self.ignored: dict[str, str] = {}  # the keys that DeepSpeed ignores too, each with a hint
        self.notes: list[str] = []  # what runs differently here, to the same result
        check_depth(tree, source)
        self.given = dict(self._flatten(tree, ""))

    def _flatten(self, tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        if not isinstance(tree, Mapping):
            what = prefix.rstrip(".") or "the top level"
            raise ValueError(f"{self.source}: {what} must be an object in braces, not {tree!r:.60}.")
        entries = unique_keys(tree.items(), self.source)
        for name, given in entries.items():
            key, value = prefix + name, typed(given)
            if key == "bfloat16" and entries.get("bf16") is None:  # the section's older name
                key = "bf16"
            if key == "zero_optimization" and isinstance(value, bool):  # the section's oldest form
                value = {"stage": int(value)}

            if key in _keys.SECTIONS:
                if value not in (None, "auto"):
                    yield from self._flatten(value, f"{key}.")
            elif key in _keys.PATHS:
                yield key, path_or_none(given)
            elif key in _keys.ALL:
                yield key, value
            elif name.startswith(("_", "$", "//", "#", "comment")):  # JSON has no comments, so people use such keys.
                continue
            elif key.startswith(_keys.STRICT) and value != "auto":
                hint = _keys.likely_meaning(key) or " Remove it if it changes nothing."
                raise ValueError(f"{self.source}: unknown key {key!r}.{hint}")
            else:
                self.ignored[key] = _keys.likely_meaning(key)

    def unchecked(self, key: str) -> Any:
        value = self.given.get(key)
        return None if value == "auto" else value

    def get(self, key: str) -> Any:
        """A value is checked when it is read, so that one in a section that is switched off does no harm."""
        value = self.unchecked(key)
        if value is None:
            return None
        try:
            return validate(value, _keys.TYPES[key])
        except ValueError:
            raise ValueError(f"{self.source}: {key} must be {expected(_keys.TYPES[key])}, not {value!r:.60}.") from None

    def flag(self, key: str) -> bool | None:
        value = self.get(key)
        return None if value is None else bool(value)

    def section(self, kind: str) -> _sections.Section | None:
        name, params = self.unchecked(f"{kind}.type"), self.unchecked(f"{kind}.params")
        return _sections.checked(kind, name, params, self.source, self.ignored)

    def switched_on(self, keys: Collection[str]) -> list[str]:
        return [key for key in self.given if key in keys and _keys.is_switched_on(key, self.unchecked(key))]


def read(
    config: str | os.PathLike | Mapping,
    source: str | None = None,
    quiet: bool = False,
    script_stage: int = 0,
    honoured: Collection[str] = (),
) -> dict[str, Any]:
    """Fields of `ZeroConfig`. `script_stage` counts where the file names none. The caller applies `honoured` keys."""
    if isinstance(config, str | os.PathLike):
        values = _Values(read_json(config), source or os.fspath(config))
    else:
        values = _Values(config, source or "the DeepSpeed config")
    for key in values.switched_on(_keys.REFUSED):
        raise ValueError(f"{values.source}: {key} is not supported: {_keys.REFUSED[key]}. Remove it or switch it off.")

    fields: dict[str, Any] = {}
    stage = values.get(f"{ZERO}stage") if f"{ZERO}stage" in values.given else script_stage
    if stage is None:  # "auto"
        stage = script_stage
    else:
        fields["stage"] = max(stage, 1)
        if stage == 0:
            values.notes.append("stage 0 runs as stage 1, which gives the same result in less memory")
    devices = _offload_devices(values, stage)
    fields |= _offload(values, devices)

    precision, fields["param_dtype"] = _precision(values)
    if _has_16_bit_masters(values):
        fields["master_weights"] = False
    fields["reduce_dtype"] = _keys.dtype_named(values.get("communication_data_type"))
    fields["gradient_clipping"] = _clipping(values)
    fields["gradient_accumulation_steps"] = values.get("gradient_accumulation_steps")
    fields["source"] = values.source
    fields["sections"] = _sections.Sections(
        precision=precision,
        scaler=_scaler(values, fields["param_dtype"]),
        skips_overflow=bool(values.flag("bf16.check_grad_overflow")) and values.flag("bf16.enabled") is not False,
        batch_size=values.get("train_batch_size"),
        micro_batch_size=values.get("train_micro_batch_size_per_gpu"),
        optimizer=values.section("optimizer"),
        scheduler=values.section("scheduler"),
        shard_size=_shard_size(values, stage),
        in_memory=_in_memory(devices),
    )
    if not quiet and os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0":
        _report(values, honoured)
    return fields


def _report(values: _Values, honoured: Collection[str]) -> None:
    """One notice of what runs differently here, and one warning of what the author probably meant to have an effect."""
    notes = [*values.notes, *dict.fromkeys(_keys.NOTED[key] for key in values.switched_on(_keys.NOTED))]
    if unneeded := [key.removeprefix(ZERO) for key in values.given if key in _keys.NOT_NEEDED and key not in honoured]:
        notes.append(f"not needed here, so ignored: {', '.join(unneeded)}")
    if notes:
        announce(f"{values.source}: {'; '.join(notes)}")
    warn_of_ignored(values.source, "DeepSpeed", {k: hint for k, hint in values.ignored.items() if k not in honoured})


def warn_of_ignored(source: Any, reader: str, hints: Mapping[str, str]) -> None:
    """`hints` has a sentence, or nothing, for each key that the file's usual `reader` ignores in silence."""
    if hints:
        listed = ", ".join(f"{key!r:.80} ({hint.strip()})" if hint else f"{key!r:.80}" for key, hint in hints.items())
        warnings.warn(f"plain-zero: {source}: these keys have no effect, here or in {reader}: {listed}.", stacklevel=2)


def _offload_devices(values: _Values, stage: int) -> dict[str, str | None]:
    """DeepSpeed ignores a section that its stage has no use for, so files that work there have such sections."""
    named_stage = values.get(f"{ZERO}stage")
    optimizer = _offload_device(values, "offload_optimizer", "cpu_offload")
    params = _offload_device(values, "offload_param", "cpu_offload_param", "cpu_offload_params")
    if optimizer and named_stage == 0:
        optimizer = None
        values.notes.append("offload_optimizer is ignored, because stage 0 switches ZeRO's options off")
    if params and stage != 3:
        params = None
        values.notes.append("offload_param is ignored, because it needs stage 3")
    return {"offload_optimizer": optimizer, "offload_param": params}


def _offload_device(values: _Values, section: str, *old_keys: str) -> str | None:
    return values.get(f"{ZERO}{section}.device") or ("cpu" if any(values.flag(ZERO + k) for k in old_keys) else None)


def _offload(values: _Values, devices: dict[str, str | None]) -> dict[str, Any]:
    optimizer, params = devices.values()
    fields: dict[str, Any] = {"offload_optimizer": bool(optimizer), "offload_params": bool(params)}
    if (ratio := values.get(f"{ZERO}offload_optimizer.ratio")) is not None and optimizer:
        fields["offload_fraction"] = ratio
    if keys := [f"{ZERO}{section}.nvme_path" for section, device in devices.items() if device == "nvme"]:
        paths = list(dict.fromkeys(filter(None, map(values.get, keys))))
        if not paths:
            paths.append(tempfile.gettempdir())
            values.notes.append(f"the files go to {paths[0]}, since {keys[0]} names no folder on the NVMe disk")
        if len(paths) > 1:
            values.notes.append(f"the weights go to {paths[0]} too, with the optimizer's state")
        fields["offload_path"] = paths[0]
    return fields


def _in_memory(devices: dict[str, str | None]) -> tuple[str, ...]:
    kinds = {"offload_optimizer": "state", "offload_param": "weights"}
    on_cpu = tuple(kinds[section] for section, device in devices.items() if device == "cpu")
    return on_cpu if "nvme" in devices.values() else ()


def _shard_size(values: _Values, stage: int) -> int | None:
    size = values.get(f"{ZERO}mics_shard_size")
    if size is None or size < 1:
        return None
    if stage != 3:
        values.notes.append("mics_shard_size is ignored, because it needs stage 3")
        return None
    if int(os.environ.get("WORLD_SIZE") or size) % size:  # as when a cluster's file is tried on one machine
        values.notes.append("mics_shard_size is ignored, because it does not divide the number of ranks")
        return None
    return size


def _clipping(values: _Values) -> float | None:
    """As in DeepSpeed, true is 1, and a bound that is infinite or not above 0 clips nothing."""
    if values.unchecked("gradient_clipping") == math.inf:
        return None
    bound = values.get("gradient_clipping") or 0
    if bound is True:
        return 1
    return bound if bound > 0 else None


def _has_16_bit_masters(values: _Values) -> bool:
    masters, state = values.flag("bf16.bf16_master_weights_and_grads"), values.flag("bf16.bf16_optimizer_states")
    if values.flag("bf16.enabled") is False:
        return False
    if bool(masters) != bool(state):
        raise ValueError(
            f"{values.source}: plain-zero keeps the masters and the optimizer's state in one dtype. Set both "
            "bf16.bf16_master_weights_and_grads and bf16.bf16_optimizer_states, or neither."
        )
    return bool(masters)


def _precision(values: _Values) -> tuple[str | None, torch.dtype | None]:
    """The mixed precision that the framework is to use, and the weights' dtype."""
    fp16, bf16 = values.flag("fp16.enabled"), values.flag("bf16.enabled")
    if fp16 and bf16:
        raise ValueError(f"{values.source}: fp16.enabled and bf16.enabled are both true. Choose one.")
    if fp16:
        return "fp16", torch.float16
    if bf16:
        return "bf16", torch.bfloat16
    if values.flag("torch_autocast.enabled"):
        if _keys.dtype_named(values.get("torch_autocast.dtype")) == torch.bfloat16:
            return "bf16", torch.float32
        return "fp16", torch.float32
    if fp16 is False and bf16 is False:
        return "no", None
    return None, None


def _scaler(values: _Values, param_dtype: torch.dtype | None) -> dict[str, Any] | None:
    """Arguments of `LossScaler`, or None where DeepSpeed too would use torch's scaler."""
    if fixed := values.get("fp16.loss_scale"):
        return {"loss_scale": fixed}
    settings = {
        "initial_scale_power": values.get("fp16.initial_scale_power"),
        "loss_scale_window": values.get("fp16.loss_scale_window"),
        "hysteresis": values.get("fp16.hysteresis"),
        "consecutive_hysteresis": values.flag("fp16.consecutive_hysteresis"),
        "min_loss_scale": values.get("fp16.min_loss_scale"),
    }
    given = {key: value for key, value in settings.items() if value is not None}
    is_torch_autocast = param_dtype == torch.float32
    return None if is_torch_autocast and not given else given
