"""Loops that run backward in unusual ways."""

import time

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from tests.support.harness import WIDTH
from tests.support.ranks import DEVICE


def long_steady_run(run):
    """Long enough for the order of collectives to be replayed, then a departure from it."""
    model, optimizer = run.start()
    for step in range(12):
        route = {7: [2, 0], 9: [run.rank % 3]}.get(step)
        run.backward(run.loss(model, route=route))
        optimizer.step()
        optimizer.zero_grad()
    run.record()


def autograd_backward_of_two_losses(run):
    model, optimizer = run.start()
    for _ in range(2):
        torch.autograd.backward([run.loss(model), run.loss(model, route=[1])])
        run.average()
        run.step(optimizer)


def backward_into_some_inputs(run):
    model, optimizer = run.start()
    for _ in range(2):
        run.backward(run.loss(model), inputs=list(model.blocks[1].parameters()))
        run.step(optimizer)


def gradients_in_memory_that_is_used_again(run):
    """Each gradient is overwritten soon after its hook has seen it."""
    workspace = torch.empty(WIDTH, device=DEVICE)
    forms = [lambda: workspace, workspace.detach, lambda: workspace.view(WIDTH), lambda: workspace.data]
    if DEVICE == "cpu":  # each is a new tensor over a new storage
        forms += [lambda: torch.from_numpy(numpy.asarray(workspace))]
    forms += [lambda: torch.from_dlpack(workspace)]

    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, shift, form):
            ctx.form = form
            return x + shift

        @staticmethod
        def backward(ctx, grad):
            torch.sum(grad, 0, out=workspace)
            return 2 * grad, ctx.form(), None

    class DoubleInPlace(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: grad.mul_(2))

    model, optimizer = run.start(nn.ParameterList([*(torch.randn(WIDTH) for _ in range(5)), torch.randn(5, WIDTH)]))
    for step in range(1 + len(forms)):
        x = run.batch()
        for shift in model[:5]:
            x = Shift.apply(x, shift, forms[step - 1 if step else 0])
        run.backward((DoubleInPlace.apply(x) + model[5]).tanh().sum())
        optimizer.step()
        run.record()
        optimizer.zero_grad(set_to_none=False)  # or plain torch would keep the views themselves


def backward_in_inference_mode(run):
    model, optimizer = run.start(nn.Linear(WIDTH, 64, bias=False))  # a bucket without padding
    loss = run.loss(model)
    with torch.inference_mode():
        loss.backward(retain_graph=True)
        loss.backward()
    run.average()
    run.step(optimizer)


def retained_graph(run):
    model, optimizer = run.start()
    for _ in range(2):
        out = model(run.batch())
        run.backward(out.square().mean(), retain_graph=True)
        run.backward(out.sin().mean())
        run.step(optimizer)


def freed_graph_then_carry_on(run):
    model, optimizer = run.start()
    for zero in (True, False):
        old = run.loss(model, route=[0])
        run.backward(old)
        with pytest.raises(RuntimeError, match="second time"):
            (old + run.loss(model, route=[1, 2])).backward()  # the newer part runs before the error
        if zero:
            optimizer.zero_grad()
        run.train(model, optimizer, steps=1)


def step_between_forward_and_backward_is_an_error(run):
    model, optimizer = run.start()
    stale = run.loss(model)
    run.train(model, optimizer, steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    optimizer.zero_grad()
    run.train(model, optimizer, steps=1)


def closure_with_clipping(run):
    model, optimizer = run.start()

    def closure():
        optimizer.zero_grad()
        run.backward(loss := run.loss(model))
        clip_grad_norm_(model.parameters(), 0.2)
        return loss

    for _ in range(3):
        run.note(optimizer.step(closure=closure))
        run.record()


def accumulation_with_no_sync(run):
    model, optimizer = run.start()
    for micro_steps in (3, 1, 2):
        for index in range(micro_steps - 1):
            with run.no_sync(model):
                run.loss(model, route=[(index + run.rank) % 3]).backward()
        run.backward(run.loss(model, route=[0]))
        run.note(clip_grad_norm_(model.parameters(), 0.3))
        run.step(optimizer)


def no_sync_to_the_end_and_zeroed_midway(run):
    model, optimizer = run.start()
    for _ in range(2):
        with run.no_sync(model):
            run.loss(model).backward()
            model.zero_grad()
            run.loss(model, route=[run.rank % 3]).backward()
        run.average()
        run.note(clip_grad_norm_(model.parameters(), 0.3))
        run.step(optimizer)


def uneven_micro_batches_then_own_collective(run):
    model, optimizer = run.start()
    for _ in range(2):
        with run.no_sync(model):
            for _ in range(run.rank):
                run.loss(model).backward()
        run.backward(loss := run.loss(model))
        dist.all_reduce(total := loss.detach())
        run.note(total)
        run.step(optimizer)


def uneven_backwards(run):
    model, optimizer = run.start()
    for step in range(3):
        for _ in range(1 + (run.rank + step) % 3):
            run.loss(model).backward()
        run.average()
        clip_grad_norm_(model.parameters(), 0.3)
        run.step(optimizer)


def norms_before_and_after_an_extra_backward(run):
    model, optimizer = run.start()
    params = list(model.parameters())
    for edit in (lambda: None, lambda: params[-1].grad.mul_(2)):  # the norms known by then are all, or all but one
        run.backward(run.loss(model))
        run.note([param.grad.norm() for param in params])
        edit()
        if run.rank == 0:
            run.loss(model).backward()
        run.average()
        run.note(clip_grad_norm_(params, 0.3))
        run.step(optimizer)


def one_rank_skips_backward_and_the_rest_clip(run):
    model, optimizer = run.start()
    for step in range(3):
        if run.rank != step % 2 or run.world == 1:
            run.loss(model).backward()
        run.average()
        clip_grad_norm_(model.parameters(), 0.2)
        clip_grad_value_(model.parameters(), 0.01) if any(p.grad is not None for p in model.parameters()) else None
        run.step(optimizer)


def slow_ranks(run):
    model, optimizer = run.start()
    pause = lambda *_: time.sleep(0.003 * run.rank)  # noqa: E731
    model.blocks[1].register_full_backward_pre_hook(pause)
    run.train(model, optimizer, steps=5)
