"""A LoRA fine-tune with Accelerate. The stage comes from the launcher's file:

accelerate launch --config_file examples/configs/zero2.yaml examples/accelerate_lora.py      # GPUs
accelerate launch --config_file examples/configs/zero2_cpu.yaml examples/accelerate_lora.py  # two CPU ranks
"""

import itertools

import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

import common
from accelerate_zero import Accelerator


@torch.no_grad()
def held_out_loss(accelerator, model, loader):
    model.eval()
    losses = [accelerator.gather_for_metrics(model(x, labels=x).loss.expand(len(x))) for x in loader]
    model.train()
    return torch.cat(losses).mean().item()


def main():
    options = common.parser(__doc__).parse_args()
    accelerator = Accelerator()
    torch.manual_seed(0)
    train, held_out = common.sequences(options)
    model = common.lora_model(options, on_gpu=accelerator.device.type == "cuda")
    ddp = common.ddp_bytes(model)
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], options.lr)
    loaders = DataLoader(train, options.batch_size, shuffle=True), DataLoader(held_out, 1)
    model, optimizer, train, held_out = accelerator.prepare(model, optimizer, *loaders)

    before = held_out_loss(accelerator, model, held_out)
    batches = itertools.islice((x for _ in itertools.count() for x in train), options.steps)
    for x in (progress := tqdm(batches, total=options.steps, disable=not accelerator.is_main_process)):
        optimizer.zero_grad()
        loss = model(x, labels=x).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}")
    memory = accelerator.engine(model).memory()
    after = held_out_loss(accelerator, model, held_out)

    accelerator.end_training()  # the model is a plain one again
    if accelerator.is_main_process:
        model.save_pretrained(options.out)
        common.report(before, after, memory, ddp, options.out)


if __name__ == "__main__":
    main()
