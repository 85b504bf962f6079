"""DeepSpeed's tree of modules. It has hundreds, so they are made on import, from a table of where our names are."""

import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

from ._unsupported import unsupported

DEEPSPEED_VERSION = "0.20.3"
PACKAGE = "deepspeed_zero"

# For each of our files, the modules of DeepSpeed's in which the names in its `__all__` appear. "" is the top one.
_APPEARS_IN = {
    "_initialize": [""],
    "_engine": ["", "runtime.engine"],
    "_config": ["", "runtime.config"],
    "_constants": [
        *("constants", "runtime.constants", "runtime.config", "runtime.engine"),
        *("runtime.zero.config", "runtime.zero.offload_config"),
    ],
    "_accelerator": ["", "accelerator", "accelerator.real_accelerator", "ops.op_builder"],
    "_logging": ["", "utils", "utils.logging", "runtime.utils"],
    "_comm": ["comm", "comm.comm", "dist"],
    "_groups": ["utils.groups"],
    "_zero": [
        *("zero", "zero.partition_parameters", "runtime.zero", "runtime.zero.partition_parameters"),
        *("runtime.zero.stage3", "runtime.zero.utils"),
    ],
    "_tensors": ["utils", "utils.tensor_fragment", "utils.z3_leaf_module"],
    "_helpers": [
        *("", "utils", "utils.module_utils", "utils.nvtx", "runtime.utils", "checkpoint.utils", "compression.helper"),
        *("moe.utils", "runtime.zero.stage_1_and_2", "runtime.zero.stage3"),
    ],
    "_data": ["utils", "runtime.dataloader"],
    "_monitors": ["monitor.monitor"],
    "_activation_checkpointing": ["checkpointing", "runtime.activation_checkpointing.checkpointing"],
    "_zero_to_fp32": ["utils.zero_to_fp32"],
    "_schedulers": ["", "runtime.lr_schedules"],
    "_optimizers": [
        *("ops.adam", "ops.adam.fused_adam", "ops.adam.cpu_adam", "ops.adagrad", "ops.adagrad.cpu_adagrad"),
        *("ops.lamb", "ops.lamb.fused_lamb", "ops.lion", "ops.lion.fused_lion", "ops.lion.cpu_lion"),
    ],
}
_PATHS = {path for paths in _APPEARS_IN.values() for path in paths}


def look_up(path: str, name: str) -> Any:
    """The attribute `name` of DeepSpeed's module at `path`."""
    inner = f"{path}.{name}" if path else name
    # Python and its tools probe modules for special names, and `from . import _file` probes the package for the file.
    if name.startswith("__") or (name.startswith("_") and not path):
        raise AttributeError(f"module {PACKAGE}.{path} has no attribute {name!r}")
    if any(known == inner or known.startswith(f"{inner}.") for known in _PATHS):
        return importlib.import_module(f"{PACKAGE}.{inner}")
    for file in _files_of(path):
        if name in file.__all__:
            return getattr(file, name)
    return unsupported(inner)


def _files_of(path: str) -> list[ModuleType]:
    return [importlib.import_module(f"{PACKAGE}.{file}") for file, paths in _APPEARS_IN.items() if path in paths]


class _Submodules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes `deepspeed_zero.ops.adam` and the like."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name.startswith(f"{PACKAGE}.") and not name.startswith(f"{PACKAGE}._"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__.removeprefix(f"{PACKAGE}.")
        vars(module)["__all__"] = [name for file in _files_of(path) for name in file.__all__]
        vars(module)["__getattr__"] = functools.partial(look_up, path)


def provide_submodules() -> None:
    sys.meta_path.insert(0, _Submodules())
