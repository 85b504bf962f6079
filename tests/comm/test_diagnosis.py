"""When ranks disagree or die, the others say who is where, and end. test_errors.py has more disagreements."""

import contextlib
import logging
import os
import re
import signal
import sys
import time

import psutil
import pytest
import torch

from tests.support import ranks
from tests.support.harness import WIDTH, Run, Tower, adamw, assert_same, settings_for, started
from tests.support.processes import finish, start, starts_ranks
from tests.support.ranks import DEVICE, free_port
from zero_core import ZeroError
from zero_core._commands._cli import main as command

SCRIPT = "tests/scripts/mishaps.py"


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    ("act", "place"),
    [("load", "loading a checkpoint"), ("detach", r"detach\(\)")],
)
def test_a_call_by_rank_0_alone_while_the_others_step(stage, act, place, tmp_path):
    run, model, optimizer = started(stage)
    run.backward(run.loss(model))
    call = getattr(run.engines[model], act)
    with pytest.raises(ZeroError, match=rf"rank 0: {place}; ranks 1, 2: step\(\) of AdamW.*Every rank must"):
        optimizer.step() if run.rank else call(*[tmp_path / "saved"] * (act != "detach"))
    assert not list(tmp_path.iterdir())
    run.train(model, optimizer, 1)


@pytest.mark.ranks(2)
def test_different_optimizer_groups():
    run, model = Run(settings_for(2)), Tower().to(DEVICE)
    params = list(model.parameters())
    optimizer = adamw([{"params": params[: 2 + run.rank]}, {"params": params[2 + run.rank :]}])
    run.shard(model, optimizer)
    run.backward(run.loss(model))
    with pytest.raises(ZeroError, match=r"rank 0: groups of \[2, 18\].*rank 1: groups of \[3, 17\].*same parameters"):
        optimizer.step()
    run.engines[model].detach()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_rank_that_skips_the_step_after_an_error(stage):
    run, model, optimizer = started(stage)
    with pytest.raises(ZeroError, match=r"rank 0: step\(\) of AdamW.*; rank 1: barrier\(\)"):
        with contextlib.suppress(IndexError):
            run.backward(run.loss(model, route=[0, 7 * run.rank]))
            optimizer.step()
        run.barrier()
    run.train(model, optimizer, 1)


def stays_away():
    run, model, _ = started(3, timeout=1)
    if run.rank == 0:
        with pytest.raises(ZeroError, match=r"timeout=1 s.*rank 0: reading a stage-3.*rank 1: outside.*engine.barrier"):
            model.head.weight.sum()
    else:
        time.sleep(3)


def test_timeout_says_who_is_where():
    ranks.run(2, stays_away, fresh=True)


def unsupervised(world, *arguments):
    """With no launcher to kill the survivors. Returns each rank's exit status and output."""
    port = free_port()
    shared = f"WORLD_SIZE={world}", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={port}", "OMP_NUM_THREADS=1"
    processes = [start("env", f"RANK={rank}", *shared, sys.executable, SCRIPT, *arguments) for rank in range(world)]
    outputs = [process.communicate()[0] for process in processes]
    return [process.returncode for process in processes], outputs


@starts_ranks
@pytest.mark.parametrize(
    ("mishap", "status", "place"),
    [("dies in backward", 9, "outside plain-zero, or gone"), ("raises in forward", 1, r"raised KeyError\('my bug'\)")],
)
@pytest.mark.sampled(slice(1))
def test_a_dead_rank_is_noticed_in_seconds(mishap, status, place):
    statuses, outputs = unsupervised(3, mishap)
    assert statuses == [1, 1, status], outputs
    for rank, output in enumerate(outputs[:2]):
        assert re.search(rf"ZeroError: Rank {rank} lost its connection.*rank 2: {place}\. .*its own output", output)
        assert float(re.search(r"ended after (\S+) s", output)[1]) < 60  # the timeout is 1,800


