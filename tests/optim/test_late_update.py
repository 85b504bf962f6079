"""The part of an offloaded update that the CPU makes after `step()` has returned. No program may be able to tell."""

import contextlib
import gc
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from tests.support.harness import Run, Tower, assert_same, settings_for
from tests.support.ranks import DEVICE
from tests.support.slow_link import slow_link
from zero_core._comm.communicator import Communicator
from zero_core._optim import late_update
from zero_core._optim.late_update import LateUpdate
from zero_core._optim.offloaded_update import OffloadedUpdate
from zero_core._storage import deferred, layout
from zero_kernels import AdamSegment, AdamSettings


@contextlib.contextmanager
def nothing_written_back():
    """Every batch that the device takes is left to the late update."""
    with slow_link(batch=50), mock.patch.object(OffloadedUpdate, "_feed_pipelines", return_value=True):
        yield


def next_backward(run, model, optimizer, folder):
    optimizer.zero_grad()
    run.backward(run.loss(model))


def backward_without_zeroing(run, model, optimizer, folder):
    run.backward(run.loss(model))


def read_masters(run, model, optimizer, folder):
    run.note(run.engines[model].full_state_dict())


def read_state(run, model, optimizer, folder):
    run.note(optimizer.state_dict()["state"])


def write_state(run, model, optimizer, folder):
    for state in optimizer.state.values():
        state["exp_avg_sq"].mul_(2)


def write_gradients(run, model, optimizer, folder):
    for param in model.parameters():
        param.grad.neg_()


def write_weights(run, model, optimizer, folder):
    for param in model.parameters():
        param.data.view(-1)[::2] = 0.5


def load_weights(run, model, optimizer, folder):
    model.load_state_dict(Tower().state_dict())


def save_and_load(run, model, optimizer, folder):
    run.engines[model].save(folder)
    optimizer.step()
    run.engines[model].load(folder)


def change_settings(run, model, optimizer, folder):
    optimizer.param_groups[0].update(lr=0.5, betas=(0.5, 0.5))


def step_again(run, model, optimizer, folder):
    optimizer.step()


def step_another_optimizer(run, model, optimizer, folder):
    run.add_optimizer(model, torch.optim.SGD(model.parameters(), 0.5)).step()


def detach(run, model, optimizer, folder):
    run.engines.pop(model).detach()
    run.note(model.state_dict())
    run.shard(model, optimizer)


NEXT = [next_backward, backward_without_zeroing, read_masters, read_state, write_state, write_gradients, write_weights]
NEXT += [load_weights, save_and_load, change_settings, step_again, step_another_optimizer, detach]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", [use.__name__ for use in NEXT])
def test_whatever_follows_a_step_gets_the_resident_result_bit_for_bit(name, dtype, stage, tmp_path):
    def result(offloads):
        torch.manual_seed(0)
        run = Run({"stage": stage, "param_dtype": dtype, "offload_optimizer": offloads, "resident_fraction": 0})
        model, optimizer = run.start()
        for _ in range(2):
            next_backward(run, model, optimizer, None)
            torch._foreach_mul_([param.grad for param in model.parameters()], torch.tensor(0.5, device=DEVICE))
            optimizer.step()
        assert bool(deferred._tasks) == offloads
        globals()[name](run, model, optimizer, tmp_path / str(offloads))
        run.record()
        run.train(model, optimizer, 1)
        return run.records

    with nothing_written_back():
        offloaded = result(True)
    assert_same(offloaded, result(False), 0)


@pytest.mark.ranks(1)
def test_a_steady_loop_does_not_wait_before_backward_and_takes_no_new_memory():
    with nothing_written_back():
        run = Run(settings_for(3, offload_optimizer=True, offload_params=False, offload_path=None))
        model, optimizer = run.start()
        offload, addresses = run.engines[model]._services.offloading.gradients[model.head.weight.device], set()
        for step in range(4):
            pending = dict(deferred._tasks)
            loss = run.loss(model)
            assert step < 2 or (pending and deferred._tasks == pending)
            loss.backward()
            blocks = [each.block for destination in offload._destinations.values() for each in destination.blocks]
            addresses.add(tuple(block.data_ptr() for block in blocks))
            optimizer.step()
            optimizer.zero_grad()
    assert len(addresses) == 1


@pytest.mark.ranks(1)
@pytest.mark.parametrize("where", ["all_gather_", "start"])
def test_nothing_of_an_interrupted_step_reaches_a_checkpoint_that_is_loaded_after_it(where, tmp_path):
    with nothing_written_back():
        run = Run({"stage": 2, "param_dtype": torch.bfloat16, "offload_optimizer": True})
        model, optimizer = run.start()
        run.train(model, optimizer, 2)
        run.engines[model].save(tmp_path / "saved")
        saved = run.engines[model].full_state_dict()
        interrupt = mock.patch.object(LateUpdate if where == "start" else Communicator, where)
        with interrupt as method, pytest.raises(KeyboardInterrupt) as traceback:
            method.side_effect = KeyboardInterrupt
            run.train(model, optimizer, 1)
        run.engines[model].load(tmp_path / "saved")
        del traceback, method, interrupt
        gc.collect()
        assert_same(run.engines[model].full_state_dict(), saved, 0)
        optimizer.param_groups[0]["lr"] = 0
        run.train(model, optimizer, 1)
        assert_same(run.engines[model].full_state_dict(), saved, 0)


def test_the_share_follows_what_the_cpu_gets_done_in_time():
    def taken_in_a_step(is_in_time):
        late.begin_step(1000)
        count = 0
        while late.has_room:
            master, *others = torch.ones(4, 10)
            settings = AdamSettings(0.1, 0.9, 0.9, 0.1, 0, True, False, 1)
            late.add("bucket", [AdamSegment(master, master, others[0], None, *others[1:], settings)])
            count += 10
        future = mock.Mock(Future, done=lambda: is_in_time)
        with mock.patch.object(late_update, "ThreadPoolExecutor", return_value=mock.Mock(submit=lambda _: future)):
            late.start()
        return count

    late = LateUpdate()
    with mock.patch.object(layout, "BATCH", 10):
        shares = [taken_in_a_step(is_in_time) for is_in_time in (True, True, False, False, True, True)]
    deferred.wait_for_all()
    assert shares == [250, 320, 400, 200, 100, 130]


def test_a_view_and_a_fork_wait_for_work_in_the_background():
    def start():
        go = threading.Event()
        deferred.Task(executor, lambda: go.wait() and tensor.add_(1), [tensor[:2]])
        threading.Timer(0.05, go.set).start()

    tensor = torch.zeros(4)
    with ThreadPoolExecutor(1) as executor:
        start()
        deferred.wait_for(tensor[3:])
        assert tensor[3] == 1
        start()
        if not (child := os.fork()):
            os._exit(int(tensor[0]))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
