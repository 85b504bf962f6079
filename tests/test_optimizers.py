"""Optimizers of each kind give their unsharded result, and hold only their share."""

import copy
import logging

import pytest
import torch
from torch import nn, optim

import zero_core
from harness import Tower, adamw, compare
from ranks import DEVICE


class Normalised(optim.Optimizer):
    """Couples all parameters through one norm, and keeps its own list of them, as Prodigy and LBFGS do."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})
        self.params = self.param_groups[0]["params"]

    @torch.no_grad()
    def step(self, closure=None):
        used = [p for p in self.params if p.grad is not None]
        norm = torch.stack([p.grad.norm() for p in used]).norm()
        for p in used:
            trace = self.state[p].setdefault("trace", torch.zeros(p.numel(), device=p.device))
            p.data = p.data - 0.05 * trace.mul_(0.5).add_(p.grad.flatten() / norm).view_as(p)


class TrustRatio(optim.Optimizer):
    zero_sharding = "tensorwise"

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            self.state[p]["count"] = self.state[p].get("count", 0) + 1
            p -= 0.05 * (p.norm() + 1) / self.state[p]["count"] * p.grad / (p.grad.norm() + 0.1)


class DeclaredAdam(optim.Adam):
    zero_sharding = "elementwise"

    def step(self, closure=None):
        return super().step(closure)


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


def matrices(params):
    return [p for p in params if p.ndim == 2]


def eight_bit(params):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(params, 0.01, eps=0.01, min_8bit_size=100)


MAKERS = {
    "sgd": lambda params: optim.SGD(params, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": lambda params: optim.Adam(params, 0.02, eps=0.01, weight_decay=0.1, maximize=True),
    "amsgrad": lambda params: adamw(params, amsgrad=True, foreach=True),
    "fused amsgrad": lambda params: adamw(params, amsgrad=True, fused=True),
    "tensor lr": lambda params: adamw(params, lr=torch.tensor(0.02)),
    "adagrad": lambda params: optim.Adagrad(params, 0.05, initial_accumulator_value=0.1),
    "rmsprop": lambda params: optim.RMSprop(params, eps=0.01, momentum=0.5, centered=True),
    "nadam": lambda params: optim.NAdam(params, eps=0.01),
    "asgd": optim.ASGD,
    "adadelta": optim.Adadelta,
    "adafactor": lambda params: optim.Adafactor(params, eps=(1e-3, 1e-3)),
    "muon": lambda params: optim.Muon(matrices(params), 1e-4, ns_steps=1),
    "8-bit": eight_bit,
    "declared elementwise": lambda params: DeclaredAdam(params, 0.02, eps=0.01),
    "declared tensorwise": TrustRatio,
    "unknown": Normalised,
}


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", MAKERS)
def test_result_reload_and_detach(name, stage):
    if name == "8-bit" and torch.distributed.get_world_size() > 2:
        return  # a last bit in the mean of three gradients can flip a quantised value

    def program(run):
        net = Tower(2)
        model, optimizer = run.start(net, MAKERS[name])
        run.train(model, optimizer, 2, lambda step: run.loss(model, route=[0, step]))
        saved = copy.deepcopy(optimizer.state_dict())
        run.train(model, optimizer, 1)
        optimizer.load_state_dict(saved)
        run.train(model, optimizer, 1)
        run.backward(run.loss(model))
        for engine in run.engines.values():
            engine.detach()
        assert "step" not in vars(optimizer)
        run.step(optimizer)

    compare(program, stage)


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
