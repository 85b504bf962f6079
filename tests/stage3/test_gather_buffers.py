"""Under CUDA graphs, weights are gathered into buffers that are kept. test_cuda.py has real graphs."""

from unittest import mock

import pytest

from tests.support.harness import Run, Tower, compare, settings_for
from tests.support.loops import LOOPS, NAMES
from zero_core._base import torch_compile
from zero_core._storage.gather_buffers import GatherBuffers


def under_graphs():
    return mock.patch.object(torch_compile, "compiles_to_cuda_graphs", return_value=True)


def kept(engine):
    return [buffer for each in (engine._services.unshard._buffers or {}).values() for buffer in each._buffers]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(slice(2, None, 12))
def test_loop(name):
    with under_graphs():
        compare(LOOPS[name], 3)


@pytest.mark.ranks(1)
def test_each_step_gathers_to_the_same_addresses_in_a_few_buffers():
    run, take, steps = Run(settings_for(3)), GatherBuffers.take, []
    model, optimizer = run.start(Tower(12))
    engine = run.engines[model]

    def noted_take(*args):
        flat = take(*args)
        steps[-1].append(flat.data_ptr())
        return flat

    with under_graphs(), mock.patch.object(GatherBuffers, "take", noted_take):
        for _ in range(5):
            steps.append([])
            run.train(model, optimizer, 1)
            with engine.gathered():
                held = model.state_dict()
            held = model.state_dict()
            del held
        assert len(steps[1]) == 2 * 13 and steps[1] == steps[2] == steps[3] == steps[4]
        assert len(kept(engine)) <= 4
        engine.sleep()
        assert not kept(engine)
        run.train(model, optimizer, 1)
    run.train(model, optimizer, 1)
    assert not kept(engine)


@pytest.mark.ranks(2)
def test_an_alias_that_a_forward_keeps_is_not_overwritten():
    def program(run):
        model, optimizer = run.start(Tower(6))
        aliases = []
        model.blocks[1].up.register_forward_hook(lambda module, *_: aliases.append(module.weight.detach()))
        for _ in range(3):
            run.backward(run.loss(model))
            run.note(aliases.pop())
            run.step(optimizer)

    with under_graphs():
        compare(program, 3)
