"""`plain-zero selftest`."""

import contextlib
import getpass
import io
import socket
from unittest import mock

import pytest
import torch.distributed as dist

import zero_kernels
from tests.support.processes import finish, start, starts_ranks
from tests.support.ranks import DEVICE
from zero_core._commands import _cli

WORLD = 3 if DEVICE == "cpu" else 2


def selftest(folder):
    """Returns its status and what it printed, and leaves the ranks connected."""
    output, staying = io.StringIO(), mock.patch.object(dist, "destroy_process_group")
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output), staying:
        status = _cli.main(["selftest", "--folder", str(folder)])
    return status, output.getvalue()


@pytest.mark.ranks(WORLD)
def test_it_passes_and_leaves_nothing(tmp_path):
    status, report = selftest(tmp_path)
    dist.barrier()
    assert status == 0 and not list(tmp_path.iterdir())
    if dist.get_rank() == 0:
        assert report.count("equals DDP") == 4 and "bit for bit" in report and report.count("GB/s") == 4
        assert report.split()[-1] == "passed"
        assert not {socket.gethostname(), getpass.getuser(), str(tmp_path)} & set(report.split())


@pytest.mark.ranks(WORLD)
@pytest.mark.exhaustive
def test_it_fails_if_one_rank_skips_its_update(tmp_path):
    with mock.patch.object(zero_kernels, "adam_") if dist.get_rank() == 1 else contextlib.nullcontext():
        status, report = selftest(tmp_path)
    assert status == 1 and (dist.get_rank() or report.count("FAILED: weights or optimizer state differ") == 4)


@pytest.mark.ranks(1)
def test_an_error_is_reported_without_names(tmp_path):
    failure = OSError(f"{getpass.getuser()} may not write to {socket.gethostname()}:{tmp_path}")
    with mock.patch("tempfile.mkdtemp", side_effect=failure):
        status, report = selftest(tmp_path)
    assert status == 1 and "save and resume FAILED on rank 0: OSError('USER may not write to HOST:FOLDER')" in report
    assert selftest(tmp_path / "absent")[1].startswith("plain-zero: --folder")


@starts_ranks
@pytest.mark.exhaustive
def test_under_torchrun(tmp_path):
    output = finish(
        start("torchrun", "--standalone", "--nproc-per-node", 3, "-m", "zero_core", "selftest", cwd=tmp_path)
    )
    assert "3 on 1 machine, cpu, gloo" in output and "passed" in output
