"""The files of a checkpoint. docs/checkpoints.md specifies them."""

import copy
import json
import math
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
_DEEPSPEED_FILE = re.compile(r".*mp_rank_\d+_(model|optim)_states\.pt")
DTYPES = {  # with their names in safetensors
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64", "bool": "BOOL"},
    **{"int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
}
_BLOCK = 2**22  # elements that a fingerprint takes at a time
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


def refuse_deepspeed(path: str | os.PathLike) -> None:
    """Raises for a DeepSpeed checkpoint: its folder, a tag's folder in that, or one of its files.

    The tag is `global_step<N>` by default, `checkpoint` under Lightning and `pytorch_model` under Accelerate.
    """
    path = Path(path).expanduser()
    folder = path.parent if path.name == "latest" and path.is_file() else path
    if os.path.isdir(folder) and not is_checkpoint(folder):
        files = [*folder.glob("*_states.pt"), *folder.glob("*/*_states.pt")]
    else:
        files = [path] if os.path.isfile(path) else []
    if found := sorted(file for file in files if _DEEPSPEED_FILE.fullmatch(file.name)):
        raise ZeroError(
            f"{path} was written by DeepSpeed (see {found[0].name}), and plain-zero cannot read its weights or its "
            "optimizer state. Convert the weights with the zero_to_fp32.py that DeepSpeed saved with it, load them "
            "into the model, and start a new optimizer; or finish that run under DeepSpeed."
        )


def describe_file(path: Path) -> dict[str, int]:
    checksum, size = 0, 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum, size = zlib.crc32(block, checksum), size + len(block)
    return {"bytes": size, "crc32": checksum}


def tensor_checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().to_dense().reshape(-1).view(torch.uint8).numpy())  # type: ignore[arg-type]


def fingerprint(values: Tensor, offset: int) -> int:
    """Of a tensor's elements from `offset` on.

    It adds up over pieces, so it is the same in any layout, and for any float dtype that holds the same values.
    """
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for start in range(0, values.numel(), _BLOCK):
        block = values[start : start + _BLOCK]
        bits = (block.float().view(torch.int32) if block.is_floating_point() else block).long()
        positions = torch.arange(len(block), device=block.device) + (offset + start)
        mixed = (positions + 1) * 0x2545F4914F6CDD1D
        total += (bits * ((mixed ^ (mixed >> 29)) | 1)).sum()
    return int(total)


def _checksum(body: dict) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def encode_manifest(body: dict) -> bytes:
    body = {"format": "plain-zero", "version": VERSION} | body
    return json.dumps(body | {"crc32": _checksum(body)}).encode()


def read_manifest(folder: Path) -> dict:
    path = folder / MANIFEST
    refuse_deepspeed(folder)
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
        intact = manifest.pop("crc32") == _checksum(manifest)
    except (ValueError, KeyError, TypeError, RecursionError):
        intact = False
    if not intact:
        raise ZeroError(f"{path} is corrupted. Copy the checkpoint again, or use an earlier one.")
    if flaw := _flaw(manifest):
        raise corrupted(path, f"{flaw} is not valid")
    return manifest


def corrupted(path: Path, how: str) -> ZeroError:
    return ZeroError(f"{path} is corrupted: {how}. Copy the checkpoint again, or use an earlier one.")


def _flaw(manifest: dict) -> str | None:
    """The first part that no save would have written. The checksum only shows that it is as someone wrote it."""
    data, ranks, files, tensors = map(manifest.get, ("data", "ranks", "files", "tensors"))
    if (manifest["format"], manifest["version"]) != ("plain-zero", VERSION):
        return "its format or version"
    if not (isinstance(data, str) and DATA_FOLDER.fullmatch(data)):
        return "the name of its data folder"
    if not isinstance(files, dict) or not isinstance(tensors, dict):
        return "its list of files or of tensors"
    for name, entry in files.items():
        described = isinstance(entry, dict) and entry.keys() == {"bytes", "crc32"} and _counts([*entry.values()])
        if not (described and _FILE.fullmatch(name) and name.startswith(data)):
            return f"its entry for the file {name!r}"
    objects = {name.removeprefix(f"{data}/") for name in files if name.endswith(".pt")}
    counted = type(ranks) is int and 0 < ranks == len(objects) - 1
    if not counted or objects != {"shared.pt", *(f"rank{rank}.pt" for rank in range(len(objects) - 1))}:
        return "its number of ranks, or its list of their files,"
    return next((f"its entry for {key}" for key, entry in tensors.items() if not _is_tensor(entry, files)), None)


def _counts(values: Any) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < 2**56 for value in values)


def _is_tensor(entry: Any, files: dict) -> bool:
    """Whether its strides and its chunks each cover its elements exactly once."""
    if not isinstance(entry, dict) or not {"shape", "stride", "dtype", "sharded", "chunks"} <= entry.keys():
        return False
    shape, stride, chunks = entry["shape"], entry["stride"], entry["chunks"]
    if not (_counts(shape) and _counts(stride) and len(shape) == len(stride) and isinstance(chunks, list)):
        return False
    if str(entry["dtype"]) not in DTYPES or not _counts([math.prod(filter(None, shape))]):
        return False
    numel, covered = math.prod(shape), 1
    for step, size in sorted(zip(stride, shape)) if numel else ():
        if size > 1 and step != covered:
            return False
        covered *= size
    end = 0
    for chunk in chunks:
        if not (isinstance(chunk, list) and len(chunk) == 3 and _counts(chunk[1:]) and end == chunk[1] < chunk[2]):
            return False
        if not (str(chunk[0]) in files and chunk[0].endswith(".safetensors")):
            return False
        end = chunk[2]
    return end == numel and len({name for name, _, _ in chunks}) == len(chunks)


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
