"""Full fine-tuning with the state on disk: the memory that it takes, and how near a step gets to the disk's own rate.

    torchrun --nproc-per-node 2 benchmarks/disk_offload.py FOLDER --millions 300 --stage 3 [--in-memory | --deepspeed]

The model is a stack of bf16 layers, built in `sharded_init`. Memory is the peak of a rank's resident set, mapped files
included, from after the imports to after the last step. The disk's rate is that of direct I/O in 8 MiB blocks from four
threads, which read and write each block of a file. Bytes moved are the kernel's count.
"""

import argparse
import mmap
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn

import zero_core

WIDTH, BLOCK = 2048, 2**23
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def peak_resident():
    """Bytes since the last reset, which psutil does not report."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def moved():
    counts = psutil.Process().io_counters()
    return counts.read_bytes + counts.write_bytes


def disk_rate(folder, nbytes):
    """Bytes a second. A disk is quicker while its own cache holds the file, so that is as large as the state."""
    blocks = int(nbytes // BLOCK)
    descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT)

    def work(first, reads):
        buffer = mmap.mmap(-1, BLOCK)
        buffer.write(os.urandom(BLOCK))
        for block in range(first, blocks, 4):
            if reads:
                os.preadv(descriptor, [buffer], block * BLOCK)
            os.pwrite(descriptor, buffer, block * BLOCK)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4), [False] * 4))
        start = time.perf_counter()
        list(threads.map(work, range(4), [True] * 4))
    seconds = time.perf_counter() - start
    os.close(descriptor)
    return 2 * blocks * BLOCK / seconds


def of_all_ranks(value):
    values = [value] * int(os.environ.get("WORLD_SIZE", 1))
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def layers(options):
    count = round(options.millions * 1e6 / WIDTH**2)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.bfloat16) for _ in range(count)))


def with_plain_zero(options):
    """Returns two functions: forward and backward, and the update."""
    settings = {"stage": options.stage, "offload_optimizer": True, "offload_params": options.stage == 3}
    settings["offload_path"] = None if options.in_memory else options.folder
    with zero_core.sharded_init(**settings):
        model = layers(options)
    optimizer = torch.optim.AdamW(model.parameters())
    zero_core.shard(model, optimizer, device=DEVICE, **settings)

    def backward(x):
        model(x).float().square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    def update():
        optimizer.step()
        optimizer.zero_grad()

    return backward, update


def with_deepspeed(options):
    """Its NVMe offload is for stage 3 alone, and needs libaio."""
    import deepspeed

    on_disk = {"device": "nvme", "nvme_path": str(options.folder), "pin_memory": True}
    zero = {
        "stage": 3,
        "sub_group_size": 8 * WIDTH**2,
        "offload_optimizer": on_disk | {"pipeline_read": True, "pipeline_write": True, "buffer_count": 16},
        "offload_param": on_disk | {"buffer_size": WIDTH**2, "buffer_count": 32, "max_in_cpu": 0},
        "stage3_max_reuse_distance": 0,
    }
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {}},
        "aio": {"block_size": 2**21, "queue_depth": 8, "intra_op_parallelism": 4},
        "zero_optimization": zero,
    }
    model = layers(options)
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    return lambda x: engine.backward(engine(x).float().square().mean()), engine.step


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--millions", type=float, default=300, help="of parameters")
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=1)
    parser.add_argument("--in-memory", action="store_true", help="offload to CPU memory, to compare")
    parser.add_argument("--deepspeed", action="store_true", help="its NVMe offload, to compare")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    is_first = os.environ.get("RANK", "0") == "0"
    rate = disk_rate(options.folder, 16 * options.millions * 1e6) if is_first else 0

    torch.optim.AdamW([nn.Parameter(torch.ones(1))]), zero_core.ZeroConfig()  # They import much as they are first used.
    x, rows = torch.randn(options.tokens, WIDTH, dtype=torch.bfloat16, device=DEVICE), []
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = psutil.Process().memory_info().rss
    backward, update = (with_deepspeed if options.deepspeed else with_plain_zero)(options)
    for _ in range(options.steps):
        start = time.perf_counter(), moved()
        backward(x)
        middle = time.perf_counter(), moved()
        update()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        end = time.perf_counter(), moved()
        rows.append([(end[0] - since[0], sum(of_all_ranks(end[1] - since[1]))) for since in (start, middle)])

    peaks = of_all_ranks(peak_resident() - before)
    if is_first:
        count = round(options.millions * 1e6 / WIDTH**2) * WIDTH**2
        print(f"{count / 1e6:,.0f}M parameters: {sum(peaks) / count:.2f} bytes a parameter in memory, over all ranks")
        print(f"The disk alone: {rate / 1e9:.2f} GB/s")
        for name, runs in zip(("step", "update"), zip(*rows[1:])):
            seconds, size = map(statistics.median, zip(*runs))
            print(f"{name}: {seconds:.2f} s, {size / count:.1f} bytes a parameter, {size / seconds / rate:.0%} of that")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
