"""Ranks on several machines, which NCCL_HOSTID stands for here."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_

from tests.support.harness import Run, Tower, assert_same, compare, settings_for
from tests.support.probes import buckets_of
from zero_core._comm.machines import Teams, teams


def on_machines(names):
    return mock.patch.dict(os.environ, NCCL_HOSTID=names[dist.get_rank()])


@contextlib.contextmanager
def leaving(names):
    """The bytes of gradients that this rank sends to other machines."""
    sent, stock = [], dist.isend

    def isend(tensor, group, group_dst):
        if names[dist.get_global_rank(group, group_dst)] != names[dist.get_rank()]:
            sent.append(tensor.nbytes)
        return stock(tensor, group=group, group_dst=group_dst)

    with mock.patch.object(dist, "isend", isend):
        yield sent


@pytest.mark.parametrize(
    ("names", "copies", "expected"),
    [
        ("aabb", [[0, 1, 2, 3]], Teams([[0, 1], [2, 3]], [[0, 2], [1, 3]])),
        ("abba", [[0, 1, 2, 3]], Teams([[0, 3], [1, 2]], [[0, 1], [2, 3]])),
        ("aaab", [[0, 1, 2, 3]], None),
        ("aaaa", [[0, 1, 2, 3]], None),
        ("abcd", [[0, 1, 2, 3]], None),
        ("aabb", [[0, 1], [2, 3]], None),
        ("aabbcccc", [[0, 1, 2, 3], [4, 5, 6, 7]], None),
    ],
)
def test_only_equal_machines_form_a_grid(names, copies, expected):
    assert teams(copies, dict(enumerate(names))) == expected


def program(run):
    model, optimizer = run.start()
    for step in range(5):
        run.backward(run.loss(model, route=[2] if step == run.rank else None))
        clip_grad_norm_(model.parameters(), 0.1)
        run.step(optimizer)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("names", ["aabb", "abba", "aaab"])
def test_training_across_machines_equals_one_process(stage, names):
    with on_machines(names):
        compare(program, stage)


@pytest.mark.ranks(8, fresh=True)
def test_an_element_leaves_a_machine_once_and_is_summed_in_fp32():
    def reduced(names):
        torch.manual_seed(0)
        run = Run(settings_for(2, param_dtype=torch.bfloat16, offload_optimizer=False))
        with on_machines(names), leaving("aaaabbbb") as sent:
            model, _ = run.start(Tower())
            run.loss(model).backward()
        dist.all_reduce(total := torch.tensor(sum(sent)))
        elements = sum(bucket.layout.numel for bucket in buckets_of(run.engines[model]))
        return total.item() / 2 / elements, [param.grad.shard.values() for param in model.parameters()]

    (direct, expected), (in_two_stages, actual) = reduced("aaaaaaaa"), reduced("aaaabbbb")
    assert (direct, in_two_stages) == (4 * 2 / 2, 4 / 2)  # Half of the elements belong to the other machine.
    assert_same(actual, expected, 0)  # In fp32, a sum of eight bf16 numbers is all but exact in any order.
    with on_machines("aabbccdd"):
        compare(program, 3, device_mesh=(2, 4))
