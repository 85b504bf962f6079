"""What sharding costs where only Python counts: LoRA on a 16-layer Llama of width 32, on one CPU thread.

    python benchmarks/python_overhead.py
    torchrun --nproc-per-node 2 benchmarks/python_overhead.py    # beside DDP

The engines take turns, ten steps at a time, and each turn is compared with the peer's turn before it.
"""

import argparse
import itertools
import os
import statistics
import time

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import zero_core

PARTS = ("forward", "backward", "clip", "step", "zero_grad")


def prepare(stage, fused=True):
    """Returns a function that takes one step, and gives the seconds of each part. Stage 0 is unsharded."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = LlamaConfig(**sizes, num_hidden_layers=16, vocab_size=256, tie_word_embeddings=True, use_cache=False)
    model = get_peft_model(LlamaForCausalLM(config), LoraConfig(r=16, target_modules="all-linear"))
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer, x = torch.optim.AdamW(params, 1e-5, fused=fused), torch.zeros(1, 8, dtype=torch.long)
    if stage:
        zero_core.shard(model, optimizer, stage=stage)
    elif dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    def step():
        clock = [time.perf_counter()]
        loss = model(x, labels=x).loss
        for part in (loss.backward, lambda: torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step):
            clock.append(time.perf_counter())
            part()
        clock.append(time.perf_counter())
        optimizer.zero_grad()
        clock.append(time.perf_counter())
        return [end - start for start, end in itertools.pairwise(clock)]

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=20)
    options = parser.parse_args()
    os.environ["PLAIN_ZERO_LOG"] = "warning"
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    peer = "DDP" if dist.is_initialized() else "plain torch"
    steps = {f"{peer}, fused AdamW": prepare(0), f"{peer}, default AdamW": prepare(0, None)}
    steps |= {f"stage {stage}": prepare(stage) for stage in (2, 3)}
    turns = {name: [] for name in steps}
    for _ in range(options.turns + 1):
        for name, step in steps.items():
            turns[name].append([1000 * statistics.median(part) for part in zip(*[step() for _ in range(10)])])

    if os.environ.get("RANK", "0") == "0":
        print(f"| ms | {' | '.join(PARTS)} | all | ratio | its quartiles |\n" + "|---" * 9 + "|")
        baseline = next(iter(turns.values()))
        for name, own in turns.items():
            low, ratio, high = statistics.quantiles([sum(a) / sum(b) for a, b in zip(own[1:], baseline[1:])])
            parts = [statistics.median(part) for part in zip(*own[1:])]
            cells = " | ".join(f"{ms:.1f}" for ms in (*parts, sum(parts)))
            print(f"| {name} | {cells} | {ratio:.2f} | {low:.2f} to {high:.2f} |")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
