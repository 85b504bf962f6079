"""Changes a checkpoint's folder: claims it, commits a save, and clears what earlier saves left. One process does it.

A save begins by making a *claim*, and commits by renaming it:

    the folder exists      NAME/.checkpoint.json.partial-TOKEN  ->  NAME/checkpoint.json
    the folder is new      .partial-HASH-TOKEN/                 ->  NAME/

Before it removes another save's data, a save takes away that one's claim. The file system decides between the two:
either the claim was renamed first, and the manifest shows it, or that save can never commit. So nobody needs to know
whether the other job is alive. A lock would need that, and cannot tell on NFS without its lock service or on Lustre
without flock.

A token ends in a checksum of its start. That tells our names from a user's, even in a folder that is still empty.
"""

import contextlib
import errno
import hashlib
import json
import os
import re
import secrets
import zlib
from pathlib import Path

from .._base.errors import ZeroError
from .format import DATA_FOLDER, MANIFEST, MANIFEST_START

_CLAIM = f".{MANIFEST}.partial-"
# safetensors writes a file as .tmpXXXXXX, and then renames it.
_DATA_FILE = re.compile(r"shared\.pt|rank\d+\.pt|rank\d+-\d+\.safetensors|\.tmp[A-Za-z0-9]{6}")


class Destination:
    """Where one save goes. The files are written into `root / data`. Only one rank calls the methods."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.token = folder, new_token()
        self.data = f"data-{self.token}"
        # An existing folder is updated in place. A new one appears whole, so a search for the latest never finds half.
        self.root = folder if os.path.isdir(folder) else folder.with_name(_staging_prefix(folder) + self.token)
        self._claimed = False

    @property
    def _claim(self) -> Path:
        return self.folder / (_CLAIM + self.token) if self.root == self.folder else self.root

    def claim(self) -> None:
        """Takes the folder over from any unfinished save, and makes an empty data folder."""
        _refuse_to_overwrite(self.folder)
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        _clear_unfinished(self.folder)  # This comes first because a killed save may have filled the disk.
        if self.root == self.folder:
            self._claim.touch(exist_ok=False)
        else:
            self._claim.mkdir()
        self._claimed = True
        (self.root / self.data).mkdir()

    def was_taken_over(self) -> bool:
        """Whether another save has removed the claim. That explains any error that this one has met since."""
        return self._claimed and not self._claim.exists()

    def unsigned_data(self) -> list[str]:
        """Data folders from a release without tokens. Only a manifest shows them to be ours, so each passes them on."""
        manifest = _own_manifest(self.folder) or {}
        earlier = manifest.get("replaces")
        listed = [manifest.get("data"), *(earlier if isinstance(earlier, list) else ())]
        names = [name for name in listed if isinstance(name, str) and DATA_FOLDER.fullmatch(name)]
        return [name for name in names if not _is_token(name.removeprefix("data-")) and (self.folder / name).is_dir()]

    def write_manifest(self, manifest: bytes) -> None:
        # "r+b" does not create the file, so a claim that was taken away stays away.
        path, mode = (self._claim, "r+b") if self.root == self.folder else (self.root / MANIFEST, "wb")
        with path.open(mode) as file:
            file.write(manifest)
        for written in (path, self.root / self.data, self.root):
            sync(written)

    def commit(self) -> None:
        """Makes this save the checkpoint. If it raises, what was there is still there."""
        _refuse_to_overwrite(self.folder)
        if self.root == self.folder:
            os.replace(self._claim, self.folder / MANIFEST)
            return
        try:
            os.rename(self.root, self.folder)
        except NotADirectoryError:
            self._replace_file()
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            self._move_in()

    def _replace_file(self) -> None:
        """No rename puts a folder in a file's place, so the file steps aside first."""
        aside = self.folder.with_name(_aside_prefix(self.folder) + self.token)
        aside.touch(exist_ok=False)  # A folder cannot replace this file, should another save commit one meanwhile.
        try:
            os.replace(self.folder, aside)
        except OSError:
            aside.unlink()
            raise
        try:
            os.rename(self.root, self.folder)
        except OSError:
            with contextlib.suppress(OSError):  # Another save's folder may have taken the place.
                os.replace(aside, self.folder)
            raise
        with contextlib.suppress(OSError):
            aside.unlink()

    def _move_in(self) -> None:
        """The folder has appeared since the claim, as when a script adds its tokenizer during a background save."""
        staging, self.root = self.root, self.folder
        manifest = (staging / MANIFEST).read_bytes()
        self._claim.touch(exist_ok=False)
        try:
            os.rename(staging / self.data, self.folder / self.data)
        except FileNotFoundError:  # Another save has taken the first claim away, which ends the second too.
            self._claim.unlink(missing_ok=True)
            raise
        _remove_staging(staging)
        self.write_manifest(manifest)
        os.replace(self._claim, self.folder / MANIFEST)

    def abandon(self) -> None:
        """Removes what a failed save wrote."""
        with contextlib.suppress(OSError):
            _remove_staging(self.folder.with_name(_staging_prefix(self.folder) + self.token))
        with contextlib.suppress(OSError):
            if self.root == self.folder:
                self._claim.unlink(missing_ok=True)
                _remove_unless_current(self.folder, self.data)

    def clear_old(self) -> None:
        """Makes the commit durable, and only then removes what it replaced. What resists is left for the next save."""
        sync(self.folder)
        if self.root != self.folder:
            sync(self.folder.parent)
        _clear_unfinished(self.folder)
        signed = [path.name for path in _signed(self.folder, "data-")]
        for name in (*signed, *self.unsigned_data()):
            with contextlib.suppress(OSError):
                # A claim is made before its data folder, so none can turn up after this.
                (self.folder / (_CLAIM + name.removeprefix("data-"))).unlink(missing_ok=True)
                _remove_unless_current(self.folder, name)
        for aside in _signed(self.folder.parent, _aside_prefix(self.folder)):
            with contextlib.suppress(OSError):
                if aside.lstat().st_size:  # An empty one still guards another save's `_replace_file`.
                    aside.unlink()


