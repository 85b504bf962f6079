"""Generated programs give the unsharded result. budget.py says how to run more of them."""

import contextlib
import dataclasses
import os
import tempfile
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given

from tests.support import budget, ranks
from tests.support.harness import Run, Tower, assert_same, compare, settings_for
from tests.support.program_models import Weight
from tests.support.programs import (
    EDITS,
    Backward,
    Clip,
    Edit,
    Evaluate,
    Pass,
    Program,
    Read,
    SaveAlone,
    ShardAgain,
    Step,
    Zero,
    check,
)
from tests.support.strategies import programs

WORLDS = (2, 3, 1, 4, 2) if ranks.DEVICE == "cpu" else (2, 1)


def run(program):
    with tempfile.TemporaryDirectory() as folder:
        ranks.run(program.world, check, program=program, folder=Path(folder, "checkpoint"))


@budget.timeout
def test_generated_programs(capsys):
    ran, start = [], time.monotonic()

    @budget.examples(budget.DEFAULT_PROGRAMS)
    @given(programs(WORLDS))
    def each(program):
        run(program)
        ran.append(hash(repr(program)))

    each()
    if "ZERO_TEST_PROGRAMS" in os.environ:
        with capsys.disabled():
            seconds = time.monotonic() - start
            print(f"\n{len(ran)} programs ran, {len(set(ran))} different, from seed {budget.SEED}, in {seconds:.0f} s")


ALL, ONLY_RANK_1 = Backward(((Pass((0, 1)),),)), Backward(((), (Pass((0, 1)),)))
CLIP = Clip("2", 0.05)


def small(stage, *actions, form="plain"):
    layers = ((Weight((7, 13)),), (Weight((7, 13), form),))
    return Program(2, {"stage": stage, "resident_fraction": 0, "timeout": 30}, layers, ("adamw",), (Step(actions),))


@pytest.mark.parametrize("form", ["plain", "double"])
def test_clip_after_another_ranks_extra_backward_reaches_more_parameters(form):
    run(small(2, Backward(((Pass((0,)),), (Pass((0,)), Pass((1,))))), CLIP, form=form))


def test_clip_of_an_fp64_parameter_after_a_skipped_backward():
    run(small(2, ONLY_RANK_1, CLIP, form="double"))


def test_clip_of_gradients_from_before_shard_after_a_skipped_backward():
    run(small(2, ALL, ShardAgain({"stage": 2, "timeout": 30}), ONLY_RANK_1, CLIP))


def test_clip_by_value_on_a_rank_that_skips_backward_step_after_step():
    program = small(2, ONLY_RANK_1, Clip("value", 0.02))
    run(dataclasses.replace(program, steps=program.steps * 3))


def test_a_clip_after_each_of_two_skipped_backwards():
    run(small(2, dataclasses.replace(ONLY_RANK_1, barrier=True), CLIP, ONLY_RANK_1, Clip("value", 0.02)))


@pytest.mark.parametrize(("stage", "world", "saver"), [(2, 2, 0), (3, 2, 1), (3, 3, 0)])
@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize("zeroing", [(), (Zero("model", to_none=False),), (Zero("hand"),)])
def test_a_clip_of_old_gradients_while_another_rank_saves_before_its_backward(stage, world, saver, foreach, zeroing):
    clip = Clip("2", 0.05, foreach)
    only_the_saver = Backward(tuple((Pass((0,)),) * (rank == saver) for rank in range(world)))
    usual, uneven = Step((ALL, clip), zeroing), Step((SaveAlone(saver), only_the_saver, clip), zeroing, times=3)
    run(dataclasses.replace(small(stage), world=world, steps=(usual, uneven, usual)))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("foreach", [True, False])
def test_a_skipped_backward_beside_old_gradients_that_were_clipped_and_are_not_reached_again(stage, foreach):
    clip, first_layer = Clip("2", 0.02, foreach), Backward(((Pass((0,)),), ()))
    program = small(stage)
    steps = (Step((ALL, clip), (Zero("hand"),)), Step((first_layer, clip), (Zero("hand"),), times=2))
    run(dataclasses.replace(program, settings=program.settings | {"bucket_mb": 1e-5}, steps=steps))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("alone", [Read("optimizer", 0), Evaluate((((0,),), ()))], ids=["read", "forward"])
def test_several_clips_between_which_one_rank_does_something_alone(stage, alone):
    program = small(stage, ALL, Clip("1", 100), alone, Clip("2", 0.02, False), Clip("1", 100, True))
    settings = program.settings | {"resident_fraction": 1}
    run(dataclasses.replace(program, settings=settings, steps=(Step((ALL,)), *program.steps)))


@pytest.mark.parametrize("stage", [2, 3])
def test_a_clip_while_another_rank_saves_before_its_extra_backward(stage):
    run(small(stage, ALL, SaveAlone(1), ONLY_RANK_1, CLIP))


@pytest.mark.parametrize("how", EDITS)
def test_a_stage_3_write_does_not_reach_a_rank_that_is_still_in_backward(how):
    run(small(3, ONLY_RANK_1, Edit(how, (0, 1))))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("held", [False, True])
def test_a_write_to_gathered_weights_does_not_reach_a_rank_that_is_still_evaluating(held):
    def program(run):
        model, optimizer = run.start()
        state = model.state_dict() if held else None
        for _ in range(2):
            run.train(model, optimizer, 1)
            with torch.no_grad():
                for _ in range(3 * (run.rank == 0)):
                    run.note(model(run.batch()))
                with run.engines[model].gathered() if run.engines and not held else contextlib.nullcontext():
                    for weight in state.values() if held else model.parameters():
                        weight.mul_(0.5)
                run.note(model(run.batch()))

    compare(program, 3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("how", EDITS)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_write_does_not_reach_a_rank_that_is_still_reading(stage, how, dtype):
    def program(run, waits):
        torch.manual_seed(0)
        model, _ = run.start(Tower(4))
        if run.rank == 0:
            run.note([param.detach().clone() for param in model.parameters()])
            run.note({name: value.to(dtype) for name, value in run.engines[model].full_state_dict().items()})
        if waits:
            run.barrier()
        for block in model.blocks[::3]:
            EDITS[how](model, block.up.weight)
        run.note(model(run.batch()))
        run.barrier()
        return run.records

    assert_same(*(program(Run(settings_for(stage, param_dtype=dtype)), waits) for waits in (False, True)), 0)
