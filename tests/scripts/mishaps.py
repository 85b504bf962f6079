"""Trains at stage 3 until the mishap named in the first argument befalls the last rank."""

import atexit
import copy
import itertools
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import zero_core

mishap, *rest = sys.argv[1:]
torch.manual_seed(0)
model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(31, 31), nn.Tanh())))
plain = copy.deepcopy(model)
optimizer, reference = (torch.optim.AdamW(each.parameters(), 0.01, eps=0.01) for each in (model, plain))
engine = zero_core.shard(model, optimizer, stage=3, resident_fraction=0)
rank, world = dist.get_rank(), dist.get_world_size()
began = time.monotonic()
atexit.register(lambda: print(f"ended after {time.monotonic() - began:.1f} s", flush=True))


def train(net, stepper, step, share=slice(None)):
    batch = torch.randn(6, 31, generator=torch.Generator().manual_seed(step))
    (net(batch[share]) - 0.5).square().mean().backward()
    stepper.step()
    stepper.zero_grad()


def my_bug(*_):
    raise KeyError("my bug")


if mishap == "is killed once":
    folder, steps = Path(rest[0], "checkpoint"), int(rest[1])
    first = engine.load(folder)["step"] if folder.exists() else 0
    if rank == 0:
        print("from step", first, flush=True)
    for step in range(first, steps):
        if step == 5 and first == 0 and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        train(model, optimizer, step, slice(rank, None, world))
        if step % 2:
            engine.save(folder, extra={"step": step + 1})
    if rank == 0:
        for step in range(steps):
            train(plain, reference, step)
        print("differs by", max((a - b).abs().max().item() for a, b in zip(model.parameters(), plain.parameters())))
    sys.exit()

for step in itertools.count():
    if step == 4 and rank == world - 1:  # by now the ranks replay their collectives without asking each other
        print("training", flush=True)
        if mishap == "dies in backward":
            model[4].register_full_backward_hook(lambda *_: os._exit(9))
        elif mishap == "raises in forward":
            model[4].register_forward_hook(my_bug)
        elif mishap == "runs out of data":
            break
    train(model, optimizer, step)
