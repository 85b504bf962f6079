"""When the gradients of `mode="reduce-overhead"` are copied. These are stand-ins; test_cuda.py has real graphs."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.harness import WIDTH, compare
from tests.support.probes import watching_enqueued
from zero_core._base import torch_compile


@contextlib.contextmanager
def graph_outputs():
    """Yields a function whose backward gives tensors that torch knows as a CUDA graph's, and the list of those."""
    outputs = []

    class Replayed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, grad):
            memory = grad.clone(memory_format=torch.contiguous_format).untyped_storage()[:]  # not resizable
            outputs.append(grad.new_empty(0).set_(memory, 0, grad.shape))
            torch._C._add_cached_tensor(outputs[-1])
            return outputs[-1]

    torch._C._set_cached_tensors_enabled(True)
    try:
        with mock.patch.object(torch_compile, "compiles_to_cuda_graphs", return_value=True):
            yield Replayed.apply, outputs
    finally:
        for output in outputs:
            torch._C._remove_cached_tensor(output)
        torch._C._set_cached_tensors_enabled(False)


def vectors():
    return nn.ParameterList(torch.randn(WIDTH) for _ in range(3))


def also_flows_on(replayed, x, a, b, c):
    """Autograd adds the second gradient of `hidden` to the first, in place if it sees no other user."""
    hidden = x * c
    return (hidden.sin() * b + replayed(hidden + a)).square().sum()


def comes_twice(replayed, x, a, b, c):
    """`a` and `b` get the same tensor, and a reentrant segment then brings `a` another."""
    hidden = checkpoint(lambda y: y * a, x * c, use_reentrant=True)
    return checkpoint(lambda y: y * replayed(a + b), hidden, use_reentrant=True).square().sum()


def kept_by_a_hook(replayed, x, a, b, c):
    kept, hidden = [], x * b * c
    handle = a.register_hook(kept.append)

    def overwrite(_):
        handle.remove()
        kept.pop().zero_()

    hidden.register_hook(overwrite)
    return (hidden * replayed(a)).square().sum()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", ["also_flows_on", "comes_twice", "kept_by_a_hook"])
def test_others_may_use_the_same_tensor(name):
    def program(run):
        model, optimizer = run.start(vectors())
        replayed = as_graph if run.engines else torch.clone
        run.train(model, optimizer, loss=lambda _: globals()[name](replayed, run.batch(WIDTH), *model))

    with graph_outputs() as (as_graph, outputs):
        compare(program, 2)
    assert len(outputs) == 3


@pytest.mark.ranks(1)
def test_a_first_gradient_is_not_copied():
    def program(run):
        model, optimizer = run.start(vectors())
        replayed = as_graph if run.engines else torch.clone
        run.train(model, optimizer, 2, lambda _: sum(replayed(param).square().sum() for param in model))

    with graph_outputs() as (as_graph, outputs), watching_enqueued(torch.Tensor.data_ptr) as addresses:
        compare(program, 2)
    assert len(addresses) == 6 and addresses == [output.data_ptr() for output in outputs]


@pytest.mark.ranks(1, 3)
def test_one_that_torch_would_add_at_once_may_be_overwritten_in_the_same_backward():
    def overwrite(_):
        for output in outputs:
            output.fill_(torch.nan)

    def program(run):
        model, optimizer = run.start(vectors())
        run.backward(sum(model).sum())
        for _ in range(2):
            optimizer.zero_grad(set_to_none=False)
            hidden = run.batch(WIDTH).requires_grad_()
            for param in model:
                hidden.register_hook(overwrite)
                hidden = hidden * as_graph(param) + 0
            run.backward(hidden.square().sum())
            run.step(optimizer, zero=False)

    with graph_outputs() as (as_graph, outputs):
        compare(program, 2)
