"""Memory, counted from outside the engine."""

import gc
import sys
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint

import zero_core
from tests.support.harness import Tower, adamw, live_bytes
from tests.support.precision_cases import four_bit_tower
from tests.support.ranks import DEVICE

WIDTH = 256


def numel(model):
    return sum(param.numel() for param in model.parameters())


def loss(model, **options):
    return model(torch.ones(2, WIDTH, device=DEVICE, requires_grad=True), **options).float().square().mean()


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("stage", "expected"), [(1, 4 + 12 / 4), (2, 4 + 12 / 4), (3, 16 / 4)])
def test_bytes_a_parameter_after_backward(stage, expected):
    base, model = live_bytes(), Tower(8, WIDTH)
    optimizer = torch.optim.Adam(model.parameters())
    engine = zero_core.shard(model, optimizer, stage=stage)
    for _ in range(2):
        optimizer.zero_grad()
        with engine.no_sync():
            loss(model).backward()
            accumulating = (live_bytes() - base) / numel(model)
        loss(model).backward()
        settled = (live_bytes() - base) / numel(model)
        optimizer.step()
    print(f"stage {stage}: {settled:.3f} bytes a parameter, {accumulating:.3f} under no_sync")
    assert settled == pytest.approx(expected, rel=0.03)
    assert accumulating == pytest.approx(expected + (3 if stage == 1 else 0), rel=0.03)
    assert engine.memory().total / numel(model) == pytest.approx(settled, rel=0.01)
    optimizer.zero_grad()
    assert (live_bytes() - base) / numel(model) == pytest.approx(expected - 1, rel=0.03)


def peak_during(model, action):
    """Sampled as each block starts, in forward and in backward."""
    samples = []

    def sample(module, args):
        samples.append(live_bytes())
        if args[0].requires_grad:
            args[0].register_hook(lambda _: samples.append(live_bytes()))

    handles = [block.register_forward_pre_hook(sample) for block in model.blocks[::3]]
    action()
    for handle in handles:
        handle.remove()
    return max(samples)


@pytest.mark.ranks(2)
def test_idle_parameters_in_every_bucket_cost_no_memory():
    base, model = live_bytes(), Tower(24, WIDTH).to(DEVICE)
    for block in model.blocks:
        block.idle = nn.Parameter(torch.ones(3, device=DEVICE))
    zero_core.shard(model, stage=2, bucket_mb=0.6)
    peak = peak_during(model, lambda: loss(model).backward())
    assert (peak - base) / numel(model) < 4 + 4 / 2 + 1


def saved_for_backward(model, action):
    """The memory that autograd holds is out of Python's sight, so this asks the allocator."""
    if DEVICE == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        action()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(torch.tensor([e.nbytes() for e in events if e.name() == "[memory]"]).cumsum(0)).item()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("autocast", [False, True], ids=["", "autocast"])
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["", "checkpointed", "reentrant"])
@pytest.mark.parametrize("kind", ["full", "lora", "qlora"])
def test_gathered_weights_stay_at_a_few_units(kind, reentrant, autocast):
    net = four_bit_tower(24, WIDTH) if kind == "qlora" else Tower(24, WIDTH).to(DEVICE)
    model = net if kind == "full" else get_peft_model(net, LoraConfig(r=1, target_modules=["up", "down"]))
    unit = sum(param.nbytes for param in net.blocks[0].parameters())
    zero_core.shard(model, stage=3)
    through = None if reentrant is None else lambda block, x: checkpoint(block, x, use_reentrant=reentrant)
    buffers, counts = [], []

    def count(module, args):  # a gathered buffer lives as long as any tensor on it, whoever holds that
        buffers.append(torch.multiprocessing.reductions.StorageWeakRef(module.weight.untyped_storage()))
        counts.append(sum(not buffer.expired() for buffer in {b.cdata: b for b in buffers}.values()))

    for block in net.blocks:
        getattr(block.up, "base_layer", block.up).register_forward_pre_hook(count)

    def forward():
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            return loss(model, through=through)

    forward().backward()
    outputs = []
    growth = saved_for_backward(model, lambda: outputs.append(forward()))
    outputs[0].backward()
    assert max(counts) <= 3
    activations, workspace = 24 * 2 * WIDTH * 4 * 12, 3 * WIDTH * WIDTH * 4  # the latter for dequantised or cast copies
    assert growth < 3 * unit + activations + workspace


@pytest.mark.ranks(2)
def test_gathered_weights_stay_at_a_few_units_in_backward():
    model = Tower(24, WIDTH).to(DEVICE).requires_grad_(False)
    unit = sum(param.nbytes for param in model.blocks[0].parameters())
    zero_core.shard(model, stage=3)
    loss(model).backward()
    base = live_bytes()
    assert peak_during(model, lambda: loss(model).backward()) - base < 3.2 * unit


def hooks_of(model, optimizer):
    holders = [*model.modules(), optimizer, nn.modules.module, sys.modules["torch.optim.optimizer"]]
    return [
        len(v) for holder in holders for k, v in vars(holder).items() if k.endswith("hooks") and isinstance(v, dict)
    ]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.sampled(slice(-1, None))
def test_rounds_of_shard_train_detach_leave_nothing(stage):
    model, sizes = Tower(2, WIDTH).to(DEVICE), []
    attributes = [set(vars(thing)) for thing in (*model.modules(), *model.parameters())]
    zero_core.shard(model).detach()  # takes down the process-wide hooks of engines that earlier tests dropped
    for _ in range(10):
        optimizer = adamw(model.parameters())
        hooks = hooks_of(model, optimizer)
        engine = zero_core.shard(model, optimizer, stage=stage, param_dtype=torch.bfloat16)
        loss(model).backward()
        optimizer.step()
        engine.detach()
        assert hooks_of(model, optimizer) == hooks
        sizes.append(live_bytes())
    assert len(set(sizes)) == 1
    assert attributes == [set(vars(thing)) for thing in (*model.modules(), *model.parameters())]
    assert all(type(p) is nn.Parameter and type(p.grad) is torch.Tensor for p in model.parameters())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_dropped_model_or_optimizer_is_freed(stage):
    base, model = live_bytes(), Tower(2, WIDTH).to(DEVICE)
    optimizer = adamw(model.parameters())
    zero_core.shard(model, optimizer, stage=stage)
    for _ in range(5):
        loss(model).backward()
        optimizer.step()
    references = [weakref.ref(optimizer), weakref.ref(model.head.weight)]
    del optimizer
    gc.collect()
    assert references[0]() is None
    del model
    gc.collect()
    assert live_bytes() == base and references[1]() is None


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_replaced_layer_is_freed(stage):
    model, sizes = Tower(1, WIDTH).to(DEVICE), []
    engine = zero_core.shard(model, stage=stage)
    for _ in range(3):
        model.head = nn.Linear(WIDTH, WIDTH).to(DEVICE)
        engine.add_optimizer(optimizer := adamw(model.parameters()))
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        sizes.append(live_bytes())
    assert sizes[1] == sizes[2]
