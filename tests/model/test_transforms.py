"""torch.compile and torch.func around more than the model. Both would otherwise take in the engine's own code."""

import traceback
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import clip_grad_norm_

import zero_core
from tests.support.harness import WIDTH, Run, Tower, adamw, assert_same, compare, settings_for
from tests.support.ranks import DEVICE

STAGES = pytest.mark.parametrize("stage", [2, 3])


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


def files_that_were_compiled():
    codes = filter(None, (reference() for reference in torch._dynamo.convert_frame.input_codes.seen))
    return {Path(code.co_filename) for code in codes}


def the_step_alone(run):
    """As in torch's recipe, with a scheduler and the learning rate in a tensor."""
    model, optimizer = run.start(Tower(1), lambda params: adamw(params, lr=torch.tensor(0.02)))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = compiled(lambda: (optimizer.step(), schedule.step()))
    for _ in range(3):
        run.backward(run.loss(model))
        step()
        run.record()
        optimizer.zero_grad()


def everything(run):
    model, optimizer = run.start(Tower(1))
    average = torch.compiler.disable(run.average)

    @compiled
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        average()
        norm = clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return norm

    for _ in range(3):
        run.note(step(run.batch()))
        run.record()


def an_update_by_hand(run):
    model, _ = run.start(Tower(1), make=None)

    @compiled
    @torch.no_grad()
    def step():
        for param in model.parameters():
            param -= 0.1 * param.grad.clamp_(-0.05, 0.05)

    for _ in range(3):
        run.backward(run.loss(model))
        step()
        run.record()
        model.zero_grad()


def an_average_of_the_weights(run):
    model, optimizer = run.start(Tower(1))
    means = [param.detach().clone() for param in model.parameters()]
    update = compiled(torch.no_grad()(lambda: torch._foreach_lerp_(means, list(model.parameters()), 0.5)))
    for _ in range(3):
        run.train(model, optimizer, 1)
        update()
    run.note(means)


def an_average_in_a_second_model(run):
    """More units than stay gathered at once, in lists, where Dynamo does not look for `__torch_function__`."""
    (model, optimizer), (teacher, _) = run.start(), run.start(Tower().requires_grad_(False), make=None)

    @compiled
    @torch.no_grad()
    def update():
        torch._foreach_lerp_(list(teacher.parameters()), list(model.parameters()), 0.5)

    for step in range(3):
        run.train(model, optimizer, 1)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            update()
    run.record()


def a_write_through_views(run):
    model, optimizer = run.start(Tower(2))

    @compiled
    @torch.no_grad()
    def edit(source, target):
        target[1:].add_(source[1:] * 0.1)

    for _ in range(2):
        run.train(model, optimizer, 1)
        edit(*(block.up.weight for block in model.blocks))
    run.record()


def a_forward_that_slices_its_blocks(run):
    """As the models of transformers do. A slice is a new module, of which torch tells our global hook."""
    model, optimizer = run.start()
    model.forward = lambda x: model.head(nn.Sequential(*model.blocks[:2])(x))
    forward = compiled(model)
    run.train(model, optimizer, 2, lambda _: run.loss(forward))


def an_optimizer_that_was_not_added(run):
    model, _ = run.start(Tower(1), make=None)
    run.optimizers.append(optimizer := torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    step = compiled(optimizer.step)
    for _ in range(3):
        run.backward(run.loss(model))
        step()
        run.record()
        optimizer.zero_grad()


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize(
    "program",
    [
        the_step_alone,
        everything,
        an_update_by_hand,
        an_average_of_the_weights,
        an_average_in_a_second_model,
        a_write_through_views,
        a_forward_that_slices_its_blocks,
        an_optimizer_that_was_not_added,
    ],
)
def test_a_compiled_function_may_hold(program, stage):
    compare(program, stage)
    assert [path for path in files_that_were_compiled() if path.is_relative_to(Path(zero_core.__file__).parent)] == []


@pytest.mark.ranks(1, fresh=True)
def test_sharding_a_compiled_model_again_compiles_nothing_again():
    model, x = Tower().to(DEVICE), torch.ones(WIDTH, device=DEVICE)
    model.forward = lambda x: model.head(nn.Sequential(*model.blocks[:2])(x))
    forward = compiled(model)
    for stance in ("default", "fail_on_recompile"):
        engine = zero_core.shard(model, stage=2)
        with torch.compiler.set_stance(stance):
            assert forward(x).allclose(model(x))
        engine.detach()


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("how", ["replaced", "inserted"])
def test_a_new_layer_is_cast_although_the_forward_is_in_a_compiled_function(stage, how):
    def program(run, wrap):
        torch.manual_seed(0)
        model, optimizer = run.start(Tower(1))
        loss = wrap(lambda x: model(x).float().square().mean())
        run.train(model, optimizer, 1, lambda _: loss(run.batch()))
        layer = nn.Linear(WIDTH, WIDTH).to(DEVICE)
        model.add_module("head", layer) if how == "replaced" else model.blocks.insert(0, layer)
        run.backward(loss(run.batch()))
        optimizer.add_param_group({"params": layer.parameters()})
        run.step(optimizer)
        return run.records

    settings = settings_for(stage, param_dtype=torch.bfloat16)
    assert_same(program(Run(settings), compiled), program(Run(settings), lambda function: function))


@pytest.mark.ranks(2)
@STAGES
def test_compiled_autograd_is_refused_and_training_goes_on(stage):
    def program(run):
        model, optimizer = run.start(Tower(1))
        x = run.batch()
        if run.engines:
            with torch._dynamo.config.patch(compiled_autograd=True), pytest.raises(RuntimeError) as caught:
                compiled(lambda: model(x).sum().backward())()
            assert "Compiled autograd cannot" in "".join(traceback.format_exception(caught.value))  # Torch may wrap it.
            optimizer.zero_grad()
        run.train(model, optimizer, 2)

    compare(program, stage)


def tangent(model, x):
    return torch.func.jvp(model, (x,), (torch.ones_like(x),))[1]


def jacobian(model, x):
    return torch.func.jacrev(model)(x[0])


def input_gradient(model, x):
    return torch.func.grad(lambda x: model(x).square().sum())(x)


def per_sample_gradients(model, x):
    weights = {name: param.detach() for name, param in model.named_parameters()}
    gradient = torch.func.grad(lambda weights, row: functional_call(model, weights, row).square().sum())
    return torch.vmap(gradient, (None, 0))(weights, x)["blocks.0.up.weight"] * model(x)[:, None]


def gradient_of_the_parameters(model, x):
    gradient = torch.func.grad(lambda weights: functional_call(model, weights, x).square().mean())
    return gradient(dict(model.named_parameters()))["blocks.0.up.weight"]


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("term", [tangent, jacobian, input_gradient, per_sample_gradients, gradient_of_the_parameters])
def test_a_loss_may_come_from_torch_func(term, stage):
    def program(run):
        model, optimizer = run.start()
        run.train(model, optimizer, 3, lambda _: term(model, run.batch()).square().mean())

    compare(program, stage)
