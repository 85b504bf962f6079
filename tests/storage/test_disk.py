"""Tensors in files: direct I/O beside the mapping, and the folder's life."""

import gc
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from zero_core._storage import disk, disk_file, disk_folder
from zero_core._storage.disk_folder import DiskFolder
from zero_core._storage.offload_store import STATE, WEIGHTS, OffloadStore

CPU = torch.device("cpu")


@pytest.fixture
def small_buffers():
    with mock.patch.object(disk, "BUFFER_BYTES", 2**15), mock.patch.dict(disk._pools, clear=True):
        yield


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_direct_io_and_the_mapping_see_the_same_values(dtype, direct, tmp_path, small_buffers):
    folder, chance, size = DiskFolder(tmp_path), random.Random(0), 50_021
    folder.direct *= direct
    stored, expected = disk_file.zeros(folder, size, dtype), torch.zeros(size, dtype=dtype)
    edges = [0, size, 4096, 8192]
    for _ in range(60):
        span = slice(*sorted(chance.choice([*edges, *chance.sample(range(size), 4)]) for _ in range(2)))
        expected[span] = values = torch.randint(1, 100, expected[span].shape).to(dtype)
        chance.choice([disk.copy_, torch.Tensor.copy_])(stored[span], values)
        assert chance.choice([disk.in_memory, torch.clone])(stored).equal(expected)
        assert disk.in_memory(stored[span]).equal(values)


def test_threads_that_write_to_one_page_lose_nothing(tmp_path):
    stored = disk_file.zeros(DiskFolder(tmp_path), 400 * 48, torch.float32)

    def add(index):
        disk.update_([stored[index * 48 :][:48]], [True], CPU, lambda piece: piece.add_(index))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(add, range(400)))
    assert stored.equal(torch.arange(400.0).repeat_interleave(48))


def test_a_file_goes_with_its_last_alias_and_the_folder_with_its_last_file(tmp_path):
    alias = disk_file.zeros(DiskFolder(tmp_path), 10, torch.float32)[3:]
    assert disk.holds(alias) and len(list(tmp_path.glob("*/*.tensor"))) == 1
    del alias
    assert not list(tmp_path.iterdir())


def test_a_folder_that_the_user_has_removed_is_made_again(tmp_path):
    first = DiskFolder.under(str(tmp_path / "run"))
    assert DiskFolder.under(str(tmp_path / "run")) is first
    shutil.rmtree(tmp_path / "run")
    assert DiskFolder.under(str(tmp_path / "run")).path.is_dir()


def test_memory_is_used_first_and_again_once_it_is_free(tmp_path):
    gc.collect()
    store = OffloadStore(DiskFolder(tmp_path), [STATE], OffloadStore.memory_used + 1000)
    first, second, third = (store.zeros(100, torch.float32, CPU) for _ in range(3))
    assert [disk.holds(each) for each in (first, second, third)] == [False, False, True]
    assert not disk.holds(store.zeros(1000, torch.float32, CPU, WEIGHTS))
    del first
    assert not disk.holds(store.zeros(100, torch.float32, CPU))


HOLDS_A_FOLDER = """
import importlib.util, os, pathlib, sys
spec = importlib.util.spec_from_file_location("disk_folder", sys.argv[1])
spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
folder = module.DiskFolder(pathlib.Path(sys.argv[2]))
folder.new_name().write_text("values")
if not os.fork():  # as a DataLoader's worker, which ends first
    sys.exit()
os.wait()
print(folder.path.name, flush=True)
sys.stdin.read()
"""


def job(path):
    command = [sys.executable, "-c", HOLDS_A_FOLDER, disk_folder.__file__, path]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    return process, path / process.stdout.readline().strip()


def test_the_next_run_clears_a_killed_runs_files_and_nothing_else(tmp_path):
    (alive, its_folder), *killed = [job(tmp_path) for _ in range(4)]
    for process, _ in killed:
        process.send_signal(signal.SIGKILL)
        process.communicate()
    plain, with_notes, of_another_machine = (folder for _, folder in killed)
    (with_notes / "notes.txt").write_text("the user's")
    (of_another_machine / "lock").write_text("elsewhere")
    (users := tmp_path / "plain-zero-results").mkdir()
    (users / "0.tensor").write_text("the user's")
    assert (plain / "0.tensor").exists()

    DiskFolder(tmp_path)
    assert not plain.exists() and os.listdir(with_notes) == ["notes.txt"]
    assert all((folder / "0.tensor").exists() for folder in (its_folder, of_another_machine, users))
    alive.communicate()
    assert not its_folder.exists()


def test_writes_that_fail_at_the_same_time_are_one_error():
    with mock.patch.object(disk.log, "error", lambda *_: time.sleep(0.05)), ThreadPoolExecutor(3) as threads:
        list(threads.map(disk.defer, [OSError("full")] * 3))
    assert [disk.take_error(), disk.take_error()] == ["full", None]
