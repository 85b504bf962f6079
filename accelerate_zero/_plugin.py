"""The ZeRO settings: from the script, or from the YAML file and flags of the command that launched it."""

import argparse
import contextlib
import functools
import io
import itertools
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
import yaml

from zero_core import ZeroConfig, hosts

LAUNCH_VARIABLE = "PLAIN_ZERO_LAUNCH"  # set by `accelerate-zero launch`: the result of `launch_settings`, as JSON

_TRANSLATED = {  # keys under `deepspeed_config:`, which are also the launcher's flags
    "zero_stage": ("zero_optimization", "stage"),
    "offload_optimizer_device": ("zero_optimization", "offload_optimizer", "device"),
    "offload_param_device": ("zero_optimization", "offload_param", "device"),
    "gradient_accumulation_steps": ("gradient_accumulation_steps",),
    "gradient_clipping": ("gradient_clipping",),
}
_NOT_NEEDED = """zero3_init_flag zero3_save_16bit_model offload_optimizer_nvme_path offload_param_nvme_path
deepspeed_multinode_launcher deepspeed_hostfile deepspeed_exclusion_filter deepspeed_inclusion_filter
deepspeed_moe_layer_cls_names""".split()
_MUST_AGREE = """stage offload_optimizer offload_params offload_fraction gradient_clipping
gradient_accumulation_steps""".split()
FLAGS = (*_TRANSLATED, "deepspeed_config_file")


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
        self._settings = settings | ({} if stage is None else {"stage": stage})
        self._has_config = config is not None
        launched = _launched_fields(stage or 0, quiet=True) if config is None else {}  # offloading may rest on these
        implied = {name: launched[name] for name in ("stage", "offload_optimizer") if name in launched}
        self.config = hosts.make_config(config, **implied | self._settings)
        self.async_checkpoints, self.adapter_only = async_checkpoints, adapter_only

    def _resolved(self) -> ZeroConfig:
        """The launcher's settings fill in what the script leaves open."""
        own = self.config.replace(source=self.config.source or "ZeroPlugin")
        if not (fields := _launched_fields(own.stage if self._has_config else self._settings.get("stage", 0))):
            return own if self._settings or self._has_config else own.replace(source="the defaults")
        given = {name: getattr(own, name) for name in (fields if self._has_config else self._settings)}
        for name in _MUST_AGREE:
            in_file, in_script = fields.get(name) or None, given.get(name)
            if value := hosts.agreed(name, in_file, fields["source"], in_script, own.source or ""):
                given[name] = value
        source = fields["source"] + (f" and {own.source}" if self._settings or self._has_config else "")
        return own.replace(**fields | given | {"source": source})


def _launched_fields(script_stage: int, quiet: bool = False) -> dict[str, Any]:
    config = launch().get("deepspeed")
    return hosts.read_deepspeed(config, launch()["source"], quiet, script_stage) if config else {}


def stand_in_for_deepspeed(config: ZeroConfig, steps: int) -> Any:
    """What scripts read from a DeepSpeedPlugin. Changing it changes nothing."""
    values = {"gradient_accumulation_steps": steps, "gradient_clipping": config.gradient_clipping}
    sections = {name: s._asdict() for name in ("optimizer", "scheduler") if (s := getattr(config.sections, name))}
    tree = values | sections | {"zero_optimization": {"stage": config.stage}}
    # Accelerate 1.15 reads `enable_msamp` in every prepare().
    return argparse.Namespace(**values, enable_msamp=False, zero_stage=config.stage, deepspeed_config=tree)


def use_cpu_ranks_without_a_gpu() -> None:
    """Accelerate starts several CPU ranks only as MULTI_GPU, and would then leave them unconnected."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not torch.accelerator.is_available():
        os.environ["ACCELERATE_USE_CPU"] = "true"


def read_yaml(path: str | os.PathLike) -> dict[str, Any]:
    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            return hosts.unique_keys((self.construct_pairs(node, deep=True)), path)

        def construct_document(self, node: yaml.Node) -> Any:
            hosts.check_depth(node, path, _inner_nodes)  # before any key is spelled out or any value compared
            return super().construct_document(node)

        def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
            if not isinstance(node, yaml.ScalarNode):
                return super().construct_object(node, deep)
            try:  # PyYAML's converters raise whatever they run into, as for the date 2001-13-45
                str(value := super().construct_object(node, deep))  # str() refuses a number of thousands of digits
            except (ValueError, LookupError, AttributeError, OverflowError):
                problem = f"{node.value!r:.60} is no {node.tag.rpartition(':')[2]}. Put text in quotes"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None
            return value

    try:
        tree = yaml.load(hosts.read_text(path), Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(tree, dict) or not isinstance(tree.get("deepspeed_config") or {}, dict):
        raise ValueError(
            f"{path} must hold lines of `key: value`, with the ZeRO settings indented under deepspeed_config."
        )
    return tree


def _inner_nodes(node: yaml.Node) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return itertools.chain.from_iterable(node.value)
    return node.value if isinstance(node, yaml.SequenceNode) else ()


def launch_settings(tree: dict[str, Any], path: Any, flags: argparse.Namespace, folder: Path) -> dict[str, Any]:
    """As a DeepSpeed config. `folder` is the launcher's working directory."""
    section = dict(tree.get("deepspeed_config") or {})
    for key in section:
        if key not in (known := (*FLAGS, *_NOT_NEEDED)):
            raise ValueError(f"{path}: unknown key {key!r} under deepspeed_config.{hosts.suggestion(key, known)}")
    sources = [str(path)] if section else []
    if given := {name: getattr(flags, name) for name in FLAGS if getattr(flags, name, None) is not None}:
        section, sources = section | given, [*sources, "the launcher's flags"]
    deepspeed: dict[str, Any] = {}
    if hosts.typed(file := str(section.get("deepspeed_config_file"))):
        candidates = folder / file, Path(folder, path or "").parent / file
        if (found := next(filter(os.path.exists, candidates), None)) is None or found.is_dir():
            raise ValueError(
                f"{' and '.join(sources)}: deepspeed_config_file is {file!r:.200}, but there is no such file in the "
                "working directory or beside the YAML file."
            )
        hosts.check_depth(deepspeed := hosts.read_json(found), found)
        if not isinstance(deepspeed, dict):
            raise ValueError(f"{found}: the top level must be an object in braces.")
    elif section:
        deepspeed = {"zero_optimization": {"stage": "auto"}}
    for name, (*parents, key) in _TRANSLATED.items():
        if (value := hosts.typed(section.get(name))) not in (None, "auto"):
            node = deepspeed
            for parent in parents:
                if hosts.typed(node.get(parent)) in (None, "auto"):
                    node[parent] = {}
                if not isinstance(node := node[parent], dict):
                    raise ValueError(f"{found}: {parent} must be an object in braces, not {node!r:.60}.")
            in_file = None if (old := hosts.typed(node.get(key))) == "auto" else old
            node[key] = hosts.agreed(name, in_file, file, value, " and ".join(sources))
    source = " and ".join(sources + [file] * bool(hosts.typed(file)))
    return {"deepspeed": deepspeed, "source": source, "cpu": hosts.typed(tree.get("use_cpu")) is True}


@functools.cache
def launch() -> dict[str, Any]:
    """What the launcher was told. The stock one passes neither its file nor these flags on, so ask its process."""
    if LAUNCH_VARIABLE in os.environ:
        return json.loads(os.environ[LAUNCH_VARIABLE])
    if "ACCELERATE_DYNAMO_BACKEND" not in os.environ:  # it sets this one in every mode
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
