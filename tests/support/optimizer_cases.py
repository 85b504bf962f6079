"""An optimizer of each kind, and the check that it gives its unsharded result."""

import copy

import torch
from torch import optim

from tests.support.harness import Tower, adamw, compare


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


class MuMomentum(optim.Optimizer):
    """Names its moment as optax does. In torch's ASGD the same name is a scalar."""

    zero_sharding = "elementwise"

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            p -= 0.05 * self.state[p].setdefault("mu", torch.zeros_like(p)).mul_(0.5).add_(p.grad)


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
    "a moment named mu": lambda params: MuMomentum(matrices(params)),
    "declared tensorwise": TrustRatio,
    "unknown": Normalised,
}


def check_result_reload_and_detach(name, stage):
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
