"""Saving and loading in the core."""

import errno
import json
import os
import random
import signal
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zero_core
from tests.support import ranks
from tests.support.checkpoint_cases import (
    FIXTURE,
    check_adapter_only,
    check_resume_is_bit_identical_and_saving_changes_nothing,
    everything,
    fixture_program,
    snapshot,
    train,
    trained,
)
from tests.support.harness import Run, Tower, adamw, assert_same
from tests.support.optimizer_cases import MAKERS
from tests.support.ranks import DEVICE
from zero_core import ZeroError
from zero_core._checkpoint import write


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("adam", None), ("adam", torch.bfloat16), *((k, None) for k in ("nadam", "adafactor", "8-bit", "unknown"))],
)
def test_resume_is_bit_identical_and_saving_changes_nothing(stage, kind, dtype, tmp_path):
    check_resume_is_bit_identical_and_saving_changes_nothing(stage, kind, dtype, tmp_path)


def leg(folder, start, stage, bucket_mb, kind, memory_format):
    torch.manual_seed(start)
    model = Tower()
    if memory_format:
        model.head.weight.data = model.head.weight.data.T.contiguous().T
    params = lambda params: list(params)[:: -1 if start else 1]  # noqa: E731  (names count, not positions)
    engine, optimizer = trained(stage, 0, lambda p: MAKERS[kind](params(p)), model, bucket_mb=bucket_mb)
    if start:
        engine.load(folder)
    train(model, optimizer, range(start, start + 2))
    engine.save(folder)
    if start == 4:
        torch.manual_seed(0)
        plain = Tower().to(DEVICE)
        train(plain, reference := MAKERS[kind](plain.parameters()), range(6))
        assert_same(engine.full_state_dict(), plain.state_dict())
        for param, twin in zip(model.parameters(), plain.parameters()):
            assert_same(dict(optimizer.state.get(param, {})), dict(reference.state.get(twin, {})))


@pytest.mark.parametrize("kind", ["adam", "adafactor"])
def test_resume_on_2_then_3_then_1_ranks_with_other_layouts(kind, tmp_path):
    for world, start, stage, bucket_mb in [(2, 0, 2, 0.002), (3 if DEVICE == "cpu" else 2, 2, 3, 1), (1, 4, 1, 0.0005)]:
        ranks.run(
            world,
            leg,
            folder=tmp_path,
            start=start,
            stage=stage,
            bucket_mb=bucket_mb,
            kind=kind,
            memory_format=stage == 3,
        )


def two_models():
    first, second = Tower(2).to(DEVICE), Tower(2).to(DEVICE)
    loose = nn.Parameter(torch.randn(3, device=DEVICE))
    optimizers = (
        adamw([*first.parameters(), *second.head.parameters(), loose]),
        MAKERS["sgd"](second.blocks.parameters()),
    )
    engines = [zero_core.shard(first, optimizers[0], stage=3), zero_core.shard(second, *optimizers, stage=2)]
    return engines, optimizers, loose


@pytest.mark.ranks(2)
def test_several_models_and_optimizers(tmp_path):
    (a, b), optimizers, loose = two_models()
    (b.model(a.model(Run().batch())).sum() * loose.sum()).backward()
    for optimizer in optimizers:
        optimizer.step()
    a.save(tmp_path, b)
    (c, d), others, new = two_models()
    with pytest.raises(ZeroError, match="holds 2 models"):
        c.load(tmp_path)
    c.load(tmp_path, d)
    assert_same([snapshot(c, *others), snapshot(d), new], [snapshot(a, *optimizers), snapshot(b), loose], 0)


@pytest.mark.ranks(2)
def test_weights_alone_and_into_a_meta_or_compiled_model(tmp_path):
    engine, _ = trained()
    engine.save(tmp_path)
    with torch.device("meta"):
        model = Tower()
    model.blocks[0] = torch.compile(model.blocks[0], backend="eager")
    optimizer = torch.optim.SGD(model.parameters())
    other = zero_core.shard(model, optimizer, stage=3)
    other.load(tmp_path, optimizers=False)
    assert_same(list(other.full_state_dict().values()), list(engine.full_state_dict().values()), 0)
    assert not optimizer.state


