"""Rank 0 saves a stage-3 model after the other ranks have come to the end of the script."""

import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.distributed import destroy_process_group, get_rank

import zero_core

ending, folder = sys.argv[1], Path(sys.argv[2])
model = nn.Sequential(*(nn.Linear(31, 31) for _ in range(6)))
optimizer = torch.optim.AdamW(model.parameters())
engine = zero_core.shard(model, optimizer, stage=3, resident_fraction=0)
rank = get_rank()
model(torch.ones(31)).sum().backward()
optimizer.step()
if rank == 0:
    time.sleep(0.5)
    torch.save(model.state_dict(), folder / "weights.pt")
    engine.save(folder / "checkpoint", asynchronous=True)
if ending == "destroy":
    destroy_process_group()
    try:
        model(torch.ones(31))
    except zero_core.ZeroError as error:
        print(error)
