"""Machines that share no folder, and object stores."""

import errno
import gc
import os
import shutil
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import zero_core
from tests.support.checkpoint_cases import on_rank_0, snapshot, train, trained
from tests.support.harness import assert_same
from tests.support.stores import LOCAL, Bucket, needs_proc, on_machines, url_of
from zero_core import ZeroError
from zero_core._checkpoint import relay, write


def loaded(folder):
    engine, optimizer = trained(2, steps=0)
    engine.load(folder)
    return snapshot(engine, optimizer)


@needs_proc
@pytest.mark.ranks(3)
@pytest.mark.parametrize(("callers", "asynchronous"), [((0, 1, 2), False), ((0, 1, 2), True), ((1,), False)])
def test_the_checkpoint_is_whole_on_the_lowest_callers_machine(callers, asynchronous, tmp_path):
    engine, optimizer = trained(3)
    with on_machines(tmp_path, "abb"), mock.patch.object(write, "_FILE_BYTES", 3000):
        for step in (2, 3):  # a new folder, and then over it
            train(engine.model, optimizer, [step])
            if dist.get_rank() in callers:
                engine.save(LOCAL / "last", asynchronous=asynchronous).result()
        engine.barrier()
    here, there = ("a", "b") if 0 in callers else ("b", "a")
    assert not os.listdir(tmp_path / there) and len(os.listdir(tmp_path / here / "last")) == 2
    assert_same(loaded(tmp_path / here / "last"), snapshot(engine, optimizer), 0)


@needs_proc
@pytest.mark.ranks(3)
@pytest.mark.parametrize(("rank", "module", "name"), [(0, "relay", "write_whole"), (1, "write", "on_cpu")])
def test_an_error_on_the_way_is_raised_on_all_and_harms_nothing(rank, module, name, tmp_path):
    engine, optimizer = trained(3)
    module = {"relay": relay, "write": write}[module]
    full = mock.Mock(side_effect=OSError(errno.ENOSPC, "full")) if dist.get_rank() == rank else getattr(module, name)
    with on_machines(tmp_path, "abc"):
        engine.save(LOCAL / "last")
        before = snapshot(engine, optimizer)
        train(engine.model, optimizer, [2])
        with mock.patch.object(module, name, full), pytest.raises(ZeroError, match=f"Nothing was saved.*rank {rank}"):
            engine.save(LOCAL / "last")
    assert_same(loaded(tmp_path / "a/last"), before, 0)


@needs_proc
@pytest.mark.ranks(2)
def test_a_load_needs_the_same_copy_on_each_machine(tmp_path):
    engine, optimizer = trained(3)
    with on_machines(tmp_path, "ab"):
        engine.save(LOCAL / "last")
        with pytest.raises(ZeroError, match=r"rank 0 finds .*last, and rank 1 does not. Copy it to each machine"):
            engine.load(LOCAL / "last")
        on_rank_0(lambda: shutil.copytree(tmp_path / "a/last", tmp_path / "b/last"))
        assert_same(loaded(LOCAL / "last"), snapshot(engine, optimizer), 0)
        train(engine.model, optimizer, [2])
        engine.save(LOCAL / "last")
        with pytest.raises(ZeroError, match="ranks 0 and 1 find different checkpoints"):
            engine.load(LOCAL / "last")


def failing_upload_of(suffix, stock=Bucket.put_file):
    def put_file(store, source, target):
        stock(store, source, target)
        if source.endswith(suffix):
            store.pipe_file(target, b"")
            raise OSError("full")

    return mock.patch.object(Bucket, "put_file", put_file)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("asynchronous", [False, True])
def test_an_object_store(asynchronous, tmp_path):
    (engine, optimizer), url = trained(3), url_of(tmp_path / "store/last")
    on_rank_0(lambda: [(tmp_path / name).mkdir() for name in ("store", "temporary")])
    on_rank_0(lambda: torch.save({}, tmp_path / "store/last"))
    with mock.patch.object(tempfile, "tempdir", str(tmp_path / "temporary")):
        for step in (2, 3):
            train(engine.model, optimizer, [step])
            engine.save(url, asynchronous=asynchronous)
        with mock.patch.object(Bucket, "get_file", autospec=True, side_effect=Bucket.get_file) as downloads:
            assert_same(loaded(url), saved := snapshot(engine, optimizer), 0)
        assert downloads.called == (dist.get_rank() == 0 or "NCCL_HOSTID" in os.environ)

        train(engine.model, optimizer, [4])
        for cut_off in (".safetensors", "checkpoint.json"):
            with failing_upload_of(cut_off), pytest.raises(ZeroError, match=r"upload to bucket://.*last failed: full"):
                engine.save(url)
        zero_core.export(url, out := tmp_path / f"out{dist.get_rank()}")
    assert_same(dict(sorted(load_file(out / "model.safetensors").items())), saved[0], 0)
    assert os.listdir(tmp_path / "store") == ["last"] and len(os.listdir(tmp_path / "store/last")) == 2
    gc.collect()
    dist.barrier()
    assert not os.listdir(tmp_path / "temporary")


@pytest.mark.ranks(2)
def test_a_users_objects_are_not_replaced(tmp_path):
    engine, _ = trained(steps=0)
    on_rank_0(lambda: (tmp_path / "checkpoint.json").write_text("mine"))
    for path, message in ((tmp_path, "did not write"), (tmp_path / "checkpoint.json", "is a file")):
        with pytest.raises(ZeroError, match=message):
            engine.save(url_of(path))
    with pytest.raises(ZeroError, match=r"Nothing was loaded.*absent has no checkpoint\.json"):
        engine.load(url_of(tmp_path / "absent"))
    assert os.listdir(tmp_path) == ["checkpoint.json"] and (tmp_path / "checkpoint.json").read_text() == "mine"
