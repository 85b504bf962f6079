"""Runs that DeepSpeed started on two ranks go on here, by each way of loading, as they went on under DeepSpeed."""

import argparse
import os

import lightning
import pytest
import torch
import torch.distributed as dist

import accelerate_zero
import deepspeed_zero as deepspeed
import zero_core
from accelerate_zero import ZeroPlugin
from lightning_zero import ZeroStrategy
from tests.support import deepspeed_resumes as runs
from tests.support.accelerate_runs import accelerator_for, reset
from tests.support.checkpoint_cases import on_rank_0
from tests.support.deepspeed_resumes import SAVED, STEPS, recorded, unpacked
from tests.support.harness import assert_same
from tests.support.lightning_runs import cluster, trainer_for
from tests.support.ranks import DEVICE
from zero_core import adapter
from zero_core._commands._cli import main as command

VARIANTS = [name for name in runs.ENGINES if "-" in name]


def sample(names, *by_default):
    return [pytest.param(name, marks=() if name in by_default else pytest.mark.exhaustive) for name in names]


def assert_like_deepspeeds(model, optimizer, expected, tolerance=1e-5):
    engine = adapter.engine_of(model)
    weights = engine.full_state_dict() if engine else model.state_dict()
    assert weights.keys() == expected["weights"].keys()
    for name, value in expected["weights"].items():
        assert_same(weights[name].to(value.dtype), value, tolerance, name)  # in 16 bits if DeepSpeed gave no master
    if optimizer is not None:
        params = [param for group in optimizer.param_groups for param in group["params"]]
        states = {params[index]: state for index, state in optimizer.state_dict()["state"].items()}
        for name, value in expected["exp_avg"].items():
            assert_same(states[model.get_parameter(name)]["exp_avg"], value, tolerance, f"exp_avg of {name}")


def resume_engine(name, folder, stage=None):
    # Where the checkpoint lacks the frozen weights, they have to be the same from the start.
    engine = runs.engine_for(deepspeed, name, seed=0 if "no-frozen" in name else 1, stage=stage)
    expected = recorded(name)
    path, client = engine.load_checkpoint(unpacked(name, folder), load_module_strict="no-frozen" not in name)
    assert_like_deepspeeds(engine.module, engine.basic_optimizer, expected["saved"], tolerance=0)
    skipped = int("fp16" in name)
    assert (engine.global_steps, engine.skipped_steps) == (SAVED + skipped, skipped)
    assert engine.global_samples == engine.global_steps * runs.BATCH
    runs.train(engine, range(SAVED, STEPS))
    assert engine.get_lr()[:2] == pytest.approx(expected["lr"])
    has_fp16 = "fp16" in name or (name == "stage2-muon" and DEVICE == "cuda")  # On a GPU Muon iterates in it.
    tolerance = 1e-2 if "bf16" in name else 2e-3 if has_fp16 else 1e-5
    if name != "stage0-fp16":  # There DeepSpeed on the CPU divided its gradients by the loss scale once too often.
        assert_like_deepspeeds(engine.module, engine.basic_optimizer, expected["final"], tolerance)
    if "fp16" in name:
        assert runs.later_scales(engine, name) == expected["scales"]
    return path, client


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_load_checkpoint_goes_on_as_deepspeed_did(stage, tmp_path):
    path, client = resume_engine(f"stage{stage}", tmp_path)
    assert path.endswith("mp_rank_00_model_states.pt") and os.path.isfile(path)
    expected = runs.client_state() | {"rank": dist.get_rank() if stage == 3 and dist.get_world_size() == 2 else 0}
    assert_same(client.pop("best"), expected.pop("best"), 0)
    assert {key: client[key] for key in expected} == expected
    assert client["history"]["a new key"] == [] and client["ds_config"]["zero_optimization"]["stage"] == stage


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", sample(VARIANTS, "stage0-bf16", "stage2-groups", "stage2-muon", "stage3-fp16"))
def test_each_kind_of_checkpoint_goes_on(name, tmp_path):
    resume_engine(name, tmp_path)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("name", runs.GPU_ENGINES)
def test_a_run_on_a_gpu_goes_on(name, tmp_path):
    resume_engine(name, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.ranks(2)
@pytest.mark.parametrize(("name", "stage"), [("stage0", 3), ("stage2-groups", 3), ("stage3-groups", 2)])
def test_the_stage_may_change(name, stage, tmp_path):
    resume_engine(name, tmp_path, stage)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("inside", ["", "latest", "global_step3", "global_step3/mp_rank_00_model_states.pt"])
def test_the_core_takes_the_folder_or_a_tag_into_torchs_optimizer(inside, tmp_path):
    model = runs.Net(seed=1).to(DEVICE)
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad])
    client = zero_core.shard(model, optimizer, stage=3).load(unpacked("stage2", tmp_path) / inside)
    assert client.keys() == runs.client_state().keys()
    assert_like_deepspeeds(model, optimizer, recorded("stage2")["saved"], tolerance=0)
    assert optimizer.param_groups[0]["eps"] == 1e-3 and "bias_correction" not in optimizer.param_groups[0]
    assert_same(optimizer.state[model.gain]["step"], torch.tensor(float(SAVED)), 0)


