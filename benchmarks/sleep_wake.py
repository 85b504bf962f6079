"""What `engine.sleep()` leaves on the GPU, and how near its round trip gets to the rate of PCIe.

    python benchmarks/sleep_wake.py --model 1b --stage 3

The link's own rate is that of copying one pinned GiB each way. The first round trip also pins the CPU memory, so it is
shown apart.
"""

import argparse
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM

import engines
import zero_core


def seconds(action):
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def link_seconds_a_byte():
    """There and back."""
    here, there = torch.empty(2**30, dtype=torch.uint8).pin_memory(), torch.empty(2**30, dtype=torch.uint8).cuda()
    trips = [seconds(lambda: here.copy_(there)) + seconds(lambda: there.copy_(here)) for _ in range(5)]
    return min(trips) / 2**30


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=engines.SHAPES, default="1b")
    parser.add_argument("--stage", type=int, default=3)
    options = parser.parse_args()
    if engines.DEVICE != "cuda":
        sys.exit("This needs a GPU.")
    link = link_seconds_a_byte()
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(engines.llama_config(options.model))
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.zeros(1, 16, dtype=torch.long, device="cuda")
    engine = zero_core.shard(model, optimizer, stage=options.stage, param_dtype=torch.bfloat16)
    model(x, labels=x).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

    state, trips = engine.memory().total, []
    for _ in range(5):
        there = seconds(engine.sleep)
        left = torch.cuda.memory_allocated()
        trips.append(there + seconds(engine.wake))
    print(f"{state / 2**30:.2f} GiB of state; {left / state:.2%} as much is allocated on the GPU while it sleeps")
    print(f"The link alone: {2 / link / 1e9:.1f} GB/s")
    for name, taken in (("first round trip", trips[0]), ("later ones", statistics.median(trips[1:]))):
        print(f"{name}: {taken:.2f} s, {state * link / taken:.0%} of that rate")


if __name__ == "__main__":
    main()
