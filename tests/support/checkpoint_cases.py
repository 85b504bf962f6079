"""Models to save and load, and the checks that also run with offloading and on a mesh."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import nn

import zero_core
from tests.support.harness import WIDTH, Run, Tower, adamw, assert_same, settings_for
from tests.support.optimizer_cases import MAKERS
from tests.support.precision_cases import four_bit_tower
from tests.support.ranks import DEVICE
from zero_core import ZeroError

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"


def everything(engine, *optimizers):
    return [engine.full_state_dict(), *({**o.state_dict(), "param_groups": None} for o in optimizers)]


def snapshot(engine, *optimizers):
    run = Run()
    run.note(everything(engine, *optimizers))
    return run.records[0]


def trained(stage=2, steps=2, make=adamw, model=None, **settings):
    run = Run(settings_for(stage, **settings))
    model, optimizer = run.start(model, make)
    train(model, optimizer, range(steps))
    return run.engines[model], optimizer


def train(model, optimizer, steps):
    """The same six samples a step, however many ranks share them. One block is used now and then, one never."""
    for step in steps:
        batch = torch.randn(6, WIDTH, generator=torch.Generator().manual_seed(step)).to(DEVICE)
        mine = batch[dist.get_rank() :: dist.get_world_size()]
        model(mine, route=[0, 1] if step % 3 == 1 else [0]).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.9


class Normed(Tower):
    """BatchNorm's statistics differ between ranks."""

    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.BatchNorm1d(WIDTH), nn.Parameter(torch.tensor(0.5))
        self.blocks[0].norm.requires_grad_(False)
        self.blocks[1].up.weight = self.blocks[0].up.weight

    def forward(self, x, route):
        return super().forward(self.norm(x), route) * self.gain


def check_resume_is_bit_identical_and_saving_changes_nothing(stage, kind, dtype, tmp_path):
    results = []
    for mode in ("straight", "saves", "resumes"):
        torch.manual_seed(mode == "resumes")
        engine, optimizer = trained(stage, 0 if mode == "resumes" else 3, MAKERS[kind], Normed(), param_dtype=dtype)
        if mode == "saves":
            engine.save(tmp_path / "at3", extra={"step": 3, "seen": torch.arange(4)})
        if mode == "resumes":
            assert_same(engine.load(tmp_path / "at3"), {"step": 3, "seen": torch.arange(4)}, 0)
        train(engine.model, optimizer, range(3, 6))
        assert engine.model.blocks[2].up.weight not in optimizer.state
        results.append(snapshot(engine, optimizer))
    assert_same(results[1], results[0], 0)
    assert_same(results[2], results[0], 0)


def check_adapter_only(base, tmp_path):
    def start(stage, base_seed=0):
        torch.manual_seed(base_seed)
        net = Tower(3, 64) if base == "fp32" else four_bit_tower()
        torch.manual_seed(stage)
        model = get_peft_model(net, LoraConfig(r=1, target_modules=["up"], init_lora_weights=False)).to(DEVICE)
        return zero_core.shard(model, **settings_for(stage, param_dtype=torch.bfloat16 if stage == 2 else None))

    engine = start(2)
    engine.save(tmp_path / "small", adapter_only=True)
    engine.save(tmp_path / "all")
    size = lambda name: sum(f.stat().st_size for f in (tmp_path / name).rglob("*.safetensors"))  # noqa: E731
    assert size("small") < size("all") / 3
    for folder, other in (("small", start(3)), ("all", start(3, base_seed=int(base == "fp32")))):
        other.load(tmp_path / folder)
        assert_same(other.full_state_dict(), engine.full_state_dict(), 0)

    with pytest.raises(ZeroError, match="trained on another base"):
        start(3, base_seed=1).load(tmp_path / ("small" if base == "fp32" else "all"))
    other = start(3)
    weight = other.model.base_model.model.head.weight
    weight.data[3, :2] = weight.data[3, :2].flip(0)
    with pytest.raises(ZeroError, match=r"trained on another base: base_model.model.head.weight differ"):
        other.load(tmp_path / "small")


def fixture_program(stage):
    """tests/fixtures/format-1 is this, saved on two ranks with extra={"step": 2}. Never regenerate it."""
    model = nn.Sequential(nn.Linear(3, 7), nn.BatchNorm1d(7), nn.Linear(7, 2)).to(DEVICE)
    model[0].bias.requires_grad_(False)
    optimizers = adamw(model[:2].parameters()), torch.optim.Adafactor(model[2].parameters())
    return zero_core.shard(model, *optimizers, **settings_for(stage)), optimizers


def on_rank_0(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()
