"""Memory over many steps, in which the graph, the accumulation and the use of parameters keep changing.

python benchmarks/long_run.py --stage 3 --offload
torchrun --nproc-per-node 2 benchmarks/long_run.py --stage 2
"""

import argparse
import gc
import os
import random

import psutil
import torch
from torch import nn

import zero_core

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--stage", type=int, default=2)
parser.add_argument("--offload", action="store_true")
parser.add_argument("--steps", type=int, default=2000)
options = parser.parse_args()

device, rank = "cuda" if torch.cuda.is_available() else "cpu", int(os.environ.get("RANK", 0))
layers, draw = nn.ModuleList(nn.Linear(256, 256) for _ in range(4)), random.Random(rank)
optimizer = torch.optim.AdamW(layers.parameters())
offload = {"offload_optimizer": options.offload, "offload_params": options.offload and options.stage == 3}
zero_core.shard(layers, optimizer, stage=options.stage, param_dtype=torch.bfloat16, device=device, **offload)
if rank == 0:
    print("| step | resident MiB | Python objects | device KiB |\n|---|---|---|---|")
for step in range(1, options.steps + 1):
    for _ in range(1 + (step % 4 == 0)):
        x = torch.randn(4, 256, device=device)
        for layer in draw.choices(layers, k=2):
            x = layer(x).tanh()
        x.float().square().mean().backward()
    nn.utils.clip_grad_norm_(layers.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 and step % max(options.steps // 5, 1) == 0:
        gc.collect()
        cells = psutil.Process().memory_info().rss / 2**20, len(gc.get_objects()), torch.cuda.memory_allocated() / 2**10
        print("| {} | {:.1f} | {} | {:.0f} |".format(step, *cells), flush=True)
