"""Reads a DeepSpeed config. Each key is honoured, or not needed here, or refused: docs/deepspeed.md lists them."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._errors import announce
from . import _sections
from ._text_files import check_depth, read_json, suggestion, typed, unique_keys


def _keys(prefix: str, names: str) -> set[str]:
    return {prefix + name for name in names.split()}


_ZERO = "zero_optimization."
_OFFLOADS = (f"{_ZERO}offload_optimizer.", f"{_ZERO}offload_param.")
_STAGE_3 = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters
max_reuse_distance gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save module_granularity_threshold
use_all_reduce_for_fetch_params allgather_sequential"""
_OFFLOAD_TUNING = """nvme_path buffer_count buffer_size max_in_cpu pin_memory pipeline_read pipeline_write fast_init
super_offload cpuadam_cores_perc"""

HONOURED = {
    *_keys("", "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"),
    *_keys("", "communication_data_type optimizer.type optimizer.params scheduler.type scheduler.params bf16.enabled"),
    *_keys("fp16.", "enabled loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis"),
    "fp16.min_loss_scale",
    "bf16.check_grad_overflow",
    *_keys("torch_autocast.", "enabled dtype"),
    *_keys(
        _ZERO, "stage cpu_offload cpu_offload_param cpu_offload_params offload_optimizer.device offload_param.device"
    ),
    f"{_ZERO}offload_optimizer.ratio",
}
NOT_NEEDED = {
    *_keys(
        "",
        """steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers flops_profiler comms_logger
        tensorboard wandb csv_monitor comet monitor_config activation_checkpointing aio checkpoint data_types compile
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer prescale_gradients gradient_predivide_factor
        disable_allgather disable_python_gc sparse_gradients seq_parallel_communication_data_type mixed_precision
        managed_gradient_accumulation graph_harvesting nebula optimizer.legacy_fusion
        torch_autocast.lower_precision_safe_modules""",
    ),
    "fp16.auto_cast",
    *_keys("bf16.", "immediate_grad_update check_overflow"),  # DeepSpeed names the latter, but never reads it.
    *_keys("bf16.", "loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale"),
    *_keys(
        _ZERO,
        """contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce allgather_partitions
        allgather_bucket_size overlap_comm compute_grad_norm retain_gpu_grad_partition_until_step load_from_fp32_weights
        elastic_checkpoint reflow sub_group_size cpu_offload_use_pin_memory ignore_unused_parameters legacy_stage1
        round_robin_gradients parameter_alignment zero_hpz_partition_size mics_shard_size
        mics_hierarchical_params_gather memory_efficient_linear pipeline_loading_checkpoint override_module_apply
        log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory leaf_module""",
    ),
    *_keys(_ZERO, _STAGE_3),
    *_keys(f"{_ZERO}stage3_", _STAGE_3),
    *(key for prefix in _OFFLOADS for key in _keys(prefix, _OFFLOAD_TUNING)),
}
REFUSED = {  # unless switched off
    **dict.fromkeys(
        _keys(
            "", "pipeline tensor_parallel expert_parallel sequence_parallel_size hybrid_engine elasticity autotuning"
        ),
        "plain-zero is data-parallel only, with a fixed batch size",
    ),
    **dict.fromkeys(
        _keys("", "compression_training quantize_training weight_quantization sparse_attention progressive_layer_drop")
        | _keys("", "curriculum_learning data_efficiency eigenvalue")
        | _keys(_ZERO, "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients zenflow"),
        "it changes the model, the data or the arithmetic in a way that plain-zero does not",
    ),
    **dict.fromkeys(
        _keys("", "fp16.fp16_master_weights_and_grads bf16.bf16_master_weights_and_grads bf16.bf16_optimizer_states"),
        "set master_weights=False for 16-bit masters and optimizer state",
    ),
    "amp": "use the fp16 or bf16 section",
    "dataloader_drop_last": "set drop_last=True on your DataLoader",
    "gradient_allreduce_op": "gradients are always averaged; multiply the loss by the world size for a sum",
}
_ALL = HONOURED | NOT_NEEDED | REFUSED.keys()
_SECTIONS = {key.rpartition(".")[0] for key in _ALL} - {""}
_DTYPES = {
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("bf16", "bfp16", "bfloat16"), torch.bfloat16),
}


