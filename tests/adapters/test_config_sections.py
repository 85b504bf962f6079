"""The optimizers and schedules that only DeepSpeed has, from a config, under each framework."""

import pytest
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from deepspeed_zero.runtime.lr_schedules import WarmupLR

from accelerate_zero import ZeroPlugin
from lightning_zero import ZeroStrategy
from tests.support import accelerate_runs, lightning_runs
from tests.support.accelerate_runs import accelerator_for, data, epoch, new_model, trainer_for
from tests.support.harness import Tower, adamw, assert_same
from tests.support.ranks import DEVICE
from zero_core import ZeroConfig
from zero_core.adapter import deepspeed_files

CYCLE = {"type": "OneCycle", "params": {"cycle_min_lr": 0.001, "cycle_max_lr": 0.01, "cycle_first_step_size": 3}}
OPTIMIZERS = [
    {"type": "Muon", "params": {"eps": 0.01}},
    {"type": "Lamb", "params": {"eps": 0.01}},
    {"type": "Adam", "params": {"eps": 0.01, "bias_correction": False}},
]
TOLERANCE = 1e-5 if DEVICE == "cpu" else 1e-3  # On a GPU, Muon iterates in fp16.


def config_with(optimizer):
    return {"zero_optimization": {"stage": 3}, "optimizer": optimizer, "scheduler": CYCLE}


def by_hand(config, model):
    """The same two objects, for a script that gives them to DDP."""
    sections = ZeroConfig.from_deepspeed(config).sections
    optimizer = deepspeed_files.build_optimizer(sections.optimizer, model.parameters(), {}, None, [model])
    return optimizer, deepspeed_files.build_scheduler(sections.scheduler, optimizer, {}, None)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda section: section["type"])
def test_accelerate(optimizer):
    config = config_with(optimizer)
    accelerator, model = accelerator_for(ZeroPlugin(config=config)), Tower()
    dummy = DummyOptim(model.parameters())
    actual = epoch(accelerator, *accelerator.prepare(model, dummy, data(), DummyScheduler(dummy)))

    stock, model = accelerator_for(None), Tower()
    optimizer, schedule = by_hand(config, model)
    assert_same(actual, epoch(stock, *stock.prepare(model, optimizer, data()), schedule), TOLERANCE)


@pytest.mark.ranks(2)
def test_accelerate_steps_a_scripts_deepspeed_schedule_once_an_update():
    accelerator, model = accelerator_for(ZeroPlugin(2), gradient_accumulation_steps=2), Tower()
    schedule = WarmupLR(optimizer := adamw(model.parameters()), warmup_num_steps=10)
    epoch(accelerator, *accelerator.prepare(model, optimizer, data(24), schedule))
    assert schedule.state_dict() == {"last_batch_iteration": 1}


@pytest.mark.ranks(2)
def test_trainer_and_its_resume(tmp_path):
    config = config_with(OPTIMIZERS[0])
    stock = trainer_for(None, model := new_model(), tmp_path / "ddp")
    stock.optimizer, stock.lr_scheduler = by_hand(config, model)
    stock.train()
    for checkpoint in None, str(tmp_path / "checkpoint-2"):
        trainer = trainer_for(ZeroPlugin(config=config), new_model(), tmp_path)
        trainer.train(checkpoint)
        assert_same(trainer.model.state_dict(), model.state_dict(), TOLERANCE)
        assert_same(accelerate_runs.history(trainer), accelerate_runs.history(stock), 10 * TOLERANCE)


@pytest.mark.ranks(2)
def test_lightning():
    config = config_with(OPTIMIZERS[0])

    class Configured(lightning_runs.Module):
        def configure_optimizers(self):
            return None

    class ByHand(lightning_runs.Module):
        def configure_optimizers(self):
            optimizer, schedule = by_hand(config, self)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    expected = lightning_runs.outcome(*lightning_runs.fitted(lightning_runs.DDP, ByHand))
    trainer, module = lightning_runs.fitted(ZeroStrategy(config=config), Configured)
    assert_same(module.state_dict(), expected["weights"], TOLERANCE)
    assert trainer.lr_scheduler_configs[0].scheduler.state_dict() == {"last_batch_iteration": 7}
