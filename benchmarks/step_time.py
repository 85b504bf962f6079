"""Step time and peak memory of one workload, on a randomly initialised Llama. run.py has the standard ones.

    python benchmarks/step_time.py --model 1b --tokens 8192,1024 --engines floor,fsdp2-kept,zero2
    torchrun --nproc-per-node 2 benchmarks/step_time.py --model 36m --tokens 32 --engines ddp,ds2,zero2

On a GPU the weights are bf16; on CPU all is fp32. Steps follow each other without a pause, so work that an engine
leaves for later falls into the next step's time.
"""

import argparse
import gc
import json
import os
import statistics
import time

import torch
import torch.distributed as dist

import engines
import traces
from engines import DEVICE

ON_GPU = DEVICE == "cuda"


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=engines.SHAPES, default="1b")
    parser.add_argument("--lora", action="store_true", help="rank 16 on every linear layer")
    parser.add_argument("--tokens", type=lambda text: [int(n) for n in text.split(",")], default=[8192, 1024])
    parser.add_argument("--engines", type=lambda text: text.split(","), required=True, help=", ".join(engines.NAMES))
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--stored-in-16-bits", action="store_true", help="as a downloaded model is")
    parser.add_argument("--compile", choices=("blocks", "whole"), help="what torch.compile is given")
    parser.add_argument("--graphs", action="store_true", help='compile with mode="reduce-overhead"')
    parser.add_argument("--offload-fraction", type=lambda text: text if text == "auto" else float(text), default=1.0)
    parser.add_argument("--offload-path")
    parser.add_argument("--offload-host-gb", type=float, default=0)
    parser.add_argument("--cap", type=float, help="GiB of GPU memory; the model then starts on the CPU")
    parser.add_argument("--simulate-ranks", type=int, help="be rank 0 of so many, without communication")
    parser.add_argument("--trace", help="a folder for a trace of one more step, from which the overlap is reported")
    parser.add_argument("--no-estimate", action="store_true", help="leave out the planned memory")
    parser.add_argument("--warmup", type=int, default=4)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rows", help="a file to which each row is added as a line of JSON")
    parser.add_argument("--suite", default="", help="a name for those rows")
    options = parser.parse_args(arguments)
    if unknown := set(options.engines) - set(engines.NAMES):
        parser.error(f"no such engine: {', '.join(unknown)}")
    return options


def start_ranks(simulated=None):
    backend = "cuda:nccl,cpu:gloo" if ON_GPU else "gloo"
    os.environ.setdefault("LOCAL_RANK", "0")
    if ON_GPU:
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():  # NCCL must take them for hosts
            os.environ |= {"NCCL_HOSTID": os.environ["RANK"], "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
            os.environ["NCCL_IB_DISABLE"] = "1"
            os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if simulated:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=simulated)
    elif "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def overlap(step, x, path):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step(x)
        torch.cuda.synchronize()
    profile.export_chrome_trace(path)
    return round(traces.overlap(*traces.spans(path)), 3)


def measure(options, engine):
    """Yields a row for each number of tokens."""
    torch.compiler.reset()  # or the engines before this one would use up its recompilations
    gc.collect()
    base = torch.cuda.memory_allocated() if ON_GPU else 0  # what an earlier engine has left
    began, model = time.perf_counter(), engines.build(options, engine)
    if options.cap and ON_GPU:
        model.cpu()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(options.cap * 2**30 / torch.cuda.mem_get_info()[1])
    size, notes = sum(param.numel() for param in model.parameters()), {}
    step = engines.prepare(model, engine, options, notes)
    for tokens in options.tokens:
        times = []
        for number in range(options.warmup + options.steps):
            x = torch.randint(model.config.vocab_size, (max(tokens // 2048, 1), min(tokens, 2048)), device=DEVICE)
            if number == options.warmup and ON_GPU:
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            loss = step(x)
            if ON_GPU:
                torch.cuda.synchronize()
            times.append(round(1000 * (time.perf_counter() - start), 1))
        times = times[options.warmup :]
        row = {"suite": options.suite, "engine": engine, "tokens": tokens, "ms": round(statistics.median(times), 1)}
        row |= {"min": min(times), "max": max(times), "times": times, "loss": round(loss.item(), 3), "parameters": size}
        if ON_GPU:
            row["peak GiB"] = round((torch.cuda.max_memory_allocated() - base) / 2**30, 2)
            row["reserved GiB"] = round((torch.cuda.max_memory_reserved() - base) / 2**30, 2)
        if "held bytes" in notes:
            row["state GiB"] = round((notes["held bytes"] - base) / 2**30, 2)
        row |= {name: round(value, 2) for name, value in notes.items() if name.startswith("planned")}
        if options.trace and ON_GPU:
            row["overlap"] = overlap(step, x, f"{options.trace}/{engine}-rank{dist.get_rank()}.json")
        yield row | {"seconds": round(time.perf_counter() - began)}
    getattr(step, "close", lambda: None)()


def main(arguments=None):
    options = parse(arguments)
    if not dist.is_initialized():
        start_ranks(options.simulate_ranks)
    for engine in options.engines:
        for row in measure(options, engine):
            if dist.get_rank() == 0:
                print(json.dumps(row), flush=True)
                with open(options.rows or os.devnull, "a") as file:
                    print(json.dumps(row), file=file)
        gc.collect()
        if ON_GPU:
            torch.cuda.set_per_process_memory_fraction(1.0)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
