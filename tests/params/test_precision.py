"""16-bit weights with fp32 masters, against a model that keeps its masters by hand."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zero_core
from tests.support.harness import WIDTH, Block, Run, Tower, adamw, assert_same, compare, settings_for
from tests.support.precision_cases import (
    check_casting_loses_nothing,
    check_fp32_adapters_on_a_narrow_base,
    check_masters_follow_an_fp32_optimizer,
    check_stock_scaler_with_fp16_weights,
    check_sums_are_fp32,
    four_bit_tower,
)
from tests.support.probes import warnings_of
from tests.support.ranks import DEVICE
from zero_core._base.errors import warn_once

STAGES = pytest.mark.parametrize("stage", [1, 2, 3])


@pytest.mark.ranks(1, 2, 3)
@STAGES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_masters_follow_an_fp32_optimizer(stage, dtype, kind):
    check_masters_follow_an_fp32_optimizer(stage, dtype, kind)


@pytest.mark.ranks(1, 2)
@STAGES
def test_sums_are_fp32(stage):
    check_sums_are_fp32(stage)


@pytest.mark.ranks(2)
@STAGES
def test_stock_scaler_with_fp16_weights(stage):
    check_stock_scaler_with_fp16_weights(stage)


@pytest.mark.ranks(3)
@STAGES
def test_casting_loses_nothing(stage):
    check_casting_loses_nothing(stage)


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
def test_an_inserted_layer_is_cast(stage):
    model = Tower().to(DEVICE)
    engine = zero_core.shard(model, **settings_for(stage, param_dtype=torch.bfloat16))
    model.blocks.insert(0, new := Block().to(DEVICE))
    expected = new.up.weight.detach().clone()
    Run().loss(model).backward()
    assert new.up.weight.dtype == torch.bfloat16
    assert_same(engine.full_state_dict()["blocks.0.up.weight"], expected, 0)


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("as_parameters", [False, True])
def test_functional_call_leaves_the_tensors_that_it_is_given_alone(stage, as_parameters):
    model, run = Tower().to(DEVICE), Run()
    average = copy.deepcopy(model)
    given, before = average.state_dict(keep_vars=as_parameters), copy.deepcopy(average.state_dict())
    zero_core.shard(model, **settings_for(stage, param_dtype=torch.bfloat16))
    model.blocks[0].dropout = nn.Dropout()  # So the next forward looks for new parameters.
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        torch.func.functional_call(model, given, run.batch())
    run.loss(model).backward()
    assert_same(given, before, 0)


@pytest.mark.ranks(2)
@STAGES
def test_sharding_again_forgets_what_was_trainable(stage):
    model = Tower().to(DEVICE).bfloat16()
    first = zero_core.shard(model, **settings_for(stage))
    assert first.memory()["masters"]
    second = zero_core.shard(model.requires_grad_(False), **settings_for(stage))
    assert not first.attached and not second.memory()["masters"]


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize("base", ["bf16", "4-bit"])
def test_fp32_adapters_on_a_narrow_base(stage, base):
    check_fp32_adapters_on_a_narrow_base(stage, base)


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


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("teacher_is", ["frozen", "left out of the optimizer", "a model of its own"])
@pytest.mark.sampled(slice(5, None))
def test_a_moving_average_in_16_bits_is_warned_of_and_float_cures_it(teacher_is, stage):
    def train(cure):
        torch.manual_seed(0)
        run = Run(settings_for(stage, param_dtype=torch.bfloat16))
        student, teacher, loaded_once = (nn.Linear(WIDTH, WIDTH).to(DEVICE) for _ in range(3))
        teacher.requires_grad_(teacher_is == "left out of the optimizer")
        loaded_once.requires_grad_(False)
        expected, optimizer = teacher.weight.detach().clone(), adamw(student.parameters())
        is_apart = teacher_is == "a model of its own"
        run.shard(nn.ModuleList([student, loaded_once, *[teacher] * (not is_apart)]), optimizer)
        if is_apart:
            run.shard(teacher)
        if cure:
            teacher.float()
        for step in range(64):
            student(run.batch().bfloat16()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 20:
                loaded_once.load_state_dict(student.state_dict())
            teacher.weight.data.mul_(0.999).add_(student.weight.data, alpha=0.001)
            expected.mul_(0.999).add_(student.weight.data, alpha=0.001)
        errors.append((teacher.weight.data - expected).abs().max().item())

    errors = []
    warn_once.cache_clear()
    assert not warnings_of(lambda: train(cure=True))
    (warning,) = warnings_of(lambda: train(cure=False))
    assert "keeps writing to " in warning and "1.weight" not in warning and "Call .float()" in warning
    assert errors[0] == 0 and errors[1] > 0.01
