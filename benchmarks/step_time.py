"""Step time and peak memory of plain-zero beside its peers, on a randomly initialised Llama.

    python benchmarks/step_time.py --model 1b --tokens 8192,1024 --engines floor,fsdp2-kept,zero2
    python benchmarks/step_time.py --model 7b --tokens 1024 --simulate-ranks 8 --engines fsdp2,zero3
    torchrun --nproc-per-node 2 benchmarks/step_time.py --model 36m --tokens 32 --engines ddp,fsdp2,zero2,zero3

On a GPU the weights are bf16 with fp32 AdamW; on CPU all is fp32. Every engine clips the gradient norm at 1.
"""

import argparse
import gc
import os
import statistics
import time

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import zero_core

SHAPES = {  # width, layers, heads, key-value heads, MLP width, vocabulary, tied embeddings
    "36m": (512, 8, 8, 8, 1536, 8192, False),
    "1b": (2048, 16, 32, 8, 8192, 128256, True),
    "7b": (4096, 32, 32, 32, 11008, 32000, False),
}
FIELDS = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads intermediate_size vocab_size"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32


def build(options, engine):
    config = LlamaConfig(**dict(zip([*FIELDS.split(), "tie_word_embeddings"], SHAPES[options.model])), use_cache=False)
    torch.manual_seed(0)
    with torch.device("meta" if options.simulate_ranks else DEVICE):
        model = LlamaForCausalLM(config)
    if options.lora:
        adapters = LoraConfig(r=16, target_modules="all-linear")
        model = get_peft_model(model.to(DTYPE), adapters, autocast_adapter_dtype=engine != "floor")
    return model


def prepare(model, engine):
    """Returns the model's forward, and its optimizer or None."""

    def adamw(**options):
        return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, **options)

    if engine == "floor":  # forward and backward alone
        return model.to(DTYPE), None
    if engine in ("torch", "ddp"):
        forward = torch.nn.parallel.DistributedDataParallel(model) if engine == "ddp" else model
        return torch.autocast(DEVICE, DTYPE, enabled=DEVICE == "cuda")(forward), adamw(fused=True)
    if engine in ("fsdp2", "fsdp2-kept"):
        mesh = dist.device_mesh.init_device_mesh(DEVICE, (dist.get_world_size(),))
        options = {"mp_policy": MixedPrecisionPolicy(DTYPE, torch.float32), "reshard_after_forward": engine == "fsdp2"}
        for module in (*(m for m in model.modules() if type(m).__name__ == "LlamaDecoderLayer"), model):
            fully_shard(module, mesh=mesh, **options)
        if next(model.parameters()).is_meta:
            model.to_empty(device=DEVICE).init_weights()
        return model, adamw(fused=True)
    optimizer = adamw()
    zero_core.shard(model, optimizer, stage=int(engine.removeprefix("zero")), param_dtype=DTYPE, device=DEVICE)
    return model, optimizer


def synchronize():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def measure(options, engine):
    model = build(options, engine)
    forward, optimizer = prepare(model, engine)
    params = [param for param in model.parameters() if param.requires_grad]
    start_peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 0
    for tokens in options.tokens:
        times = []
        for step in range(options.warmup + options.steps):
            if step == options.warmup and DEVICE == "cuda":
                torch.cuda.reset_peak_memory_stats()
            x = torch.randint(model.config.vocab_size, (max(tokens // 2048, 1), min(tokens, 2048)), device=DEVICE)
            synchronize()
            began = time.perf_counter()
            forward(x, labels=x).loss.backward()
            if optimizer is not None:
                torch.nn.utils.clip_grad_norm_(params, 1.0)
                optimizer.step()
            (optimizer or model).zero_grad()
            synchronize()
            times.append(1000 * (time.perf_counter() - began))
        times, peak = times[options.warmup :], torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 0
        cells = [engine, tokens, f"{statistics.median(times):.1f}", f"{min(times):.1f} to {max(times):.1f}"]
        if dist.get_rank() == 0:
            print("|", " | ".join(map(str, cells)), f"| {peak / 2**30:.2f} | {start_peak / 2**30:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=SHAPES, default="1b")
    parser.add_argument("--lora", action="store_true", help="rank 16 on every linear layer")
    parser.add_argument("--tokens", type=lambda text: [int(n) for n in text.split(",")], default=[8192, 1024])
    parser.add_argument("--engines", default="floor,torch,fsdp2-kept,fsdp2,zero2,zero3")
    parser.add_argument("--simulate-ranks", type=int, help="be rank 0 of so many, without communication")
    parser.add_argument("--warmup", type=int, default=5)
    parser.add_argument("--steps", type=int, default=15)
    options = parser.parse_args()

    backend = "nccl" if DEVICE == "cuda" else "gloo"
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if options.simulate_ranks:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=options.simulate_ranks)
    elif "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    if dist.get_rank() == 0:
        print("| engine | tokens a rank | median ms | range | peak GiB | peak at start |\n" + "|---" * 6 + "|")
    for engine in options.engines.split(","):
        gc.collect()
        if DEVICE == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            assert torch.cuda.memory_allocated() < 2**28, "the previous engine still holds memory"
        measure(options, engine)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
