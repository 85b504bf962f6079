"""At stage 3 each framework loads a model in shards, where it would for DeepSpeed or FSDP, and saves it likewise."""

import argparse
import gc
import importlib.util
import json
import os
from unittest import mock

import filelock
import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, modeling_utils

import accelerate_zero
import zero_core
from accelerate_zero import ZeroPlugin, _fsdp, _plugin
from lightning_zero import ZeroFabricStrategy
from tests.support import accelerate_runs, lightning_runs
from tests.support.harness import Tower, adamw, assert_same
from tests.support.lightning_runs import DDP, Module, cluster, fitted, outcome
from tests.support.llamas import llama
from tests.support.loading import everything_counts, pretrained, share_released
from tests.support.ranks import DEVICE
from zero_core._model import building
from zero_core._storage import machine


def launched(section, folder):
    settings = _plugin.launch_settings({"deepspeed_config": section}, "a.yaml", argparse.Namespace(), folder)
    _plugin.launch.cache_clear()
    return mock.patch.dict(os.environ, {_plugin.LAUNCH_VARIABLE: json.dumps(settings)})


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ({"zero_stage": 3, "zero3_init_flag": True}, 1),
        ({"zero_stage": 3}, 1),
        ({"zero_stage": 3, "zero3_init_flag": False}, 0),
        ({"zero_stage": 2, "zero3_init_flag": True}, 0),
    ],
)
@pytest.mark.sampled(slice(0, None, 2))
def test_zero3_init_flag(section, expected, tmp_path):
    folder = pretrained(llama(), tmp_path)

    def load():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    state = load().state_dict()
    with everything_counts(), launched(section, tmp_path), mock.patch.object(building, "PATIENCE", 0.5):
        accelerate_runs.reset()
        accelerator = accelerate_zero.Accelerator()
        dist.barrier()
        with mock.patch.object(building, "PATIENCE", 60):
            model = load()
        assert share_released(model) == expected
        if accelerator.is_main_process:
            assert_same(load().state_dict(), state, 0)
        with accelerator.main_process_first():
            late = load()
        accelerator.wait_for_everyone()
        for name, each in {"first": model, "late": late}.items():
            accelerator.save_model(accelerator.prepare(each), tmp_path / name)
            accelerator.wait_for_everyone()
            saved = load_file(tmp_path / name / "model.safetensors")
            assert len(saved) == len(state) - 1 and all(value.equal(state[key]) for key, value in saved.items())
        del accelerator
        gc.collect()
        assert share_released(load()) == 0
    _plugin.launch.cache_clear()


@pytest.mark.ranks(2)
def test_ranks_that_load_in_turn_and_a_model_that_only_workers_run(tmp_path):
    folder, tokens = pretrained(llama(), tmp_path), torch.arange(4).view(1, 4)

    def load():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)

    with everything_counts(), launched({"zero_stage": 3}, tmp_path):
        accelerate_runs.reset()
        accelerator = accelerate_zero.Accelerator()
        with mock.patch.object(building, "PATIENCE", 0.1):
            with filelock.FileLock(tmp_path / "lock", timeout=30):
                whole = load()
            dist.barrier()
            with mock.patch.object(machine, "has_room", return_value=False), accelerator.main_process_first():
                too_large = load()
        dist.barrier()
        assert (share_released(whole), share_released(too_large)) == (0, 1)

        helper, model = load(), Tower()
        assert share_released(helper) == 1
        workers = {"num_workers": 1, "multiprocessing_context": "fork"}
        loader = DataLoader([0, 1], collate_fn=lambda _: helper(tokens).logits.detach(), **workers)
        loader = accelerator.prepare(loader, model, adamw(model.parameters()))[0]
        assert_same(next(iter(loader)), whole(tokens).logits.detach(), 0)
    _plugin.launch.cache_clear()


def test_the_flags_of_the_launchers_files(tmp_path):
    key = "fsdp_cpu_ram_efficient_loading"
    assert [_fsdp.loads_sharded(settings, "a.yaml") for settings in ({}, {key: True}, {key: False})] == [1, 1, 0]
    with pytest.raises(ValueError, match="zero3_init_flag must be true or false, not 'maybe'"):
        launched({"zero_stage": 3, "zero3_init_flag": "maybe"}, tmp_path)
    section = {
        "offload_optimizer_device": "nvme",
        "offload_optimizer_nvme_path": "/Fast",
        "offload_param_nvme_path": "none",
    }
    with launched(section | {"zero_stage": 2}, tmp_path):
        assert ZeroPlugin(offload_host_gb=2)._resolved().offload_path == "/Fast"
    _plugin.launch.cache_clear()


