"""Checkpoints at a URL that fsspec serves, such as s3://bucket/run/last. They pass through a temporary folder.

An object store cannot rename a folder. The manifest goes up last, so the previous checkpoint stays whole until then.
"""

import contextlib
import json
import os
import posixpath
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import fsspec

from .._base import progress
from .._base.errors import ZeroError
from .._comm import machines
from .._comm.communicator import Communicator
from . import format
from .folder import is_torch_file, new_token


def holds_checkpoint(url: str) -> bool:
    store, root = _open(url)
    return store.isfile(f"{root}/{format.MANIFEST}")


def _open(url: str) -> tuple[Any, str]:
    store, root = fsspec.core.url_to_fs(url)
    store.invalidate_cache()  # Another rank may have saved since this one last looked.
    return store, root.rstrip("/")


class LocalCopy:
    """A folder to stand in for `url`. It goes with this object, unless `remove` comes first."""

    def __init__(self, url: str) -> None:
        self.url = url
        parent = tempfile.mkdtemp(prefix="plain-zero-")
        self.folder = Path(parent, posixpath.basename(url.rstrip("/")))
        self.remove = weakref.finalize(self, _remove_if_owner, parent, os.getpid())

    def upload(self) -> None:
        try:
            self._upload(*_open(self.url))
        except OSError as error:
            raise ZeroError(f"the upload to {self.url} failed: {error}") from error

    def _upload(self, store: Any, root: str) -> None:
        manifest, replaced = format.read_manifest(self.folder), _current_manifest(store, root, self.url)
        claim, aside = f"{root}/.{format.MANIFEST}.partial-{new_token()}", None
        if store.isfile(root):  # A single-file checkpoint gives way, as in a local folder.
            store.mv(root, aside := f"{root}.replaced-{new_token()}")
        try:
            with progress.bar("Uploading", _size(manifest)):
                for name, described in manifest["files"].items():
                    store.put_file(str(self.folder / name), f"{root}/{name}")
                    progress.advance(described["bytes"])
            store.put_file(str(self.folder / format.MANIFEST), claim)  # Some stores write a file in place.
        except BaseException:
            with contextlib.suppress(OSError):
                store.rm_file(claim)
            _remove(store, root, manifest)
            if aside is not None:
                with contextlib.suppress(OSError):
                    store.rmdir(root)
                store.mv(aside, root)
            raise
        store.mv(claim, f"{root}/{format.MANIFEST}")
        if replaced is not None:
            _remove(store, root, replaced)
        if aside is not None:
            store.rm_file(aside)

    def download(self) -> None:
        store, root = _open(self.url)
        if not store.isfile(f"{root}/{format.MANIFEST}"):
            raise ZeroError(
                f"{self.url} has no {format.MANIFEST}. Copy any other kind of checkpoint to a folder first."
            )
        self.folder.mkdir()
        store.get_file(f"{root}/{format.MANIFEST}", str(self.folder / format.MANIFEST))
        manifest = format.read_manifest(self.folder)  # It checks that the files' names stay inside the folder.
        (self.folder / manifest["data"]).mkdir()
        with progress.bar("Downloading", _size(manifest)):
            for name, described in manifest["files"].items():
                store.get_file(f"{root}/{name}", str(self.folder / name))
                progress.advance(described["bytes"])

    def download_together(self, comm: Communicator, failure: str) -> None:
        """Once a machine. Its other ranks link to those files, so that each may drop its own copy when it likes."""
        mine = (machines.name_of_this_machine(), self.folder)
        by_rank = comm.exchange(mine)
        first = next(folder for machine, folder in by_rank if machine == mine[0] and folder.parent.is_dir())
        with comm.raising_on_all(failure):
            if first == self.folder:
                self.download()
        with comm.raising_on_all(failure):
            if first != self.folder:
                shutil.copytree(first, self.folder, copy_function=os.link)


def _remove_if_owner(folder: str, pid: int) -> None:
    if os.getpid() == pid:  # A forked process must leave it to its parent.
        shutil.rmtree(folder, ignore_errors=True)


def _size(manifest: dict) -> int:
    return sum(described["bytes"] for described in manifest["files"].values())


def _current_manifest(store: Any, root: str, url: str) -> dict | None:
    """The manifest of the checkpoint that is there, if any. It refuses to overwrite what is not a checkpoint."""
    if store.isfile(root) and not is_torch_file(store.cat_file(root, start=0, end=512)):
        raise ZeroError(f"{url} is a file, and not a checkpoint from torch.save. Move it, or save to another path.")
    if not store.isfile(path := f"{root}/{format.MANIFEST}"):
        return None
    if not (content := store.cat_file(path)).startswith(format.MANIFEST_START):
        raise ZeroError(f"{url} has a {format.MANIFEST} that plain-zero did not write. Save to another path.")
    try:
        return json.loads(content)
    except ValueError:
        return None


def _remove(store: Any, root: str, manifest: dict) -> None:
    """A user's file stays, and the folder with it."""
    for name in filter(format.DATA_FILE.fullmatch, manifest["files"]):
        with contextlib.suppress(OSError):
            store.rm_file(f"{root}/{name}")
    if format.DATA_FOLDER.fullmatch(manifest["data"]):
        with contextlib.suppress(OSError):
            store.rmdir(f"{root}/{manifest['data']}")
