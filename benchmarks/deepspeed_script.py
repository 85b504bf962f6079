"""A script for DeepSpeed that knows nothing of plain-zero. It prints its losses and its step time.

    deepspeed --num_gpus 1 benchmarks/deepspeed_script.py
    deepspeed-zero --num_gpus 1 benchmarks/deepspeed_script.py

By default it trains a randomly initialised Llama of 1.24B parameters in bf16, to continue arithmetic progressions.
"""

import argparse
import gc
import json
import statistics
import time

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM

LENGTH = 1024
UNTIMED = 5  # steps
SIZES = {
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256},
    "tiny": {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 1000},
}


def config(args, stage):
    schedule = {"warmup_max_lr": 1e-4, "warmup_num_steps": 10, "warmup_type": "linear", "total_num_steps": args.steps}
    return {
        "train_micro_batch_size_per_gpu": args.rows,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "betas": [0.9, 0.95], "weight_decay": 0.1}},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
        "zero_optimization": {"stage": stage, "overlap_comm": True},
    }


def progressions(rows, generator):
    first, stride = (torch.randint(1, most, (rows, 1), generator=generator) for most in (200, 4))
    return (first + stride * torch.arange(LENGTH)) % 200


def train(args, stage):
    accelerator = deepspeed.get_accelerator()
    torch.manual_seed(0)
    with torch.device(accelerator.current_device_name()):
        shape = LlamaConfig(**SIZES[args.model], num_key_value_heads=8, tie_word_embeddings=True, use_cache=False)
        model = LlamaForCausalLM(shape).bfloat16()
    engine, _, _, _ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config(args, stage))

    generator, losses, times = torch.Generator().manual_seed(engine.global_rank), [], []
    for _ in range(args.steps):
        tokens = progressions(args.rows, generator).to(engine.device)
        accelerator.synchronize()
        start = time.perf_counter()
        loss = engine(tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        accelerator.synchronize()
        times.append(round(1000 * (time.perf_counter() - start), 1))
        losses.append(round(loss.item(), 4))
    if engine.global_rank == 0:
        timed = times[UNTIMED:]
        row = {"package": deepspeed.__name__, "stage": stage, "ms": statistics.median(timed)}
        print(json.dumps(row | {"range": [min(timed), max(timed)], "losses": losses}), flush=True)
    engine.destroy()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--local_rank", type=int)
    parser.add_argument("--model", choices=SIZES, default="1b")
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--rows", type=int, default=8, help=f"of {LENGTH} tokens, for each rank and step")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    if args.steps <= UNTIMED:
        parser.error(f"the first {UNTIMED} steps are not timed, so it takes more than that")
    deepspeed.init_distributed()
    for stage in args.stages:
        train(args, stage)
        gc.collect()
        deepspeed.get_accelerator().empty_cache()


if __name__ == "__main__":
    main()
