"""Writes to weights between steps."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from schedulefree import AdamWScheduleFree
from torch import nn

import zero_core
from tests.support.harness import WIDTH, Run, Tower, assert_same, compare, live_bytes, settings_for
from tests.support.probes import buckets_of, warnings_of
from tests.support.programs import EDITS
from tests.support.ranks import DEVICE

STAGES = pytest.mark.parametrize("stage", [2, 3])
BF16 = {"param_dtype": torch.bfloat16}
OFFLOAD = {"offload_optimizer": True}


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize("how", EDITS)
def test_a_rank_reads_back_its_own_write_and_the_others_do_not(stage, how):
    def program(run):
        model = Tower()
        model.blocks[1].requires_grad_(False)
        model, optimizer = run.start(model)
        run.train(model, optimizer, 1)
        old = copy.deepcopy(model.state_dict())
        for param in model.parameters() if run.rank == 1 else ():
            EDITS[how](model, param)
        for _ in range(2):
            run.barrier()
            run.record()
            run.note(model(run.batch()))
        if run.rank == 1:
            model.load_state_dict({name: old[name] for name in old if "blocks.1" not in name}, strict=False)
        run.train(model, optimizer, 2)  # with frozen weights that differ between the ranks

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "plain-zero")
        compare(program, stage)


def swap_by_copy(model, values):
    for param, value in zip(model.parameters(), values):
        param.data.copy_(value)


def swap_by_assignment(model, values):
    for param, value in zip(model.parameters(), values):
        param.data = value.to(param.dtype, copy=True)


def swap_by_loading(model, values):
    model.load_state_dict(dict(zip(model.state_dict(), values)))


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(
    "settings", [{"stage": 2}, {"stage": 3}, {"stage": 3, **OFFLOAD}, {"stage": 3, **OFFLOAD, "offload_params": True}]
)
@pytest.mark.parametrize("swap", [swap_by_copy, swap_by_assignment, swap_by_loading])
def test_a_swap_and_its_undoing_leave_the_masters_as_they_were(settings, swap, tmp_path):
    results = []
    for swappers in ((), (0,), (0, 1, 2)):
        torch.manual_seed(0)
        run = Run(settings_for(**settings, **BF16))
        model, optimizer = run.start()
        for _ in range(2):
            run.train(model, optimizer, 1)
            if run.rank in swappers:
                kept = [param.detach().clone() for param in model.parameters()]
                averaged = [value.float() * 0.9 + 0.01 for value in kept]
                swap(model, averaged)
                model(torch.ones(WIDTH, device=DEVICE))
                assert_same(list(model.parameters()), [value.bfloat16() for value in averaged], 0)
            if run.rank in swappers and run.world > 1:
                run.engines[model].save(tmp_path / "averaged")
            if run.rank in swappers:
                swap(model, kept)
        run.record()
        results.append(run.records)
    assert_same(results[1:], results[:1] * 2, 0)


@pytest.mark.ranks(2)
def test_writes_made_alike_on_all_ranks_keep_no_whole_copy():
    run = Run(settings_for(3))
    model, _ = run.start(Tower(6, 128).requires_grad_(False), make=None)
    x, before = torch.ones(128, device=DEVICE), live_bytes()
    for param in model.parameters():
        param.mul_(0.5)
    model(x)
    writes = [bucket.writes for bucket in buckets_of(run.engines[model])]
    assert not any(tracker.diverged for tracker in writes) and live_bytes() <= before + 2048


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize("settings", [{}, BF16])
def test_where_ranks_still_differ_at_the_step_each_owner_wins_with_one_warning(stage, settings):
    run = Run(settings_for(stage, **settings))
    model, optimizer = run.start(make=lambda params: torch.optim.SGD(params, 0.0))

    def write_and_step():
        for _ in range(3):
            model.blocks[1].up.weight.data.fill_(run.rank)
            run.train(model, optimizer, 1)

    (message,) = warnings_of(write_and_step)
    assert "different values to blocks.1.up.weight. " in message
    layout = next(each.layout for each in run.engines[model]._params.zparams if each.name == "blocks.1.up.weight")
    owners = torch.cat([torch.full((layout.numel,), float(rank))[layout.owned_by(rank)] for rank in range(run.world)])
    assert_same(model.blocks[1].up.weight.detach().float().flatten(), owners, 0)


@pytest.mark.ranks(4)
@STAGES
def test_replicas_stay_alike_after_one_ranks_write(stage):
    run = Run(settings_for(stage, device_mesh=(2, 2)))
    model, optimizer = run.start()
    if run.rank < 2:
        model.head.weight.data.fill_(0.25)
    warnings_of(lambda: run.train(model, optimizer, 2))
    dist.all_gather_object(by_rank := [None] * 4, run.engines[model].full_state_dict())
    run.engines[model].detach()
    assert_same(by_rank[1:], by_rank[:1] * 3, 0)


@pytest.mark.ranks(2)
@STAGES
def test_an_embedding_that_renormalises_other_rows_on_each_rank(stage):
    run = Run(settings_for(stage))
    model, optimizer = run.start(nn.Sequential(nn.Embedding(40, WIDTH, max_norm=1.0), Tower(1)))
    rows = torch.tensor([3, 30] if run.rank else [5, 35], device=DEVICE)

    def train():
        for _ in range(3):
            model(rows).square().mean().backward()
            assert model[0].weight[rows].norm(dim=1).max() <= 1.0001
            optimizer.step()
            optimizer.zero_grad()

    (message,) = warnings_of(train)
    assert "0.weight" in message


@pytest.mark.ranks(1, 2)
@STAGES
@pytest.mark.parametrize("kind", [None, "elementwise"])
def test_a_schedule_free_optimizer_switches_masters(stage, kind):
    """The reference steps on the sharded side's gradients."""
    masters, run = Tower().to(DEVICE), Run()
    model = copy.deepcopy(masters)
    optimizer, reference = (AdamWScheduleFree(each.parameters(), 0.01, eps=0.01) for each in (model, masters))
    optimizer.zero_sharding = kind
    engine = zero_core.shard(model, optimizer, **settings_for(stage, **BF16))
    for _ in range(3):
        optimizer.train(), reference.train()
        for _ in range(2):
            run.loss(model).backward()
            for param, master in zip(model.parameters(), masters.parameters()):
                master.grad = param.grad.float().clone()
            for each in (optimizer, reference):
                each.step()
                each.zero_grad()
        optimizer.eval(), reference.eval()
        assert_same(engine.full_state_dict(), masters.state_dict(), 1e-6)
        assert_same(model.state_dict(), {k: v.bfloat16() for k, v in engine.full_state_dict().items()}, 0)


