"""Shards within each machine, replicates across them, and compares with one process that sees all the data."""

import copy
import json
import os

import torch
import torch.distributed as dist
from torch import nn

import zero_core

torch.manual_seed(0)
model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(101, 101), nn.Tanh())))
plain = copy.deepcopy(model)
optimizer, reference = (torch.optim.AdamW(each.parameters(), 0.01, eps=0.01) for each in (model, plain))
engine = zero_core.shard(model, optimizer, stage=3, device_mesh=(-1, int(os.environ["LOCAL_WORLD_SIZE"])))
for batch in torch.randn(4, dist.get_world_size(), 3, 101):
    for net, stepper, x in ((model, optimizer, batch[dist.get_rank()]), (plain, reference, batch)):
        stepper.zero_grad()
        (net(x) - 0.5).square().mean().backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.05)
        stepper.step()
error = max((value - plain.state_dict()[name]).abs().max().item() for name, value in engine.full_state_dict().items())
if dist.get_rank() == 3:
    size = engine.memory().total / sum(param.numel() for param in plain.parameters())
    print("REPORT", json.dumps({"error": error, "bytes a parameter": size}), flush=True)
