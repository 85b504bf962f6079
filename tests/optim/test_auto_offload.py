"""`offload_fraction="auto"`, with the GPU's figures given by the test."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

from tests.support.harness import Run, Tower, assert_same, compare, settings_for
from tests.support.loops import LOOPS, NAMES
from tests.support.optimizer_cases import MAKERS
from tests.support.slow_link import slow_link
from zero_core._model import auto_offload
from zero_core._storage import device_memory


@contextlib.contextmanager
def gpu_with(*rooms):
    """It has these rooms in turn, and then none. Yields a list, whose length is the number of out-of-memory errors."""
    errors, rooms = [], iter(rooms)
    with mock.patch.multiple(device_memory, room=lambda _: next(rooms, 0), failures=lambda _: len(errors)):
        yield errors


def on_device(engine):
    """For each trainable bucket."""
    return [not bucket.kind.offloaded for bucket in dict.fromkeys(z.home for z in engine._params.zparams)]


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["adam", "nadam", "adafactor"])
@pytest.mark.parametrize("place", ["stage 2", "stage 3", "weights too", "disk"])
@pytest.mark.sampled(slice(0, None, 43))
def test_it_brings_in_what_fits_and_backs_off_with_the_same_result(place, name, dtype, tmp_path):
    settings = {"stage": 2 if place == "stage 2" else 3, "offload_params": place in ("weights too", "disk")}
    settings |= {"offload_optimizer": True, "offload_path": tmp_path if place == "disk" else None, "bucket_mb": 0.01}

    def result(fraction):
        torch.manual_seed(0)
        run = Run(settings_for(**settings, offload_fraction=fraction, param_dtype=dtype))
        model, optimizer = run.start(Tower(8, 31), MAKERS[name])
        counts = []
        with gpu_with(150_000 // run.world * (1 + run.rank)) as errors:
            for step in range(5):
                for micro_step in range(2):
                    if (step, micro_step, run.rank) == (3, 1, run.world - 1):
                        errors.append("in the middle of a step, on one rank")
                    model(run.batch(5, 31)).float().square().mean().backward()
                clip_grad_norm_(model.parameters(), 0.1)
                run.step(optimizer, zero=step != 1)
                sides = on_device(run.engines[model])
                assert sides == sorted(sides, reverse=True) and not all(sides)
                counts.append(sum(sides))
        return run.records, counts

    with slow_link():
        records, counts = result("auto")
        assert counts[2] > 1 and counts == [0, 0, counts[2], counts[2] // 2, counts[2] // 2]
        assert_same(records, result(1)[0], 1e-6)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fails", [False, True])
def test_it_fills_the_room_that_the_next_step_shows_unless_that_ran_out_of_memory(fails):
    def program(run):
        model, optimizer = run.start(Tower(8))
        with gpu_with(24_000, 24_000, 24_000) as errors:
            for step in range(6):
                errors += ["in the step after the first fit"] if fails and step == 3 else []
                run.train(model, optimizer, 1)
                counts.extend(sum(on_device(engine)) for engine in run.engines.values())

    counts = []
    compare(program, 3, offload_optimizer=True, offload_fraction="auto")
    first, later = counts[2:4]
    assert counts == [0, 0, first, later, later, later] and first > 1
    assert later == first // 2 if fails else later > first


@pytest.mark.ranks(1)
def test_a_short_batch_after_the_first_fit_does_not_make_it_spend_the_room_again():
    """The peak is then still that of the long batch before, which had none of the state beside it."""
    run, room = Run(settings_for(3, offload_optimizer=True, offload_fraction="auto")), 40_000
    model, optimizer = run.start(Tower(16))
    with gpu_with(room, room):
        run.train(model, optimizer, 5)
    came = [zparam for zparam in run.engines[model]._params.zparams if not zparam.home.kind.offloaded]
    assert room / 2 < 12 * sum(zparam.layout.numel for zparam in came) <= room  # a master and two moments


@pytest.mark.ranks(2)
def test_it_stops_where_one_rank_runs_out_of_memory():
    run = Run(settings_for(3, offload_optimizer=True, offload_fraction="auto"))
    model, optimizer = run.start()
    copy, calls = auto_offload.AutoOffload._copy, []

    def failing(*args, **kwargs):
        calls.append(None)
        if len(calls) == 3 and run.rank == 1:
            raise torch.OutOfMemoryError
        return copy(*args, **kwargs)

    with gpu_with(2**40), mock.patch.object(auto_offload.AutoOffload, "_copy", failing):
        run.train(model, optimizer, 4)
    assert sum(on_device(run.engines[model])) == 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.sampled(slice(7, None, 56))
def test_loop(stage, name):
    with gpu_with(6000), mock.patch.object(auto_offload, "_MEASURED_STEPS", 1):
        offload = {"offload_optimizer": True, "offload_params": stage == 3, "offload_fraction": "auto"}
        compare(LOOPS[name], stage, **offload)
