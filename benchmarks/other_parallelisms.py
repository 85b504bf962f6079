"""Step time under tensor or context parallelism, beside FSDP2 in the same layout.

    torchrun --nproc-per-node 4 benchmarks/other_parallelisms.py --kind tp
    torchrun --nproc-per-node 4 benchmarks/other_parallelisms.py --kind cp    # torch has this only for GPUs

Groups of two ranks split the model or the sequence, and the rest is data parallelism. All engines see the same tokens,
so their last losses should agree.
"""

import argparse
import contextlib
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM

import engines
import zero_core
from engines import DEVICE, DTYPE


def build(engine, options, mesh):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(engines.llama_config(options.model)).to(DEVICE)
    for block in engines.blocks(model) if options.kind == "tp" else ():
        plan = {"self_attn.[qkv]_proj": ColwiseParallel(), "self_attn.o_proj": RowwiseParallel()}
        plan |= {
            "mlp.gate_proj": ColwiseParallel(),
            "mlp.up_proj": ColwiseParallel(),
            "mlp.down_proj": RowwiseParallel(),
        }
        parallelize_module(block, mesh["tp"], plan)
    if engine.startswith("fsdp2"):
        over = mesh["dp"] if options.kind == "tp" else dist.init_device_mesh(DEVICE, (dist.get_world_size(),))
        settings = {"mp_policy": fsdp.MixedPrecisionPolicy(DTYPE, DTYPE), "reshard_after_forward": engine == "fsdp2"}
        for module in (*engines.blocks(model), model):
            fsdp.fully_shard(module, mesh=over, **settings)
        groups = [{"params": params} for params in by_mesh(model)]
        return model, torch.optim.AdamW(groups, 1e-4, fused=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    zero_core.shard(model, optimizer, stage=int(engine[4]), param_dtype=DTYPE, device_mesh=mesh)
    return model, optimizer


def by_mesh(model):
    """torch's own clip and fused optimizers take only DTensors of one mesh at a time."""
    groups = {}
    for param in model.parameters():
        groups.setdefault(param.device_mesh, []).append(param)
    return list(groups.values())


def clip(engine, model):
    if not engine.startswith("fsdp2"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return
    norms = [torch.nn.utils.get_total_norm([param.grad for param in params]) for params in by_mesh(model)]
    norm = torch.stack([each.full_tensor() if isinstance(each, DTensor) else each for each in norms]).norm()
    for params in by_mesh(model):
        torch.nn.utils.clip_grads_with_norm_(params, 1.0, norm)


def measure(engine, options, mesh):
    model, optimizer = build(engine, options, mesh)
    generator, times = torch.Generator().manual_seed(mesh.get_local_rank("dp")), []
    for _ in range(3 + options.steps):
        tokens = torch.randint(model.config.vocab_size, (1, options.tokens + 1), generator=generator).to(DEVICE)
        x, y, positions = (
            tokens[:, :-1].clone(),
            tokens[:, 1:].clone(),
            torch.arange(options.tokens, device=DEVICE)[None],
        )
        splitting = contextlib.nullcontext()
        if options.kind == "cp":
            splitting = context_parallel(mesh["cp"], buffers=[x, y, positions], buffer_seq_dims=[1, 1, 1])
        start = time.perf_counter()
        with splitting:
            logits = model(x, position_ids=positions, attention_mask=torch.ones_like(x)).logits
            loss = torch.nn.functional.cross_entropy(logits[0].float(), y[0])
            loss.backward()
        clip(engine, model)
        optimizer.step()
        optimizer.zero_grad()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return times[3:], loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kind", choices=("tp", "cp"), default="tp")
    parser.add_argument("--model", choices=engines.SHAPES, default="36m")
    parser.add_argument("--tokens", type=int, default=4096 if DEVICE == "cuda" else 32)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--turns", type=int, default=2)
    options = parser.parse_args()
    engines.start_ranks()
    mesh = dist.init_device_mesh(DEVICE, (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", options.kind))
    results = {engine: [] for engine in ("fsdp2-kept", "zero2", "fsdp2", "zero3")}
    for _ in range(options.turns):
        for engine, turns in results.items():
            turns.append(measure(engine, options, mesh))
    if dist.get_rank() == 0:
        print("| | ms | last loss |\n|---|---|---|")
        for engine, turns in results.items():
            times = [ms for each, _ in turns for ms in each]
            spread = f"{statistics.median(times):,.0f} ({min(times):,.0f} to {max(times):,.0f})"
            print(f"| {engines.NAMES[engine]} | {spread} | {turns[-1][1]:.5f} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
