"""`offload_path`: the same results as from CPU memory, and what happens when the disk is full or fails."""

import contextlib
import errno
import gc
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_

import zero_core
from tests.support import checkpoint_cases
from tests.support.checkpoint_cases import snapshot, train, trained
from tests.support.harness import Run, Tower, adamw, assert_same, compare, offloading, settings_for
from tests.support.loops import LOOPS, NAMES
from tests.support.optimizer_cases import MAKERS
from tests.support.ranks import DEVICE
from tests.support.slow_link import slow_link
from zero_core import ZeroConfig, ZeroError
from zero_core._storage import disk, layout
from zero_core._storage.pinned import ReusableBlock


def on_disk(stage, path):
    return {"stage": stage, "offload_optimizer": True, "offload_params": stage == 3, "offload_path": path}


def placed(engine, place):
    return {kind: by_place[place] for kind, by_place in engine.memory().items() if place in by_place}


@contextlib.contextmanager
def failing(call, code=errno.EIO):
    """On the last rank alone."""
    is_last = dist.get_rank() == dist.get_world_size() - 1
    error = OSError(code, os.strerror(code))
    with mock.patch.object(os, call, side_effect=error) if is_last else contextlib.nullcontext():
        yield


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.sampled(slice(0, None, 43))
def test_loop(stage, name, tmp_path):
    with slow_link():
        compare(LOOPS[name], **on_disk(stage, tmp_path))


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["adam", "nadam", "adafactor", "unknown"])
def test_the_result_is_that_from_cpu_memory_bit_for_bit(name, dtype, stage, tmp_path):
    def result(path):
        torch.manual_seed(0)
        run = Run(settings_for(**on_disk(stage, path), param_dtype=dtype, bucket_mb=0.1))
        model, optimizer = run.start(Tower(2, 101), MAKERS[name])
        for step in range(3):
            for _ in range(1 + step % 2):
                model(run.batch(5, 101)).float().square().mean().backward()
            clip_grad_norm_(model.parameters(), 0.1)
            model.head.weight.data[0, step] = 0.5
            optimizer.step()
            if path and step == 2:
                in_files, in_memory = placed(run.engines[model], "disk"), placed(run.engines[model], "cpu")
                assert in_files["optimizer"] > 10 * in_memory.get("optimizer", 0) and "masters" not in in_memory
                assert in_files["gradients"] and ("weights" in in_files) == (stage == 3)
            run.record()
            optimizer.zero_grad()
        return run.records

    with mock.patch.object(disk, "BUFFER_BYTES", 2**17), mock.patch.dict(disk._pools, clear=True):
        assert_same(result(tmp_path), result(None), 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 3])
def test_resume_is_bit_identical(stage, tmp_path):
    with offloading(tmp_path / "offload"):
        resume = checkpoint_cases.check_resume_is_bit_identical_and_saving_changes_nothing
        resume(stage, "adam", torch.bfloat16, tmp_path)


@pytest.mark.ranks(2)
def test_offload_host_gb_stays_in_memory_and_two_models_share_a_path(tmp_path):
    gc.collect()
    engines, results = [], []
    for gb in (20_000 / 2**30, 0, "auto"):
        torch.manual_seed(0)
        engine, optimizer = trained(**on_disk(3, tmp_path), offload_host_gb=gb)
        engines.append(engine)
        results.append(snapshot(engine, optimizer))
        in_files, in_memory = (sum(placed(engine, place).values()) for place in ("disk", "cpu"))
        if gb == "auto":
            assert not in_files
        else:  # The counters of Adam's steps are always in memory.
            assert in_files and 0.9 * gb * 2**29 <= in_memory <= gb * 2**29 + 100
        assert_same(results[-1], results[0], 0)
    for engine in engines:
        engine.detach()
    del engine, engines, optimizer
    gc.collect()
    dist.barrier()
    assert not list(tmp_path.iterdir())


