"""What a save does to its folder: beside another job, after a killed one, and among a user's files."""

import itertools
import os
import shutil
import sys
import threading
from unittest import mock

import pytest
import torch

from tests.support.checkpoint_cases import FIXTURE, on_rank_0, snapshot, trained
from tests.support.harness import assert_same
from zero_core import ZeroError
from zero_core._checkpoint import save, write
from zero_core._checkpoint.folder import Destination, _own_manifest


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def small_save(folder):
    """What rank 0 does to the folder. Returns whether it committed."""
    destination = Destination(folder)
    try:
        destination.claim()
        for name in ("rank0.pt", "shared.pt"):
            (destination.root / destination.data / name).write_text(destination.token)
        destination.write_manifest(b'{"format": "plain-zero", "data": "%s"}' % destination.data.encode())
        destination.commit()
    except OSError:
        destination.abandon()
        return False
    destination.clear_old()
    return True


class Killed(BaseException):
    pass


def interrupted_save(folder, point, interruption):
    """Calls `interruption` before the `point`th file operation. Returns whether there were that many."""
    count = itertools.count()

    def profile(frame, event, function):
        operations = {"open", "mkdir", "rename", "replace", "unlink", "rmdir", "listdir", "scandir", "stat"}
        if event == "c_call" and function.__name__ in operations and next(count) == point:
            interruption()

    sys.setprofile(profile)
    try:
        small_save(folder)
    except Killed:
        pass
    finally:
        sys.setprofile(None)
    return next(count) > point


def assert_whole_and_tidy(folder):
    data = _own_manifest(folder)["data"]
    assert sorted(contents(folder.parent)) == [
        f"last{name}" for name in ("", "/checkpoint.json", f"/{data}", f"/{data}/rank0.pt", f"/{data}/shared.pt")
    ]


@pytest.mark.parametrize("before", ["nothing", "a checkpoint", "a file"])
@pytest.mark.parametrize("event", ["another save", "a kill"])
def test_a_save_that_is_interrupted_at_any_file_operation(before, event, tmp_path, monkeypatch):
    monkeypatch.setattr("zero_core._checkpoint.folder.sync", lambda path: None)

    def kill():
        raise Killed

    for point in itertools.count():
        (folder := tmp_path / str(point) / "last").parent.mkdir()
        if before == "a checkpoint":
            small_save(folder)
        elif before == "a file":
            torch.save({}, folder)
        if not interrupted_save(folder, point, kill if event == "a kill" else lambda: small_save(folder)):
            break
        if event == "a kill":
            if before == "a checkpoint":
                assert len(os.listdir(folder / _own_manifest(folder)["data"])) == 2
            assert small_save(folder)
            for guard in folder.parent.glob("last.replaced-*"):
                assert guard.stat().st_size == 0
                guard.unlink()
        assert_whole_and_tidy(folder)
    assert point > 10


@pytest.mark.ranks(3)
@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("exists", [False, True])
def test_the_job_that_is_overtaken_is_refused_on_all_ranks(exists, asynchronous, tmp_path):
    (engine, _), folder, real = trained(steps=1), tmp_path / "last", save.manifest_of
    if exists:
        engine.save(folder)
    overtaken = mock.patch.object(save, "manifest_of", lambda *args: (real(*args), small_save(folder))[0])
    with overtaken, pytest.raises(ZeroError, match="another job began to save there"):
        engine.save(folder, asynchronous=asynchronous)
        engine.load(folder)
    assert_whole_and_tidy(folder)


@pytest.mark.ranks(2)
def test_a_users_files_stay_and_an_earlier_releases_data_goes(tmp_path):
    engine, optimizer = trained()
    names = ["old/data-202601010000/shared.pt", "new.replaced", ".new.partial/a", ".new.partial-202601010000/a"]

    def prepare():
        shutil.copytree(FIXTURE, tmp_path / "old")
        torch.save({}, tmp_path / "new")
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text("mine")

    on_rank_0(prepare)
    with mock.patch.object(Destination, "clear_old"):  # As if it were killed right after its commit.
        engine.save(tmp_path / "old")
    engine.save(tmp_path / "new")
    data = next((tmp_path / "new").glob("data-*"))
    on_rank_0(lambda: (data / "notes.txt").write_text("mine"))
    for name in ("old", "new"):
        engine.save(tmp_path / name)
    assert all((tmp_path / name).read_text() == "mine" for name in names)
    assert os.listdir(data) == ["notes.txt"]
    assert len(os.listdir(tmp_path / "old")) == 3
    other = trained(steps=0)
    other[0].load(tmp_path / "old")
    assert_same(snapshot(*other), snapshot(engine, optimizer), 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["checkpoint.json", "notes.txt"])
def test_a_users_file_that_is_in_the_way_is_refused_by_name(name, tmp_path):
    engine, _ = trained(steps=0)
    on_rank_0(lambda: (tmp_path / name).write_text('{"epoch": 3}'))
    with pytest.raises(ZeroError, match=f"Nothing was saved.*{name} (was not written by|is a file)"):
        engine.save(tmp_path if name == "checkpoint.json" else tmp_path / name)
    assert contents(tmp_path) == {name: b'{"epoch": 3}'}


@pytest.mark.ranks(2)
def test_a_folder_that_appears_during_a_background_save_keeps_its_files(tmp_path):
    (engine, _), gate, real = trained(), threading.Event(), write.save_file
    with mock.patch.object(write, "save_file", lambda *args: gate.wait(30) and real(*args)):
        engine.save(tmp_path / "a", extra=7, asynchronous=True)
        on_rank_0(lambda: ((tmp_path / "a").mkdir(), (tmp_path / "a/tokenizer.json").write_text("mine")))
        gate.set()
        assert engine.load(tmp_path / "a") == 7
    assert (tmp_path / "a/tokenizer.json").read_text() == "mine"
    assert os.listdir(tmp_path) == ["a"]