@pytest.mark.ranks(2)
def test_training_arguments_load_train_and_save_without_a_whole_model(tmp_path):
    folder, write, in_own_memory = pretrained(llama(), tmp_path), modeling_utils.safe_save_file, []

    def noting(tensors, *args, **kwargs):
        in_own_memory.extend(key for key, value in tensors.items() if value.untyped_storage().resizable())
        write(tensors, *args, **kwargs)

    def trained(cls, name, **options):
        accelerate_runs.reset()
        options |= {"max_steps": 2, "per_device_train_batch_size": 2, "use_cpu": DEVICE == "cpu", "adam_epsilon": 0.01}
        arguments = transformers.TrainingArguments(tmp_path / name, learning_rate=0.02, disable_tqdm=True, **options)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
        loaded = share_released(model)
        trainer = cls(model, arguments, train_dataset=accelerate_runs.texts(8))
        trainer.train()
        trainer.save_model()
        dist.barrier()
        shares = loaded, share_released(model) > 0.7
        logits = model(torch.ones(1, 3, dtype=torch.long, device=DEVICE)).logits
        return [load_file(tmp_path / name / "model.safetensors"), logits], shares

    sharded_trainer = accelerate_zero.Trainer
    expected, shares = trained(transformers.Trainer, "ddp")
    assert shares == (0, False)
    with everything_counts(), mock.patch.object(modeling_utils, "safe_save_file", noting):
        result, shares = trained(sharded_trainer, "zero", deepspeed={"zero_optimization": {"stage": 3}})
    assert shares == (1, True) and not in_own_memory
    assert_same(result, expected)


@pytest.mark.ranks(2)
def test_configure_model_equals_ddp(tmp_path):
    class Late(Module):
        def __init__(self):
            super().__init__()
            self.net = None

        def configure_model(self):
            with torch.device("cpu"):  # as stage 3 does anyway, so that DDP too draws from the CPU's generator
                self.net = self.net or Tower()

    expected = outcome(*fitted(DDP, Late))
    with everything_counts():
        trainer, module = fitted("zero3", Late)
        assert trainer.strategy.engine is None and share_released(module) > 0.7
        assert_same(outcome(trainer, module), expected)
        torch.jit.trace(module.net, x := torch.ones(1, 13))(x)
        assert all(type(param) is torch.nn.Parameter for param in module.parameters())
        lightning_runs.trainer_for(DDP, max_epochs=1).fit(module, lightning_runs.data())

        fitted("zero3", Late)[0].save_checkpoint(tmp_path / "after.ckpt")
    assert_same(Late.load_from_checkpoint(tmp_path / "after.ckpt").state_dict(), expected["weights"])


@pytest.mark.ranks(2)
def test_init_module_on_all_ranks_and_on_one():
    expected = Tower()
    (fabric := lightning.Fabric(strategy=ZeroFabricStrategy(3), **cluster("lightning.fabric"))).launch()
    with everything_counts():
        if fabric.global_rank == 1:
            torch.manual_seed(0)
            with fabric.init_module():
                assert_same(Tower().state_dict(), expected.state_dict(), 0)
        fabric.barrier()
        torch.manual_seed(fabric.global_rank)
        with fabric.init_module():
            model = Tower()
        assert share_released(model) == 1
        fabric.setup(model, adamw(model.parameters()))
    assert_same(model.state_dict(), expected.state_dict(), 0)


@pytest.mark.ranks(2)
@pytest.mark.skipif(importlib.util.find_spec("datasets") is None, reason="needs datasets")
def test_a_model_that_first_runs_in_the_workers_of_datasets_map(tmp_path):
    import datasets

    folder, rows = pretrained(llama(), tmp_path), datasets.Dataset.from_dict({"ids": [[3, 4], [5, 6]]})
    with everything_counts(), zero_core.sharded_init():
        scorer, other = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))

    def score(row):
        return {"score": scorer(torch.tensor([row["ids"]])).logits.sum().item()}

    scored = rows.map(score, num_proc=2, keep_in_memory=True)
    assert (share_released(scorer), share_released(other)) == (0, 1)
    assert list(scored["score"]) == pytest.approx([score(row)["score"] for row in rows])
