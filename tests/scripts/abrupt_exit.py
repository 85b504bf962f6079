"""Ends without destroy_process_group(), while gloo's threads run only when the main one rests."""

import atexit
import os

import torch
import torch.distributed as dist

import zero_core
from zero_core._comm import fence

dist.init_process_group("gloo")
model = torch.nn.Linear(7, 7)
optimizer = torch.optim.AdamW(model.parameters())
zero_core.shard(model, optimizer, stage=2, device="cpu")
model(torch.ones(7)).sum().backward()
optimizer.step()
cores = sorted(os.sched_getaffinity(0))
for thread in map(int, os.listdir("/proc/self/task")):
    os.sched_setaffinity(thread, [cores[dist.get_rank() % len(cores)]])
    if thread != os.getpid():
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
atexit._clear()  # the others would lend the GIL by chance
atexit.register(sum, range(5_000_000))  # runs last, and keeps the GIL while a thread comes to ask for it
atexit.register(fence._at_exit)
print("trained", flush=True)
