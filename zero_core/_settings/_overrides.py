"""Settings from the launcher, for a script that is to stay unchanged. They win over the script's own.

`--zero timeout=60` sets PLAIN_ZERO_TIMEOUT, which works under any other launcher too.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ._text_files import path_or_none, suggestion, typed

FLAG_HELP = "a setting of plain-zero, which wins over the script's, as in --zero timeout=60; repeat it for more"
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def _items(text: str) -> tuple[str, ...]:
    """From "a,b", and from how Python or JSON would write that."""
    return tuple(filter(None, (item.strip(" \"'") for item in text.strip(" ()[]").split(","))))


def _dtype(text: str) -> Any:
    name = text.strip().lower().removeprefix("torch.")
    name = _DTYPES.get(name, name)
    return getattr(torch, name) if name in _DTYPES.values() else typed(text)


_PLAIN = """stage master_weights bucket_mb timeout offload_optimizer offload_params offload_fraction offload_host_gb
hold_in_no_sync resident_fraction broadcast_buffers""".split()
_READERS: dict[str, Callable[[str], Any]] = dict.fromkeys(_PLAIN, typed) | {
    "param_dtype": _dtype,
    "reduce_dtype": _dtype,
    "offload_path": path_or_none,
    "device_mesh": lambda text: typed(text) and tuple(typed(_items(text))),
    "units": _items,
}


def variable(name: str) -> str:
    return f"PLAIN_ZERO_{name.upper()}"


def read() -> dict[str, Any]:
    """An empty variable counts as unset."""
    texts = {name: os.environ.get(variable(name), "") for name in _READERS}
    return {name: _READERS[name](text) for name, text in texts.items() if text.strip()}


def export_overrides(assignments: Sequence[str]) -> None:
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        name = name.strip().lower().replace("-", "_")
        if name not in _READERS or not value.strip():
            hint = suggestion(name, list(_READERS)) if name not in _READERS else ""
            raise ValueError(f"--zero takes NAME=VALUE, not {assignment!r}.{hint or ' The names are: ' + _NAMES}")
        os.environ[variable(name)] = value


_NAMES = ", ".join(_READERS) + "."
