"""Rank 0 is interrupted while its message waits for an answer. Rank 1 exits just as rank 0's Python shuts down."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import zero_core

model = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 7))
optimizer = torch.optim.AdamW(model.parameters())
zero_core.shard(model, optimizer, stage=2, device="cpu")
signal = Path(sys.argv[1], "shutting-down")


class SlowEnd:
    def __del__(self, mkdir=os.mkdir, sleep=time.sleep, path=str(signal)):
        mkdir(path)
        sleep(1)


def interrupt(_):
    sys.slow_end = SlowEnd()
    raise KeyboardInterrupt


for step in range(5):
    hidden = model[0](torch.ones(7))
    if step == 4 and dist.get_rank() == 0:
        hidden.register_hook(interrupt)
    elif step == 4:
        while not signal.exists():
            time.sleep(0.01)
        os._exit(0)
    model[2](model[1](hidden)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
