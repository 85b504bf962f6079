"""Finds the checkpoint that a path stands for, whether we wrote it or DeepSpeed did."""

import os
import zipfile
from pathlib import Path

from .._base.errors import ZeroError
from .._comm.communicator import Communicator
from . import format, remote
from .from_deepspeed.files import DeepSpeedFiles
from .from_deepspeed.folder import has_deepspeeds_files, is_deepspeeds_file
from .read import Files

LATEST = "latest"  # a file that holds the name of a subfolder, which DeepSpeed calls a *tag*


def holds_checkpoint(folder: str | os.PathLike) -> bool:
    """Whether the files of a checkpoint, ours or DeepSpeed's, are right in that folder. They may be damaged."""
    if format.is_url(folder):
        return remote.holds_checkpoint(str(folder))
    return format.is_checkpoint(path := format.as_path(folder)) or has_deepspeeds_files(path)


def is_deepspeeds(path: str | os.PathLike) -> bool:
    """Whether it is a file or folder as DeepSpeed leaves them, and no later save of ours has taken its place."""
    path = Path(path).expanduser()
    if path.is_file():
        return _is_latest(path) or is_deepspeeds_file(path)
    if format.is_checkpoint(path):
        return False
    return _is_latest(path / LATEST) or any(map(has_deepspeeds_files, [path, *path.glob("*/")]))


def _is_latest(path: Path) -> bool:
    """A program may also have given that name to a file from torch.save."""
    return path.name == LATEST and path.is_file() and path.stat().st_size < 4096 and not zipfile.is_zipfile(path)


def locate(path: Path) -> Path:
    """The folder with the checkpoint's own files. Where there is none, opening the result says what is wrong."""
    if path.is_file() and is_deepspeeds(path):
        path = path.parent
    if holds_checkpoint(path) or not path.is_dir():
        return path
    if format.is_checkpoint(path / "zero"):  # as in each checkpoint-N from the Trainer of transformers
        return path / "zero"
    if _is_latest(path / LATEST):
        tag = (path / LATEST).read_text(errors="replace").strip()
        if not tag or not tag.isprintable() or not os.path.isdir(path / tag):
            raise ZeroError(f"{path / LATEST} names {tag!r:.80}, which is no folder there. Name a tag's own folder.")
        if not holds_checkpoint(path / tag):
            raise ZeroError(f"{path / tag} has no {format.MANIFEST} or *_model_states.pt. Use an earlier checkpoint.")
        return path / tag
    tags = sorted(folder for folder in path.glob("*/") if has_deepspeeds_files(folder))
    if len(tags) > 1:
        listed = ", ".join(tag.name for tag in tags)
        raise ZeroError(f"{path} has no file `{LATEST}` to choose among {listed}. Name one of those folders.")
    return tags[0] if tags else path


def open_together(path: str | os.PathLike, weights_alone: bool, comm: Communicator) -> Files | DeepSpeedFiles:
    """All ranks call it. Machines that share no folder must each have a copy of the same checkpoint."""
    failure = "Nothing was loaded"
    if format.is_url(path):
        copy = remote.LocalCopy(str(path))
        copy.download_together(comm, failure)
        files: Files | DeepSpeedFiles = Files(copy.folder, copy)
    else:
        format.look_again(folder := format.as_path(path))
        if len(set(exists := comm.exchange(os.path.exists(folder)))) > 1:
            raise ZeroError(
                f"{failure}: rank {exists.index(True)} finds {folder}, and rank {exists.index(False)} does not. Copy "
                "it to each machine, or use a file system that all share."
            )
        with comm.raising_on_all(failure):
            files = open_files(folder, weights_alone)
    contents = comm.exchange(files.contents() if isinstance(files, Files) else None)
    if others := [rank for rank, found in enumerate(contents) if found != contents[0]]:
        raise ZeroError(
            f"{failure}: ranks 0 and {others[0]} find different checkpoints at {path}. Give all ranks the same path, "
            "and all machines the same copy."
        )
    return files


def open_files(path: str | os.PathLike, weights_alone: bool = False) -> Files | DeepSpeedFiles:
    if format.is_url(path):
        copy = remote.LocalCopy(str(path))
        copy.download()
        return Files(copy.folder, copy)
    format.look_again(format.as_path(path))
    folder = locate(format.as_path(path))
    if has_deepspeeds_files(folder) and not format.is_checkpoint(folder):
        return DeepSpeedFiles(folder, weights_alone)
    return Files(folder)