class _Values:
    """The config as dotted keys. A key that is absent, null or "auto" reads as None."""

    def __init__(self, tree: Any, source: str) -> None:
        self.source = source
        check_depth(tree, source)
        self.given = dict(self._flatten(tree, ""))

    def _flatten(self, tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        if not isinstance(tree, Mapping):
            what = prefix.rstrip(".") or "the top level"
            raise ValueError(f"{self.source}: {what} must be an object in braces, not {tree!r:.60}.")
        for name, value in unique_keys(tree.items(), self.source).items():
            key, value = prefix + ("bf16" if prefix + name == "bfloat16" else name), typed(value)
            if key in _SECTIONS:
                yield from () if value in (None, "auto") else self._flatten(value, f"{key}.")
            elif key in _ALL:
                yield key, value
            elif not name.startswith(("_", "$", "comment")):
                elsewhere = sorted(known for known in _ALL | _SECTIONS if known.rpartition(".")[2] == name)
                hint = f" Did you mean {elsewhere[0]!r}?" if elsewhere else suggestion(key, _ALL | _SECTIONS)
                raise ValueError(f"{self.source}: unknown key {key!r}.{hint or ' Remove it if it changes nothing.'}")

    def get(self, key: str) -> Any:
        return None if (value := self.given.get(key)) == "auto" else value

    def bad(self, key: str, expected: str) -> ValueError:
        return ValueError(f"{self.source}: {key} must be {expected}, not {self.given[key]!r:.60}.")

    def flag(self, key: str) -> bool | None:
        if (value := self.get(key)) not in (None, True, False):
            raise self.bad(key, 'true, false or "auto"')
        return None if value is None else bool(value)

    def number(self, key: str, least: int, most: float = math.inf, whole: bool = True) -> Any:
        value = self.get(key)
        valid = type(value) in ((int,) if whole else (int, float)) and least <= value <= most and value != math.inf
        if value is not None and not valid:
            limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise self.bad(key, f"a {'whole ' * whole}number {limits}")
        return value

    def dtype(self, key: str) -> torch.dtype | None:
        if (value := self.get(key)) is not None and str(value).removeprefix("torch.") not in _DTYPES:
            raise self.bad(key, '"fp32", "fp16" or "bf16"')
        return value and _DTYPES[str(value).removeprefix("torch.")]


def read(
    config: str | os.PathLike | Mapping, source: str | None = None, quiet: bool = False, script_stage: int = 0
) -> dict[str, Any]:
    """Fields of `ZeroConfig`. `script_stage` counts where the file names none."""
    is_path = isinstance(config, str | os.PathLike)
    source = source or (os.fspath(config) if is_path else "the DeepSpeed config")  # type: ignore[arg-type]
    values = _Values(read_json(config) if is_path else config, source)  # type: ignore[arg-type]
    for key in values.given.keys() & REFUSED.keys():
        value = values.get(key)
        if value and value != "mean" and (not isinstance(value, Mapping) or typed(value.get("enabled", True))):
            raise ValueError(f"{source}: {key} is not supported: {REFUSED[key]}. Remove it or switch it off.")

    stage = values.number(f"{_ZERO}stage", 0, 3) if f"{_ZERO}stage" in values.given else script_stage
    fields: dict[str, Any] = {} if stage is None else {"stage": max(stage, 1)}
    fields["offload_optimizer"] = _offloads(values, "offload_optimizer", "cpu_offload")
    ratio = values.number(f"{_ZERO}offload_optimizer.ratio", 0, 1, whole=False)
    if fields["offload_optimizer"] and ratio is not None:
        fields["offload_fraction"] = ratio
    streams = _offloads(values, "offload_param", "cpu_offload_param", "cpu_offload_params")
    fields["offload_params"] = streams and (script_stage if stage is None else stage) == 3  # as in DeepSpeed
    precision, fields["param_dtype"] = _precision(values)
    fields["reduce_dtype"] = values.dtype("communication_data_type")
    fields["gradient_clipping"] = values.number("gradient_clipping", 0, whole=False) or None
    fields["gradient_accumulation_steps"] = values.number("gradient_accumulation_steps", 1)
    fields["source"] = source
    fields["sections"] = _sections.Sections(
        precision=precision,
        scaler=_scaler(values, fields["param_dtype"]),
        skips_overflow=bool(values.flag("bf16.check_grad_overflow")) and values.flag("bf16.enabled") is not False,
        batch_size=values.number("train_batch_size", 1),
        micro_batch_size=values.number("train_micro_batch_size_per_gpu", 1),
        optimizer=_sections.checked("optimizer", values.get("optimizer.type"), values.get("optimizer.params"), source),
        scheduler=_sections.checked("scheduler", values.get("scheduler.type"), values.get("scheduler.params"), source),
    )
    notes = ["stage 0 runs as stage 1, which gives the same result in less memory"] * (stage == 0)
    notes += ["offload_param is ignored, because it needs stage 3"] * (streams and not fields["offload_params"])
    if unneeded := [key.removeprefix(_ZERO) for key in values.given if key in NOT_NEEDED]:
        notes.append(f"not needed here, so ignored: {', '.join(unneeded)}")
    if notes and not quiet and os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0":
        announce(f"{source}: {'; '.join(notes)}")
    return fields


def _offloads(values: _Values, section: str, *old_keys: str) -> bool:
    key = f"{_ZERO}{section}.device"
    if values.get(key) == "nvme":
        raise ValueError(
            f'{values.source}: {key} is "nvme", and plain-zero cannot offload to NVMe. Use "cpu" or "none".'
        )
    if values.get(key) not in (None, False, "cpu"):
        raise values.bad(key, '"cpu" or "none"')
    return values.get(key) == "cpu" or any(values.flag(_ZERO + old) for old in old_keys)


def _precision(values: _Values) -> tuple[str | None, torch.dtype | None]:
    """The mixed precision that the host is to use, and the weights' dtype."""
    fp16, bf16 = values.flag("fp16.enabled"), values.flag("bf16.enabled")
    if fp16 and bf16:
        raise ValueError(f"{values.source}: fp16.enabled and bf16.enabled are both true. Choose one.")
    if fp16 or bf16:
        return ("fp16", torch.float16) if fp16 else ("bf16", torch.bfloat16)
    if values.flag("torch_autocast.enabled"):
        return "bf16" if values.dtype("torch_autocast.dtype") == torch.bfloat16 else "fp16", torch.float32
    return "no" if fp16 is False and bf16 is False else None, None


def _scaler(values: _Values, param_dtype: torch.dtype | None) -> dict[str, Any] | None:
    """Arguments of `LossScaler`, or None where DeepSpeed too would use torch's scaler."""
    if fixed := values.number("fp16.loss_scale", 0, 2**100, whole=False):
        return {"loss_scale": fixed}
    settings = {
        "initial_scale_power": values.number("fp16.initial_scale_power", 0, 100),
        "loss_scale_window": values.number("fp16.loss_scale_window", 1, 2**31 - 1),
        "hysteresis": values.number("fp16.hysteresis", 0),
        "consecutive_hysteresis": values.flag("fp16.consecutive_hysteresis"),
        "min_loss_scale": values.number("fp16.min_loss_scale", 0, 2**100, whole=False),
    }
    given = {key: value for key, value in settings.items() if value is not None}
    is_torch_autocast = param_dtype == torch.float32
    return None if is_torch_autocast and not given else given
