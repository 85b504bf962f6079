"""`accelerate-zero launch`: Accelerate's own launcher, running the script through `_run`."""

import argparse
import importlib.machinery
import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import yaml
from accelerate.commands.config.config_args import ClusterConfig, default_config_file
from accelerate.commands.launch import launch_command, launch_command_parser

from zero_core import ZeroConfig
from zero_core.adapter import deepspeed_files

from . import _fsdp
from ._plugin import FLAGS, LAUNCH_VARIABLE, launch_settings
from ._yaml import read_yaml


def main() -> int:
    parser = launch_command_parser()
    parser.prog, parser.usage = "accelerate-zero launch", "accelerate-zero launch [--config FILE] [flags] script.py ..."
    parser.add_argument("--config", dest="config_file", help="The same as --config_file.")
    parser.add_argument(
        "--replace_deepspeed",
        action=argparse.BooleanOptionalAction,
        help="Whether `import deepspeed` gives plain-zero's. By default it does where DeepSpeed is not installed.",
    )
    parser.add_argument("--zero", action="append", default=[], metavar="NAME=VALUE", help=deepspeed_files.FLAG_HELP)
    if sys.argv[1:2] != ["launch"]:
        print(f"usage: {parser.usage}\nThe flags are those of `accelerate launch`. Add -h to list them.")
        return 0 if sys.argv[1:2] in (["-h"], ["--help"]) else 2
    flags = parser.parse_args(sys.argv[2:])
    with tempfile.TemporaryDirectory() as folder:
        try:
            deepspeed_files.export_overrides(flags.zero)
            ZeroConfig()  # A wrong value is reported here once, and not by every rank.
            _adapt(flags, Path(folder, "config.yaml"))
        except (ValueError, OSError) as error:
            print(f"accelerate-zero: {error}", file=sys.stderr)
            return 2
        launch_command(flags)
    return 0


def _adapt(flags: Any, stock_file: Path) -> None:
    """Takes the ZeRO settings out, and leaves a plain data-parallel launch."""
    path = flags.config_file or (default_config_file if os.path.isfile(default_config_file) else None)
    tree = read_yaml(path) if path else {}
    fsdp, parallelism = _fsdp.take_settings(tree, path, flags), _fsdp.take_parallelism(tree, path, flags)
    settings = launch_settings(tree, path, flags, Path.cwd())
    if settings["deepspeed"]:
        # A mistake in the settings is reported here once, and not in a traceback from every rank.
        ZeroConfig(**deepspeed_files.read(settings["deepspeed"], settings["source"], quiet=True))
    kind = str(tree.get("distributed_type", "")).strip().upper()
    if any((flags.no_python, flags.use_megatron_lm, flags.tpu, kind in ("MEGATRON_LM", "XLA"))):
        raise ValueError("This launcher runs Python scripts with ZeRO. It cannot be combined with Megatron or TPUs.")
    section = tree.pop("deepspeed_config", None) or {}
    remote = deepspeed_files.typed(section.get("deepspeed_multinode_launcher"))
    if "mixed_precision" in section:  # Accelerate takes it from there too, ahead of the top level.
        tree["mixed_precision"] = section["mixed_precision"]
    stock = _normalised(tree, path)
    if (flags.num_machines or stock.get("num_machines", 1)) > 1 and remote not in (None, "standard", "nossh"):
        raise ValueError(
            f"{path}: deepspeed_multinode_launcher {remote!r} is not supported. Set it to standard, and run this "
            "command on each machine with its --machine_rank."
        )
    settings["was_deepspeed"] = kind == "DEEPSPEED" or bool(flags.use_deepspeed)
    has_flags = any(getattr(flags, name) is not None for name in FLAGS)
    settings["names_deepspeed"] = settings["was_deepspeed"] or bool(section) or has_flags
    settings["cpu"] |= flags.cpu or kind == "MULTI_CPU" or not torch.accelerator.is_available()
    processes = flags.num_processes or stock.get("num_processes")
    if not processes:
        processes = 1 if settings["cpu"] else torch.cuda.device_count()
    settings["parallelism"] = _fsdp.parallelism_for_ranks(parallelism, str(path or "the launcher's flags"), processes)
    if fsdp is not None:
        settings["source"] = str(path or "the launcher's flags")
        machines = flags.num_machines or stock.get("num_machines", 1)
        settings["fsdp"] = _fsdp.zero_fields(fsdp, parallelism, settings["source"], processes, machines)
        settings["loads_sharded"] = _fsdp.loads_sharded(fsdp, settings["source"])
    stock |= {"distributed_type": "MULTI_GPU" if processes > 1 else "NO", "num_processes": processes}
    stock_file.write_text(yaml.safe_dump(stock | {"use_cpu": settings["cpu"]}))
    os.environ.update({LAUNCH_VARIABLE: json.dumps(settings), "ACCELERATE_USE_CPU": str(settings["cpu"]).lower()})

    for name in FLAGS:
        setattr(flags, name, None)
    flags.config_file = str(stock_file)
    flags.cpu = False
    flags.use_deepspeed = False
    # Each rank runs `python -m accelerate_zero._run`, with the user's command as its arguments.
    command = [flags.training_script, *flags.training_script_args]
    if flags.module:
        command.insert(0, "-m")
    flags.training_script = "accelerate_zero._run"
    flags.training_script_args = command
    flags.module = True
    if flags.replace_deepspeed or (flags.replace_deepspeed is None and not _has_deepspeed(command[0])):
        flags.training_script = "deepspeed_zero"
        flags.training_script_args = ["-m", "accelerate_zero._run", *command]
        _export_defaults_of_plugins(settings)


