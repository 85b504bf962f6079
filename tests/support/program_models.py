"""The models and optimizers of the generated programs in programs.py."""

from dataclasses import dataclass

import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from tests.support.harness import WIDTH, adamw
from tests.support.ranks import DEVICE


@dataclass(frozen=True)
class Weight:
    shape: tuple
    form: str = "plain"  # or "turned" (reversed strides), "double", "idle" (never used)
    frozen: bool = False
    tied_to: int | None = None  # an earlier weight, which then stands here too


class Layer(nn.Module):
    """Uses tensors of any shape. Each adds a bounded term, so no route makes values or gradients large."""

    def __init__(self, params, idle, mixer):
        super().__init__()
        self.names, self.mixer = [f"w{i}" for i in range(len(params)) if i not in idle], mixer
        for index, param in enumerate(params):
            self.register_parameter(f"w{index}", param)

    def forward(self, x):
        for name in self.names:
            weight = getattr(self, name)
            if weight.ndim == 2:
                hidden = nn.functional.linear((x @ self.mixer[: weight.shape[1]].T).to(weight.dtype), weight)
            else:
                hidden = (x @ self.mixer[: weight.numel()].T + 0.5) * weight.reshape(-1)
            x = x + 0.5 * hidden.tanh().float() @ self.mixer[: hidden.shape[1]]
        return x


class Net(nn.Module):
    def __init__(self, program):
        super().__init__()
        mixer, made, layers = torch.randn(64, WIDTH).to(DEVICE) / 5, [], []
        for weights in program.layers:
            for weight in weights:
                made.append(made[weight.tied_to % len(made)] if made and weight.tied_to is not None else _make(weight))
            idle = {index for index, weight in enumerate(weights) if weight.form == "idle"}
            layers.append(Layer(made[-len(weights) :], idle, mixer))
        self.order = layers
        if program.listed:
            self.layers = nn.ModuleList(layers)
        else:
            for index, layer in enumerate(layers):
                self.add_module(f"layer{index}", layer)

    def trains(self, route):
        layers = [self.order[index % len(self.order)] for index in route]
        return any(getattr(layer, name).requires_grad for layer in layers for name in layer.names)

    def forward(self, x, route, recompute=None):
        def through(x, route=route):
            for index in route:
                x = self.order[index % len(self.order)](x)
            return x

        if recompute is None:
            return through(x)
        span, reentrant = recompute
        for start in range(0, len(route), span):
            x = checkpoint(through, x, route[start : start + span], use_reentrant=reentrant)
        return x


def _make(weight):
    values = 0.3 * torch.randn(weight.shape[::-1] if weight.form == "turned" else weight.shape).to(DEVICE)
    if weight.form == "turned":
        values = values.permute(tuple(reversed(range(values.ndim))))
    return nn.Parameter(values.double() if weight.form == "double" else values, requires_grad=not weight.frozen)


class Layerwise(optim.Optimizer):
    """Gives another result if it sees less than a whole tensor."""

    zero_sharding = "tensorwise"

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        used = [(p, group["lr"]) for group in self.param_groups for p in group["params"] if p.grad is not None]
        for (param, lr), scale in zip(used, self.scales([param.grad.norm().item() for param, _ in used])):
            trace = self.state[param].setdefault("trace", torch.zeros_like(param))
            param.sub_(trace.mul_(0.5).add_(param.grad, alpha=scale), alpha=lr)

    def scales(self, norms):
        return [1 / (0.5 + norm) for norm in norms]


class Coupled(Layerwise):
    """Gives another result if it sees less than all tensors."""

    zero_sharding = "replicated"

    def scales(self, norms):
        return [1 / (0.5 + sum(norms))] * len(norms)


# A large eps keeps rounding in a gradient near zero from growing into a whole step.
OPTIMIZERS = {
    "adamw": adamw,
    "adam": lambda params: optim.Adam(params, 0.02, eps=0.02, weight_decay=0.05),
    "sgd": lambda params: optim.SGD(params, 0.05, momentum=0.8, dampening=0.1, weight_decay=0.05),
    "amsgrad": lambda params: adamw(params, amsgrad=True, foreach=True),
    "nadam": lambda params: optim.NAdam(params, 0.02, eps=0.02),
    "adagrad": lambda params: optim.Adagrad(params, 0.03, eps=0.05, initial_accumulator_value=0.01),
    "rmsprop": lambda params: optim.RMSprop(params, 0.01, eps=0.05, momentum=0.5),
    "tensorwise": Layerwise,
    "replicated": Coupled,
}