@pytest.mark.ranks(2)
def test_too_little_disk_on_one_machine_is_refused_on_all_before_anything_changes(tmp_path):
    model = Tower(2, 1024).to(DEVICE)
    optimizer, address = adamw(model.parameters()), model.head.weight.data_ptr()
    usage = shutil.disk_usage(tmp_path)._replace(free=2**25 if dist.get_rank() else 2**40)
    figures = r"needs 0\.079 GiB of disk .* 2 ranks .*optimizer 0\.02.*room for 0\.031"
    with mock.patch.object(shutil, "disk_usage", return_value=usage), pytest.raises(ZeroError, match=figures):
        zero_core.shard(model, optimizer, **on_disk(3, tmp_path))
    assert model.head.weight.data_ptr() == address and "step" not in vars(optimizer)
    (tmp_path / "file").touch()
    with pytest.raises(ZeroError, match="no folder can be made"):
        zero_core.shard(model, optimizer, **on_disk(3, tmp_path / "file" / "below"))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("call", "code", "steps_before", "when"),
    [
        ("posix_fallocate", errno.ENOSPC, 0, "backward"),
        ("posix_fallocate", errno.ENOSPC, 0, "step"),
        ("pwrite", errno.EIO, 1, "backward"),
        ("preadv", errno.EIO, 1, "forward"),
        ("preadv", errno.EIO, 1, "backward"),
    ],
)
def test_after_an_error_before_the_update_all_ranks_raise_and_can_go_on(call, code, steps_before, when, tmp_path):
    torch.manual_seed(0)
    expected = snapshot(*trained(steps=3, **on_disk(3, tmp_path)))
    torch.manual_seed(0)
    engine, optimizer = trained(steps=steps_before, **on_disk(3, tmp_path))

    def during(part):
        return failing(call, code) if part == when else contextlib.nullcontext()

    reached = "forward"
    with pytest.raises(ZeroError, match=f"ank 1: Could not .*{os.strerror(code)}. No weight has changed"):
        with during("forward"):
            loss = engine.model(Run().batch(), route=[0]).sum()
        reached = "backward"
        with during("backward"):
            loss.backward()
            disk.wait_for_all()
        with during("step"):
            optimizer.step()
    assert (reached == "forward") == (when == "forward")
    optimizer.zero_grad()
    train(engine.model, optimizer, range(steps_before, 3))
    assert_same(snapshot(engine, optimizer), expected, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "call"), [(2, "pwrite"), (3, "preadv")])
def test_an_error_in_the_update_harms_no_checkpoint(stage, call, tmp_path):
    engine, optimizer = trained(**on_disk(stage, tmp_path / "offload"))
    engine.save(tmp_path / "saved")
    saved = snapshot(engine, optimizer)
    with failing("preadv"), pytest.raises(ZeroError, match=r"Nothing was saved.*rank 1.*Could not read"):
        engine.save(tmp_path / "saved", asynchronous=True)

    engine.model(Run().batch()).sum().backward()
    optimizer.step()
    disk.wait_for_all()
    with failing(call), pytest.raises(ZeroError, match=r"failed on rank 1: Could not .* load a checkpoint"):
        optimizer.step()
    for refused in (optimizer.step, lambda: engine.save(tmp_path / "saved")):
        with pytest.raises(ZeroError, match=r"n earlier step\(\) failed"):
            refused()

    engine.load(tmp_path / "saved")
    assert_same(snapshot(engine, optimizer), saved, 0)
    train(engine.model, optimizer, [2])


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"offload_path": "scratch"}, "offload_path must be None unless offload_optimizer or offload_params"),
        ({"offload_optimizer": True, "offload_path": ""}, "offload_path must be None or the path"),
        ({"offload_optimizer": True, "offload_path": True}, "offload_path must be None or the path"),
        ({"offload_optimizer": True, "offload_host_gb": 4}, "offload_host_gb must be 0 without an offload_path"),
        ({"offload_optimizer": True, "offload_path": "scratch", "offload_host_gb": -1}, 'at least 0, or "auto"'),
    ],
)
def test_bad_settings(settings, problem):
    with pytest.raises(ValueError, match=problem):
        ZeroConfig(**settings)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(("state", "weights"), [("nvme", "nvme"), ("NVMe", "cpu"), ("cpu", "nvme")])
def test_a_deepspeed_file_sends_to_disk_what_it_names(state, weights, tmp_path):
    path = tmp_path / "Fast Disk"
    devices = {"offload_optimizer": state, "offload_param": weights}
    sections = {name: {"device": device, "nvme_path": str(path)} for name, device in devices.items()}
    config = ZeroConfig.from_deepspeed({"zero_optimization": {"stage": 3, **sections}})
    engine, _optimizer = trained(3, config=config)
    in_files = placed(engine, "disk")
    assert ("optimizer" in in_files, "weights" in in_files) == (state != "cpu", weights != "cpu")
    assert list(path.glob("*/*.tensor"))


@pytest.mark.ranks(1)
def test_the_update_at_stage_2_stages_only_a_few_small_batches_in_memory(tmp_path):
    batch, sizes, take = 4000, [], ReusableBlock.take

    def noted(block, numel, *args):
        sizes.append(numel)
        return take(block, numel, *args)

    run = Run(settings_for(**on_disk(2, tmp_path), bucket_mb=1))
    model, optimizer = run.start(Tower(2, 101))
    model(run.batch(5, 101)).sum().backward()
    with mock.patch.object(layout, "BATCH", batch), mock.patch.object(ReusableBlock, "take", noted):
        optimizer.step()
    assert max(sizes) == batch // 4 and sum(sizes) == sum(param.numel() for param in model.parameters())