@pytest.mark.ranks(2)
def test_an_optimizer_that_comes_after_the_load_gets_the_state(tmp_path):
    model, name = runs.Net(seed=1).to(DEVICE), "stage1-elastic"
    engine = zero_core.shard(model, stage=2)
    engine.load(unpacked(name, tmp_path))
    engine.add_optimizer(optimizer := torch.optim.AdamW(model.parameters()))
    assert_like_deepspeeds(model, optimizer, recorded(name)["saved"], tolerance=0)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", sample(runs.TRAINERS, "trainer2", "trainer3-lora"))
def test_the_trainer_of_transformers_goes_on(name, tmp_path):
    reset()
    folder = unpacked(name, tmp_path)
    trainer = runs.trainer_for(accelerate_zero.Trainer, name, folder, seed=1)
    ways = {"trainer1": True, "trainer2": str(folder / "checkpoint-3/global_step3")}
    trainer.train(resume_from_checkpoint=ways.get(name, str(folder / "checkpoint-3")))
    assert trainer.state.global_step == STEPS
    assert_like_deepspeeds(trainer.model, None, recorded(name)["final"])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("lost", sample(["global_step3", "scheduler.pt"], "global_step3"))
def test_the_trainer_does_not_go_on_without_its_optimizer_or_scheduler(lost, tmp_path):
    reset()
    folder = unpacked("trainer1", tmp_path) / "checkpoint-3"
    on_rank_0(lambda: (folder / lost).rename(tmp_path / "elsewhere"))
    trainer = runs.trainer_for(accelerate_zero.Trainer, "trainer1", folder.parent, seed=1)
    with pytest.raises(zero_core.ZeroError, match=f"Nothing was loaded.*{lost}"):
        trainer.train(resume_from_checkpoint=True)
    assert trainer.model.model.norm.weight.eq(1).all()


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("stage", [2, 3])
def test_load_state_goes_on(stage, tmp_path):
    plugin = ZeroPlugin(config=runs.accelerate_config(stage))
    accelerator = accelerator_for(plugin, step_scheduler_with_optimizer=False)
    model, optimizer, *rest = runs.prepared(accelerator, stage, seed=1)
    accelerator.load_state(unpacked(f"accelerate{stage}", tmp_path))
    runs.train_prepared(accelerator, model, optimizer, *rest, range(SAVED, STEPS))
    assert rest[-1].steps == STEPS
    assert_like_deepspeeds(model, optimizer.optimizer, recorded(f"accelerate{stage}")["final"])


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("stage", [2, 3])
def test_ckpt_path_goes_on(stage, tmp_path):
    trainer, module = trainer_for(ZeroStrategy(config=runs.config(stage))), runs.Lit(seed=1)
    trainer.fit(module, ckpt_path=unpacked(f"lightning{stage}", tmp_path))
    assert trainer.global_step == STEPS
    assert_like_deepspeeds(module, trainer.optimizers[0], recorded(f"lightning{stage}")["final"])


@pytest.mark.ranks(2)
def test_an_exported_ckpt_goes_on_under_ddp(tmp_path):
    folder, out = unpacked("lightning3", tmp_path), tmp_path / "plain.ckpt"
    on_rank_0(lambda: command(["export", str(folder), str(out)]))
    trainer, module = trainer_for("ddp", gradient_clip_val=1.0), runs.Lit(seed=1)
    module.configure_optimizers = lambda: runs.Lit.configure_optimizers(Trainable(module))
    trainer.fit(module, ckpt_path=out, weights_only=False)
    assert_like_deepspeeds(module, trainer.optimizers[0], recorded("lightning3")["final"])


class Trainable:
    """DeepSpeed's files do not say which frozen weights an optimizer was given."""

    def __init__(self, module):
        self.parameters = lambda: [param for param in module.parameters() if param.requires_grad]


@pytest.mark.parametrize("stage", [2, 3])
def test_load_from_checkpoint_needs_no_conversion(stage, tmp_path):
    module = runs.Lit.load_from_checkpoint(unpacked(f"lightning{stage}", tmp_path), seed=1)
    assert module.hparams.options == argparse.Namespace(width=5)
    assert_like_deepspeeds(module, None, recorded(f"lightning{stage}")["saved"], tolerance=0)


@pytest.mark.ranks(1, 3)
def test_fabric_goes_on(tmp_path):
    fabric = lightning.Fabric(strategy="zero3", **cluster("lightning.fabric"))
    fabric.launch()
    model, optimizer = fabric.setup(net := runs.Net(seed=1), plain := runs.adamw(net))
    fabric.load(unpacked("fabric", tmp_path), state := {"net": model, "adam": optimizer, "step": 0})
    runs.train_with_fabric(fabric, model, optimizer, range(state["step"], STEPS))
    assert_like_deepspeeds(net, plain, recorded("fabric")["final"])
