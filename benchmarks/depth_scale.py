"""How the cost of each operation grows with the number of layers, in one CPU process.

    python benchmarks/depth_scale.py --layers 300 3000
    PYTHONPATH=OTHER:OTHER/kernels python benchmarks/depth_scale.py  # another checkout, to compare

The layers are tiny, so the time is that of the bookkeeping. A cost that is linear has the ratio of the layer counts.
"""

import argparse
import contextlib
import gc
import os
import tempfile
import time
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import nn

import zero_core

WIDTH = 8
UNFREEZINGS = 10
SETTINGS = {3: {"stage": 3, "resident_fraction": 0}, 2: {"stage": 2}}


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(layers))
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x):
        for block in self.blocks:
            x = x + 0.01 * block(x)
        return self.head(x)


def step(model, optimizer):
    model(torch.ones(2, WIDTH)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@contextlib.contextmanager
def timed(times):
    """Appends the seconds taken, and how many of them were the garbage collector's."""
    gc.collect()  # so that no operation pays for the garbage of the one before
    marks = []
    gc.callbacks.append(lambda phase, info: marks.append(time.perf_counter()))
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    gc.callbacks.pop()
    times.append((seconds, sum(marks[1::2]) - sum(marks[::2])))


def time_a_run(layers, settings, times):
    model = Stack(layers)
    optimizer = torch.optim.AdamW(model.parameters())
    with timed(times["shard"]):
        engine = zero_core.shard(model, optimizer, **settings)
    for _ in range(3):  # the first steps record the order of collectives, which later ones replay
        step(model, optimizer)
    with timed(times["step"]):
        step(model, optimizer)
    with timed(times["state_dict"]):
        held = model.state_dict()
    del held
    with tempfile.TemporaryDirectory() as folder:
        with timed(times["save"]):
            engine.save(folder)
        with timed(times["load"]):
            engine.load(folder)
    with timed(times["detach"]):
        engine.detach()


def time_unfreezing(layers, settings, times):
    """Only the head trains at first. The layers then join it one by one, from the top."""
    model = Stack(layers)
    model.blocks.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    engine = zero_core.shard(model, optimizer, **settings)
    step(model, optimizer)
    with timed(times["unfreeze"]):
        for index in range(1, UNFREEZINGS + 1):
            model.blocks[-index].requires_grad_(True)
            step(model, optimizer)
    engine.detach()


def best_times(depths, settings, repeats):
    """The depths take turns, so that a drift in the machine's speed falls on all."""
    by_depth = [defaultdict(list) for _ in depths]
    for _ in range(repeats):
        for layers, times in zip(depths, by_depth):
            time_a_run(layers, settings, times)
            time_unfreezing(layers, settings, times)
    return [{operation: min(runs) for operation, runs in times.items()} for times in by_depth]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, nargs=2, default=[300, 3000], metavar=("FEW", "MANY"))
    parser.add_argument("--stages", type=int, nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--repeats", type=int, default=3, help="the best of so many counts")
    options = parser.parse_args()
    if min(options.layers) < UNFREEZINGS or options.repeats < 1:
        parser.error(f"it takes at least {UNFREEZINGS} layers and one repeat")

    os.environ.setdefault("PLAIN_ZERO_LOG", "warning")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    few, many = options.layers
    print(os.path.dirname(zero_core.__file__))
    for stage in options.stages:
        best_times([UNFREEZINGS], SETTINGS[stage], 1)  # imports and first calls would flatter the ratios
        shallow, deep = best_times(options.layers, SETTINGS[stage], options.repeats)
        print(f"\nstage {stage}, ms {few:>7} layers {many:>7} layers   ratio   less garbage collection")
        for name in shallow:
            (short, short_gc), (long, long_gc) = shallow[name], deep[name]
            ratios = f"{long / short:7.1f} {(long - long_gc) / (short - short_gc):7.1f}"
            print(f"{name:11} {1000 * short:14.1f} {1000 * long:14.1f} {ratios}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
