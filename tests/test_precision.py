"""16-bit weights with fp32 masters, against a model that keeps its masters by hand."""

import copy

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.utils import clip_grad_norm_

import zero_core
from harness import WIDTH, Run, Tower, adamw, assert_same, compare, settings_for
from ranks import DEVICE

STAGES = pytest.mark.parametrize("stage", [1, 2, 3])


def mean_over_ranks(tensor):
    dist.all_reduce(total := tensor.float().clone())
    return total / dist.get_world_size()


@pytest.mark.ranks(1, 2, 3)
@STAGES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_masters_follow_an_fp32_optimizer(stage, dtype, kind):
    """Both sides step on the sharded side's gradients, which are checked apart, so no rounding can pile up."""
    make = adamw if kind == "adamw" else lambda params: torch.optim.SGD(params, 1e-3, 0.9)
    masters, run = Tower().to(DEVICE), Run()
    model, narrow = copy.deepcopy(masters), copy.deepcopy(masters).to(dtype)
    optimizer, reference = make(model.parameters()), make(masters.parameters())
    engine = zero_core.shard(model, optimizer, **settings_for(stage, param_dtype=dtype))
    for step in range(3):
        if step == 2:
            model.head.weight.data[:2] = masters.head.weight.data[:2] = 2.0
        narrow.load_state_dict(masters.state_dict())
        narrow.zero_grad()
        x = run.batch()
        model(x).float().square().mean().backward()
        narrow(x.to(dtype)).float().square().mean().backward()
        for param, plain, master in zip(model.parameters(), narrow.parameters(), masters.parameters()):
            assert param.dtype == dtype
            master.grad = param.grad.float().clone()
            torch.testing.assert_close(master.grad, mean_over_ranks(plain.grad), rtol=torch.finfo(dtype).eps, atol=1e-7)
        assert_same(clip_grad_norm_(model.parameters(), 0.1), clip_grad_norm_(masters.parameters(), 0.1))
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
        assert_same(engine.full_state_dict(), masters.state_dict(), 1e-6)
        assert_same(optimizer.state_dict()["state"], reference.state_dict()["state"], 1e-6)
        masters.load_state_dict(engine.full_state_dict())
        assert_same(model.state_dict(), {k: v.to(dtype) for k, v in masters.state_dict().items()}, 0)


@pytest.mark.ranks(1, 2)
@STAGES
def test_sums_are_fp32(stage):
    model = nn.Linear(33, 1, bias=False).to(DEVICE)
    engine = zero_core.shard(model, **settings_for(stage, param_dtype=torch.bfloat16))
    with engine.no_sync():
        model(torch.full((33,), 1024.0, device=DEVICE)).backward()
        for _ in range(2):
            model(torch.ones(33, device=DEVICE)).backward()
    model(torch.ones(33, device=DEVICE)).backward()
    assert model.weight.grad.float().tolist() == [[1027.0] * 33]  # bfloat16 would stay at 1024


@pytest.mark.ranks(2)
@STAGES
def test_stock_scaler_with_fp16_weights(stage):
    model, run = Tower().to(DEVICE), Run()
    optimizer = adamw(model.parameters())
    engine = zero_core.shard(model, optimizer, **settings_for(stage, param_dtype=torch.float16))
    scaler, moved, losses = torch.amp.GradScaler(DEVICE, init_scale=2.0**20), [], []
    for _ in range(12):
        before = engine.full_state_dict()["head.weight"]
        with torch.autocast(DEVICE, torch.float16):
            losses.append(run.loss(model))
        scaler.scale(losses[-1]).backward()
        assert model.head.weight.grad.dtype == torch.float32
        scaler.unscale_(optimizer)
        norm = clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        moved.append(not engine.full_state_dict()["head.weight"].equal(before))
        assert moved[-1] == bool(norm.isfinite()) and (norm < 10 or not moved[-1])
    assert not moved[0] and moved[-1] and losses[-1] < losses[0]
    assert optimizer.state[model.head.weight]["step"] == sum(moved)
    del losses
    engine.detach()
    assert model.bfloat16().head.weight.grad_dtype == torch.bfloat16