class TwoSteps(torch.optim.Optimizer):
    """Sharpness-aware minimisation as it is usually written: a method undoes the nudge, and steps another optimizer."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.inner = torch.optim.SGD(self.param_groups)

    @torch.no_grad()
    def first_step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param]["before"] = param.data.clone()
            param.add_(0.05 * param.grad.sign())

    @torch.no_grad()
    def second_step(self):
        for param in self.param_groups[0]["params"]:
            param.data = self.state[param]["before"]
        self.inner.step()


@pytest.mark.ranks(1, 2)
@STAGES
def test_an_optimizers_method_writes_to_masters_and_then_steps(stage):
    masters, run = Tower().to(DEVICE), Run()
    model = copy.deepcopy(masters)
    optimizer, reference = TwoSteps(model.parameters()), TwoSteps(masters.parameters())
    engine = zero_core.shard(model, optimizer, **settings_for(stage, **BF16))
    for method in ("first_step", "second_step") * 2:
        run.loss(model).backward()
        for param, master in zip(model.parameters(), masters.parameters()):
            master.grad = param.grad.float().clone()
        for each in (optimizer, reference):
            getattr(each, method)()
            each.zero_grad()
        assert_same(engine.full_state_dict(), masters.state_dict(), 2e-4)  # A nudge is rounded to bf16.


@pytest.mark.ranks(2)
@STAGES
def test_rank_0_alone_casts_to_fp32_and_all_train_on(stage):
    results = []
    for casts in (False, True):
        torch.manual_seed(0)
        run = Run(settings_for(stage, **BF16))
        model, optimizer = run.start()
        run.train(model, optimizer, 1)
        masters = run.engines[model].full_state_dict()
        if casts and run.rank == 0:
            assert_same(model.to(torch.float32).state_dict(), masters, 0)
        run.train(model, optimizer, 3)
        assert model.head.weight.dtype == torch.bfloat16
        results.append(run.engines[model].full_state_dict())
    assert_same(*results, 5e-3)  # one forward of one rank was in fp32


def aliased(param):
    other = torch.zeros(param.shape, device=DEVICE)
    other.data = param
    return other + 0


def squares(x: torch.Tensor):
    return (x * x).sum()


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore")
def test_no_read_of_a_released_weight_finds_its_stand_in():
    reads = [
        torch.tensor,
        lambda p: torch.as_tensor(p, dtype=torch.float64),
        lambda p: torch.asarray(p, copy=True, requires_grad=False),
        lambda p: p.new_tensor(p),
        lambda p: torch.ones(1, device=DEVICE).new_tensor(p),
        lambda p: torch.autograd.Variable(p),
        lambda p: p.as_subclass(torch.Tensor),
        lambda p: torch.from_dlpack(p.detach()),
        lambda p: torch.tensor([value for value in p.flatten()[:3]]),
        torch.jit.script(squares),
        aliased,
    ]

    def program(run):
        model, optimizer = run.start()
        for read in reads:
            run.train(model, optimizer, 1)
            run.note([read(param) for param in model.parameters()])
        penalty = torch.jit.script(squares)
        run.train(model, optimizer, 3, loss=lambda _: run.loss(model) + penalty(model.head.weight))

    compare(program, 3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_load_that_swaps_the_tensors_leaves_them_hooked(stage):
    def program(run):
        model, optimizer = run.start()
        for _ in range(2):
            with mock.patch.object(torch.__future__, "_swap_module_params_on_conversion", True):
                model.load_state_dict({name: value * 0.9 for name, value in model.state_dict().items()})
            run.backward(run.loss(model))
            run.note(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            run.step(optimizer)

    compare(program, stage)
