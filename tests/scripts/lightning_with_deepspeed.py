"""As in Lightning's guide to DeepSpeed. It starts its own second rank. Arguments: a strategy, an output folder."""

import sys

import deepspeed
import lightning
import torch
from deepspeed.ops.adam import FusedAdam
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import nn
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def configure_model(self):
        self.block, self.head = nn.Sequential(nn.Linear(7, 33), nn.Tanh()), nn.Linear(33, 1)

    def training_step(self, x):
        if isinstance(self.trainer.strategy, DeepSpeedStrategy):
            return self.head(deepspeed.checkpointing.checkpoint(self.block, x)).square().mean()
        return self.head(self.block(x)).square().mean()

    def configure_optimizers(self):
        if isinstance(self.trainer.strategy, DeepSpeedStrategy):
            return FusedAdam(self.parameters(), 0.01, eps=0.01, weight_decay=0.1)
        return torch.optim.AdamW(self.parameters(), 0.01, eps=0.01, weight_decay=0.1)


strategy, out = sys.argv[1:]
lightning.seed_everything(0)
loader = DataLoader(torch.randn(24, 7), 3)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, **quiet)
trainer.fit(module := Module(), loader)
torch.save(
    [module.state_dict(), trainer.optimizers[0].state_dict()["state"][0]["exp_avg"]],
    f"{out}/{strategy}.{trainer.global_rank}",
)
