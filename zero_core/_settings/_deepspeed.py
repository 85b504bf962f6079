"""Reads a DeepSpeed config. Each key is honoured, or not needed here, or refused: docs/deepspeed.md lists them."""

import os
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, Literal

import torch
from annotated_types import Ge, Interval, Predicate

from .._base.errors import announce
from .._base.validation import expected, validate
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

_DTYPES = {
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("bf16", "bfp16", "bfloat16"), torch.bfloat16),
}


def _dtype_named(name: str | torch.dtype | None) -> torch.dtype | None:
    return _DTYPES.get(str(name).removeprefix("torch."))


_Flag = Annotated[bool | Literal[0, 1], 'true, false or "auto"']
_Count = Annotated[int, Ge(1), "a whole number of at least 1"]
_Scale = Annotated[int | float, Interval(ge=0, le=2**100), f"a number from 0 to {2**100}"]
_Dtype = Annotated[str | torch.dtype, Predicate(_dtype_named), '"fp32", "fp16" or "bf16"']
_Device = Annotated[Literal["cpu", False, 0], '"cpu" or "none"']

_TYPES: dict[str, Any] = {
    "train_batch_size": _Count,
    "train_micro_batch_size_per_gpu": _Count,
    "gradient_accumulation_steps": _Count,
    "gradient_clipping": Annotated[int | float, Ge(0), "a number of at least 0"],
    "communication_data_type": _Dtype,
    "bf16.enabled": _Flag,
    "bf16.check_grad_overflow": _Flag,
    "fp16.enabled": _Flag,
    "fp16.loss_scale": _Scale,
    "fp16.initial_scale_power": Annotated[int, Interval(ge=0, le=100), "a whole number from 0 to 100"],
    "fp16.loss_scale_window": Annotated[int, Interval(ge=1, lt=2**31), f"a whole number from 1 to {2**31 - 1}"],
    "fp16.hysteresis": Annotated[int, Ge(0), "a whole number of at least 0"],
    "fp16.consecutive_hysteresis": _Flag,
    "fp16.min_loss_scale": _Scale,
    "torch_autocast.enabled": _Flag,
    "torch_autocast.dtype": _Dtype,
    f"{_ZERO}stage": Annotated[int, Interval(ge=0, le=3), "a whole number from 0 to 3"],
    f"{_ZERO}cpu_offload": _Flag,
    f"{_ZERO}cpu_offload_param": _Flag,
    f"{_ZERO}cpu_offload_params": _Flag,
    f"{_ZERO}offload_optimizer.device": _Device,
    f"{_ZERO}offload_optimizer.ratio": Annotated[int | float, Interval(ge=0, le=1), "a number from 0 to 1"],
    f"{_ZERO}offload_param.device": _Device,
}
HONOURED = {*_TYPES, "optimizer.type", "optimizer.params", "scheduler.type", "scheduler.params"}
NOT_NEEDED = {
    *_keys(
        "",
        """steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers flops_profiler comms_logger
        tensorboard wandb csv_monitor comet monitor_config activation_checkpointing aio checkpoint data_types compile
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer prescale_gradients gradient_predivide_factor
        disable_allgather disable_python_gc sparse_gradients seq_parallel_communication_data_type mixed_precision
        managed_gradient_accumulation graph_harvesting nebula dataloader_drop_last optimizer.legacy_fusion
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
# These pass when they are switched off. Each maps to the reason or the alternative that the error gives.
REFUSED = {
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
    "gradient_allreduce_op": "gradients are always averaged; multiply the loss by the world size for a sum",
}
_ALL = HONOURED | NOT_NEEDED | REFUSED.keys()
_SECTIONS = {key.rpartition(".")[0] for key in _ALL} - {""}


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
            key = prefix + name
            if key == "bfloat16":  # DeepSpeed still reads the section under this older name.
                key = "bf16"
            value = typed(value)
            if key in _SECTIONS:
                if value not in (None, "auto"):
                    yield from self._flatten(value, f"{key}.")
            elif key in _ALL:
                yield key, value
            elif not name.startswith(("_", "$", "comment")):  # Strict JSON has no comments, so people use such keys.
                raise ValueError(f"{self.source}: unknown key {key!r}.{_hint(key, name)}")

    def unchecked(self, key: str) -> Any:
        value = self.given.get(key)
        return None if value == "auto" else value

    def get(self, key: str) -> Any:
        """A value is checked when it is read, so that one in a section that is switched off does no harm."""
        value = self.unchecked(key)
        if value is None:
            return None
        try:
            return validate(value, _TYPES[key])
        except ValueError:
            raise ValueError(f"{self.source}: {key} must be {expected(_TYPES[key])}, not {value!r:.60}.") from None

    def flag(self, key: str) -> bool | None:
        value = self.get(key)
        return None if value is None else bool(value)

    def section(self, kind: str) -> _sections.Section | None:
        return _sections.checked(
            kind, self.unchecked(f"{kind}.type"), self.unchecked(f"{kind}.params"), self.source, {}
        )


def _hint(key: str, name: str) -> str:
    """For an unknown key, which may be a known `name` in the wrong section, or a misspelt one."""
    for known in sorted(_ALL | _SECTIONS):
        if known.rpartition(".")[2] == name:
            return f" Did you mean {known!r}?"
    return suggestion(key, _ALL | _SECTIONS) or " Remove it if it changes nothing."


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
    for key in values.given:
        if key in REFUSED and _is_switched_on(values.unchecked(key)):
            raise ValueError(f"{values.source}: {key} is not supported: {REFUSED[key]}. Remove it or switch it off.")

    fields: dict[str, Any] = {}
    notes = []
    stage = values.get(f"{_ZERO}stage") if f"{_ZERO}stage" in values.given else script_stage
    if stage is not None:
        fields["stage"] = max(stage, 1)
    if stage == 0:
        notes.append("stage 0 runs as stage 1, which gives the same result in less memory")

    fields["offload_optimizer"] = _offloads(values, "offload_optimizer", "cpu_offload")
    ratio = values.get(f"{_ZERO}offload_optimizer.ratio")
    if fields["offload_optimizer"] and ratio is not None:
        fields["offload_fraction"] = ratio
    fields["offload_params"] = _offloads(values, "offload_param", "cpu_offload_param", "cpu_offload_params")
    if fields["offload_params"] and (script_stage if stage is None else stage) != 3:
        fields["offload_params"] = False  # DeepSpeed ignores it too, so files that work there have it.
        notes.append("offload_param is ignored, because it needs stage 3")

    precision, fields["param_dtype"] = _precision(values)
    fields["reduce_dtype"] = _dtype_named(values.get("communication_data_type"))
    fields["gradient_clipping"] = values.get("gradient_clipping") or None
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
    )

    if unneeded := [key.removeprefix(_ZERO) for key in values.given if key in NOT_NEEDED and key not in honoured]:
        notes.append(f"not needed here, so ignored: {', '.join(unneeded)}")
    if notes and not quiet and os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0":
        announce(f"{values.source}: {'; '.join(notes)}")
    return fields


def _is_switched_on(value: Any) -> bool:
    if not value or value == "mean":  # "mean" is the gradient_allreduce_op that plain-zero has.
        return False
    if isinstance(value, Mapping):
        return bool(typed(value.get("enabled", True)))
    return True


def _offloads(values: _Values, section: str, *old_keys: str) -> bool:
    key = f"{_ZERO}{section}.device"
    if values.unchecked(key) == "nvme":
        raise ValueError(
            f'{values.source}: {key} is "nvme", and plain-zero cannot offload to NVMe. Use "cpu" or "none".'
        )
    return values.get(key) == "cpu" or any(values.flag(_ZERO + old) for old in old_keys)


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
        if _dtype_named(values.get("torch_autocast.dtype")) == torch.bfloat16:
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
