"""`plain-zero plan`. test_offload.py checks its estimate of each kind against a running engine."""

import re

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, LlamaConfig

import zero_core
from tests.support.harness import adamw, live_bytes
from tests.support.llamas import llama
from tests.support.ranks import DEVICE
from zero_core._commands import _plan
from zero_core._commands._cli import main as command


@pytest.fixture
def plan(tmp_path, capsys):
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)  # of 7B parameters

    def run(*flags, model=tmp_path, status=0):
        assert command(["plan", str(model), *map(str, flags)]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("flags", "best"),
    [
        ("--gpus 8 --gpu-memory 80", "stage=2"),
        ("--gpus 8 --gpu-memory 24", "stage=3"),
        ("--gpus 1 --gpu-memory 80", "stage=2, offload_optimizer=True, offload_fraction=0.45"),
        ("--gpus 1 --gpu-memory 24 --lora 16", "stage=2"),
        ("--gpus 1 --gpu-memory 8 --lora 16", "stage=3, offload_params=True"),
        ("--gpus 1 --gpu-memory 8", "stage=3, offload_optimizer=True, offload_params=True"),
        (
            "--gpus 1 --gpu-memory 8 --host-memory 64",
            "stage=3, offload_optimizer=True, offload_params=True, offload_path=DIR, offload_host_gb=32",
        ),
    ],
)
def test_it_recommends_the_fastest_that_fits(plan, flags, best):
    output = plan(*flags.split())
    assert output.endswith(f"fits: {best}\n") and "Left out: activations" in output


def test_figures_and_refusals(plan, tmp_path):
    output = plan("--gpus", 8, "--gpu-memory", 80, "--machines", 2, model=tmp_path / "config.json")
    assert "6,738,415,616 parameters" in output
    assert re.search(rf"stage=2 +{6738415616 * (2 + 14 / 8) / 2**30:.2f}", output)
    assert re.search(rf"stage=2, offload_optimizer=True +12.55 +\S+ +{6738415616 * 7 / 2**30:.2f}", output)
    assert "Nothing fits" in plan("--gpus", 1, "--gpu-memory", 8, "--host-memory", 64, "--disk", 50)
    assert "its folder or its config.json" in plan("--gpus", 1, "--gpu-memory", 8, model=tmp_path / "no", status=1)
    assert "do not divide evenly" in plan("--gpus", 3, "--gpu-memory", 8, "--machines", 2, status=1)
    with pytest.raises(SystemExit):
        plan("--gpus", 0, "--gpu-memory", 8)


@pytest.mark.parametrize("place", ["pipeline", "pipeline/unet", "pipeline/unet/config.json"])
@pytest.mark.sampled(slice(0, 1))
def test_a_diffusers_model(plan, place, tmp_path):
    from diffusers import UNet2DModel

    with torch.device("meta"):
        unet = UNet2DModel()
    unet.save_config(tmp_path / "pipeline" / "unet")
    assert f"{unet.num_parameters():,} parameters" in plan("--gpus", 2, "--gpu-memory", 8, model=tmp_path / place)
    assert "fits: stage=2" in plan("--gpus", 2, "--gpu-memory", 8, "--lora", 4, model=tmp_path / place)


def test_its_adapters_are_those_of_peft(tmp_path):
    GPT2Config(n_layer=2, n_embd=24, n_head=2, vocab_size=50).save_pretrained(tmp_path)
    planned = _plan.meta_model(str(tmp_path), torch.float32, 4)
    real = get_peft_model(
        _plan.meta_model(str(tmp_path), torch.float32, None), LoraConfig(r=4, target_modules="all-linear")
    )
    assert sum(p.numel() for p in planned.parameters() if p.requires_grad) == real.get_nb_trainable_parameters()[0]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("lora", [None, 16])
@pytest.mark.sampled(slice(1))
def test_each_row_is_what_a_run_holds(lora, tmp_path):
    sizes, folder = {"hidden_size": 128, "intermediate_size": 352}, tmp_path / str(dist.get_rank())
    llama(4, **sizes).config.save_pretrained(folder)
    job = _plan.Job(2, 1, 2**40, None, 0, accumulates=True)
    for row in _plan.rows(_plan.meta_model(str(folder), torch.bfloat16, lora), torch.bfloat16, job):
        base, model, x = live_bytes(), llama(4, **sizes).bfloat16(), torch.ones(1, 2, dtype=torch.long, device=DEVICE)
        model = get_peft_model(model, LoraConfig(r=lora, target_modules="all-linear")) if lora else model
        optimizer = adamw(param for param in model.parameters() if param.requires_grad)
        settings = row.settings | ({"offload_path": folder} if row.disk else {})
        engine = zero_core.shard(model, optimizer, param_dtype=torch.bfloat16, device=DEVICE, **settings)
        for _ in range(2):
            model(x, labels=x).loss.backward()
        optimizer.step()
        assert engine.memory().total == pytest.approx(row.state + (row.disk or row.cpu), rel=0.03), row
        assert sum(sizes.get("disk", 0) for sizes in engine.memory().values()) == pytest.approx(row.disk, rel=0.03)
        if not row.cpu or DEVICE == "cuda":  # on the CPU the tensors that Python reaches include the copy buffers
            assert live_bytes() - base == pytest.approx(row.state, rel=0.05, abs=2**14), row
        del model, optimizer, engine
