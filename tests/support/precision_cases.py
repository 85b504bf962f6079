"""Checks of 16-bit training, which run plainly, with offloading and on a mesh."""

import copy

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.utils import clip_grad_norm_

import zero_core
from tests.support.harness import WIDTH, Run, Tower, adamw, assert_same, compare, settings_for
from tests.support.ranks import DEVICE


def mean_over_ranks(tensor):
    dist.all_reduce(total := tensor.float().clone())
    return total / dist.get_world_size()


def check_masters_follow_an_fp32_optimizer(stage, dtype, kind):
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


def check_sums_are_fp32(stage):
    model = nn.Linear(33, 1, bias=False).to(DEVICE)
    engine = zero_core.shard(model, **settings_for(stage, param_dtype=torch.bfloat16))
    with engine.no_sync():
        model(torch.full((33,), 1024.0, device=DEVICE)).backward()
        for _ in range(2):
            model(torch.ones(33, device=DEVICE)).backward()
    model(torch.ones(33, device=DEVICE)).backward()
    assert model.weight.grad.float().tolist() == [[1027.0] * 33]  # bfloat16 would stay at 1024


def check_stock_scaler_with_fp16_weights(stage):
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


def check_casting_loses_nothing(stage):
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


def check_fp32_adapters_on_a_narrow_base(stage, base):
    def program(run):
        net, dtype = (Tower(3, 64).bfloat16(), torch.bfloat16) if base == "bf16" else (four_bit_tower(), torch.float32)
        model = get_peft_model(net, LoraConfig(r=3, target_modules=["up", "down"], init_lora_weights=False))
        model, optimizer = run.start(model, lambda params: adamw([p for p in params if p.requires_grad]))
        assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
        run.train(model, optimizer, 2, lambda _: model(run.batch(5, 64).to(dtype)).float().square().mean())
        assert type(net.blocks[0].up.base_layer.weight).__name__ == ("Parameter" if base == "bf16" else "Params4bit")

    compare(program, stage, tolerance=1e-3 if base == "bf16" else 1e-5)
