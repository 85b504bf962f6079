"""A Lightning job for Slurm. With --hold, its first run waits in the third batch's backward for the requeue signal."""

import os
import sys
import time
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_zero  # noqa: F401

out, is_first_run = Path(sys.argv[1]), "SLURM_RESTART_COUNT" not in os.environ


def wait_for_signal(_):
    (out / "waiting").touch()
    while not (out / "signalled").exists():
        time.sleep(0.1)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.batches = nn.Sequential(nn.Linear(7, 33), nn.Tanh(), nn.Linear(33, 1)), []

    def training_step(self, _, index):
        self.batches.append(index)
        y = self.net(torch.randn(3, 7, generator=torch.Generator().manual_seed(10 * index + self.global_rank)))
        if "--hold" in sys.argv and is_first_run and index == 2:
            y.register_hook(wait_for_signal)
        if "--hold" in sys.argv and is_first_run and index == 3:
            time.sleep(600)  # until Slurm ends this run
        return y.square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


trainer = lightning.Trainer(
    accelerator="cpu", strategy="zero3", devices=2, max_epochs=1, default_root_dir=out, enable_progress_bar=False
)
trainer.fit(module := Module(), DataLoader(range(12)))
if trainer.is_global_zero:
    torch.save({"weights": module.state_dict(), "batches": module.batches}, out / "partial.pt")
    (out / "partial.pt").rename(out / "result.pt")
