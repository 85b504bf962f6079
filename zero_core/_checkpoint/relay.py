"""Carries a save's files between machines that do not share its folder.

A rank that does not see the lead's folder sends its files to the lead. The checkpoint is then whole on the lead's
machine, which is where DDP would have left it. On request the lead also sends a copy to each of the other machines.

Whatever fails, a sender ends its stream and a receiver reads it to the end, so that all ranks then hear of the error.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from .._comm.communicator import Communicator
from . import format
from .folder import Destination
from .write import File, Written, write_files, write_whole


def write_through_lead(
    comm: Communicator, lead: int, destination: Destination, files: list[File], blind: list[int]
) -> Written:
    """Describes the files that this rank has written. `blind` are the ranks that do not see the destination."""
    if comm.rank in blind:
        _send(comm, lead, ((file.name, file.content()) for file in files))
        return {}
    received = _receive(comm, blind if comm.rank == lead else [], destination.root)
    return received | write_files(destination.root, files)


def copy_to_machines(
    comm: Communicator, lead: int, saved: Destination, blind: list[int], after_commit: Callable[[], None] | None
) -> None:
    """Each copy is a save of its own, with its own token, by the first rank that sees no earlier one."""
    folder, made = saved.folder, [saved.data]
    for target in blind:
        copy = None
        if comm.rank == target and not any(format.is_folder(folder / data) for data in made):
            copy = Destination(folder)
        if (data := comm.broadcast_object(copy and copy.data, target)) is None:
            continue
        made.append(data)
        with comm.raising_on_all(f"{folder} was saved, but could not be copied to another machine"):
            if comm.rank == lead:
                _send(comm, target, _renamed_files(folder, saved.data, data))
            elif copy is not None:
                _receive_copy(comm, lead, copy, after_commit)


def _renamed_files(folder: Path, old: str, new: str) -> Iterator[tuple[str, bytes]]:
    """The data files and then the manifest, for a data folder of another name."""
    manifest = format.read_manifest(folder)
    for name in manifest["files"]:
        yield name.replace(old, new), (folder / name).read_bytes()
    manifest.pop("replaces", None)
    yield format.MANIFEST, format.encode_manifest(json.loads(json.dumps(manifest).replace(old, new)))


def _receive_copy(comm: Communicator, lead: int, copy: Destination, after_commit: Callable[[], None] | None) -> None:
    incoming = _stream(comm, [lead])
    try:
        copy.claim()
        for name, content in incoming:
            if name == format.MANIFEST:
                copy.write_manifest(content)
                copy.commit()
                copy.clear_old()
                if after_commit is not None:
                    after_commit()
            else:
                write_whole(copy.root / name, content)
    finally:
        _drain(incoming)
        copy.abandon()  # It leaves a committed one alone.


def _send(comm: Communicator, target: int, files: Iterable[tuple[str, bytes]]) -> None:
    try:
        for file in files:
            comm.send(file, target)
    finally:
        comm.send(None, target)


def _receive(comm: Communicator, sources: list[int], root: Path) -> Written:
    incoming, written = _stream(comm, sources), {}
    try:
        for name, content in incoming:
            write_whole(root / name, content)
            written[name] = format.describe_file(root / name)
    finally:
        _drain(incoming)
    return written


def _stream(comm: Communicator, sources: list[int]) -> Iterator[tuple[str, bytes]]:
    for source in sources:
        while (file := comm.receive(source)) is not None:
            yield file


def _drain(incoming: Iterator) -> None:
    for _ in incoming:
        pass
