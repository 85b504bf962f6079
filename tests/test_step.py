"""What goes on in and around `optimizer.step()` is right, or refused on every rank by name."""

import contextlib
import copy
import functools
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.data import DataLoader

import zero_core
import zero_kernels
from harness import WIDTH, Run, Tower, adamw, assert_same, compare, settings_for
from ranks import DEVICE
from test_errors import started
from test_writes import warnings_of
from zero_core import ZeroConfig, ZeroError

STAGES = pytest.mark.parametrize("stage", [2, 3])


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize("added", [True, False])
@pytest.mark.parametrize("patch", [None, "before a scheduler", "after a scheduler", "after shard"])
def test_hooks_and_patches_see_the_whole_model(stage, added, patch):
    def program(run):
        def look(*_):
            run.note([[param.shape, param.detach(), param.grad] for param in model.head.parameters()])

        def patched(stock):
            @functools.wraps(stock)
            def step(self):
                look(), clip_grad_norm_(model.parameters(), 0.05)
                stock()
                look()

            return types.MethodType(step, optimizer)

        model = Tower().to(DEVICE)
        optimizer = adamw(model.parameters())
        optimizer.register_step_pre_hook(lambda *_: (look(), clip_grad_value_(model.parameters(), 0.004))[0])
        optimizer.register_step_post_hook(look)
        if patch == "before a scheduler":
            optimizer.step = patched(optimizer.step)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        if patch == "after a scheduler":
            optimizer.step = patched(optimizer.step)
        run.shard(model, *[optimizer] * added)
        run.optimizers = [optimizer]
        if patch == "after shard":
            optimizer.step = patched(optimizer.step)
        for _ in range(3):
            run.train(model, optimizer, 1)
            schedule.step()

    compare(program, stage)


def train_with(run, before_step):
    model, optimizer = run.start()
    for _ in range(3):
        run.backward(run.loss(model))
        for param in model.head.parameters():
            before_step(param)
        run.step(optimizer)


def blend(param):
    old, row = param.grad.data, param.grad[:1]
    param.grad.data = old.sign()
    param.grad.data = 0.9 * old + 0.1 * param.grad.data
    old.zero_(), row.zero_()


def put_back(param):
    old = param.grad.data
    param.grad.data = torch.ones_like(param)
    param.grad.data = old
    old.mul_(3)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("edit", [blend, put_back])
def test_rebinding_a_gradients_data(edit):
    compare(lambda run: train_with(run, edit), 2)


def write_after_assigning(grad):
    grad.data = values = torch.ones(grad.shape, device=DEVICE)
    values.zero_()
    return values


LOST_WRITES = {
    "numpy": lambda grad: grad.numpy().fill(0),
    "cpu": lambda grad: grad.cpu().zero_(),
    "dlpack": lambda grad: torch.from_dlpack(grad).zero_(),
    "bits": lambda grad: grad.view(torch.int32).zero_(),
    "assigned": write_after_assigning,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", [name for name in LOST_WRITES if DEVICE == "cpu" or name not in ("numpy", "cpu")])
def test_a_write_to_a_gradient_that_would_be_lost_raises_on_all_ranks(name):
    run, model, optimizer = started()
    run.backward(run.loss(model))
    model.head.bias.grad.cpu().numpy().sum()  # only reads
    held = LOST_WRITES[name](model.head.weight.grad) if run.rank or name == "assigned" else None
    with pytest.raises(ZeroError, match=r"head.weight.grad has been written to since.*Write to param.grad itself"):
        optimizer.step()
    del held
    optimizer.zero_grad()
    run.train(model, optimizer, 1)


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("when", ["before", "after"])
def test_optimizers_in_backward_are_refused_with_masters_and_the_named_way_works(stage, when):
    run, model = Run(settings_for(stage, param_dtype=torch.bfloat16)), Tower(1).to(DEVICE)
    apply = functools.partial(_apply_optimizer_in_backward, torch.optim.SGD, model.parameters(), {"lr": 0.1})
    with pytest.raises(ZeroError, match=r"_apply_optimizer_in_backward.*register_post_accumulate_grad_hook"):
        apply() if when == "before" else None
        run.shard(model)
        apply()
        run.loss(model).backward()

    results = []
    for in_backward in (False, True):
        torch.manual_seed(0)
        run = Run(settings_for(stage, param_dtype=torch.bfloat16))
        model, _ = run.start(nn.Linear(WIDTH, WIDTH), make=None)
        optimizers = {param: torch.optim.SGD([param], 0.1) for param in model.parameters()}

        def step(param, optimizers=optimizers):
            optimizers[param].step()
            param.grad = None

        for param in optimizers if in_backward else ():
            param.register_post_accumulate_grad_hook(step)
        for _ in range(3):
            run.loss(model).backward()
            for param in () if in_backward else optimizers:
                step(param)
        results.append(run.engines[model].full_state_dict())
    assert_same(*results, 0)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("name", "value"), [("weight_decay", 0.3), ("betas", (0.8, 0.9)), ("maximize", True), ("lr", torch.tensor(0.5))]
)
def test_any_hyperparameter_that_differs_is_named(name, value):
    run, model, optimizer = started()
    run.backward(run.loss(model))
    if run.rank == 2:
        optimizer.param_groups[0][name] = value
    with pytest.raises(ZeroError, match=rf"optimizers differ \(ranks 0, 1: {name} .*; rank 2: {name} "):
        optimizer.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("act", ["norm", "norm one by one", "value", "div_", "mul_", "_foreach_div_"])
