"""The files of a checkpoint. docs/checkpoints.md specifies them."""

import copy
import json
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._errors import ZeroError

VERSION = 1
MANIFEST = "checkpoint.json"
DATA_FOLDER = re.compile(r"data-[0-9a-f]{12}")
_FILE = re.compile(rf"{DATA_FOLDER.pattern}/[\w-]+\.(safetensors|pt)")
MARK = "plain-zero tensor"  # (MARK, key) stands for a tensor in the saved objects


def as_path(folder: str | os.PathLike) -> Path:
    if "://" in str(folder):
        raise ZeroError(
            f"{folder} is a URL. A sharded checkpoint needs a folder on a file system that all ranks share."
        )
    return Path(folder).expanduser().absolute()


def is_checkpoint(folder: str | os.PathLike) -> bool:
    """Whether a finished checkpoint is there. It may still be damaged."""
    return (Path(folder).expanduser() / MANIFEST).is_file()


def describe_file(path: Path) -> dict[str, int]:
    checksum, size = 0, 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum, size = zlib.crc32(block, checksum), size + len(block)
    return {"bytes": size, "crc32": checksum}


def tensor_checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().to_dense().reshape(-1).view(torch.uint8).numpy())  # type: ignore[arg-type]


def _checksum(body: dict) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def encode_manifest(body: dict) -> bytes:
    body = {"format": "plain-zero", "version": VERSION} | body
    return json.dumps(body | {"crc32": _checksum(body)}).encode()


def read_manifest(folder: Path) -> dict:
    path = folder / MANIFEST
    if not folder.is_dir():
        what = "is a file, not the folder of a plain-zero checkpoint" if folder.exists() else "does not exist"
        raise ZeroError(f"{folder} {what}.")
    if not path.is_file():
        raise ZeroError(
            f"{folder} has no {MANIFEST}: it is not a plain-zero checkpoint, or its save never finished. "
            "Use an earlier checkpoint."
        )
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["version"]
        if manifest["format"] == "plain-zero" and version > VERSION:
            raise ZeroError(
                f"{folder} has format version {version}, and this release reads up to {VERSION}. Upgrade plain-zero."
            )
        intact = manifest.pop("crc32") == _checksum(manifest) and all(map(_FILE.fullmatch, manifest["files"]))
    except (ValueError, KeyError, TypeError, RecursionError):
        intact = False
    if not intact:
        raise ZeroError(f"{path} is corrupted. Copy the checkpoint again, or use an earlier one.")
    return manifest


def check_file(folder: Path, name: str, expected: dict[str, int], contents: bool = True) -> None:
    path = folder / name
    if not path.is_file():
        problem = "is missing"
    elif (size := path.stat().st_size) != expected["bytes"]:
        problem = (
            f"is {'truncated' if size < expected['bytes'] else 'corrupted'} ({size} bytes, not {expected['bytes']})"
        )
    elif contents and describe_file(path) != expected:
        problem = "is corrupted (its checksum is wrong)"
    else:
        return
    raise ZeroError(f"{path} {problem}. Copy the whole checkpoint again, or use an earlier one.")


def is_mark(value: Any) -> bool:
    return type(value) is tuple and len(value) == 2 and isinstance(value[0], str) and value[0] == MARK


def map_leaves(function: Callable[[Any, str], Any], tree: Any, path: str = "") -> Any:
    """A copy of nested dicts, lists and tuples with `function(leaf, path)` for each leaf. A dict keeps its class."""
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        for key, value in tree.items():
            mapped[key] = map_leaves(function, value, f"{path}/{key}")
        return mapped
    if type(tree) in (list, tuple) and not is_mark(tree):
        return type(tree)(map_leaves(function, value, f"{path}/{index}") for index, value in enumerate(tree))
    return function(tree, path.removeprefix("/"))