# Names


def new_token() -> str:
    return _sign(secrets.token_hex(3))


def _sign(start: str) -> str:
    return f"{start}{zlib.crc32(f'plain-zero {start}'.encode()) % 2**24:06x}"


def _is_token(text: str) -> bool:
    return text.isascii() and text == _sign(text[:6])


def _staging_prefix(folder: Path) -> str:
    """It leaves out the name. Lightning takes any entry with "ckpt_" in it for a checkpoint from before a requeue."""
    return f".partial-{hashlib.sha256(os.fsencode(folder.name)).hexdigest()[:16]}-"


def _aside_prefix(folder: Path) -> str:
    return f"{folder.name}.replaced-"


def _signed(parent: Path, prefix: str) -> list[Path]:
    """The entries of `parent` that are named `prefix` and a token."""
    try:
        names = os.listdir(parent)
    except OSError:
        return []
    return [parent / name for name in names if name.startswith(prefix) and _is_token(name.removeprefix(prefix))]


# What is ours


def _own_manifest(folder: Path) -> dict | None:
    """None unless plain-zero wrote it. One that is damaged but begins as ours do comes back empty."""
    try:
        content = (folder / MANIFEST).read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    try:
        manifest = json.loads(content)
    except (ValueError, RecursionError):
        return {} if content.startswith(MANIFEST_START) else None
    return manifest if isinstance(manifest, dict) and manifest.get("format") == "plain-zero" else None


def _refuse_to_overwrite(folder: Path) -> None:
    if os.path.lexists(folder / MANIFEST) and _own_manifest(folder) is None:
        raise ZeroError(
            f"{folder / MANIFEST} was not written by plain-zero, and a checkpoint needs that name. "
            "Rename the file, or save to another folder."
        )
    if folder.exists() and not folder.is_dir() and not _may_be_replaced(folder):
        raise ZeroError(f"{folder} is a file, and not a checkpoint from torch.save. Move it, or save to another path.")


def _may_be_replaced(path: Path) -> bool:
    """A single-file checkpoint gives way, as Lightning's last.ckpt must after a resume. So does an empty file."""
    try:
        if not path.is_file():
            return path.is_dir()
        with path.open("rb") as file:
            start = file.read(512)
    except (FileNotFoundError, IsADirectoryError):  # Another save is replacing it.
        return True
    return is_torch_file(start)


def is_torch_file(start: bytes) -> bool:
    """Whether a file that begins so is empty or from torch.save."""
    return not start or (start.startswith(b"PK\x03\x04") and b"/data.pkl" in start)


# Removing


def _clear_unfinished(folder: Path) -> None:
    """Ends the saves that have not committed, whether their jobs are dead or alive."""
    for claim in _signed(folder, _CLAIM):
        with contextlib.suppress(OSError):
            claim.unlink()
            _remove_unless_current(folder, f"data-{claim.name.removeprefix(_CLAIM)}")
    prefixes = _staging_prefix(folder), f".{folder.name}.partial-"  # Release 0.1.0 used the second.
    for staging in (path for prefix in prefixes for path in _signed(folder.parent, prefix)):
        with contextlib.suppress(OSError):
            # Under a name that its save does not know, it cannot be committed half removed.
            _remove_staging(staging.rename(folder.with_name(_staging_prefix(folder) + new_token())))


def _remove_unless_current(folder: Path, data: str) -> None:
    """Its claim must be gone already, so that the manifest cannot come to name it later."""
    if (_own_manifest(folder) or {}).get("data") != data:
        _remove_data(folder / data)


def _remove_data(data: Path) -> None:
    """A user's file stays, and the folder with it."""
    if data.is_symlink():  # The user has moved the data elsewhere.
        return
    for path in data.iterdir():
        if _DATA_FILE.fullmatch(path.name):
            path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        data.rmdir()


def _remove_staging(staging: Path) -> None:
    for data in _signed(staging, "data-"):
        _remove_data(data)
    (staging / MANIFEST).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        staging.rmdir()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
