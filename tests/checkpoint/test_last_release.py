"""What the last release stored opens whole. make.py, beside the files, says how each was made."""

import dataclasses
import pickle
import zipfile

import pytest
import torch
from torch import nn

import zero_core
from accelerate_zero import ZeroPlugin
from tests.support.harness import assert_same, settings_for
from tests.support.processes import ROOT
from tests.support.ranks import DEVICE

STORED = ROOT / "tests" / "fixtures" / "release-0.1.0"


@pytest.mark.ranks(1)
def test_a_model_that_was_pickled_while_sharded_runs_and_shards_again():
    with zipfile.ZipFile(STORED / "model.pt") as archive:
        assert b"zero_core._hooks\nHook" in archive.read("archive/data.pkl")
    model = torch.load(STORED / "model.pt", weights_only=False)
    expected = torch.load(STORED / "model.expected.pt")
    assert all(type(param) is nn.Parameter and param.requires_grad for param in model.parameters())
    assert_same(model.state_dict(), expected["weights"], 0)
    model.load_state_dict(expected["weights"])  # this has hooks of its own
    assert_same(model(expected["input"]), expected["output"])

    engine = zero_core.shard(model.to(DEVICE), **settings_for(3))
    with torch.no_grad():
        assert_same(model(expected["input"].to(DEVICE)), expected["output"])
    assert_same(engine.full_state_dict(), expected["weights"], 0)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_bf16_checkpoint_of_two_ranks_keeps_its_masters_and_moments(stage):
    expected = torch.load(STORED / "checkpoint.expected.pt")
    weight = expected["masters"]["0.weight"]
    assert not torch.equal(weight, weight.bfloat16().float()), "rounded weights would pass for the masters"
    model = nn.Sequential(nn.Linear(3, 7), nn.LayerNorm(7), nn.Tanh(), nn.Linear(7, 2)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    engine = zero_core.shard(model, optimizer, **settings_for(stage, param_dtype=torch.bfloat16))

    assert engine.load(STORED / "checkpoint") == {"step": 2}
    assert_same(model.state_dict(), {name: value.bfloat16() for name, value in expected["masters"].items()}, 0)
    engine.detach()
    assert_same(model.state_dict(), expected["masters"], 0)
    assert_same(optimizer.state_dict()["state"], expected["optimizer"]["state"], 0)
    assert optimizer.param_groups[0]["lr"] == 0.02


def test_a_pickled_plugin_keeps_its_deepspeed_config():
    """The Trainer of transformers pickles one into training_args.bin."""
    plugin = pickle.loads((STORED / "plugin.pickle").read_bytes())
    assert type(plugin) is ZeroPlugin and plugin.async_checkpoints and not plugin.adapter_only
    assert vars(plugin).keys() == vars(ZeroPlugin()).keys()

    config = plugin.config
    assert type(config) is zero_core.ZeroConfig
    assert (config.stage, config.offload_optimizer, config.param_dtype) == (3, True, torch.bfloat16)
    assert (config.gradient_clipping, config.gradient_accumulation_steps) == (0.5, 4)
    assert config.replace() == config  # reads and validates every field

    sections = config.sections
    assert dataclasses.replace(sections) == sections
    assert (sections.precision, sections.micro_batch_size) == ("bf16", 2)
    assert (sections.optimizer.type, sections.scheduler.type) == ("adamw", "warmuplr")
    assert_same(sections.optimizer.params, {"lr": 0.003, "betas": [0.8, 0.95], "weight_decay": "auto"}, 0)
    assert sections.scheduler.params == {"warmup_max_lr": 0.003, "warmup_num_steps": 10}
