"""Memory that is given up comes back without help from Python's garbage collector, which may not run for hours."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import nn

import zero_core
from tests.support.harness import Tower, adamw, live_bytes
from tests.support.ranks import DEVICE

WIDTH = 64
SETTINGS = {
    "stage 2": {"stage": 2},
    "stage 3": {"stage": 3},
    "offloaded": {"stage": 3, "offload_optimizer": True, "offload_params": True},
}


@contextlib.contextmanager
def no_automatic_collection():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def train(model, optimizer, width=WIDTH):
    for _ in range(2):
        model(torch.ones(2, width, device=DEVICE, dtype=next(model.parameters()).dtype)).float().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def from_the_meta_device(settings):
    with torch.device("meta"):
        model = Tower(2, WIDTH)
    return zero_core.shard(model, **settings)


def trained(settings):
    model = Tower(2, WIDTH).to(DEVICE)
    model.blocks[0].up.requires_grad_(False)
    optimizer = adamw(model.parameters())
    engine = zero_core.shard(model, optimizer, **settings)
    train(model, optimizer)
    return model, optimizer, engine


def sharded_again(settings):
    model, optimizer, _ = trained(settings)
    return optimizer, zero_core.shard(model, optimizer, **settings)


def unfrozen(settings):
    model, optimizer, _ = trained(settings)
    train(model.requires_grad_(True), optimizer)
    return model, optimizer


def cast(settings):
    model, optimizer, _ = trained(settings)
    train(model.double(), optimizer)
    return model, optimizer


def detached(settings):
    model, optimizer, engine = trained(settings)
    engine.detach()
    return model, optimizer, engine


CHANGES = {change.__name__: change for change in (from_the_meta_device, sharded_again, unfrozen, cast, detached)}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("change", CHANGES)
def test_buckets_are_freed_as_their_parameters_leave(change, settings):
    """In one process, since a collective's own thread lets go of its tensors at a time of its choice."""
    with no_automatic_collection():
        kept = CHANGES[change](SETTINGS[settings] | {"param_dtype": torch.bfloat16, "device": DEVICE})
        assert live_bytes(garbage_too=True) == live_bytes()
    assert kept


LARGE = 2048  # as a layer's width, enough to be worth a collection


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_dropped_model_is_freed_before_the_next_is_sharded(stage):
    weights = []
    with no_automatic_collection():
        for _ in range(3):
            model = nn.Linear(LARGE, LARGE).to(DEVICE)
            optimizer = adamw(model.parameters())
            zero_core.shard(model, optimizer, stage=stage)
            assert [weight() for weight in weights] == [None] * len(weights)
            weights.append(weakref.ref(model.weight))
            train(model, optimizer, LARGE)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_added", [False, True], ids=["caught", "added"])
def test_a_dropped_optimizer_is_freed_before_the_next_makes_its_state(is_added):
    model, optimizers = nn.Linear(LARGE, LARGE).to(DEVICE), []
    engine = zero_core.shard(model, stage=2)
    with no_automatic_collection():
        for _ in range(3):
            optimizer = adamw(model.parameters())
            if is_added:
                engine.add_optimizer(optimizer)
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)  # Until here, the last one holds its optimizer.
            train(model, optimizer, LARGE)
            scheduler.step()
            assert [earlier() for earlier in optimizers] == [None] * len(optimizers)
            optimizers.append(weakref.ref(optimizer))


def test_a_small_optimizer_for_each_sample_sets_off_no_collection():
    model = nn.Sequential(nn.Linear(LARGE, LARGE).requires_grad_(False), nn.Linear(LARGE, 1)).to(DEVICE)
    zero_core.shard(model, stage=3)
    with no_automatic_collection():
        before = gc.get_stats()[-1]["collections"]
        for _ in range(3):
            train(model, adamw(model[1].parameters()), LARGE)
        assert gc.get_stats()[-1]["collections"] == before
