"""The README's Accelerate recipe with the stock import, stopped and resumed. It ends with a save by rank 0 alone."""

import sys

import torch
from accelerate import Accelerator, PartialState
from torch import nn
from torch.utils.data import DataLoader

out, connected = sys.argv[1], PartialState().num_processes
accelerator = Accelerator()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(7, 33), nn.Tanh(), nn.Linear(33, 1))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(torch.randn(24, 7), 3))


def epoch():
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    return accelerator.get_state_dict(model)


epoch()
accelerator.save_state(f"{out}/state")
straight = epoch()
accelerator.load_state(f"{out}/state")
epoch()
if accelerator.is_main_process:
    steps = optimizer.state_dict()["state"][0]["step"]
    torch.save(
        {"straight": straight, "resumed": model.state_dict(), "ranks": connected, "steps": steps}, f"{out}/result.pt"
    )
