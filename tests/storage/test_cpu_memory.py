"""How much CPU memory there is, and how it is pinned."""

import pytest
import torch

from tests.support.ranks import DEVICE
from zero_core import _host


def test_a_containers_limits_count(tmp_path, monkeypatch):
    files = {"memory.max": "1000", "memory.current": "900", "memory.stat": "inactive_file 50", "cpu.max": "100 100"}
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(_host, "_CGROUP", tmp_path)
    assert _host.free_memory() == 150
    assert _host._cores.__wrapped__()[1] == 1
    (tmp_path / "memory.max").write_text("max\n")
    assert _host.free_memory() > 2**20


@pytest.mark.skipif(DEVICE != "cuda", reason="needs ZERO_TEST_DEVICE=cuda and a GPU")
@pytest.mark.ranks(1)
def test_pinned_memory_is_exact_and_falls_back_to_pageable():
    device = torch.device("cuda", torch.cuda.current_device())
    pinned = _host.zeros(2**20 + 1, torch.float32, device)
    assert pinned.is_pinned() and pinned.untyped_storage().nbytes() == 2**22 + 4 and not pinned.any()
    with pytest.warns(UserWarning, match="pageable"):
        _host._Pages(-1, 4096).pin(pinned.data_ptr(), device)  # CUDA refuses to pin it twice
    assert torch.ones(2, device=device).sum() == 2
