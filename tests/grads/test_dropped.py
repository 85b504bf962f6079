"""A gradient that only some ranks have dropped cannot be made whole, and all ranks are told so."""

import pytest
import torch

from tests.support.harness import Run, adamw, assert_same, settings_for
from tests.support.ranks import DEVICE
from zero_core import ZeroError


def detach(run, model, optimizer):
    run.engines[model].detach()


def shard_again(run, model, optimizer):
    run.shard(model, optimizer)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("move", [detach, shard_again])
def test_it_is_refused_before_anything_moves(stage, move):
    results = []
    for run in (Run(), Run(settings_for(stage, timeout=15))):
        torch.manual_seed(0)
        model, optimizer = run.start()
        run.backward(run.loss(model))
        optimizer.step()
        if run.engines:
            if run.rank == 1:
                model.zero_grad()
            with pytest.raises(ZeroError, match="did not zero, clip or edit it alike"):
                move(run, model, optimizer)
        model.zero_grad()
        run.train(model, optimizer, 2)
        results.append(run.records)
    assert_same(results[1], results[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_it_is_refused_when_its_bucket_is_made_anew(stage):
    run = Run(settings_for(stage, timeout=15))
    model, _ = run.start(make=None)
    run.backward(run.loss(model))
    if run.rank == 1:
        model.zero_grad()
    model.head.bias = torch.nn.Parameter(torch.zeros(model.head.bias.shape, device=DEVICE))
    with pytest.raises(ZeroError, match="did not zero, clip or edit it alike"):
        run.engines[model].add_optimizer(adamw(model.parameters()))
