"""A stage-3 model that is run from other threads and processes."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.harness import WIDTH, Tower, assert_same, compare, started
from tests.support.ranks import DEVICE
from zero_core import ZeroError


@pytest.mark.ranks(2)
def test_threads_run_a_stage_3_model_at_once_inside_gathered_and_during_training():
    def program(run):
        model, optimizer = run.start()
        teacher, _ = run.start(Tower().requires_grad_(False), make=None)
        evaluate = torch.no_grad()(model)
        with ThreadPoolExecutor(3) as pool:
            run.note(list(pool.map(evaluate, [run.batch() for _ in range(20 + 10 * run.rank)])))
            with run.engines[model].gathered() if run.engines else contextlib.nullcontext():
                run.note(pool.submit(evaluate, run.batch()).result())
            targets = pool.map(teacher, [run.batch() for _ in range(30)])
            run.train(model, optimizer, 4)
            run.note(list(targets))

    compare(program, 3)


@pytest.mark.ranks(1)
def test_a_forward_that_waits_for_a_thread_inside_it_is_refused():
    _, model, _ = started(3)
    impatient = mock.patch("zero_core._comm.threads._PATIENCE", 0.2)
    with ThreadPoolExecutor(1) as pool, impatient, pytest.raises(ZeroError, match="one thread at a time"):
        model(torch.ones(WIDTH, device=DEVICE), through=lambda block, x: pool.submit(block, x).result())
    assert model(torch.ones(WIDTH, device=DEVICE)).isfinite().all()


@pytest.mark.skipif(DEVICE != "cpu", reason="CUDA cannot be used after a fork")
@pytest.mark.ranks(2)
def test_a_dataloader_worker_that_runs_a_stage_3_model_is_refused():
    run, model, optimizer = started(3)
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    with pytest.raises(ZeroError, match=r"DataLoader's worker.*copy.deepcopy\(model\)"):
        list(DataLoader([run.batch()], collate_fn=lambda rows: model(rows[0]).detach(), **options))
    plain, x = copy.deepcopy(model), run.batch()
    assert_same(list(DataLoader([x], collate_fn=lambda rows: plain(rows[0]).detach(), **options)), [model(x)])
    run.train(model, optimizer, 1)
