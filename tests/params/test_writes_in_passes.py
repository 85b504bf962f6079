"""Writes to weights, and assignments to `.data`, in the middle of a forward or a backward."""

import contextlib
import random
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support import budget
from tests.support.harness import Run, assert_same, compare, settings_for, started
from tests.support.probes import warnings_of
from zero_core import ZeroError
from zero_core._base.errors import warn_once

# Each takes a parameter, and the tensors that the program holds for the parameters.


def in_place(param, held):
    with torch.no_grad():
        param.mul_(0.9)


def through_data(param, held):
    param.data.add_(0.01)


def assign(param, held):
    param.data = param.data * 0.95


def assign_and_hold(param, held):
    param.data = held[param] = param.data * 1.05


def take_alias(param, held):
    held[param] = param.data


def write_to_held(param, held):
    if param in held:
        held[param].mul_(0.98)


def put_back(param, held):
    if param in held:
        param.data = held.pop(param)


ACTS = [in_place, through_data, assign, assign_and_hold, take_alias, write_to_held, put_back]
LAYERS = [f"blocks.{index}{inner}" for index in range(3) for inner in ("", ".up", ".down")]
MOMENTS = ["before", "after", "in backward of"]


def program_of(steps, checkpoints=False):
    """Each step is a list of a moment, a layer's name, an act and a parameter's name."""

    def program(run):
        model, optimizer = run.start()
        held, due = {}, []

        def at(*place):
            for event in [event for event in due if event[:2] == place]:
                due.remove(event)
                event[2](model.get_parameter(event[3]), held)

        def after(name, output):
            at("after", name)
            if output.requires_grad:
                output.register_hook(lambda _: at("in backward of", name))

        for name in LAYERS:
            model.get_submodule(name).register_forward_pre_hook(lambda *_, name=name: at("before", name))
            model.get_submodule(name).register_forward_hook(lambda _, __, output, name=name: after(name, output))
        through = (lambda block, x: checkpoint(block, x, use_reentrant=True)) if checkpoints else None
        for events in steps:
            due[:] = events
            run.backward(run.loss(model, through=through))
            run.step(optimizer)
        run.note(list(held.values()))

    return program


CASES = {
    "an initialisation that writes one weight and assigns another": [
        [
            ("before", "blocks.1.up", in_place, "blocks.1.up.weight"),
            ("before", "blocks.1.up", assign, "blocks.1.up.bias"),
        ]
    ],
    "a weight that autograd has saved itself is assigned after its use": [
        [("after", "blocks.1.up", assign, "blocks.1.norm.weight")],
        [("after", "blocks.2", assign_and_hold, "blocks.1.norm.weight")],
    ],
    "an alias is written to while its unit is being prefetched": [
        [("before", "blocks.1", take_alias, "blocks.1.up.bias")],
        [("before", "blocks.0.down", write_to_held, "blocks.1.up.bias")],
    ],
}


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("case", CASES)
def test_at_stage_3(case):
    compare(program_of([*CASES[case], []]), 3, bucket_mb=1)


def random_steps(chance):
    names = [f"blocks.{chance.randrange(3)}.{kind}" for kind in chance.sample(["norm", "up", "down"], 2)]
    params = [f"{names[0]}.weight", f"{names[0]}.bias", f"{names[1]}.weight"]
    choices = MOMENTS, LAYERS, ACTS, params
    return [[tuple(map(chance.choice, choices)) for _ in range(chance.randrange(4))] for _ in range(3)]


@budget.timeout
@pytest.mark.ranks(2)
@pytest.mark.parametrize("batch", range(max(budget.PROGRAMS // 12, 1)))
def test_random_writes_give_the_unsharded_result_or_say_why_not(batch):
    chance, compared = random.Random(f"{budget.SEED} {batch}"), 0
    while compared < 6:
        steps, stage = random_steps(chance), chance.choice([2, 3, 3])
        program = program_of(steps, checkpoints=chance.random() < 0.3)
        plain, sharded = Run(), Run(settings_for(stage))
        try:
            torch.manual_seed(0)
            program(plain)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            continue
        warn_once.cache_clear()
        with warnings.catch_warnings(record=True, action="always") as caught, unless_old_values_are_gone():
            torch.manual_seed(0)
            program(sharded)
            if not any("no longer follows it" in str(each.message) for each in caught):
                assert_same(sharded.records, plain.records, 1e-4, f"stage {stage}, {steps}")
                compared += 1
        sharded.barrier()


@contextlib.contextmanager
def unless_old_values_are_gone():
    try:
        yield
    except ZeroError as error:
        assert "was replaced between forward and backward" in str(error)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("holds_neighbour", [False, True])
def test_an_alias_that_is_left_behind_with_its_neighbours_old_data_is_warned_of(holds_neighbour, stage):
    run, model, optimizer = started(stage, bucket_mb=1)
    held = [model.head.weight.data, *[model.head.bias.data] * holds_neighbour]
    model.head.weight.data = held[0] + 1
    warn_once.cache_clear()
    told = warnings_of(lambda: run.train(model, optimizer, 1))
    assert ["an alias of head.bias no longer follows it" in text for text in told] == [True] * holds_neighbour