@pytest.mark.ranks(2)
@pytest.mark.parametrize("base", ["fp32", "4-bit"])
def test_adapter_only(base, tmp_path):
    check_adapter_only(base, tmp_path)


@pytest.mark.ranks(2)
def test_asynchronous_save_holds_the_state_of_its_start(tmp_path):
    engine, optimizer = trained(3)
    before, gate, real = snapshot(engine, optimizer), threading.Event(), write.save_file
    with mock.patch.object(write, "save_file", lambda *args: gate.wait(30) and real(*args)):
        pending = engine.save(tmp_path / "a", asynchronous=True)
        train(engine.model, optimizer, range(3))
        assert not pending.done() and not (tmp_path / "a").exists()
        engine.barrier()
        gate.set()
        engine.load(tmp_path / "a")  # waits for it
    assert_same(snapshot(engine, optimizer), before, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("name", ["old", "new"])
def test_a_full_disk_on_one_rank_is_raised_on_all_and_loses_nothing(name, asynchronous, tmp_path):
    engine, optimizer = trained()
    engine.save(tmp_path / "old")
    before, files = snapshot(engine, optimizer), sorted(tmp_path.rglob("*"))
    train(engine.model, optimizer, [2])
    full = (
        mock.Mock(side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))) if dist.get_rank() else write.save_file
    )
    message = r"Nothing was saved.*\(rank 1\): OSError.*No space left"
    with mock.patch.object(write, "save_file", full), pytest.raises(ZeroError, match=message):
        engine.save(tmp_path / name, asynchronous=asynchronous)
        engine.save(tmp_path / "next")  # where the error of a background save comes out
    engine.load(tmp_path / "old")
    assert_same(snapshot(engine, optimizer), before, 0)
    assert sorted(tmp_path.rglob("*")) == files


def save_and_die(folder, victim, point):
    """Kills a rank at the `point`th file operation of a save. Without a point it notes how many there are."""
    engine, optimizer = trained()
    engine.save(folder / "old", extra=2)
    train(engine.model, optimizer, [2])
    seen = [0]

    def count(frame, event, function):
        names = {"open", "write", "fsync", "replace", "mkdir", "unlink", "rmdir", "serialize_file"}
        if event in ("c_call", "c_return") and function.__name__ in names:
            seen[0] += 1
            if (dist.get_rank(), seen[0]) == (victim, point):
                os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(count)
    with mock.patch.object(write, "_FILE_BYTES", 3000):
        engine.save(folder / "old", extra=3)
        engine.save(folder / "new", extra=3)
    sys.setprofile(None)
    if point is None:
        (folder / f"count{dist.get_rank()}").write_text(str(seen[0]))


def survivors(folders):
    expected = {steps: snapshot(*(torch.manual_seed(0), trained(steps=steps))[1]) for steps in (2, 3)}
    engine, optimizer = trained(3, steps=0)
    outcomes = set()
    for folder in folders:
        steps = engine.load(folder / "old")
        assert_same(snapshot(engine, optimizer), expected[steps], 0)
        if finished := (folder / "new").exists():
            assert engine.load(folder / "new") == 3
            assert_same(snapshot(engine, optimizer), expected[3], 0)
        outcomes.add((steps, finished))
        engine.save(folder / "old")
        engine.save(folder / "new")
        assert sorted(path.name[:4] for path in (*folder.iterdir(), *(folder / "old").iterdir())) == [
            "chec",
            "data",
            "new",
            "old",
        ]
    assert outcomes == {(2, False), (3, False), (3, True)}


