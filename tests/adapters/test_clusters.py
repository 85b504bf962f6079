"""The frameworks' timeouts, Lightning's requeue under Slurm, and saves without a shared folder."""

import os
import signal
from datetime import timedelta
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import InitProcessGroupKwargs
from accelerate.utils import ProjectConfiguration
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.connectors import signal_connector
from torch.utils.data import DataLoader

import accelerate_zero
import deepspeed_zero
from accelerate_zero import ZeroPlugin
from lightning_zero import ZeroStrategy
from tests.support import accelerate_runs, deepspeed_resumes, lightning_runs
from tests.support.accelerate_runs import accelerator_for, reset
from tests.support.checkpoint_cases import on_rank_0, snapshot
from tests.support.harness import WIDTH, Tower, adamw, assert_same, settings_for
from tests.support.lightning_runs import trainer_for
from tests.support.ranks import DEVICE
from tests.support.stores import LOCAL, needs_proc, on_machines, url_of
from zero_core import ZeroError, adapter
from zero_core._checkpoint.folder import Destination


@pytest.mark.ranks(1)
def test_the_frameworks_timeout_counts_unless_the_settings_have_one(tmp_path):
    handlers = [InitProcessGroupKwargs(timeout=timedelta(hours=2))]
    for plugin, given, expected in ((ZeroPlugin(), handlers, 7200), (ZeroPlugin(timeout=50), handlers, 50)):
        accelerator = accelerator_for(plugin, kwargs_handlers=given)
        assert accelerator.engine(accelerator.prepare(Tower())).config.timeout == expected
    assert accelerator_for(ZeroPlugin(), kwargs_handlers=[InitProcessGroupKwargs()]).zero_config.timeout == 1800
    reset()
    arguments = transformers.TrainingArguments(tmp_path, ddp_timeout=5000, use_cpu=DEVICE == "cpu", report_to=[])
    assert accelerate_zero.Trainer(Tower(), arguments).accelerator.zero_config.timeout == 5000
    reset()


class Killed(Exception):
    pass


