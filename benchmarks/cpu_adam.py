"""The CPU kernel beside torch's fused AdamW and DeepSpeed's CPU Adam, as shares of the memory's bandwidth."""

import argparse
import ctypes
import importlib.util
import itertools
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import zero_kernels
from zero_core._storage import machine


def rates(actions, size, turns):
    """For each, G elements a second in each turn. They take turns, since a shared machine's bandwidth drifts."""
    found = {name: [] for name in actions}
    for _ in range(turns + 2):
        for name, action in actions.items():
            began = time.perf_counter()
            action()
            found[name].append(size / (time.perf_counter() - began) / 1e9)
    return {name: each[2:] for name, each in found.items()}


def bandwidth(tensors, threads):
    """GB/s of the fastest of several passes that only add 1 in place, and which one that was."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("bandwidth.c"), f"{folder}/bandwidth.so"
        subprocess.run(["cc", "-O3", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True)
        add_one = ctypes.CDLL(library).add_one
    add_one.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_int]
    addresses, size = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors)), len(tensors[0])
    starts, found = range(0, size, block := 2**20), {}
    with ThreadPoolExecutor(threads) as pool:
        for count, ahead in itertools.product((1, 2, 4), (0, 512, 2048)):

            def sweep(count=count, ahead=ahead):
                return list(pool.map(lambda start: add_one(addresses, count, start, start + block, ahead), starts))

            name = f"{count} arrays at once, prefetching {ahead} elements ahead"
            found[name] = 8 * count * statistics.median(rates({name: sweep}, size, 3)[name])
    return max(zip(found.values(), found))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2**28, help="elements; far more than the caches hold")
    size = parser.parse_args(arguments).size
    master, grad = (torch.randn(2**20).repeat(size // 2**20) for _ in range(2))
    moments, param = (torch.zeros(size), torch.zeros(size)), torch.nn.Parameter(master)
    param.grad, settings = grad, zero_kernels.AdamSettings(1e-5, 0.9, 0.999, 1e-8, 0.01, True, False, 1)

    def ours(weight, grad):
        return lambda: zero_kernels.adam_([zero_kernels.AdamSegment(master, weight, grad, None, *moments, settings)])

    rows = {  # what to run, and the bytes that it reads and writes for an element
        "plain-zero, fp32": (ours(master, grad), 28),
        "plain-zero, bf16 gradient in, bf16 weight in and out": (ours(master.bfloat16(), grad.bfloat16()), 30),
        "torch's fused AdamW, fp32": (torch.optim.AdamW([param], 1e-5, fused=True).step, 28),
    }
    if importlib.util.find_spec("deepspeed"):
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        rows["DeepSpeed's CPU Adam, fp32"] = (DeepSpeedCPUAdam([param], 1e-5, weight_decay=0.01).step, 28)
    print(f"{zero_kernels.describe(torch.device('cpu'))}, {machine.threads()} threads")
    ceiling, best = bandwidth([master, grad, *moments], machine.threads())
    print(f"The memory's bandwidth: {ceiling:.0f} GB/s, with {best}\n")
    print("| | G parameters/s | range | GB/s | share of the bandwidth |\n" + "|---" * 5 + "|")
    with machine.all_threads():
        measured = rates({name: action for name, (action, _) in rows.items()}, size, turns=15)
    for name, (_, traffic) in rows.items():
        median = statistics.median(each := measured[name])
        cells = f"{median:.2f} | {min(each):.2f} to {max(each):.2f} | {median * traffic:.0f}"
        print(f"| {name} | {cells} | {median * traffic / ceiling:.0%} |")


if __name__ == "__main__":
    main()
