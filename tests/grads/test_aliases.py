"""Writes through an alias of `.grad` reach the gradient, or raise on every rank."""

import pytest
import torch

from tests.support.harness import compare, started
from tests.support.ranks import DEVICE
from zero_core import ZeroError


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
