"""The CPU kernel beside torch's fused AdamW and DeepSpeed's CPU Adam, and the bandwidth of a plain pass over memory."""

import argparse
import importlib.util
import statistics
import time

import torch

import zero_kernels
from zero_core import _host


def rate(action, size, repeats=7):
    """G elements a second: the median, the least and the most."""
    times = []
    for _ in range(repeats + 2):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return [pick([size / seconds / 1e9 for seconds in times[2:]]) for pick in (statistics.median, min, max)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2**28, help="elements; far more than the caches hold")
    size = parser.parse_args(arguments).size
    master, grad = (torch.randn(2**20).repeat(size // 2**20) for _ in range(2))
    moments, param = (torch.zeros(size), torch.zeros(size)), torch.nn.Parameter(master)
    param.grad, settings = grad, zero_kernels.AdamSettings(1e-5, 0.9, 0.999, 1e-8, 0.01, True, False, 1)

    def ours(weight, grad):
        return lambda: zero_kernels.adam_([zero_kernels.AdamSegment(master, weight, grad, None, *moments, settings)])

    def plain_pass():  # each element is read and written once, with next to no arithmetic
        return lambda: torch._foreach_neg_([master, moments[0]]), 16

    rows = {  # what to run, and the bytes that it reads and writes for an element
        "a plain pass: negating in place": plain_pass,
        "plain-zero, fp32": lambda: (ours(master, grad), 28),
        "plain-zero, bf16 gradient in, bf16 weight in and out": lambda: (ours(master.bfloat16(), grad.bfloat16()), 30),
        "torch's fused AdamW, fp32": lambda: (torch.optim.AdamW([param], 1e-5, fused=True).step, 28),
    }
    if importlib.util.find_spec("deepspeed"):
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        rows["DeepSpeed's CPU Adam, fp32"] = lambda: (DeepSpeedCPUAdam([param], 1e-5, weight_decay=0.01).step, 28)
    print(f"{zero_kernels.describe(torch.device('cpu'))}, {_host.threads()} threads\n")
    print("| | G parameters/s | range | GB/s | share of the plain pass |\n" + "|---" * 5 + "|")
    bandwidth = None
    with _host.all_threads():
        for name, make in rows.items():
            action, traffic = make()
            median, least, most = rate(action, size)
            bandwidth = bandwidth or median * traffic
            cells = f"{median:.2f} | {least:.2f} to {most:.2f} | {median * traffic:.0f}"
            print(f"| {name} | {cells} | {median * traffic / bandwidth:.0%} |", flush=True)


if __name__ == "__main__":
    main()
