"""A steady step takes few rounds, and a rank may still do anything at any point of it."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm

import zero_core
import zero_kernels
from tests.support.harness import Run, Tower, assert_same, compare, settings_for, started
from tests.support.probes import exchanges
from tests.support.ranks import DEVICE
from zero_core import ZeroError

STAGES = pytest.mark.parametrize("stage", [2, 3])
PLACES = [
    "before zeroing",
    "before forward",
    "before backward",
    "before the norm",
    "before the clip",
    "before the step",
]


def plain_step(run, model, optimizer):
    run.loss(model).backward()
    clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_steady_step_blocks_in_three_rounds(stage, dtype):
    run, model, optimizer = started(stage, param_dtype=dtype, offload_optimizer=False, offload_params=False)
    for _ in range(6):
        with exchanges() as made:
            plain_step(run, model, optimizer)
    assert made == ["start_exchange"] * (stage - 1) + ["exchange"] * 3


def train(run, act, place, zeroes_after_forward=False):
    """Six steps with nothing read in between, so that they become steady. In the fifth, `act` comes at `place`."""
    model, optimizer = run.start()
    for step in range(6):
        at = {place: lambda: act(run, model, optimizer)} if step == 4 else {}
        loss = run.loss(model) if zeroes_after_forward else None
        at.get("before zeroing", int)()
        optimizer.zero_grad()
        at.get("before forward", int)()
        loss = run.loss(model) if loss is None else loss
        at.get("before backward", int)()
        run.backward(loss)
        at.get("before the norm", int)()
        norm = get_total_norm([param.grad for param in model.parameters()])
        at.get("before the clip", int)()
        clip_grads_with_norm_(model.parameters(), 0.1, norm)
        at.get("before the step", int)()
        optimizer.step()
    run.record()


def reads_state(run, model, optimizer):
    run.note(optimizer.state_dict()["state"])


def reads_weights(run, model, optimizer):
    run.note(model.state_dict())


def evaluates(run, model, optimizer):
    with torch.no_grad():
        run.note(model(run.batch(), route=[2, 0]))


def reads_gradient(run, model, optimizer):
    run.note(model.head.weight.grad * 1)


def on_last_rank(act):
    return lambda run, *rest: act(run, *rest) if run.rank == run.world - 1 else None


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize("act", [reads_state, reads_weights, evaluates])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("zeroes_after_forward", [False, True])
def test_one_rank_acts_alone_while_the_others_go_ahead(stage, act, place, zeroes_after_forward):
    compare(lambda run: train(run, on_last_rank(act), place, zeroes_after_forward), stage)


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize("place", PLACES[3:])
def test_a_gradient_is_read_unclipped_before_the_clip_and_clipped_after_it(stage, place):
    compare(lambda run: train(run, on_last_rank(reads_gradient), place), stage)


@pytest.mark.ranks(4)
@STAGES
@pytest.mark.skipif(DEVICE != "cpu", reason="four ranks")
def test_a_rank_that_is_behind_on_a_mesh(stage):
    compare(lambda run: train(run, on_last_rank(reads_state), "before zeroing", True), stage, device_mesh=(2, 2))


@pytest.mark.ranks(3)
@STAGES
@pytest.mark.parametrize("place", PLACES[:3])
def test_a_rank_that_acts_alone_changes_no_bit_of_the_result(stage, place):
    def records(act):
        torch.manual_seed(0)
        train(run := Run(settings_for(stage)), act, place)
        return run.records[-3:]

    assert_same(records(on_last_rank(reads_state)), records(lambda *_: None), 0)


def passes_a_message(run):
    token = torch.ones(1, device=DEVICE)
    if run.rank < 2:
        dist.send(token, 0) if run.rank == 1 else dist.recv(token, 1)


def sums_without_blocking(run):
    dist.all_reduce(torch.ones(1, device=DEVICE), async_op=True).wait()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("wait", [passes_a_message, sums_without_blocking])
def test_a_longer_forward_is_served_by_ranks_that_then_wait_outside_the_fence(wait):
    def program(run):
        model, optimizer = run.start()
        for step in range(6):
            loss = run.loss(model, route=[0, 1, 2, 0] if (step, run.rank) == (4, 1) else None)
            wait(run)
            run.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        run.record()

    compare(program, 3, timeout=20)


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize("depth", [1, 0], ids=["in the middle", "after the last reduction"])
def test_a_collective_in_a_backward_that_went_ahead_waits_for_a_rank_that_is_behind(stage, depth):
    def program(run):
        model, optimizer = run.start()

        def through(block, x):
            if step == 4 and block is model.blocks[depth]:
                x.register_hook(lambda grad: sums_without_blocking(run))
            return block(x)

        for step in range(6):
            loss = run.loss(model, through=through)
            if (step, run.rank) == (4, 0):
                reads_state(run, model, optimizer)
            run.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        run.record()

    compare(program, stage, timeout=20)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("stage", "place"), [(2, "before the step"), (3, "before backward"), (3, "in forward"), (3, "in backward")]
)
@pytest.mark.skipif(DEVICE != "cpu", reason="on NCCL an early receive blocks the collectives behind it")
def test_a_receive_that_was_posted_earlier_can_be_waited_for_anywhere(stage, place):
    def program(run):
        model, optimizer = run.start()
        token = torch.ones(1, device=DEVICE)

        def at(here):
            if (step, here) == (4, place):
                posted.wait() if run.rank == 0 else dist.send(token, 0)

        def through(block, x):
            if block is model.blocks[1]:
                at("in forward")
                x.register_hook(lambda _: at("in backward"))
            return block(x)

        for step in range(6):
            posted = dist.irecv(token, 1) if (step, run.rank) == (4, 0) else None
            loss = run.loss(model, through=through)
            at("before backward")
            run.backward(loss)
            clip_grad_norm_(model.parameters(), 0.1)
            at("before the step")
            optimizer.step()
            optimizer.zero_grad()
        run.record()

    compare(program, stage, timeout=20)


@pytest.mark.ranks(2)
def test_a_longer_forward_is_served_by_a_rank_that_turns_to_a_model_on_another_group():
    group = dist.new_group([0, 1])

    def program(run):
        (model, optimizer), other = run.start(), Tower().to(DEVICE).requires_grad_(False)
        engine = run.settings and zero_core.shard(other, **run.settings, process_group=group)
        for step in range(6):
            loss = run.loss(model, route=[0, 1, 2, 0] if (step, run.rank) == (4, 0) else None)
            run.backward(loss * other(run.batch()).mean())
            optimizer.step()
            optimizer.zero_grad()
        run.record()
        if engine:
            engine.detach()

    compare(program, 3, timeout=20)


@pytest.mark.ranks(2)
def test_after_a_rank_has_had_to_follow_nobody_goes_ahead_for_a_while():
    run, model, optimizer = started(offload_optimizer=False)
    went_ahead = []
    for step in range(80):
        if (step, run.rank) == (5, 1):
            optimizer.state_dict()
        with exchanges() as made:
            plain_step(run, model, optimizer)
        went_ahead.append("start_exchange" in made)
    assert went_ahead[4] and not any(went_ahead[6:60]) and went_ahead[-1]


@pytest.mark.ranks(2, 3, fresh=True)
@STAGES
@pytest.mark.sampled(slice(1))
def test_if_a_steady_update_fails_on_one_rank_all_raise_in_their_next_round(stage):
    run, model, optimizer = started(stage, offload_optimizer=False, offload_params=False)
    for _ in range(4):
        plain_step(run, model, optimizer)
    if run.rank == 1:
        with mock.patch.object(zero_kernels, "adam_", side_effect=MemoryError("none left")), pytest.raises(MemoryError):
            plain_step(run, model, optimizer)
        optimizer.zero_grad()
    else:
        plain_step(run, model, optimizer)
    with pytest.raises(ZeroError, match=r"step\(\) failed on rank 1.*load a checkpoint.*MemoryError: none left"):
        plain_step(run, model, optimizer)


@pytest.mark.ranks(2, 3)
@STAGES
def test_ranks_that_drift_apart_in_time(stage):
    def program(run):
        model, optimizer = run.start()
        for step in range(8):
            time.sleep(0.01 * (step % run.world == run.rank))
            run.backward(run.loss(model))
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 3 > 0)
        run.record()

    compare(program, stage)
