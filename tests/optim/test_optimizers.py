"""Optimizers of each kind give their unsharded result, and hold only their share."""

import logging

import pytest
import torch
from torch import nn, optim

import zero_core
from tests.support.harness import Tower, adamw, compare
from tests.support.optimizer_cases import (
    MAKERS,
    Normalised,
    check_result_reload_and_detach,
)
from tests.support.ranks import DEVICE


class Sharpness(optim.SGD):
    """Calls its closure at weights of its own choice."""

    def step(self, closure):
        closure()
        params = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        with torch.no_grad():
            nudges = [p.add_(nudge := 0.05 * p.grad.sign()) is None or nudge for p in params]
        closure()
        with torch.no_grad():
            torch._foreach_sub_(params, nudges)
        super().step()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", MAKERS)
def test_result_reload_and_detach(name, stage):
    check_result_reload_and_detach(name, stage)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_closure_called_twice_at_other_weights(stage):
    def program(run):
        model, optimizer = run.start(make=lambda params: Sharpness(params, 0.1))
        for _ in range(2):
            optimizer.step(lambda: (optimizer.zero_grad(), run.backward(run.loss(model))))
            run.record()

    compare(program, stage)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("stage", [2, 3])
def test_lbfgs_on_one_rank(stage):
    def program(run):
        model, optimizer = run.start(make=lambda params: optim.LBFGS(params, max_iter=3))
        x = run.batch()

        def closure():
            optimizer.zero_grad()
            run.backward(loss := model(x).square().mean())
            return loss

        run.note([optimizer.step(closure) for _ in range(2)])
        run.note(list(model.parameters()))

    compare(program, stage)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("name", "share"), [("sgd", 1 / 3), ("muon", 1 / 3), ("unknown", 1)])
def test_share_of_the_state(name, share):
    model = nn.Sequential(*(nn.Linear(96, 96, bias=False) for _ in range(6))).to(DEVICE)
    optimizer = MAKERS[name](model.parameters())
    engine = zero_core.shard(model, optimizer)
    model(torch.ones(96, device=DEVICE)).sum().backward()
    optimizer.step()
    assert sum(engine.memory()["optimizer"].values()) == pytest.approx(share * 6 * 96 * 96 * 4, rel=0.01)


@pytest.mark.ranks(2)
def test_log_names_the_path_and_the_cost_of_an_unknown_optimizer():
    lines, log = [], logging.getLogger("plain_zero")
    handler = type("Collect", (logging.Handler,), {"emit": lambda self, record: lines.append(record.getMessage())})()
    log.addHandler(handler)
    log.setLevel("INFO")
    model = Tower().to(DEVICE)
    zero_core.shard(model, adamw(model.head.parameters()), Normalised(model.blocks.parameters()))
    log.removeHandler(handler)
    log.setLevel("WARNING")
    if torch.distributed.get_rank() == 0:
        assert "Normalised is not a known optimizer" in lines[0] and "zero_sharding" in lines[0]
        assert f"AdamW by {'the Triton' if DEVICE == 'cuda' else 'the CPU'}" in lines[1]
    else:
        assert not lines
