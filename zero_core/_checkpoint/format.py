"""The files of a checkpoint. docs/checkpoints.md specifies them."""

import contextlib
import copy
import json
import math
import os
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from annotated_types import Ge, Interval
from torch import Tensor

from .._base import progress
from .._base.errors import ZeroError
from .._base.validation import validate_json

VERSION = 1
MANIFEST = "checkpoint.json"
MANIFEST_START = b'{"format": "plain-zero"'
DATA_FOLDER = re.compile(r"data-[0-9a-f]{12}")
DATA_FILE = re.compile(rf"{DATA_FOLDER.pattern}/[\w-]+\.(safetensors|pt)")
# The dtypes that a checkpoint can hold, with their names in safetensors.
DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}
_BLOCK = 2**22  # A fingerprint takes this many elements at a time, which bounds its temporaries.
MARK = "plain-zero tensor"  # (MARK, key) stands for a tensor in the saved objects.
_MAX_COUNT = 2**56  # Below this, a tensor's size in bytes cannot overflow torch's 64-bit arithmetic.

_Count = Annotated[int, Interval(ge=0, lt=_MAX_COUNT)]


@dataclass
class _FileEntry:
    __pydantic_config__: ClassVar = {"extra": "forbid"}

    bytes: _Count
    crc32: _Count


@dataclass
class _TensorEntry:
    shape: list[_Count]
    stride: list[_Count]
    dtype: str
    sharded: bool
    chunks: list[tuple[str, _Count, _Count]]  # Each is a file's name, and the start and stop of the elements in it.

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ValueError(f"the dtype is {self.dtype!r:.60}, not one of {', '.join(DTYPES)}")
        if math.prod(size for size in self.shape if size) >= _MAX_COUNT:
            raise ValueError(f"the shape {self.shape!r:.60} is too large for a tensor")
        if not self._is_dense():
            raise ValueError(f"the strides {self.stride!r:.60} do not fit the shape {self.shape!r:.60}")
        if not self._chunks_cover_it():
            raise ValueError(f"the chunks must hold each element of the shape {self.shape!r:.60} once, in order")
        if len({name for name, _, _ in self.chunks}) != len(self.chunks):
            raise ValueError("two chunks are in the same file")

    def _is_dense(self) -> bool:
        """Whether the strides reach each element exactly once."""
        if len(self.stride) != len(self.shape):
            return False
        if 0 in self.shape:
            return True
        covered = 1
        for step, size in sorted(zip(self.stride, self.shape)):
            if size > 1 and step != covered:
                return False
            covered *= size
        return True

    def _chunks_cover_it(self) -> bool:
        end = 0
        for _, start, stop in self.chunks:
            if start != end or stop <= start:
                return False
            end = stop
        return end == math.prod(self.shape)


@dataclass
class _Manifest:
    """What a save writes. The checksum does not prove this: it only shows that the file is as someone wrote it."""

    format: Literal["plain-zero"]
    version: Annotated[int, Interval(ge=1, le=VERSION)]
    ranks: Annotated[int, Ge(1)]
    data: str
    files: dict[str, _FileEntry]
    tensors: dict[str, _TensorEntry]

    def __post_init__(self) -> None:
        if not DATA_FOLDER.fullmatch(self.data):
            raise ValueError(f"data is {self.data!r:.60}, not a name of the form {DATA_FOLDER.pattern}")
        for name in self.files:
            if not (DATA_FILE.fullmatch(name) and name.startswith(self.data)):
                raise ValueError(f"files lists {name!r}, which is no .safetensors or .pt file in {self.data}")

        pickles = {name.removeprefix(f"{self.data}/") for name in self.files if name.endswith(".pt")}
        rank_files = {f"rank{rank}.pt" for rank in range(len(pickles) - 1)}
        if pickles != {"shared.pt", *rank_files} or self.ranks != len(rank_files):
            raise ValueError(f"ranks is {self.ranks}, so files must list shared.pt and one .pt file for each rank")

        for key, tensor in self.tensors.items():
            for name, _, _ in tensor.chunks:
                if name not in self.files or not name.endswith(".safetensors"):
                    raise ValueError(f"{key} has a chunk in {name!r}, which is no .safetensors file that files lists")


def is_url(path: str | os.PathLike) -> bool:
    return "://" in str(path).removeprefix("file://")


def as_path(folder: str | os.PathLike) -> Path:
    if is_url(folder):
        raise ZeroError(f"{folder} is a URL. Name a local file or folder.")
    return Path(os.fspath(folder).removeprefix("file://")).expanduser().absolute()


def look_again(path: Path) -> None:
    """Goes before a look at what another machine has just made.

    NFS remembers for up to a minute that a name was not there. To open the folder above makes it ask the server.
    """
    for folder in reversed((path, *path.parents)):
        with contextlib.suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def is_folder(path: Path) -> bool:
    """Also if another machine has just made it. It never raises, so that a rank stays in step with the others."""
    look_again(path)
    return os.path.isdir(path)


def is_checkpoint(folder: str | os.PathLike) -> bool:
    """Whether a finished checkpoint is there. It may still be damaged."""
    return (Path(folder).expanduser() / MANIFEST).is_file()


def describe_file(path: Path, on_read: Callable[[int], None] = lambda _: None) -> dict[str, int]:
    checksum, size = 0, 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
            size += len(block)
            on_read(len(block))
    return {"bytes": size, "crc32": checksum}


def tensor_checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().to_dense().reshape(-1).view(torch.uint8).numpy())  # type: ignore[arg-type]


def fingerprint(values: Tensor, offset: int) -> int:
    """A hash of `values`, which are a flat tensor's elements from `offset` on.

    It adds up over local shards, so it is the same in any layout, and for any float dtype that holds the same values.
    """
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for start in range(0, values.numel(), _BLOCK):
        block = values[start : start + _BLOCK]
        bits = (block.float().view(torch.int32) if block.is_floating_point() else block).long()
        positions = torch.arange(len(block), device=block.device) + (offset + start)
        # Each position gets its own odd, scrambled weight, so that swapping two values changes the sum.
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
    try:
        validate_json(json.dumps(manifest), _Manifest)
    except ValueError as error:
        raise corrupted(path, str(error)) from None
    return manifest


def corrupted(path: Path, how: str) -> ZeroError:
    return ZeroError(f"{path} is corrupted: {how}. Copy the checkpoint again, or use an earlier one.")


def check_file(folder: Path, name: str, expected: dict[str, int], contents: bool = True) -> None:
    path = folder / name
    if not path.is_file():
        problem = "is missing"
    elif (size := path.stat().st_size) < expected["bytes"]:
        problem = f"is truncated ({size} bytes, not {expected['bytes']})"
    elif size > expected["bytes"]:
        problem = f"is corrupted ({size} bytes, not {expected['bytes']})"
    elif contents and describe_file(path, progress.advance) != expected:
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
