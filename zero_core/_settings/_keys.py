"""The keys of a DeepSpeed config, and what plain-zero does about each. docs/deepspeed-config.md lists them too."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
from annotated_types import Ge, Interval, Predicate

from ._text_files import suggestion, typed


def _keys(prefix: str, names: str) -> set[str]:
    return {prefix + name for name in names.split()}


ZERO = "zero_optimization."
_OFFLOADS = (f"{ZERO}offload_optimizer.", f"{ZERO}offload_param.")
_STAGE_3 = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters
max_reuse_distance gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save module_granularity_threshold
use_all_reduce_for_fetch_params allgather_sequential"""
_OFFLOAD_TUNING = """buffer_count buffer_size max_in_cpu pin_memory pipeline_read pipeline_write fast_init
super_offload cpuadam_cores_perc"""

_DTYPES = {
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("bf16", "bfp16", "bfloat16"), torch.bfloat16),
}


def dtype_named(name: str | torch.dtype | None) -> torch.dtype | None:
    return _DTYPES.get(str(name).removeprefix("torch."))


_Flag = Annotated[bool | Literal[0, 1], 'true, false or "auto"']
_Count = Annotated[int, Ge(1), "a whole number of at least 1"]
_Scale = Annotated[int | float, Interval(ge=0, le=2**100), f"a number from 0 to {2**100}"]
_Dtype = Annotated[str | torch.dtype, Predicate(dtype_named), '"fp32", "fp16" or "bf16"']
_Device = Annotated[Literal["cpu", "nvme", False, 0], '"cpu", "nvme" or "none"']
PATHS = [f"{prefix}nvme_path" for prefix in _OFFLOADS]

TYPES: dict[str, Any] = {
    "train_batch_size": _Count,
    "train_micro_batch_size_per_gpu": _Count,
    "gradient_accumulation_steps": _Count,
    "gradient_clipping": Annotated[bool | int | float, "a number of at least 0"],
    "communication_data_type": _Dtype,
    "bf16.enabled": _Flag,
    "bf16.check_grad_overflow": _Flag,
    "bf16.bf16_master_weights_and_grads": _Flag,
    "bf16.bf16_optimizer_states": _Flag,
    "fp16.enabled": _Flag,
    "fp16.loss_scale": _Scale,
    "fp16.initial_scale_power": Annotated[int, Interval(ge=0, le=100), "a whole number from 0 to 100"],
    "fp16.loss_scale_window": Annotated[int, Interval(ge=1, lt=2**31), f"a whole number from 1 to {2**31 - 1}"],
    "fp16.hysteresis": Annotated[int, Ge(0), "a whole number of at least 0"],
    "fp16.consecutive_hysteresis": _Flag,
    "fp16.min_loss_scale": _Scale,
    "torch_autocast.enabled": _Flag,
    "torch_autocast.dtype": _Dtype,
    f"{ZERO}stage": Annotated[int, Interval(ge=0, le=3), "a whole number from 0 to 3"],
    f"{ZERO}mics_shard_size": Annotated[int, Ge(-1), "a number of ranks, or -1 for all"],
    f"{ZERO}cpu_offload": _Flag,
    f"{ZERO}cpu_offload_param": _Flag,
    f"{ZERO}cpu_offload_params": _Flag,
    f"{ZERO}offload_optimizer.device": _Device,
    f"{ZERO}offload_optimizer.ratio": Annotated[int | float, Interval(ge=0, le=1), "a number from 0 to 1"],
    f"{ZERO}offload_param.device": _Device,
    **dict.fromkeys(PATHS, Annotated[str, Predicate(str.isprintable), "the path of a folder"]),
}
HONOURED = {*TYPES, "optimizer.type", "optimizer.params", "scheduler.type", "scheduler.params"}
NOT_NEEDED = {
    *_keys(
        "",
        """steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers flops_profiler comms_logger
        tensorboard wandb csv_monitor comet monitor_config activation_checkpointing aio checkpoint data_types compile
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer prescale_gradients gradient_predivide_factor
        disable_allgather disable_python_gc sparse_gradients seq_parallel_communication_data_type
        managed_gradient_accumulation graph_harvesting nebula dataloader_drop_last optimizer.legacy_fusion
        torch_autocast.lower_precision_safe_modules pipeline hybrid_engine autotuning data_parallel_size allgather_size
        use_data_before_expert_parallelism datastates_ckpt vocabulary_size""",
    ),
    "fp16.auto_cast",
    *_keys("bf16.", "immediate_grad_update check_overflow"),  # DeepSpeed names the latter, but never reads it.
    *_keys("bf16.", "loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale"),
    *_keys(
        ZERO,
        """contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce allgather_partitions
        allgather_bucket_size overlap_comm compute_grad_norm retain_gpu_grad_partition_until_step load_from_fp32_weights
        elastic_checkpoint reflow sub_group_size cpu_offload_use_pin_memory ignore_unused_parameters legacy_stage1
        round_robin_gradients parameter_alignment zero_hpz_partition_size
        mics_hierarchical_params_gather memory_efficient_linear pipeline_loading_checkpoint override_module_apply
        log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory leaf_module""",
    ),
    *_keys(ZERO, _STAGE_3),
    *_keys(f"{ZERO}stage3_", _STAGE_3),
    *(key for prefix in _OFFLOADS for key in _keys(prefix, _OFFLOAD_TUNING)),
}
# When these are switched on, training runs without them. Each maps to what the notice says.
NOTED = {
    **dict.fromkeys(
        _keys(ZERO, "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients")
        | {f"{ZERO}zeropp_loco_param"},
        "weights and gradients travel exact, not quantised",
    ),
    "deterministic_mode": "deterministic_mode is left to the script: call torch.use_deterministic_algorithms(True)",
}
# When these are switched on, they change the result. Each maps to the reason or the alternative that the error gives.
REFUSED = {
    **dict.fromkeys(
        _keys("", "tensor_parallel expert_parallel sequence_parallel_size elasticity"),
        "plain-zero has a fixed batch size, and composes only with torch's own tensor and context parallelism",
    ),
    **dict.fromkeys(
        _keys("", "compression_training quantization quantize_training weight_quantization sparse_attention")
        | _keys("", "progressive_layer_drop curriculum_learning data_efficiency eigenvalue")
        | {f"{ZERO}zenflow"},
        "it changes the model, the data or the arithmetic in a way that plain-zero does not",
    ),
    "fp16.fp16_master_weights_and_grads": "set master_weights=False for 16-bit masters and optimizer state",
    "amp": "use the fp16 or bf16 section",
    "gradient_allreduce_op": "gradients are always averaged; multiply the loss by the world size for a sum",
}
_OFF_UNLESS_ENABLED = _keys(
    "",
    """expert_parallel elasticity quantization quantize_training progressive_layer_drop curriculum_learning
    data_efficiency eigenvalue amp""",
)

