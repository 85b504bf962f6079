"""The parts of an offloaded step, and how the CPU and the GPU share its update. The flags are those of step_time.py.

    python benchmarks/offload_parts.py --tokens 8192 --warmup 5 --steps 8 --engines zero2-offload

Each figure is the median over the steps. The clock waits for the GPU's compute stream after each part.
"""

import collections
import statistics
import threading
import time

import step_time

# isort: split
import torch

import engines
import zero_kernels
from engines import DEVICE

# Bytes of CPU memory's traffic for a parameter. Its master and moments have 12, and its gradient and weight 2 each.
ON_CPU = 14 + 14 + 2  # in, out, and the weight on to the GPU
COPIED_BACK = 14 + 12
LATE = 14  # Only the copy to the GPU falls into the update.


def count_kernels(totals):
    """Adds up the parameters and the seconds of the Adam kernel's calls, by where they ran."""
    kernel = zero_kernels.adam_

    def counted(segments, *arguments):
        start = time.perf_counter()
        kernel(segments, *arguments)
        thread = threading.current_thread().name
        place = "late" if "late_update" in thread else "cpu" if "plain_zero_update" in thread else "gpu"
        totals[place] += sum(len(segment.master) for segment in segments)
        totals[f"{place} seconds"] += time.perf_counter() - start

    zero_kernels.adam_ = counted


def now():
    if DEVICE == "cuda":
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()


def allocated():
    return torch.cuda.memory_allocated() if DEVICE == "cuda" else 0


def step(model, optimizer, x, totals):
    """The late update that it counts is that of the step before, which runs during this one's forward."""
    totals.clear()
    start = now()
    loss = model(x, labels=x).loss
    forward = now()
    loss.backward()
    backward, held = now(), allocated()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    counts = totals.copy()
    optimizer.zero_grad()
    update, ahead = now() - backward, held - allocated()
    copied_back = counts["gpu"] - counts["late"]
    traffic = ON_CPU * counts["cpu"] + COPIED_BACK * copied_back + LATE * counts["late"] - ahead
    return {
        "forward, ms": 1000 * (forward - start),
        "backward, ms": 1000 * (backward - forward),
        "clip and update, ms": 1000 * update,
        "GB of state and gradients that wait on the GPU after backward": ahead / 1e9,
        "G parameters that the CPU updates": counts["cpu"] / 1e9,
        "that the GPU updates and copies back": copied_back / 1e9,
        "that the GPU updates and the CPU repeats after the step": counts["late"] / 1e9,
        "the CPU's time for those, ms": 1000 * counts["late seconds"],
        "GB/s in CPU memory during the update, as those counts imply": traffic / update / 1e9,
    }


def main():
    options = step_time.parse()
    engine, tokens = options.engines[0][0], options.tokens[0]
    engines.start_ranks()
    model = engines.build(options, engine)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    engines.shard_with_plain_zero(model, optimizer, engine, options, notes={})
    count_kernels(totals := collections.Counter())
    batches = (engines.batch(model.config.vocab_size, tokens) for _ in range(options.warmup + options.steps))
    rows = [step(model, optimizer, x, totals) for x in batches][options.warmup :]
    for name in rows[0]:
        values = [row[name] for row in rows]
        print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
