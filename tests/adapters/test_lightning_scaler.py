"""Lightning's Trainer and Fabric scale the loss as a DeepSpeed config says."""

import lightning
import pytest
import torch
import torch.distributed as dist

from lightning_zero import ZeroFabricStrategy, ZeroStrategy
from tests.support.harness import WIDTH, Tower, adamw
from tests.support.lightning_runs import cluster, data, trainer_for
from tests.support.ranks import DEVICE

CONFIG = {"zero_optimization": {"stage": 2}, "fp16": {"initial_scale_power": 4}}


def overflowing_loss(model):
    return model(torch.ones(1, WIDTH, device=DEVICE)).sum() * (torch.inf if dist.get_rank() else 1)


class Overflows(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Tower(1)

    def training_step(self, batch):
        return overflowing_loss(self.net)

    def configure_optimizers(self):
        return adamw(self.parameters())


@pytest.mark.ranks(2)
def test_the_trainer_keeps_the_hysteresis_across_a_resume(tmp_path):
    scales = []
    for steps, checkpoint in ((1, None), (2, tmp_path / "last")):
        plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE))
        trainer = trainer_for(ZeroStrategy(config=CONFIG), plugin=plugin, max_epochs=steps, limit_train_batches=1)
        trainer.fit(Overflows(), data(), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last")
        scales.append(plugin.scaler.get_scale())
    assert scales == [16, 8]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("config", "own", "expected"),
    [
        (CONFIG, {}, [16, 8]),
        ({"fp16": {"enabled": True}}, {}, [2**16, 2**15]),
        ({"fp16": {"enabled": True}}, {"init_scale": 64}, [32, 16]),
        (None, {}, [2**15, 2**14]),
    ],
)
def test_fabric_follows_the_file_unless_only_the_script_has_settings(config, own, expected):
    options = cluster("lightning.fabric")
    plugin = lightning.fabric.plugins.MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, **own))
    options["plugins"].append(plugin)
    fabric = lightning.Fabric(strategy=ZeroFabricStrategy(config=config), **options)
    fabric.launch()
    model, scales = Tower(1), []
    model, optimizer = fabric.setup(model, adamw(model.parameters()))
    for _ in expected:
        fabric.backward(overflowing_loss(model))
        optimizer.step()
        optimizer.zero_grad()
        scales.append(plugin.scaler.get_scale())
    assert scales == expected
