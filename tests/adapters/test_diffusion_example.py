"""examples/accelerate_diffusion_lora.py, which knows nothing of plain-zero, against itself under DDP."""

import functools

import accelerate
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import accelerate_zero
from tests.support import ranks
from tests.support.accelerate_runs import reset
from tests.support.harness import assert_same
from tests.support.processes import launch

pytestmark = pytest.mark.skipif(ranks.DEVICE != "cpu", reason="these start CPU ranks")
# The checkpoint is from the middle of the first epoch. With this epsilon, a wrong scale shows in the weights.
OPTIONS = "--steps", 5, "--save-every", 3, "--validate-every", 2, "--lr", 0.02, "--adam-epsilon", 0.001
FILES = "lora", "lora_ema", "samples-4"


def run_example(stage, arguments):
    """On warm ranks, whose process group has to outlive the script."""
    import accelerate_diffusion_lora as example

    reset()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accelerate.PartialState, "destroy_process_group", lambda *_: dist.barrier())
        if stage:
            plugin = accelerate_zero.ZeroPlugin(stage)
            patch.setattr(example, "Accelerator", functools.partial(accelerate_zero.Accelerator, zero_plugin=plugin))
        example.main([str(argument) for argument in arguments])


def results(folder):
    return {name: load_file(folder / f"{name}.safetensors") for name in FILES}


def trained(stage, folder, *options):
    ranks.run(2, run_example, stage=stage, arguments=(*OPTIONS, "--out", folder, *options))
    return results(folder)


@pytest.fixture(scope="module")
def under_ddp(tmp_path_factory):
    return functools.cache(lambda *options: trained(None, tmp_path_factory.mktemp("ddp"), *options))


@pytest.mark.parametrize("stage", [pytest.param(2, marks=pytest.mark.exhaustive), 3])
@pytest.mark.exhaustive
def test_the_launched_script_equals_ddp_and_resumes(stage, under_ddp, tmp_path):
    config, script = f"examples/configs/zero{stage}_cpu.yaml", "examples/accelerate_diffusion_lora.py"
    output = launch("accelerate-zero", "--config", config, script, *OPTIONS, "--out", tmp_path)
    assert f"plain-zero: stage {stage} on 2 ranks" in output
    straight = results(tmp_path)
    assert all(value.abs().max() > 1e-3 for value in straight["lora"].values())
    assert_same(straight, under_ddp(), 2e-5)
    assert_same(trained(stage, tmp_path / "resumed", "--resume", tmp_path / "checkpoint-3"), straight, 0)


@pytest.mark.parametrize("stage", [2, 3])
def test_bf16_is_close_to_ddp_and_resumes(stage, under_ddp, tmp_path):
    bf16 = "--mixed-precision", "bf16"
    straight = trained(stage, tmp_path, *bf16)
    assert all(value.dtype == torch.float32 for value in straight["lora"].values())
    for name, tolerance in zip(FILES, (0.005, 0.005, 0.03)):
        assert_same(straight[name], under_ddp(*bf16)[name], tolerance)
    assert_same(trained(stage, tmp_path / "resumed", *bf16, "--resume", tmp_path / "checkpoint-3"), straight, 0)