@starts_ranks
@pytest.mark.exhaustive
def test_a_rank_that_ends_early_is_named():
    statuses, outputs = unsupervised(2, "runs out of data")
    assert statuses == [1, 0], outputs
    assert re.search(r"rank 0: step\(\) of AdamW.*; rank 1: the end of the program", outputs[0])


def torchrun(ranks, *arguments, restarts=0):
    flags = "--standalone", "--nproc-per-node", ranks, "--max-restarts", restarts, "--monitor-interval", 0.1
    return start("env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", "torchrun", *flags, SCRIPT, *arguments)


@starts_ranks
def test_ctrl_c_leaves_no_process_and_aborts_none():
    process = torchrun(2, "never ends")
    while "training" not in (line := process.stdout.readline()):
        assert line
    family = psutil.Process(process.pid).children(recursive=True)
    os.kill(family[0].pid, signal.SIGINT)  # torchrun, which a terminal would signal
    output = process.communicate()[0]
    assert len(family) == 3 and not psutil.wait_procs(family, 10)[1]
    assert output.count("KeyboardInterrupt") >= 1 and not re.search("terminate called|SIGABRT|SIGKILL|Fatal", output)


@starts_ranks
def test_an_interrupted_rank_does_not_abort_when_its_peer_exits(tmp_path):
    command = "torchrun", "--standalone", "--nproc-per-node", 2, "tests/scripts/interrupted.py", tmp_path
    output = finish(start(*command), status=1)
    assert "KeyboardInterrupt" in output and (tmp_path / "shutting-down").exists()
    assert not re.search("terminate called|SIGABRT|Fatal", output)


@starts_ranks
@pytest.mark.exhaustive
def test_a_killed_run_goes_on_from_its_checkpoint_at_any_world_size(tmp_path):
    """The recipe of docs/checkpoints.md."""
    output = finish(torchrun(2, "is killed once", tmp_path, 6, restarts=1))
    assert re.findall(r"from step (\d)", output) == ["0", "4"] and "terminate called" not in output
    output = finish(torchrun(3, "is killed once", tmp_path, 8))
    assert re.findall(r"from step (\d)", output) == ["6"] and "terminate called" not in output
    assert float(re.search(r"differs by (\S+)", output)[1]) < 1e-5


@pytest.mark.ranks(2)
def test_skipped_steps_are_logged_and_endless_skipping_raises(tmp_path):
    run, model, optimizer = started(param_dtype=torch.float16)
    scaler, log = torch.amp.GradScaler(DEVICE, init_scale=2.0**30), logging.getLogger("plain_zero")
    before, handler = run.engines[model].full_state_dict(), logging.FileHandler(tmp_path / f"{run.rank}.log")

    def step(poison):
        scaler.scale(run.loss(model) * (torch.nan if poison and run.rank else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    log.addHandler(handler)
    log.setLevel("INFO")
    step(False), step(False)
    log.removeHandler(handler)
    log.setLevel("WARNING")
    lines = (tmp_path / f"{run.rank}.log").read_text().splitlines()
    assert len(lines) == 2 * (run.rank == 0)
    assert run.rank or "loss scale 5.36871e+08, so this step is skipped (2 in a row)" in lines[1]
    assert_same(run.engines[model].full_state_dict(), before, 0)
    while not optimizer.state:
        step(False)
    for _ in range(99):
        step(True)
    with pytest.raises(ZeroError, match=r"infinite or NaN in 100 steps in a row.*Check the loss"):
        step(True)


@pytest.mark.ranks(2)
def test_the_phases_show_in_the_profiler():
    _, model, optimizer = started(3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(torch.ones(WIDTH, device=DEVICE)).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    names = {event.name.removeprefix("plain_zero::") for event in profile.events() if "plain_zero::" in event.name}
    assert names == {"agree", "gather", "reduce", "publish", "measure", "update"}


def test_doctor(capsys):
    assert command(["doctor"]) == 0
    output = capsys.readouterr().out
    assert re.search(rf"torch +{re.escape(torch.__version__.partition('+')[0])}", output)
    assert "Adam by the CPU kernel" in output and (DEVICE == "cpu" or "Adam by the Triton kernel" in output)