def test_bounds_and_factors_that_differ_raise(act):
    run, model, optimizer = started()
    bound = 0.001 * (1 + run.rank)
    factor = torch.tensor(bound, device=DEVICE)
    with pytest.raises(ZeroError, match=r"did not (zero, )?clip or (edit it|scale their gradients) alike"):
        for _ in range(1 if DEVICE == "cpu" else 2):  # on a GPU, a factor is compared one step later
            run.backward(run.loss(model))
            if act == "value":
                clip_grad_value_(model.parameters(), bound)
            elif act.startswith("norm"):
                clip_grad_norm_(model.parameters(), bound, foreach=act == "norm")
            elif act == "_foreach_div_":
                torch._foreach_div_([param.grad for param in model.parameters()], factor)
            else:
                getattr(model.head.bias.grad, act)(factor)
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.ranks(2)
@STAGES
def test_weights_tied_through_data(stage):
    def to_a_frozen_weight(run):
        model = Tower()
        model.blocks[0].requires_grad_(False)
        model, optimizer = run.start(model)
        model.blocks[1].up.weight.data = model.blocks[0].up.weight.data
        run.train(model, optimizer)

    compare(to_a_frozen_weight, stage)
    run, model, optimizer = started(stage)
    model.blocks[1].up.weight.data = model.blocks[0].up.weight.data
    with pytest.raises(ZeroError, match=r"blocks.0.up.weight and blocks.1.up.weight share memory.*one Parameter"):
        run.train(model, optimizer)


@pytest.mark.ranks(2)
def test_threads_run_a_stage_3_model_at_once_inside_gathered_and_during_training():
    def program(run):
        model, optimizer = run.start()
        teacher, _ = run.start(Tower().requires_grad_(False), make=None)
        evaluate = torch.no_grad()(model)
        with ThreadPoolExecutor(3) as pool:
            run.note(list(pool.map(evaluate, [run.batch() for _ in range(20 + 10 * run.rank)])))
            with run.engines[model].gathered() if run.engines else contextlib.nullcontext():
                run.note(pool.submit(evaluate, run.batch()).result())
            targets = pool.map(teacher, [run.batch() for _ in range(30)])
            run.train(model, optimizer, 4)
            run.note(list(targets))

    compare(program, 3)


@pytest.mark.ranks(1)
def test_a_forward_that_waits_for_a_thread_inside_it_is_refused():
    _, model, _ = started(3)
    impatient = mock.patch("zero_core._threads._PATIENCE", 0.2)
    with ThreadPoolExecutor(1) as pool, impatient, pytest.raises(ZeroError, match="one thread at a time"):
        model(torch.ones(WIDTH, device=DEVICE), through=lambda block, x: pool.submit(block, x).result())
    assert model(torch.ones(WIDTH, device=DEVICE)).isfinite().all()


