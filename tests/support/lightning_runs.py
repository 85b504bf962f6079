"""Small training runs under Lightning."""

import importlib.util
import logging
import warnings

import lightning
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader

from tests.support.harness import WIDTH, Tower, adamw, assert_same
from tests.support.ranks import DEVICE

DDP = "ddp_find_unused_parameters_true"


def cluster(package="lightning.pytorch"):
    """Arguments that fit a Trainer or Fabric to the ranks that are already running."""
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel("ERROR")
    environment = importlib.import_module(f"{package}.plugins.environments").TorchElasticEnvironment()
    world = dist.get_world_size()
    devices, nodes = (world, 1) if DEVICE == "cpu" else (1, world)
    return {"accelerator": DEVICE, "devices": devices, "num_nodes": nodes, "plugins": [environment]}


def trainer_for(strategy, package="lightning.pytorch", plugin=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 1}
    saves = any(isinstance(callback, callbacks.ModelCheckpoint) for callback in options.get("callbacks", ()))
    options = cluster(package) | quiet | {"max_epochs": 2, "enable_checkpointing": saves} | options
    options["plugins"] += [plugin] if plugin else []
    return importlib.import_module(package).Trainer(strategy=strategy, **options)


def data(count=24, width=WIDTH, **options):
    return DataLoader(torch.randn(count, width, generator=torch.Generator().manual_seed(1)), batch_size=3, **options)


class Steps:
    def __init__(self, dropout=0.0):
        super().__init__()
        self.save_hyperparameters({"dropout": dropout})
        self.net, self.dropout, self.error = Tower(), nn.Dropout(dropout), torchmetrics.MeanMetric()

    def loss(self, x, **options):
        return (self.net(self.dropout(x), **options).float() - 0.5).square().mean()

    def training_step(self, x, index):
        self.log("train", loss := self.loss(x, route=[0, 1] if index % 2 else [0]), sync_dist=True)
        return loss

    def validation_step(self, x):
        self.error.update(self.loss(x))
        self.log("error", self.error)

    test_step = validation_step

    def predict_step(self, x):
        return self.net(x)

    def configure_optimizers(self):
        optimizer = adamw([param for param in self.parameters() if param.requires_grad])
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Module(Steps, lightning.LightningModule):
    pass


def outcome(trainer, module):
    states = [optimizer.state_dict()["state"] for optimizer in trainer.optimizers]
    metrics = {name: value.float() for name, value in trainer.callback_metrics.items()}
    return {"weights": module.state_dict(), "state": states, "metrics": metrics}


def fitted(strategy, make=Module, callbacks=list, ckpt_path=None, loaders=None, **options):
    torch.manual_seed(0)
    module, trainer = make(), trainer_for(strategy, callbacks=callbacks(), **options)
    trainer.fit(module, *loaders or (data(), data(6)), ckpt_path=ckpt_path)
    return trainer, module


def assert_like_ddp(stage, tolerance=1e-5, reference=None, **options):
    expected = outcome(*fitted(DDP, **options | (reference or {})))
    assert_same(outcome(*fitted(f"zero{stage}", **options)), expected, tolerance)
