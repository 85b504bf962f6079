"""A forward whose last hooks never run must not leave weights gathered, or the model locked, for good."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.harness import compare
from tests.support.ranks import DEVICE
from zero_core._base import torch_autograd


def interrupted_forward(run, model):
    with mock.patch.object(model.blocks[1].down, "forward", side_effect=KeyboardInterrupt):
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                run.loss(model)


def interrupted_recomputation(run, model):
    if DEVICE != "cpu":  # A GPU's backward runs on a thread of its own, which gets no signals.
        return
    loss = run.loss(model, through=lambda block, x: checkpoint(block, x, use_reentrant=False))
    interrupting = mock.patch.object(model.blocks[2].up, "forward", side_effect=KeyboardInterrupt)
    with interrupting, pytest.raises(KeyboardInterrupt):
        loss.backward()
    model.zero_grad()


def forward_hooks_cleared(run, model):
    for module in model.modules():
        module._forward_hooks.clear()


def a_model_that_calls_itself(run, model):
    def once_more(block, args, output):
        handle.remove()
        return model(output)

    handle = model.blocks[1].register_forward_hook(once_more)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "mishap", [interrupted_forward, interrupted_recomputation, forward_hooks_cleared, a_model_that_calls_itself]
)
def test_training_goes_on_with_nothing_left_open(mishap):
    def program(run):
        model, optimizer = run.start()
        run.train(model, optimizer, 3)
        mishap(run, model)
        gc.collect()  # A traceback holds what was saved for backward.
        run.train(model, optimizer, 2)
        assert torch_autograd.active_saved_hooks() is None
        assert not any(engine._services.unshard.holds_weights for engine in run.engines.values())
        with ThreadPoolExecutor(1) as thread:
            run.note(thread.submit(torch.no_grad()(model), run.batch()).result())

    compare(program, 3)