@pytest.mark.skipif(DEVICE != "cpu", reason="CUDA cannot be used after a fork")
@pytest.mark.ranks(2)
def test_a_dataloader_worker_that_runs_a_stage_3_model_is_refused():
    run, model, optimizer = started(3)
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    with pytest.raises(ZeroError, match=r"DataLoader's worker.*copy.deepcopy\(model\)"):
        list(DataLoader([run.batch()], collate_fn=lambda rows: model(rows[0]).detach(), **options))
    plain, x = copy.deepcopy(model), run.batch()
    assert_same(list(DataLoader([x], collate_fn=lambda rows: plain(rows[0]).detach(), **options)), [model(x)])
    run.train(model, optimizer, 1)


def runs_out(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory.")


class Greedy(torch.optim.SGD):
    fails = False

    def step(self, closure=None):
        runs_out() if self.fails else super().step()


@pytest.mark.ranks(3 if DEVICE == "cpu" else 2)
@STAGES
@pytest.mark.parametrize("where", ["state", "kernel", "offloaded", "elementwise", "replicated", "patched"])
def test_all_ranks_raise_if_one_runs_out_of_memory_in_the_step(stage, where, tmp_path):
    def make(params):
        if where in ("state", "kernel", "offloaded"):
            return adamw(params)
        optimizer = Greedy(params, 0.1, 0.9)
        optimizer.zero_sharding = "replicated" if where == "replicated" else "elementwise"
        if where == "patched":
            optimizer.step = lambda stock=optimizer.step: stock()
        return optimizer

    def program(run):
        model, optimizer = run.start(make=make)
        if run.engines:
            run.engines[model].save(tmp_path / "before")
            model(torch.ones(WIDTH, device=DEVICE)).sum().backward()
            target = {"state": (type(next(iter(run.engines[model]._owner.slots)).bucket), "new_state")}.get(where)
            with contextlib.ExitStack() as failing:
                if run.rank == 1:
                    failing.enter_context(mock.patch.object(*target or (zero_kernels, "adam_"), runs_out))
                    failing.enter_context(mock.patch.object(Greedy, "fails", True))
                expected = torch.OutOfMemoryError if run.rank == 1 else ZeroError
                with pytest.raises(expected, match="CUDA out of memory" if run.rank == 1 else "on rank 1.*CUDA out of"):
                    optimizer.step()
            optimizer.zero_grad()
            if where != "state":  # which changes nothing
                run.engines[model].load(tmp_path / "before")
        run.train(model, optimizer, 2)

    compare(program, stage, offload_optimizer=where == "offloaded")


@pytest.mark.ranks(2)
@STAGES
def test_a_deepspeed_file_has_an_overflow_skipped(stage):
    config = {"zero_optimization": {"stage": stage}, "bf16": {"enabled": True, "check_grad_overflow": True}}
    run, model = Run(), Tower().to(DEVICE)
    optimizer = adamw(model.parameters())
    engine = zero_core.shard(model, optimizer, config=ZeroConfig.from_deepspeed(config))
    before = engine.full_state_dict()
    for factor in (torch.inf if run.rank else 1.0, 1.0):
        assert_same(engine.full_state_dict(), before, 0)
        (run.loss(model) * factor).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.state_dict()["state"][0]["step"] == 1


@pytest.mark.ranks(1, fresh=True)
def test_a_deepspeed_file_that_enables_fp16_wants_a_scaler():
    def train(scaler):
        run, model = Run(), Tower().to(DEVICE)
        optimizer = adamw(model.parameters())
        zero_core.shard(model, optimizer, config=ZeroConfig.from_deepspeed({"fp16": {"enabled": True}}))
        scaler.scale(run.loss(model)).backward()
        scaler.step(optimizer)

    assert not warnings_of(lambda: train(torch.amp.GradScaler(DEVICE, 128.0)))
    (message,) = warnings_of(lambda: train(torch.amp.GradScaler(DEVICE, enabled=False)))
    assert "enables fp16, but no GradScaler" in message
