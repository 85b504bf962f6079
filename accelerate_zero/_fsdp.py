"""Turns the settings for FSDP 1 or 2 in Accelerate's YAML file and flags into ours, with their `parallelism_config`."""

import argparse
import math
import sys
import warnings
from typing import Any

from zero_core.adapter import deepspeed_files

from ._plugin import FLAGS

# In the order of the numbers that older files have, from 1. Each maps to the stage that shards the same things.
_STAGES = {"full_shard": 3, "shard_grad_op": 2, "no_shard": 1, "hybrid_shard": 3, "hybrid_shard_zero2": 2}
_HONOURED = "version sharding_strategy reshard_after_forward offload_params cpu_ram_efficient_loading".split()
_NOT_NEEDED = """auto_wrap_policy transformer_layer_cls_to_wrap min_num_params backward_prefetch
backward_prefetch_policy forward_prefetch state_dict_type use_orig_params sync_module_states
activation_checkpointing_offload""".split()
_KNOWN = [*_HONOURED, *_NOT_NEEDED, "activation_checkpointing", "ignored_modules"]
_PARALLELISM = "parallelism_config_"


def take_settings(tree: dict[str, Any], path: Any, flags: argparse.Namespace) -> dict[str, Any] | None:
    """Takes FSDP's settings out of `tree` and `flags`. The result has their full names, and is None without FSDP."""
    in_file = str(tree.get("distributed_type", "")).strip().upper() == "FSDP"
    if not (flags.use_fsdp or (in_file and not flags.use_deepspeed)):
        return None
    if flags.use_deepspeed:
        raise ValueError("--use_fsdp and --use_deepspeed exclude each other. Keep one.")
    settings = _take_section(tree, "fsdp_config", "fsdp_", path, flags)
    tree.pop("deepspeed_config", None)
    for name in FLAGS:  # Under FSDP, Accelerate ignores its flags for DeepSpeed.
        settings[f"--{name}"] = getattr(flags, name)
        setattr(flags, name, None)
    flags.use_fsdp = False
    return {key: value for key, value in settings.items() if value is not None}


def _take_section(tree: dict[str, Any], section: str, prefix: str, path: Any, flags: Any) -> dict[str, Any]:
    given = tree.pop(section, None) or {}
    if not isinstance(given, dict):
        raise ValueError(f"{path}: {section} must hold indented lines of `key: value`.")
    on_command_line = sorted(getattr(flags, "nondefault", ()))  # The other flags hold defaults, which give way.
    typed_flags = {name: getattr(flags, name) for name in on_command_line if name.startswith(prefix)}
    return {prefix + key.removeprefix(prefix): deepspeed_files.typed(v) for key, v in (given | typed_flags).items()}


def take_parallelism(tree: dict[str, Any], path: Any, flags: argparse.Namespace) -> dict[str, Any]:
    """Takes the keys of `parallelism_config` out of `tree` and `flags`, and returns them without their prefix."""
    settings = _take_section(tree, "parallelism_config", _PARALLELISM, path, flags)
    flags.use_parallelism_config = False
    return {key.removeprefix(_PARALLELISM): value for key, value in settings.items() if value is not None}


def parallelism_for_ranks(settings: dict[str, Any], source: str, processes: int) -> dict[str, Any] | None:
    """What each rank makes its ParallelismConfig from. None if it needs none."""
    sizes = {name: settings.get(name, 1) for name in ("dp_replicate_size", "tp_size", "cp_size", "sp_size")}
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise ValueError(f"{source}: {_PARALLELISM}{name} must be a whole number above 0, not {size!r:.60}.")
    if sizes.pop("sp_size") > 1:
        raise ValueError(f"{source}: {_PARALLELISM}sp_size asks for DeepSpeed's sequence parallelism. Use cp_size.")
    if sizes["tp_size"] == sizes["cp_size"] == 1:
        return None
    shards, rest = divmod(processes, math.prod(sizes.values()))
    if rest or settings.get("dp_shard_size", shards) != shards:
        found = " x ".join(f"{name} {size}" for name, size in settings.items() if name.endswith("_size"))
        raise ValueError(
            f"{source}: the sizes under parallelism_config ({found}) must multiply to {processes} processes."
        )
    if (strategy := settings.get("cp_comm_strategy")) not in (None, "allgather", "alltoall"):
        raise ValueError(
            f"{source}: {_PARALLELISM}cp_comm_strategy must be allgather or alltoall, not {strategy!r:.60}."
        )
    return {"sizes": sizes | {"dp_shard_size": shards}, "cp_comm_strategy": strategy}


