"""Gradients from `mode="reduce-overhead"` wait for their bucket without a copy. Here are stand-ins for them."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.harness import WIDTH, compare
from zero_core._grads.reducer import GradReducer


@contextlib.contextmanager
def graph_outputs():
    """Yields a function whose backward gives tensors that torch knows as a CUDA graph's, and the list of those."""
    outputs = []

    class Replayed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, grad):
            outputs.append(grad.clone(memory_format=torch.contiguous_format))
            torch._C._add_cached_tensor(outputs[-1])
            return outputs[-1]

    torch._C._set_cached_tensors_enabled(True)
    try:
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
def test_it_is_not_copied():
    def program(run):
        model, optimizer = run.start(vectors())
        replayed = as_graph if run.engines else torch.clone
        run.train(model, optimizer, 1, lambda _: sum(replayed(param).square().sum() for param in model))

    spy = mock.patch.object(GradReducer, "enqueue", autospec=True, side_effect=GradReducer.enqueue)
    with graph_outputs() as (as_graph, outputs), spy as enqueue:
        compare(program, 2)
    assert [call.args[-1].data_ptr() for call in enqueue.call_args_list] == [each.data_ptr() for each in outputs]
