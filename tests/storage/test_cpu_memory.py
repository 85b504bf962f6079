"""How much CPU memory there is, and how it is pinned."""

import pytest
import torch

from tests.support.ranks import DEVICE
from zero_core._storage import machine, pinned


def test_a_containers_limits_count(tmp_path, monkeypatch):
    files = {"memory.max": "1000", "memory.current": "900", "memory.stat": "inactive_file 50", "cpu.max": "100 100"}
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    assert machine.free_memory() == 150
    assert machine._cores.__wrapped__()[1] == 1
    (tmp_path / "memory.max").write_text("max\n")
    assert machine.free_memory() > 2**20


@pytest.mark.skipif(DEVICE != "cuda", reason="needs ZERO_TEST_DEVICE=cuda and a GPU")
@pytest.mark.ranks(1)
def test_pinned_memory_is_exact_and_falls_back_to_pageable():
    device = torch.device("cuda", torch.cuda.current_device())
    memory = pinned.zeros(2**20 + 1, torch.float32, device)
    assert memory.is_pinned() and memory.untyped_storage().nbytes() == 2**22 + 4 and not memory.any()
    with pytest.warns(UserWarning, match="pageable"):
        pinned._Pages(-1, 4096).pin(memory.data_ptr(), device)  # CUDA refuses to pin it twice
    assert torch.ones(2, device=device).sum() == 2