@pytest.mark.skipif(DEVICE != "cpu", reason="starts a pair of ranks for each kill")
@pytest.mark.parametrize("count", [4, pytest.param(19, marks=pytest.mark.exhaustive)])
def test_a_kill_at_any_point_of_a_save_loses_nothing(count, tmp_path):
    ranks.run(2, save_and_die, folder=tmp_path, victim=0, point=None)
    counts, chance = [int((tmp_path / f"count{rank}").read_text()) for rank in range(2)], random.Random(0)
    kills = [(0, point) for point in chance.sample(range(1, counts[0]), count)] + [(0, counts[0])]
    kills += [(1, point) for point in chance.sample(range(1, counts[1]), count // 4)]
    for victim, point in kills:
        with pytest.raises(AssertionError, match=f"rank {victim} crashed"):
            ranks.run(2, save_and_die, folder=tmp_path / f"{victim}-{point}", victim=victim, point=point)
    ranks.run(2, survivors, folders=[tmp_path / f"{victim}-{point}" for victim, point in kills])


class Payload:
    def __reduce__(self):
        return os.getpid, ()


def flip(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


def edit_manifest(folder, **changes):
    (path := folder / "checkpoint.json").write_text(json.dumps(json.loads(path.read_text()) | changes))


def shard_file(folder):
    return next(folder.glob("*/rank1-0.safetensors"))


DAMAGE = {
    r"rank1-0.safetensors is missing": lambda f: shard_file(f).unlink(),
    r"rank1-0.safetensors is truncated": lambda f: os.truncate(shard_file(f), 100),
    r"rank1-0.safetensors is corrupted": lambda f: flip(shard_file(f)),
    r"shared.pt is corrupted": lambda f: flip(next(f.glob("*/shared.pt"))),
    r"no checkpoint.json.*never finished": lambda f: (f / "checkpoint.json").unlink(),
    r"checkpoint.json is corrupted": lambda f: os.truncate(f / "checkpoint.json", 100),
    r"checkpoint.json is corrupted\.": lambda f: edit_manifest(f, ranks=3),
    r"format version 2.*Upgrade plain-zero": lambda f: edit_manifest(f, version=2),
    r"does not exist": lambda f: f.rename(f.with_name("moved")),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_before_anything_changes(message, tmp_path):
    engine, optimizer = trained()
    engine.save(tmp_path / "a")
    train(engine.model, optimizer, [2])
    before = snapshot(engine, optimizer)
    if dist.get_rank() == 0:
        DAMAGE[message](tmp_path / "a")
    with pytest.raises(ZeroError, match=f"Nothing was loaded.*{message}"):
        engine.load(tmp_path / "a")
    assert_same(snapshot(engine, optimizer), before, 0)


MISFITS = {
    r"it lacks blocks.3.norm.weight": lambda: trained(model=Tower(4)),
    r"the model lacks blocks.2.norm.weight, .* and 3 more": lambda: trained(model=Tower(2)),
    r"shapes differ for blocks.0.norm.weight \(saved \[13\], now \[5\]\)": lambda: trained(steps=0, model=Tower(3, 5)),
    r"state of AdamW, not of SGD": lambda: trained(make=MAKERS["sgd"]),
    r"group 0 differs in blocks.0.norm.weight": lambda: trained(make=lambda params: adamw(list(params)[1:])),
    r"1 parameter groups, not 20": lambda: trained(make=lambda params: adamw([{"params": [p]} for p in params])),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("message", MISFITS)
def test_a_misfit_is_named_before_anything_changes(message, tmp_path):
    saved = trained()
    saved[0].save(tmp_path)
    engine, optimizer = MISFITS[message]()
    before = snapshot(engine, optimizer)
    with pytest.raises(ZeroError, match=f"Nothing was loaded.*{message}"):
        engine.load(tmp_path)
    assert_same(snapshot(engine, optimizer), before, 0)


@pytest.mark.ranks(2)
def test_loading_runs_no_code(tmp_path):
    engine, _ = trained()
    engine.save(tmp_path, extra=Payload())
    with pytest.raises(ZeroError, match=r"holds objects of posix.getpid.*weights_only=False"):
        engine.load(tmp_path)
    assert engine.load(tmp_path, weights_only=False) == os.getpid()
    with pytest.raises(ZeroError, match=r"Nothing was saved.*pickle"):
        engine.save(tmp_path, extra=lambda: None)


@pytest.mark.ranks(1, 3)
def test_format_1_still_loads():
    engine, optimizers = fixture_program(3)
    assert engine.load(FIXTURE) == {"step": 2}
    assert_same(everything(engine, *optimizers), torch.load(FIXTURE.with_suffix(".expected.pt")), 0)
