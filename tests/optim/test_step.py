"""What goes on in and around `optimizer.step()` is right, or refused on every rank by name."""

import contextlib
import functools
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import zero_core
import zero_kernels
from tests.support.harness import WIDTH, Run, Tower, adamw, assert_same, compare, settings_for, started
from tests.support.probes import warnings_of
from tests.support.ranks import DEVICE
from zero_core import ZeroConfig, ZeroError
from zero_core._params.bucket import Bucket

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
            target = {"state": (Bucket, "zeros_like_master")}.get(where)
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


@pytest.mark.ranks(1, 2)
@STAGES
def test_a_capture_by_a_cuda_graph_is_refused_by_name_and_training_goes_on(stage):
    @contextlib.contextmanager
    def refused(what):
        capturing = mock.patch.multiple(
            torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
        )
        with capturing, pytest.raises(ZeroError, match=f"torch.cuda.graph cannot capture the {what}.*reduce-overhead"):
            yield

    def program(run):
        model, optimizer = run.start()
        loss = run.loss(model)
        if run.engines:
            with refused("backward"):
                loss.backward()
        run.backward(run.loss(model))
        if run.engines:
            with refused("step"):
                optimizer.step()
        run.step(optimizer)

    compare(program, stage)


@pytest.mark.ranks(2)
def test_a_caught_step_survives_a_forward_that_its_closure_runs_on_another_thread():
    """On a GPU, that is where autograd recomputes a checkpointed model."""

    def program(run):
        model, _ = run.start(make=None)
        run.optimizers.append(optimizer := adamw(model.parameters()))

        def closure():
            optimizer.zero_grad()
            with ThreadPoolExecutor(1) as thread:
                run.backward(thread.submit(run.loss, model).result())

        for _ in range(2):
            optimizer.step(closure)
            run.record()

    compare(program, 2)
