"""The ZeRO settings: from the script, or from the YAML file and flags of the command that launched it."""

import argparse
import contextlib
import functools
import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch

from zero_core import ZeroConfig, adapter
from zero_core.adapter import deepspeed_files

from ._yaml import read_yaml

# `accelerate-zero launch` sets this variable to the result of `launch_settings`, as JSON.
LAUNCH_VARIABLE = "PLAIN_ZERO_LAUNCH"

# The keys under `deepspeed_config:`, which are also the launcher's flags, and their places in a DeepSpeed config.
_TRANSLATED = {
    "zero_stage": ("zero_optimization", "stage"),
    "offload_optimizer_device": ("zero_optimization", "offload_optimizer", "device"),
    "offload_param_device": ("zero_optimization", "offload_param", "device"),
    "offload_optimizer_nvme_path": ("zero_optimization", "offload_optimizer", "nvme_path"),
    "offload_param_nvme_path": ("zero_optimization", "offload_param", "nvme_path"),
    "gradient_accumulation_steps": ("gradient_accumulation_steps",),
    "gradient_clipping": ("gradient_clipping",),
}
_NOT_NEEDED = """zero3_save_16bit_model
deepspeed_multinode_launcher deepspeed_hostfile deepspeed_exclusion_filter deepspeed_inclusion_filter
deepspeed_moe_layer_cls_names mixed_precision""".split()
_MUST_AGREE = """stage offload_optimizer offload_params offload_fraction offload_path gradient_clipping
gradient_accumulation_steps""".split()
FLAGS = (*_TRANSLATED, "deepspeed_config_file", "zero3_init_flag")


class ZeroPlugin:
    """Takes any field of `ZeroConfig`. `config` is a `ZeroConfig`, or a DeepSpeed config as a path or a dict."""

    def __init__(
        self,
        stage: int | None = None,
        config: ZeroConfig | Mapping | str | os.PathLike | None = None,
        *,
        async_checkpoints: bool = False,
        adapter_only: bool = False,
        **settings: Any,
    ) -> None:
        self._settings = settings
        if stage is not None:
            self._settings["stage"] = stage
        self._has_config = config is not None
        self.async_checkpoints = async_checkpoints
        self.adapter_only = adapter_only
        # The script's settings may be valid only with the launcher's stage or offloading.
        launched = {} if self._has_config else launched_fields(stage or 0, quiet=True)
        needed = ("stage", "offload_optimizer", "offload_params", "offload_path")
        implied = {name: launched[name] for name in needed if name in launched}
        self.config = adapter.make_config(config, **implied | self._settings)

    def _resolved(self) -> ZeroConfig:
        """The launcher's settings fill in what the script leaves open."""
        own = self.config.replace(source=self.config.source or "ZeroPlugin")
        script_has_settings = self._has_config or bool(self._settings)
        launched = launched_fields(own.stage if self._has_config else self._settings.get("stage", 0))
        if not launched:
            return own if script_has_settings else own.replace(source="the defaults")

        # A whole config decides every field, and keywords decide only their own.
        given = {name: getattr(own, name) for name in (launched if self._has_config else self._settings)}
        source = launched["source"]
        for name in _MUST_AGREE:
            if value := adapter.agreed(name, launched.get(name) or None, source, given.get(name), own.source or ""):
                given[name] = value
        if script_has_settings:
            source += f" and {own.source}"
        return own.replace(**launched | given | {"source": source})


def launched_fields(script_stage: int, quiet: bool = False) -> dict[str, Any]:
    if fields := launch().get("fsdp"):
        return fields | {"source": launch()["source"]}
    config = launch().get("deepspeed")
    return deepspeed_files.read(config, launch()["source"], quiet, script_stage) if config else {}


def stand_in_for_deepspeed(config: ZeroConfig, steps: int) -> Any:
    """What scripts read from a DeepSpeedPlugin. Changing it changes nothing."""
    values = {"gradient_accumulation_steps": steps, "gradient_clipping": config.gradient_clipping}
    tree: dict[str, Any] = dict(values)
    for name in ("optimizer", "scheduler"):
        if section := getattr(config.sections, name):
            tree[name] = section._asdict()
    tree["zero_optimization"] = {"stage": config.stage}
    # Accelerate 1.15 reads `enable_msamp` in every prepare().
    return argparse.Namespace(**values, enable_msamp=False, zero_stage=config.stage, deepspeed_config=tree)


