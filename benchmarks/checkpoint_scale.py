"""Time and peak host memory of save, load and export on CPU ranks (Linux).

torchrun --nproc-per-node 2 benchmarks/checkpoint_scale.py --layers 8     # then again with --layers 80
"""

import argparse
import contextlib
import re
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import zero_core
from zero_core._commands._cli import main as command


def resident_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@contextlib.contextmanager
def measured(name):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began = resident_mib("VmRSS"), time.perf_counter()
    yield
    if dist.get_rank() == 0:
        print(f"{name}: {time.perf_counter() - began:.2f} s, {resident_mib('VmHWM') - before:.0f} MiB more", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="of 4.2M parameters each")
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(parser.parse_args().layers)))
    optimizer = torch.optim.AdamW(model.parameters())
    engine = zero_core.shard(model, optimizer, stage=3, device="cpu")
    model(torch.ones(2048)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(names := [own])
        folder = Path(names[0], "saved")
        with measured("save"):
            engine.save(folder)
        with measured("load"):
            engine.load(folder)
        with measured("asynchronous save, until it returns"):
            pending = engine.save(folder, asynchronous=True)
        pending.result()
        if dist.get_rank() == 0:
            with measured("export"):
                command(["export", str(folder), f"{own}/out", "--file-mb", "100"])
            print(f"on disk: {sum(file.stat().st_size for file in folder.rglob('*')) / 2**20:.0f} MiB")
        engine.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