class Module(lightning.LightningModule):
    def __init__(self, signal_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.signal_at, self.steps = Tower(), signal_at, []

    def training_step(self, _, index):
        if any(name.startswith("hpc_ckpt") for name in os.listdir(self.trainer.default_root_dir)) and self.signal_at:
            raise Killed
        self.steps.append(index)
        x = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(10 * index + self.global_rank))
        hidden = self.net.blocks[0](x.to(self.device))
        if (index, self.global_rank) == (self.signal_at, 1):  # in the middle of a backward, and on one rank first
            hidden.register_hook(lambda _: signal.raise_signal(signal.SIGUSR1))
        return self.net(hidden).square().mean()

    def configure_optimizers(self):
        return adamw(self.parameters())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [3, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_a_requeue_signal_saves_between_two_steps_and_the_next_job_resumes(stage, tmp_path):
    world, rank = str(dist.get_world_size()), str(dist.get_rank())
    slurm = {"NTASKS": world, "NTASKS_PER_NODE": world if DEVICE == "cpu" else "1", "PROCID": rank, "JOB_ID": "7"}
    slurm |= {"LOCALID": os.environ["LOCAL_RANK"], "NODEID": "0" if DEVICE == "cpu" else rank, "JOB_NAME": "train"}

    def fit(module, folder):
        folder.mkdir(exist_ok=True)
        strategy = ZeroStrategy(async_checkpoints=True, **settings_for(stage))
        options = {"max_epochs": 1, "accumulate_grad_batches": 2, "default_root_dir": folder}
        trainer = trainer_for(strategy, plugins=[SLURMEnvironment()], **options)
        trainer.fit(module, DataLoader(range(8 * int(world))))
        return module.state_dict(), trainer.optimizers[0].state_dict()["state"]

    variables = mock.patch.dict(os.environ, {f"SLURM_{name}": value for name, value in slurm.items()})
    with variables, mock.patch.object(signal_connector, "call", return_value=0) as scontrol:
        straight = fit(Module(), tmp_path / "straight")
        with pytest.raises(Killed):
            fit(Module(signal_at=2), tmp_path / "requeued")
        assert scontrol.call_args_list == [mock.call(["scontrol", "requeue", "7"])] * (rank == "0")
        on_rank_0(Destination(tmp_path / "requeued/hpc_ckpt_2.ckpt").claim)  # as a save that was killed leaves it
        assert_same(fit(resumed := Module(), tmp_path / "requeued"), straight, 0)
        assert resumed.steps == [4, 5, 6, 7]


@needs_proc
@pytest.mark.ranks(3)
def test_save_on_each_node_gives_each_machine_a_whole_checkpoint(tmp_path):
    def start():
        accelerator = accelerator_for(ZeroPlugin(3), project_config=ProjectConfiguration(save_on_each_node=True))
        return accelerator, *accelerate_runs.prepared(accelerator)

    with on_machines(tmp_path, "abb"):
        run = start()
        for _ in range(2):
            accelerate_runs.epoch(*run)
            run[0].save_state(LOCAL / "last")
        expected = accelerate_runs.epoch(*run)
        (resumed := start())[0].load_state(LOCAL / "last")
        assert_same(accelerate_runs.epoch(*resumed), expected, 0)
    assert [len(os.listdir(tmp_path / name / "last")) for name in "ab"] == [2, 2]


@needs_proc
@pytest.mark.ranks(2)
def test_the_trainers_save_on_each_node(tmp_path):
    model = accelerate_runs.llama(1)
    with on_machines(tmp_path, "ab"):
        accelerate_runs.trainer_for(
            ZeroPlugin(3), model, LOCAL, save_on_each_node=True, max_steps=2, save_steps=2
        ).train()
        saved, _ = adapter.read_weights(LOCAL / "checkpoint-2", trusted=False)
        assert_same({name: value.clone() for name, value in saved.items()}, model.state_dict(), 0)
    reset()


@needs_proc
@pytest.mark.ranks(2)
def test_deepspeeds_node_local_storage(tmp_path):
    engine, resumed = (deepspeed_resumes.engine_for(deepspeed_zero, "stage3", seed=seed) for seed in (0, 1))
    deepspeed_resumes.train(engine, range(2))
    with on_machines(tmp_path, "ab"):
        engine.save_checkpoint(LOCAL)
        with pytest.raises(ZeroError, match=r"rank 0 finds .*latest, and rank 1 does not"):
            resumed.load_checkpoint(LOCAL)
        engine.config["checkpoint"] = {"use_node_local_storage": True}
        if dist.get_rank() == 0:
            engine.save_checkpoint(LOCAL)
        resumed.load_checkpoint(LOCAL)
    assert_same(*(snapshot(each.zero_engine, each.basic_optimizer) for each in (resumed, engine)), 0)


@pytest.mark.ranks(2)
def test_lightning_saves_to_an_object_store_and_resumes_from_it(tmp_path):
    url = url_of(tmp_path)
    saving = {"callbacks": lambda: [ModelCheckpoint(url, save_last=True)]}
    expected = lightning_runs.outcome(*lightning_runs.fitted("zero3", max_epochs=3))
    lightning_runs.fitted("zero3", **saving)
    dist.barrier()
    assert sorted(os.listdir(tmp_path)) == ["epoch=1-step=8.ckpt", "last.ckpt"]
    with mock.patch.object(lightning_runs.Module, "on_train_epoch_start") as epochs:
        trainer, module = lightning_runs.fitted("zero3", ckpt_path=f"{url}/last.ckpt", max_epochs=3, **saving)
    assert epochs.call_count == 1
    assert_same(lightning_runs.outcome(trainer, module), expected, 0)
    loaded = lightning_runs.Module.load_from_checkpoint(f"{url}/last.ckpt")
    assert_same(loaded.state_dict(), expected["weights"], 0)
