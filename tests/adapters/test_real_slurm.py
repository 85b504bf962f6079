"""On a real Slurm, to which these submit jobs. So they run only with ZERO_TEST_SLURM=1."""

import os
import shlex
import sys
import time

import pytest
import torch

from tests.support.harness import assert_same
from tests.support.processes import ROOT, finish, start

pytestmark = pytest.mark.skipif(not os.environ.get("ZERO_TEST_SLURM"), reason="needs ZERO_TEST_SLURM=1")


def test_the_selftest_under_srun(tmp_path):
    report = finish(start("srun", "-n", 3, "plain-zero", "selftest", "--folder", tmp_path))
    assert "3 on 1 machine" in report and "passed" in report


def test_accelerate_under_srun(tmp_path):
    stock = (ROOT / "tests/scripts/stock_accelerate.py").read_text()
    ours = stock.replace(
        "import Accelerator, PartialState", "import PartialState\nfrom accelerate_zero import Accelerator"
    )
    (tmp_path / "train.py").write_text(ours.replace("PartialState().num_processes", "Accelerator().num_processes"))
    finish(start("srun", "-n", 2, sys.executable, tmp_path / "train.py", tmp_path))
    result = torch.load(tmp_path / "result.pt")
    assert (result["ranks"], result["steps"]) == (2, 8)
    assert_same(dict(result["resumed"]), dict(result["straight"]), 0)


def wait_for(path, seconds):
    deadline = time.monotonic() + seconds
    while not path.exists():
        assert time.monotonic() < deadline, [log.read_text()[-3000:] for log in path.parent.glob("*.out")]
        time.sleep(0.2)


def test_a_job_that_is_signalled_in_backward_is_requeued_and_resumes(tmp_path):
    def submit(folder, *flags):
        folder.mkdir()
        command = shlex.join(
            map(str, ["srun", sys.executable, ROOT / "tests/scripts/slurm_requeue.py", folder, *flags])
        )
        options = ["--parsable", "--requeue", "--open-mode=append", "--ntasks-per-node=2", "--ntasks=2", "--time=10"]
        return finish(start("sbatch", *options, "--wrap", command, cwd=folder)).strip()

    submit(straight := tmp_path / "straight")
    job = submit(requeued := tmp_path / "requeued", "--hold")
    wait_for(requeued / "waiting", 120)
    finish(start("scancel", "--signal=USR1", job))
    time.sleep(2)  # Slurm delivers it after the command has returned.
    (requeued / "signalled").touch()
    wait_for(requeued / "result.pt", 400)  # Slurm holds a requeued job for two minutes.
    expected, result = torch.load(straight / "result.pt"), torch.load(requeued / "result.pt")
    assert (expected["batches"], result["batches"]) == ([0, 1, 2, 3, 4, 5], [3, 4, 5])
    assert_same(result["weights"], expected["weights"], 0)