def use_cpu_ranks_without_a_gpu() -> None:
    """Accelerate starts several CPU ranks only as MULTI_GPU, and would then leave them unconnected."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not torch.accelerator.is_available():
        os.environ["ACCELERATE_USE_CPU"] = "true"


def launch_settings(tree: dict[str, Any], path: Any, flags: argparse.Namespace, folder: Path) -> dict[str, Any]:
    """Joins the YAML file, the JSON file that it names and the flags into one DeepSpeed config.

    `folder` is the launcher's working directory.
    """
    section = dict(tree.get("deepspeed_config") or {})
    known = (*FLAGS, *_NOT_NEEDED)
    ignored = {key: deepspeed_files.suggestion(key, known) for key in section if key not in known}
    if os.environ.get("RANK", "0") == "0":
        deepspeed_files.warn_of_ignored(f"{path}, under deepspeed_config", "Accelerate", ignored)
    sources = [str(path)] if section else []
    if given := {name: getattr(flags, name) for name in FLAGS if getattr(flags, name, None) is not None}:
        section |= given
        sources.append("the launcher's flags")
    launcher = " and ".join(sources)

    deepspeed: dict[str, Any] = {}
    file = str(section.get("deepspeed_config_file"))
    if deepspeed_files.typed(file):
        found = _find_deepspeed_file(file, path, folder, launcher)
        deepspeed = deepspeed_files.read_json(found)
        deepspeed_files.check_depth(deepspeed, found)
        if not isinstance(deepspeed, dict):
            raise ValueError(f"{found}: the top level must be an object in braces.")
        sources.append(file)
    elif section:
        deepspeed = {"zero_optimization": {"stage": "auto"}}

    for name, (*parents, key) in _TRANSLATED.items():
        read = _path if key == "nvme_path" else deepspeed_files.typed
        value = read(section.get(name))
        if value in (None, "auto"):
            continue
        if parents and isinstance(old_form := deepspeed_files.typed(deepspeed.get("zero_optimization")), bool):
            deepspeed["zero_optimization"] = {"stage": int(old_form)}
        node = deepspeed
        for parent in parents:
            if deepspeed_files.typed(node.get(parent)) in (None, "auto"):
                node[parent] = {}
            node = node[parent]
            if not isinstance(node, dict):
                raise ValueError(f"{found}: {parent} must be an object in braces, not {node!r:.60}.")
        in_file = read(node.get(key))
        node[key] = adapter.agreed(name, None if in_file == "auto" else in_file, file, value, launcher)
    loads_sharded = deepspeed_files.typed(section.get("zero3_init_flag"))
    if loads_sharded not in (True, False, None, "auto"):
        raise ValueError(f"{launcher}: zero3_init_flag must be true or false, not {loads_sharded!r:.60}.")
    return {
        "deepspeed": deepspeed,
        "loads_sharded": bool(deepspeed) and loads_sharded is not False,
        "source": " and ".join(sources),
        "cpu": deepspeed_files.typed(tree.get("use_cpu")) is True,
    }


def _path(value: Any) -> str | None:
    """YAML reads some names of folders as numbers or dates."""
    return deepspeed_files.path_or_none(None if value is None else str(value))


def _find_deepspeed_file(file: str, yaml_path: Any, folder: Path, launcher: str) -> Path:
    candidates = [folder / file, Path(folder, yaml_path or "").parent / file]
    existing = [candidate for candidate in candidates if os.path.exists(candidate)]
    if not existing or existing[0].is_dir():
        raise ValueError(
            f"{launcher}: deepspeed_config_file is {file!r:.200}, but there is no such file in the "
            "working directory or beside the YAML file."
        )
    return existing[0]


@functools.cache
def launch() -> dict[str, Any]:
    """What the launcher was told. The stock one passes neither its file nor these flags on, so ask its process."""
    if LAUNCH_VARIABLE in os.environ:
        return json.loads(os.environ[LAUNCH_VARIABLE])
    if "ACCELERATE_DYNAMO_BACKEND" not in os.environ:  # The stock launcher sets this one in every mode.
        return {}
    from accelerate.commands.config.config_args import default_config_file
    from accelerate.commands.launch import launch_command_parser

    for parent in psutil.Process().parents():
        with contextlib.suppress(psutil.Error, SystemExit), contextlib.redirect_stderr(io.StringIO()):
            if (arguments := _launcher_arguments(parent.cmdline())) is not None:
                flags, folder = launch_command_parser().parse_args(arguments), Path(parent.cwd())
                path = flags.config_file or (default_config_file if Path(default_config_file).is_file() else None)
                return launch_settings(read_yaml(folder / path) if path else {}, path, flags, folder)
    return {}


def _launcher_arguments(command: list[str]) -> list[str] | None:
    for index, word in enumerate(command):
        name = Path(word).name
        if name in ("accelerate-launch", "accelerate.commands.launch"):
            return command[index + 1 :]
        if name in ("accelerate", "accelerate.commands.accelerate_cli") and "launch" in command[index + 1 : index + 2]:
            return command[index + 2 :]
    return None