def _has_deepspeed(script: str) -> bool:
    """Installed, or beside the script. A folder of config files with that name is no package, and has no origin."""
    folders = [os.path.dirname(os.path.abspath(script))]
    specs = importlib.util.find_spec("deepspeed"), importlib.machinery.PathFinder.find_spec("deepspeed", folders)
    return any(spec is not None and spec.origin is not None for spec in specs)


def _export_defaults_of_plugins(settings: dict[str, Any]) -> None:
    """A `DeepSpeedPlugin` that the script makes takes what it is not given from the stock launcher's variables."""
    if settings["deepspeed"]:
        config = ZeroConfig(**deepspeed_files.read(settings["deepspeed"], settings["source"], quiet=True))
        os.environ["ACCELERATE_DEEPSPEED_ZERO_STAGE"] = str(config.stage)
        if not settings["loads_sharded"]:
            os.environ["ACCELERATE_DEEPSPEED_ZERO3_INIT"] = "false"
        offloads = ("OPTIMIZER", config.offload_optimizer, "state"), ("PARAM", config.offload_params, "weights")
        for name, is_offloaded, kind in offloads:
            device = "nvme" if config.offload_path and kind not in config.sections.in_memory else "cpu"
            os.environ[f"ACCELERATE_DEEPSPEED_OFFLOAD_{name}_DEVICE"] = device if is_offloaded else "none"
            os.environ[f"ACCELERATE_DEEPSPEED_OFFLOAD_{name}_NVME_PATH"] = str(config.offload_path or "none")


def _normalised(tree: dict[str, Any], path: Any) -> dict[str, Any]:
    """In the spelling that Accelerate's own reader insists on."""
    known = [*ClusterConfig.__dataclass_fields__, "fp16", "dynamo_backend"]
    stock = {}
    for key, value in tree.items():
        if key not in known:
            hint = " Indent it under deepspeed_config." if key in FLAGS else deepspeed_files.suggestion(key, known)
            raise ValueError(f"{path}: unknown key {key!r}.{hint}")
        if key in ("num_processes", "num_machines", "machine_rank", "main_process_port"):
            value = deepspeed_files.typed(value)
            if value is not None and type(value) is not int:
                raise ValueError(f"{path}: {key} must be a whole number, not {value!r}.")
        elif key in ("mixed_precision", "downcast_bf16"):
            value = deepspeed_files.typed(value) or "no"
        elif key in ("debug", "same_network", "enable_cpu_affinity", "fp16"):
            value = deepspeed_files.typed(value)
        elif key == "compute_environment":
            value = str(value).strip().upper()
        if value is not None:
            stock[key] = value
    return stock
