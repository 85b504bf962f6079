"""What the LoRA examples share: options, text, the model and the report."""

import argparse
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

logging.disable_progress_bar()


def parser(description):
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    options.add_argument("--data", type=Path, help="a UTF-8 text file (default: Python's reference manual)")
    options.add_argument("--out", type=Path, default=Path("outputs/adapter"), help="where the adapter goes")
    options.add_argument("--steps", type=positive, default=20)
    options.add_argument("--batch-size", type=positive, default=2, help="sequences a rank")
    options.add_argument("--length", type=positive, default=96, help="tokens a sequence")
    options.add_argument("--lr", type=float, default=1e-3)
    return options


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def sequences(options):
    """Training and held-out sequences of tokens. Every tenth is held out, up to 16."""
    try:
        text = options.data.read_text("utf-8-sig") if options.data else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"--data must be a UTF-8 text file: {error}")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids, dtype=torch.long)
    count, needed = len(tokens) // options.length, max(10, 2 * int(os.environ.get("WORLD_SIZE", 1)))
    if count < needed:
        sys.exit(f"The text has {len(tokens)} tokens, not the {needed * options.length} needed. Lower --length.")
    rows = tokens[: count * options.length].view(count, -1)
    rows = rows[torch.randperm(count, generator=torch.Generator().manual_seed(0))]
    held_out = min(count // 10, 16)
    return rows[held_out:], rows[:held_out]


def lora_model(options, on_gpu):
    """In fp32 on the CPU, where bf16 can be many times slower."""
    dtype = torch.bfloat16 if on_gpu else torch.float32
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    return get_peft_model(base, lora_config()).train()


def lora_config():
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def ddp_bytes(model):
    """What DDP holds after backward: weights and, for trainable ones, gradients and Adam's two moments."""
    return sum(p.numel() * p.element_size() * (4 if p.requires_grad else 1) for p in model.parameters())


def report(before, after, memory, ddp, out):
    print(f"\nHeld-out loss: {before:.3f} before, {after:.3f} after")
    print(f"Memory a rank after backward, activations aside:\n{memory}\nDDP would hold {ddp / 2**20:,.1f} MiB")
    print(f"Adapter saved. Load it with peft.AutoPeftModelForCausalLM.from_pretrained({str(out)!r})")
