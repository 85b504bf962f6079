"""Runs one program twice, unsharded and sharded, and compares weights, gradients and optimizer state at every step."""

import contextlib
import gc
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import zero_core
from tests.support.ranks import DEVICE

WIDTH = 13
SETTINGS = {"bucket_mb": 0.002, "resident_fraction": 0, "timeout": 60}


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, width + 4), nn.Linear(width + 4, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Tower(nn.Module):
    """Odd sizes, so that tensors straddle the ranks' shards."""

    def __init__(self, depth=3, width=WIDTH):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, width)

    def forward(self, x, route=None, through=None):
        for index in range(len(self.blocks)) if route is None else route:
            x = through(self.blocks[index], x) if through else self.blocks[index](x)
        return self.head(x)


def adamw(params, **options):
    """With this eps an update depends on the gradient's scale, so a wrong scale shows in the weights."""
    return torch.optim.AdamW(params, **{"lr": 0.02, "eps": 0.01, "weight_decay": 0.1} | options)


class Run:
    """Without settings this is the reference: plain PyTorch, with gradients averaged by `average()`."""

    def __init__(self, settings=None):
        self.settings, self.rank, self.world = settings, dist.get_rank(), dist.get_world_size()
        self.random = torch.Generator().manual_seed(7 + self.rank)
        self.engines, self.models, self.optimizers, self.records = {}, [], [], []

    def batch(self, *shape):
        return torch.randn(*shape or (5, WIDTH), generator=self.random).to(DEVICE)

    def loss(self, model, **options):
        return (model(self.batch().requires_grad_(), **options).float() - 0.5).square().mean()

    def start(self, model=None, make=adamw):
        model = (Tower() if model is None else model).to(DEVICE)
        optimizer = make(model.parameters()) if make else None
        self.shard(model, *[optimizer] if make else [])
        return model, optimizer

    def shard(self, model, *optimizers):
        self.models += [] if model in self.models else [model]
        self.optimizers += [o for o in optimizers if o not in self.optimizers]
        if self.settings is not None:
            self.engines[model] = zero_core.shard(model, *optimizers, **self.settings)

    def add_optimizer(self, model, optimizer):
        self.optimizers.append(optimizer)
        if self.settings is not None:
            self.engines[model].add_optimizer(optimizer)
        return optimizer

    def no_sync(self, model):
        return self.engines[model].no_sync() if self.engines else contextlib.nullcontext()

    def barrier(self):
        for engine in self.engines.values():
            engine.barrier()

    def params(self):
        in_groups = [p for o in self.optimizers for group in o.param_groups for p in group["params"]]
        return list(dict.fromkeys([p for model in self.models for p in model.parameters()] + in_groups))

    def average(self, force=False):
        if self.settings is not None and not force:
            return
        grads = [None] * self.world
        dist.all_gather_object(grads, [None if p.grad is None else p.grad.cpu() for p in self.params()])
        for param, by_rank in zip(self.params(), zip(*grads)):
            if found := [grad for grad in by_rank if grad is not None]:
                param.grad = torch.empty_like(param).copy_(sum(found) / self.world)

    def backward(self, loss, **options):
        loss.backward(**options)
        self.average()

    def step(self, optimizer, zero=True):
        optimizer.step()
        self.record()
        if zero:
            optimizer.zero_grad()

    def train(self, model, optimizer, steps=3, loss=None):
        for step in range(steps):
            self.backward(loss(step) if loss else self.loss(model))
            self.step(optimizer)

    def note(self, value):
        self.records.append(_copied(value))

    def record(self):
        for model in self.models:
            engine = self.engines.get(model)
            self.note({"weights": engine.full_state_dict() if engine and engine.attached else model.state_dict()})
        self.note({"gradients": _read_together([param.grad for param in self.params()])})
        self.note({"state": [optimizer.state_dict()["state"] for optimizer in self.optimizers]})


def _read_together(grads):
    """In one operation, which takes one round where reading them one by one takes many."""
    present = [grad for grad in grads if grad is not None]
    copies = iter(torch._foreach_mul(present, 1) if present else ())
    return [None if grad is None else next(copies) for grad in grads]


def _copied(value):
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().clone()
    return "None" if value is None else value


def assert_same(actual, expected, tolerance=1e-5, path="records"):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{path}: {actual.keys()} != {expected.keys()}"
        for key in expected:
            assert_same(actual[key], expected[key], tolerance, f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected)):
            assert_same(*pair, tolerance, f"{path}[{index}]")
    elif isinstance(expected, torch.Tensor | float):
        alike = isinstance(expected, torch.Tensor) and getattr(actual, "dtype", None) == expected.dtype
        if alike and actual.shape == expected.shape and torch.allclose(actual.cpu(), expected.cpu(), *[tolerance] * 2):
            return  # several times faster than the call that explains a difference
        options = {"atol": tolerance, "rtol": tolerance, "equal_nan": True, "check_device": False}
        torch.testing.assert_close(actual, expected, **options, msg=lambda message: f"{path}: {message}")
    else:
        assert type(actual) is type(expected) and actual == expected, f"{path}: {actual!r} != {expected!r}"


def offloading(path="1"):
    """In here `settings_for` offloads all that it can. ZERO_TEST_OFFLOAD=1, or =PATH, does so for the whole suite."""
    return mock.patch.dict(os.environ, ZERO_TEST_OFFLOAD=str(path))


def settings_for(stage, **settings):
    """Buckets of a few tensors, and at stage 3 nothing resident."""
    if path := os.environ.get("ZERO_TEST_OFFLOAD"):
        offload = {
            "offload_optimizer": True,
            "offload_params": stage == 3,
            "offload_path": None if path == "1" else path,
        }
        settings = offload | settings
    return {"stage": stage} | SETTINGS | settings


def compare(program, stage, tolerance=1e-5, **settings):
    runs = Run(), Run(settings_for(stage, **settings))
    for run in runs:
        torch.manual_seed(0)
        program(run)
        run.barrier()
    assert runs[0].records
    assert_same(runs[1].records, runs[0].records, tolerance)
    return runs[1]


def live_bytes(garbage_too=False):
    """The storages of all tensors that Python can reach, added up without asking the engine."""
    if not garbage_too:
        gc.collect()
    sizes = {}
    with torch._C.DisableTorchFunction():
        tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
        for tensor in tensors + [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]:
            has_memory = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            if has_memory and tensor.device.type == DEVICE and not torch._is_functional_tensor(tensor):
                storage = tensor.untyped_storage()
                sizes[storage.data_ptr()] = max(storage.nbytes(), sizes.get(storage.data_ptr(), 0))
    return sum(sizes.values())


def started(stage=2, **settings):
    run = Run(settings_for(stage, **settings))
    model, optimizer = run.start()
    return run, model, optimizer