def zero_fields(
    settings: dict[str, Any], parallelism: dict[str, Any], source: str, processes: int, machines: int
) -> dict[str, Any]:
    """Also says what it has made of the `settings`."""
    _refuse_what_changes_the_result(settings, source)
    strategy = _strategy(settings, source)
    fields: dict[str, Any] = {"stage": _STAGES[strategy]}
    if _flag(settings, "fsdp_offload_params", source):  # FSDP then keeps the optimizer's state on the CPU too.
        fields |= {"offload_optimizer": True, "offload_params": fields["stage"] == 3}

    # A hybrid strategy shards within each machine.
    replicas = parallelism.get("dp_replicate_size", machines if "hybrid" in strategy else 1)
    if type(replicas) is not int or replicas < 1 or processes % replicas:
        raise ValueError(
            f"{source}: {processes} processes cannot hold {replicas!r:.60} replicas of the model. Make num_processes "
            "a multiple of parallelism_config_dp_replicate_size, or for a hybrid strategy, of num_machines."
        )
    if replicas > 1 and not parallelism_for_ranks(parallelism, source, processes):  # or that has the mesh
        fields["device_mesh"] = (replicas, processes // replicas)
    _report(settings, source, strategy, fields)
    return fields


def loads_sharded(settings: dict[str, Any], source: str) -> bool:
    key = "fsdp_cpu_ram_efficient_loading"
    return key not in settings or _flag(settings, key, source)  # Accelerate's default is true.


def _refuse_what_changes_the_result(settings: dict[str, Any], source: str) -> None:
    if settings.get("fsdp_ignored_modules"):
        raise ValueError(
            f"{source}: fsdp_ignored_modules is not supported: plain-zero shards every module, and averages every "
            "gradient. If those modules are frozen, remove the key."
        )


def _strategy(settings: dict[str, Any], source: str) -> str:
    """FSDP 1 names a strategy, under either key. FSDP 2 has only true and false, under the newer one."""
    version = settings.get("fsdp_version", 1)
    if version not in (1, 2):
        raise ValueError(f"{source}: fsdp_version must be 1 or 2, not {version!r:.60}.")
    older, newer = "fsdp_sharding_strategy", "fsdp_reshard_after_forward"
    key = older if older in settings and (version == 1 or newer not in settings) else newer
    value = settings.get(key, True)
    if isinstance(value, bool):
        return "full_shard" if value else "shard_grad_op"
    for number, name in enumerate(_STAGES, 1):
        if value in (number, name):
            return name
    names = ", ".join(_STAGES).upper()
    raise ValueError(f"{source}: {key} must be true, false or one of {names}, not {value!r:.60}.")


def _flag(settings: dict[str, Any], key: str, source: str) -> bool:
    if (value := settings.get(key, False)) not in (True, False):
        raise ValueError(f"{source}: {key} must be true or false, not {value!r:.60}.")
    return bool(value)


def _report(settings: dict[str, Any], source: str, strategy: str, fields: dict[str, Any]) -> None:
    names = [key.removeprefix("fsdp_") for key in settings if key.startswith("fsdp_")]
    line = f"FSDP's {strategy.upper()} runs as {', '.join(f'{name}={value}' for name, value in fields.items())}"
    if unneeded := [name for name in names if name in _NOT_NEEDED]:
        line += f"; not needed here, so ignored: {', '.join(unneeded)}"
    print(f"accelerate-zero: {source}: {line}", file=sys.stderr)

    known = [f"fsdp_{name}" for name in _KNOWN]
    unknown = [key for key in settings if key.startswith(("fsdp_", "--")) and key not in known]
    deepspeed_files.warn_of_ignored(source, "Accelerate", {k: deepspeed_files.suggestion(k, known) for k in unknown})
    if _flag(settings, "fsdp_activation_checkpointing", source):
        warnings.warn(
            f"plain-zero: {source}: fsdp_activation_checkpointing is not applied, which costs memory and leaves the "
            "result as it is. Use the model's own, such as TrainingArguments(gradient_checkpointing=True).",
            stacklevel=2,
        )