@pytest.mark.ranks(3)
@STAGES
def test_casting_loses_nothing(stage):
    model = nn.Sequential(Tower(), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 3)).to(DEVICE)
    model[0].blocks.requires_grad_(False)
    original = copy.deepcopy(model.state_dict())
    engine = zero_core.shard(model, **settings_for(stage, param_dtype=torch.bfloat16))
    assert model[0].blocks[0].up.weight.dtype == model[2].weight.dtype == torch.bfloat16
    assert model[1].weight.dtype == model[1].running_mean.dtype == torch.float32
    assert_same(engine.full_state_dict(), original, 0)

    other = {k: v + 1e-4 if v.is_floating_point() else v for k, v in original.items()}
    model.load_state_dict(other)
    assert_same(engine.full_state_dict(), other, 0)
    model[0].blocks[1].requires_grad_(True)
    model.eval()(Run().batch()).sum().backward()
    assert model[0].blocks[1].up.weight.grad is not None and model[0].blocks[0].up.weight.grad is None
    engine.detach()
    assert_same(model.state_dict(), other, 0)


@pytest.mark.ranks(2)
@STAGES
def test_without_masters_it_is_plain_bf16(stage):
    def program(run):
        model, optimizer = run.start(Tower().bfloat16(), lambda params: torch.optim.SGD(params, 0.1, 0.9))
        run.train(model, optimizer, loss=lambda _: model(run.batch().bfloat16()).square().mean())

    compare(program, stage, tolerance=0, master_weights=False)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reduce_dtype(dtype):
    model = nn.Linear(40, 1, bias=False).to(DEVICE)
    zero_core.shard(model, param_dtype=torch.bfloat16, reduce_dtype=dtype)
    model(torch.full((40,), [1024.0, 1.0][dist.get_rank()], device=DEVICE)).backward()
    assert model.weight.grad.float()[0, 0] == (512.5 if dtype == torch.float32 else 512)


@pytest.mark.ranks(2)
@STAGES
def test_a_new_layer_and_a_cast_back_keep_full_precision(stage):
    model, run = Tower().to(DEVICE), Run()
    engine = zero_core.shard(model, **settings_for(stage, param_dtype=torch.bfloat16))
    expected = engine.full_state_dict()
    model.head = nn.Linear(WIDTH, 3).to(DEVICE)
    expected |= copy.deepcopy(model.head.state_dict(prefix="head."))
    for dtype in (torch.bfloat16, torch.float32):
        (out := model(run.batch())).sum().backward()
        assert out.dtype == model.head.weight.dtype == dtype
        assert_same(engine.full_state_dict(), expected, 0)
        model.float()


@pytest.mark.ranks(2)
@STAGES
def test_sharding_again_forgets_what_was_trainable(stage):
    model = Tower().to(DEVICE).bfloat16()
    first = zero_core.shard(model, **settings_for(stage))
    assert first.memory()["masters"]
    second = zero_core.shard(model.requires_grad_(False), **settings_for(stage))
    assert not first.attached and not second.memory()["masters"]


def four_bit_tower(depth=3, width=64, storage=torch.uint8):
    import bitsandbytes as bnb

    model = Tower(depth, width)
    for block in model.blocks:
        for name in ("up", "down"):
            old = getattr(block, name)
            new = bnb.nn.Linear4bit(old.in_features, old.out_features, False, torch.float32, quant_storage=storage)
            setattr(block, name, new)
    model.is_loaded_in_4bit = True
    return model.to(DEVICE)


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize("base", ["bf16", "4-bit"])
def test_fp32_adapters_on_a_narrow_base(stage, base):
    def program(run):
        net, dtype = (Tower(3, 64).bfloat16(), torch.bfloat16) if base == "bf16" else (four_bit_tower(), torch.float32)
        model = get_peft_model(net, LoraConfig(r=3, target_modules=["up", "down"], init_lora_weights=False))
        model, optimizer = run.start(model, lambda params: adamw([p for p in params if p.requires_grad]))
        assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
        run.train(model, optimizer, 2, lambda _: model(run.batch(5, 64).to(dtype)).float().square().mean())
        assert type(net.blocks[0].up.base_layer.weight).__name__ == ("Parameter" if base == "bf16" else "Params4bit")

    compare(program, stage, tolerance=1e-3 if base == "bf16" else 1e-5)


@pytest.mark.ranks(2)
@STAGES
def test_quantised_weights_are_rank_0s_and_never_cast(stage):
    first = four_bit_tower(storage=torch.bfloat16)
    torch.manual_seed(dist.get_rank())
    model = four_bit_tower(storage=torch.bfloat16)
    engine = zero_core.shard(model, **settings_for(stage, param_dtype=torch.float16))
    assert model.blocks[0].up.weight.dtype == torch.bfloat16
    engine.detach()
    x = torch.ones(2, 64, device=DEVICE)
    assert_same(model(x), first(x), 0)
