"""Under Accelerate, the main process saves, samples and casts alone, while the others train on, wait or end."""

import os

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

from tests.support import ranks
from tests.support.accelerate_runs import Job, data
from tests.support.harness import WIDTH, assert_same
from tests.support.ranks import DEVICE
from zero_core import adapter

STAGES = pytest.mark.parametrize("stage", [2, 3])


def assert_resumes_like_ddp(stage, folder, **options):
    """The checkpoint is from the end of the first epoch."""
    resumed = Job(stage, **options)
    resumed.accelerator.load_state(folder)
    actual = resumed.epoch().outcome()
    assert_same(actual, Job(None).epoch().epoch().outcome())


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize(("others", "background"), [("train", False), ("train", True), ("wait", False)])
def test_save_state_on_the_main_process(stage, others, background, tmp_path):
    job, folders = Job(stage, background), iter(tmp_path / str(step) for step in range(1, 5))

    def save():
        if job.accelerator.is_main_process:
            job.accelerator.save_state(next(folders))
        if others == "wait":
            job.accelerator.wait_for_everyone()

    actual = job.epoch(save).epoch(save).outcome()
    job.wait_for_files()
    assert_same(actual, Job(None).epoch().epoch().outcome())
    assert_resumes_like_ddp(stage, tmp_path / "2")


def save_and_end(stage, background, folder):
    job = Job(stage, background).epoch()
    if job.accelerator.is_main_process:
        job.accelerator.save_state(folder)
    job.accelerator.end_training()


@pytest.mark.parametrize(("stage", "background"), [(2, True), (3, False), (3, True)])
def test_save_state_while_the_others_end_training(stage, background, tmp_path):
    ranks.run(2, save_and_end, fresh=True, stage=stage, background=background, folder=tmp_path)
    ranks.run(2, assert_resumes_like_ddp, stage=stage, folder=tmp_path)


@pytest.mark.ranks(4)
@STAGES
@pytest.mark.parametrize("automatic", [False, True])
def test_save_state_on_the_main_process_of_each_machine(stage, automatic, tmp_path):
    project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=automatic)
    job, folders = Job(stage, project_config=project), (tmp_path / "checkpoints" / f"checkpoint_{i}" for i in range(4))

    def save():
        if job.accelerator.is_local_main_process:
            job.accelerator.save_state(next(folders))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accelerate.PartialState(), "local_process_index", dist.get_rank() % 2)
        assert job.accelerator.is_local_main_process == (dist.get_rank() in (0, 2))
        job.epoch(save).epoch(save).wait_for_files()
    assert sorted(os.listdir(tmp_path / "checkpoints")) == [f"checkpoint_{i}" for i in range(4)]
    assert_resumes_like_ddp(stage, tmp_path / "checkpoints" / "checkpoint_1")


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("background", [False, True])
def test_automatic_names_and_their_limit(stage, background, tmp_path):
    def project():
        return ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=2)

    job = Job(stage, background, project_config=project())
    job.epoch(lambda: job.accelerator.is_main_process and job.accelerator.save_state())
    job.accelerator.save_state()  # The ranks have made different numbers of saves so far.
    job.wait_for_files()
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["checkpoint_1", "checkpoint_2"]
    assert_resumes_like_ddp(stage, None, project_config=project())


@pytest.mark.ranks(2, 3)
@STAGES
def test_hooks_that_take_the_weights_out(stage, tmp_path):
    def save(models, weights, folder):
        calls.append(dist.get_rank())
        weights.pop()
        torch.save(models[0].state_dict(), f"{folder}/own.pt")

    def load(models, folder):
        models.pop().load_state_dict(torch.load(f"{folder}/own.pt"))

    job, calls = Job(stage).epoch(), []
    job.accelerator.register_save_state_pre_hook(save)
    job.accelerator.register_load_state_pre_hook(load)
    if job.accelerator.is_main_process:
        job.accelerator.save_state(tmp_path)
    straight = job.epoch().outcome()
    assert calls == ([0] if job.accelerator.is_main_process else [])
    job.accelerator.load_state(tmp_path)
    assert_same(job.epoch().outcome(), straight, 0)
    assert_same(straight, Job(None).epoch().epoch().outcome())


@pytest.mark.ranks(2)
@STAGES
def test_a_hook_hands_its_weights_to_safetensors(stage, tmp_path):
    job, path = Job(stage, mixed_precision="bf16").epoch(), tmp_path / "own.safetensors"
    masters = adapter.stored_state_dict(job.model, keep=True)
    job.accelerator.register_save_state_pre_hook(lambda models, weights, folder: save_file(weights.pop(), path))
    if job.accelerator.is_main_process:
        job.accelerator.save_state(tmp_path)
    job.wait_for_files()
    assert_same(load_file(path), masters, 0)


@pytest.mark.ranks(2, 3)
@STAGES
def test_sampling_on_the_main_process_before_a_loader_agrees_on_its_seed(stage):
    results = []
    for each in (stage, None):
        job, samples = Job(each, loader=DataLoader(data(36).dataset, batch_size=3, shuffle=True)), []
        for _ in range(3):
            job.epoch()
            if job.accelerator.is_main_process:
                with torch.no_grad():
                    samples.append(job.plain(job.plain(torch.ones(WIDTH, device=DEVICE))))
        results.append([job.outcome(), samples])
        job.accelerator.wait_for_everyone()
    assert_same(*results)


@pytest.mark.ranks(2)
@STAGES
def test_casting_to_fp32_on_the_main_process_keeps_the_masters_in_training(stage, tmp_path):
    """Under DDP the weights are fp32 already, so scripts make this call freely before they save."""
    expected = Job(stage, mixed_precision="bf16").epoch().epoch().outcome()
    job = Job(stage, mixed_precision="bf16").epoch()
    masters = job.outcome()[0]
    if job.accelerator.is_main_process:
        assert_same(job.plain.to(torch.float32).state_dict(), {key: value.float() for key, value in masters.items()}, 0)
    # Rank 0 makes its next forward with fp32 weights. Masters that were rounded would be off by up to 4e-3.
    assert_same(job.epoch().outcome(), expected, 2e-4)


CASTS = {"float": torch.float32, "half": torch.float16, "cpu": torch.float32}


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("cast", CASTS)
def test_casting_on_the_main_process_before_end_training(stage, precision, cast):
    job = Job(stage, mixed_precision=precision).epoch()
    masters = adapter.stored_state_dict(job.model, keep=True)
    if job.accelerator.is_main_process:
        saved = {name: value.clone() for name, value in getattr(job.plain, cast)().state_dict().items()}
    job.accelerator.detach()  # It is what end_training does before it destroys the process group.
    if not job.accelerator.is_main_process:
        assert_same(job.plain.state_dict(), masters, 0)
        return
    expected = {name: value.to(CASTS[cast]) for name, value in masters.items()}
    assert_same(job.plain.state_dict(), expected, 0)
    if (precision, cast) == ("bf16", "cpu"):  # Moving the weights does not widen them.
        expected = {name: value.bfloat16() for name, value in masters.items()}
    assert_same(saved, expected, 0)
