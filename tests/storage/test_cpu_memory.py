"""How much CPU memory there is, and how it is pinned."""

import pytest
import torch

from tests.support.ranks import DEVICE
from zero_core._storage import cgroups, machine, pinned

VERSION_2 = {"memory.max": "1000", "memory.current": "900", "memory.stat": "inactive_file 50", "cpu.max": "100 100"}
VERSION_1 = {
    "memory/JOB/memory.limit_in_bytes": "1000",
    "memory/JOB/memory.usage_in_bytes": "900",
    "memory/JOB/memory.stat": "inactive_file 0\ntotal_inactive_file 50",
    "cpu/JOB/cpu.cfs_quota_us": "100",
    "cpu/JOB/cpu.cfs_period_us": "100",
}
TASK = {"slurm/job_7/step_0/memory.max": "max", "slurm/job_7/step_0/memory.current": "5", "cpu.max": "max 100"}


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", VERSION_2),
        ("0::/as/the/host/names/it", VERSION_2),
        ("0::/slurm/job_7/step_0", {f"slurm/job_7/{name}": text for name, text in VERSION_2.items()} | TASK),
        ("4:memory:/JOB/step_0\n2:cpu,cpuacct:/JOB/step_0\n0::/", VERSION_1),
    ],
    ids=["container", "container without a namespace", "slurm", "slurm with version 1"],
)
def test_the_limits_of_a_container_or_job_count(membership, files, tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    assert machine.free_memory() > 2**20
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machine.free_memory() == 150
    assert machine._cores.__wrapped__()[1] == 1


@pytest.mark.skipif(DEVICE != "cuda", reason="needs ZERO_TEST_DEVICE=cuda and a GPU")
@pytest.mark.ranks(1)
def test_pinned_memory_is_exact_and_falls_back_to_pageable():
    device = torch.device("cuda", torch.cuda.current_device())
    memory = pinned.zeros(2**20 + 1, torch.float32, device)
    assert memory.is_pinned() and memory.untyped_storage().nbytes() == 2**22 + 4 and not memory.any()
    with pytest.warns(UserWarning, match="pageable"):
        pinned._Pages(-1, 4096).pin(memory.data_ptr(), device)  # CUDA refuses to pin it twice
    assert torch.ones(2, device=device).sum() == 2