ALL = HONOURED | NOT_NEEDED | NOTED.keys() | REFUSED.keys()
SECTIONS = {key.rpartition(".")[0] for key in ALL} - {""}
# In these sections DeepSpeed refuses a key that it does not know. Anywhere else it ignores one.
STRICT = (ZERO, "fp16.", "bf16.")

# What people mean by the keys that other libraries have.
_MEANT = {
    **dict.fromkeys(("max_grad_norm", "max_norm", "grad_clip", "clip_grad", "gradient_clip_val"), "gradient_clipping"),
    **dict.fromkeys(_keys("", "batch_size micro_batch_size"), "train_micro_batch_size_per_gpu"),
    **dict.fromkeys(("mixed_precision", "precision"), "bf16.enabled"),
    **{name: f"optimizer.params.{name}" for name in "lr betas eps weight_decay adam_w_mode torch_adam".split()},
    "learning_rate": "optimizer.params.lr",
    "lr_scheduler": "scheduler",
    "warmup_steps": "scheduler.params.warmup_num_steps",
    "zero_stage": f"{ZERO}stage",
    "offload_optimizer_device": f"{ZERO}offload_optimizer.device",
    "offload_param_device": f"{ZERO}offload_param.device",
}


def likely_meaning(key: str) -> str:
    """A question, or nothing, for an unknown key. It may be another library's, in the wrong section, or misspelt."""
    section, _, name = key.rpartition(".")
    if section in ("optimizer", "scheduler") and not suggestion(name, ("type", "params")):
        return f" Did you mean '{section}.params.{name}'?"
    elsewhere = [known for known in sorted(ALL | SECTIONS) if known.rpartition(".")[2] == name]
    if meant := _MEANT.get(name) or next(iter(elsewhere), None):
        return f" Did you mean {meant!r}?"
    beside = [known.rpartition(".")[2] for known in sorted(ALL | SECTIONS) if known.rpartition(".")[0] == section]
    close = difflib.get_close_matches(name, beside, n=1, cutoff=0.7)
    return f" Did you mean {key.removesuffix(name) + close[0]!r}?" if close else ""


def is_switched_on(key: str, value: Any) -> bool:
    if key == "gradient_allreduce_op" and value == "mean":
        return False
    if key == "sequence_parallel_size" and value == 1:
        return False
    if not isinstance(value, Mapping) or not value:
        return bool(value)
    if key == "tensor_parallel" and typed(value.get("autotp_size")) in (None, "auto", 0, 1):
        return False
    return bool(typed(value.get("enabled", key not in _OFF_UNLESS_ENABLED)))
