"""Some ranks save while the others go on."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_

from tests.support.harness import Run, Tower, adamw, assert_same, settings_for
from tests.support.program_models import Layerwise
from zero_core import ZeroError

STAGES = pytest.mark.parametrize("stage", [2, 3])


def step(run, model, optimizer):
    run.backward(run.loss(model))
    clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()


def everything(run, model, optimizer):
    state = run.engines[model].full_state_dict() if run.engines else model.state_dict()
    return [{name: value.clone() for name, value in state.items()}, optimizer.state_dict()["state"]]


def loaded(folder, stage, make=adamw, **settings):
    run = Run(settings_for(stage, **settings))
    model, optimizer = run.start(make=make)
    extra = run.engines[model].load(folder)
    return everything(run, model, optimizer), extra


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize(("callers", "make"), [((0,), adamw), ((1,), Layerwise), ((0, 2), adamw)])
def test_the_others_train_on(stage, callers, make, tmp_path):
    results = []
    for run in (Run(), Run(settings_for(stage))):
        torch.manual_seed(0)
        model, optimizer = run.start(make=make)
        for index in range(5):
            step(run, model, optimizer)
            if index == 3 and not run.engines:
                run.note(everything(run, model, optimizer))
                (at_the_save,) = run.records
            elif index == 3 and run.rank in callers:
                run.engines[model].save(tmp_path / "last", extra=run.rank, asynchronous=callers == (1,))
        results.append(everything(run, model, optimizer))
    assert_same(results[1], results[0])
    assert_same(loaded(tmp_path / "last", 5 - stage, make), [at_the_save, callers[0]])


@pytest.mark.ranks(3)
@STAGES
def test_a_save_of_its_own_and_then_one_with_the_others(stage, tmp_path):
    run = Run(settings_for(stage))
    model, optimizer = run.start()
    run.backward(run.loss(model))
    optimizer.step()
    if run.rank == 0:
        run.engines[model].save(tmp_path / "z", extra="alone")
        model.head.bias.grad.norm()  # the others are not to take this for training on
    run.engines[model].save(tmp_path / "a", extra=f"rank {run.rank}")
    assert (tmp_path / "a").is_dir()
    expected = everything(run, model, optimizer)
    assert_same([loaded(tmp_path / name, stage) for name in "za"], [[expected, "alone"], [expected, "rank 0"]], 0)


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("change", ["write", "float32", "float16"])
def test_the_checkpoint_has_the_callers_weights(stage, change, tmp_path):
    run, model = Run(settings_for(stage, param_dtype=torch.bfloat16)), Tower()
    model.blocks[0].requires_grad_(False)
    model, optimizer = run.start(model)
    run.train(model, optimizer, 2)
    masters = expected = run.engines[model].full_state_dict()
    if change == "write":
        expected = {name: torch.full_like(value, 7) for name, value in masters.items()}
    elif change == "float16":
        expected = {name: value.half().float() for name, value in masters.items()}
    if run.rank == 0:
        for param in model.parameters() if change == "write" else ():
            param.data.fill_(7)
        if change != "write":
            model.to(getattr(torch, change))
        run.engines[model].save(tmp_path / "last")
    run.engines[model].detach()
    if run.rank == 1:
        assert_same(model.state_dict(), masters, 0)
    assert_same(loaded(tmp_path / "last", stage)[0][0], expected, 0)


@pytest.mark.ranks(2)
def test_a_failed_save_raises_only_where_it_was_asked_for(tmp_path):
    run = Run(settings_for(3))
    model, optimizer = run.start()
    if run.rank == 0:
        with pytest.raises(ZeroError, match="Nothing was saved"):
            run.engines[model].save(tmp_path / "last", extra=lambda: "cannot be pickled")
    run.train(model, optimizer, 2)
    dist.barrier()
    assert not list(tmp_path.iterdir())


@pytest.mark.ranks(4)
def test_a_caller_outside_the_first_replica(tmp_path):
    run = Run(settings_for(3, device_mesh=(2, 2)))
    model, optimizer = run.start()
    run.train(model, optimizer, 1)
    expected = everything(run, model, optimizer)
    expected[0]["head.bias"].fill_(3)
    if run.rank == 3:
        model.head.bias.data.fill_(3)
        run.engines[model].save(tmp_path / "last")
    run.engines[model].detach()
    assert_same(loaded(tmp_path / "last", 2)[0], expected, 0)
