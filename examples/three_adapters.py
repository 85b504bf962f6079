"""Three LoRA adapters in one graph, each reading the same text at its own length, in a plain PyTorch loop.

The adapter for the shortest pieces runs four times a step, the next twice, the last once. No flag says so.

torchrun --nproc-per-node 2 examples/three_adapters.py --stage 3
"""

import torch
import torch.distributed as dist
from tqdm import trange

import common
import zero_core

PIECES = {"default": 1, "halves": 2, "quarters": 4}


def losses(model, x):
    by_adapter = {}
    for adapter, pieces in PIECES.items():
        model.set_adapter(adapter)
        by_adapter[adapter] = sum(model(piece, labels=piece).loss for piece in x.chunk(pieces, dim=1)) / pieces
    model.set_requires_grad(list(PIECES))  # set_adapter froze the others, and torch would drop their gradients
    return by_adapter


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--stage", type=int, default=2, choices=[1, 2, 3])
    parser.set_defaults(steps=10, batch_size=1)
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    train, held_out = common.sequences(options)
    model = common.lora_model(options, on_gpu=device == "cuda")
    for adapter in list(PIECES)[1:]:
        model.add_adapter(adapter, common.lora_config())
    model.set_requires_grad(list(PIECES))
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], options.lr)
    engine = zero_core.shard(model, optimizer, stage=options.stage, device=device)
    rank = dist.get_rank() if dist.is_initialized() else 0

    with torch.no_grad():
        before = losses(model, held_out[:4].to(device))
    random = torch.Generator().manual_seed(rank)
    for _ in trange(options.steps, disable=rank != 0):
        x = train[torch.randint(len(train), (options.batch_size,), generator=random)].to(device)
        sum(losses(model, x).values()).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        after = losses(model, held_out[:4].to(device))

    if rank == 0:
        model.save_pretrained(options.out)
        for adapter in PIECES:
            print(f"Held-out loss of {adapter}: {before[adapter]:.3f} before, {after[adapter]:.3f} after")
    engine.barrier()  # at stage 3, rank 0 needs the others' shards to save
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
