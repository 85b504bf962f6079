"""The bytes that a rank hands to the backend for other ranks in a steady step."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

import zero_core
from tests.support.harness import Tower, adamw
from tests.support.llamas import llama
from tests.support.ranks import DEVICE
from zero_core._comm import communicator


@contextlib.contextmanager
def counting():
    """Counted outside the engine, at the collectives that carry tensors."""
    world, sent = dist.get_world_size(), []
    sizes = [
        (
            dist,
            "broadcast",
            lambda tensor, group_src, **_: tensor.nbytes * (world - 1) * (group_src == dist.get_rank()),
        ),
        (dist, "all_to_all_single", lambda _, tensor, **__: tensor.nbytes * (world - 1) / world),
        (dist, "isend", lambda tensor, **_: tensor.nbytes),
        (dist, "all_reduce", lambda tensor, **_: 2 * tensor.nbytes * (world - 1) / world),
        (communicator, "_all_gather", lambda _, shard, **__: shard.nbytes * (world - 1)),
        (communicator, "_reduce_scatter", lambda shard, *_, **__: shard.nbytes * (world - 1)),
    ]

    def counted(real, size):
        return lambda *args, **kwargs: (sent.append(size(*args, **kwargs)), real(*args, **kwargs))[1]

    with contextlib.ExitStack() as stack:
        for module, name, size in sizes:
            stack.enter_context(mock.patch.object(module, name, counted(getattr(module, name), size)))
        yield sent


def volume(model, stage, loss):
    """In bf16 elements, without the share that a rank would send to itself, as the ZeRO paper counts."""
    optimizer = adamw(param for param in model.parameters() if param.requires_grad)
    zero_core.shard(model, optimizer, stage=stage, param_dtype=torch.bfloat16, bucket_mb=1, device=DEVICE)
    for _ in range(4):
        with counting() as sent:
            loss().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return sum(sent) / 2 * dist.get_world_size() / (dist.get_world_size() - 1)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_step_sends_the_volume_of_the_paper(stage):
    model, x = llama(8, hidden_size=64, intermediate_size=160), torch.ones(1, 5, dtype=torch.long, device=DEVICE)
    models = volume(model, stage, lambda: model(x, labels=x).loss) / sum(p.numel() for p in model.parameters())
    print(f"stage {stage}: {models:.3f} times the model")
    assert models == pytest.approx(stage, rel=0.05)


@pytest.mark.ranks(2)
def test_a_tied_weight_is_gathered_once_for_forward():
    model, x = llama(4, vocab_size=4096), torch.ones(1, 5, dtype=torch.long, device=DEVICE)
    size = sum(param.numel() for param in model.parameters())
    assert model.lm_head.weight.numel() > size / 2
    assert volume(model, 3, lambda: model(x, labels=x).loss) == pytest.approx(3 * size, rel=0.02)


@pytest.mark.ranks(2)
def test_nothing_is_sent_for_a_frozen_base_or_an_idle_bucket():
    x = torch.ones(724, device=DEVICE)  # a matrix of this width fills a bucket
    lora = get_peft_model(Tower(3, 724), LoraConfig(r=8, target_modules=["up"]))
    adapters = sum(param.numel() for param in lora.parameters() if param.requires_grad)
    assert volume(lora, 2, lambda: lora(x).sum()) == pytest.approx(2 * adapters, rel=0.01)
    model = Tower(3, 724)
    used = sum(param.numel() for part in (model.blocks[0], model.head) for param in part.parameters())
    assert volume(model, 2, lambda: model(x, route=[0]).sum()) == pytest.approx(2 * used, rel=0.01)
