"""State that a checkpoint must not lose: that of optimizers which come after the load, and frozen DTensors."""

import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import zero_core
from accelerate_zero import ZeroPlugin
from tests.support import ranks
from tests.support.accelerate_runs import accelerator_for
from tests.support.checkpoint_cases import (
    FIXTURE,
    everything,
    fixture_program,
    on_rank_0,
    snapshot,
    train,
    trained,
)
from tests.support.harness import Tower, adamw, assert_same, settings_for
from tests.support.optimizer_cases import MAKERS
from tests.support.ranks import DEVICE
from zero_core import ZeroError
from zero_core._commands._cli import main as command


def tower(seed=0):
    torch.manual_seed(seed)
    return Tower().to(DEVICE)


def save_two_steps(folder, make=adamw):
    engine, _optimizer = trained(make=make, model=tower())  # An optimizer that is dropped is not saved.
    engine.save(folder)


def loaded(folder, stage=3, **options):
    engine = zero_core.shard(tower(1), **settings_for(stage))
    engine.load(folder, **options)
    return engine


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", ["adam", "adafactor"])
@pytest.mark.parametrize("way", ["add_optimizer", "shard", "first step"])
def test_state_reaches_a_late_optimizer_even_if_the_folder_is_gone(way, kind, tmp_path):
    save_two_steps(tmp_path / "a", MAKERS[kind])
    engine = loaded(tmp_path / "a")
    on_rank_0(lambda: shutil.rmtree(tmp_path / "a"))
    optimizer = MAKERS[kind](engine.model.parameters())
    if way == "add_optimizer":
        engine.add_optimizer(optimizer)
    elif way == "shard":
        engine = zero_core.shard(engine.model, optimizer, **settings_for(2))
    train(engine.model, optimizer, range(2, 5))
    expected = plain_training(MAKERS[kind], range(5))
    assert_same(engine.full_state_dict(), expected.state_dict())


def plain_training(make, steps, model=None):
    """Each rank trains on its share and the gradients are averaged by hand, which is what sharding must equal."""
    model = model or tower()
    optimizer = make(model.parameters())

    def average(*_):
        for param in model.parameters():
            if param.grad is not None:
                dist.all_reduce(param.grad.div_(dist.get_world_size()))

    optimizer.register_step_pre_hook(average)
    train(model, optimizer, steps)
    return model


@pytest.mark.ranks(2)
def test_some_optimizers_come_before_the_load_and_some_after():
    engine, optimizers = fixture_program(3)
    engine.load(FIXTURE)
    model = nn.Sequential(nn.Linear(3, 7), nn.BatchNorm1d(7), nn.Linear(7, 2)).to(DEVICE)
    model[0].bias.requires_grad_(False)
    first, second = adamw(model[:2].parameters()), torch.optim.Adafactor(model[2].parameters())
    other = zero_core.shard(model, second, **settings_for(2))
    other.load(FIXTURE)
    other.add_optimizer(first)
    assert_same(everything(other, first, second), everything(engine, *optimizers), 0)


@pytest.mark.ranks(2)
def test_a_save_before_the_optimizer_comes_warns_and_keeps_the_state_waiting(tmp_path):
    saved = trained()
    saved[0].save(tmp_path)
    engine = loaded(tmp_path)
    with pytest.warns(UserWarning, match="leaves out the state of AdamW"):
        engine.save(tmp_path)
    engine.add_optimizer(optimizer := adamw(engine.model.parameters()))
    assert_same(snapshot(engine, optimizer), snapshot(*saved), 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("lr", [0.001, 0.02])
def test_a_run_in_two_phases_resumes_the_optimizer_that_was_built_alike(lr, tmp_path):
    engine, first = trained(make=adamw, model=tower())
    train(engine.model, second := adamw(engine.model.parameters(), lr=lr), range(2, 3))
    engine.save(tmp_path)
    model = tower(1)
    resumed = zero_core.shard(model, optimizer := adamw(model.parameters(), lr=lr), **settings_for(3))
    with warnings.catch_warnings(record=True, action="always") as caught:
        resumed.load(tmp_path)
    is_ambiguous = lr == first.defaults["lr"]
    assert any("holds several optimizers that fit" in str(each.message) for each in caught) == is_ambiguous
    assert_same(optimizer.state_dict(), (first if is_ambiguous else second).state_dict(), 0)


@pytest.mark.ranks(2)
def test_as_many_optimizers_as_were_saved_resume_in_their_order_whatever_their_rates(tmp_path):
    engine, first = trained(make=adamw, model=tower())
    train(engine.model, second := adamw(engine.model.parameters(), lr=0.002), range(2, 3))
    engine.save(tmp_path)
    model = tower(1)
    optimizers = [adamw(model.parameters(), lr=lr) for lr in (0.002, 0.0002)]
    zero_core.shard(model, *optimizers, **settings_for(3)).load(tmp_path)
    assert_same([each.state_dict()["state"] for each in optimizers], [o.state_dict()["state"] for o in (first, second)])


OTHERS = {
    "state of AdamW, not of SGD": MAKERS["sgd"],
    "built with lr=0.02, not 0.001": lambda params: adamw(params, lr=0.001),
    "group 0 differs": lambda params: adamw(list(params)[1:]),
    None: adamw,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("message", OTHERS)
def test_fine_tuning_starts_afresh_and_says_so_unless_asked_to(message, tmp_path):
    save_two_steps(tmp_path)
    engine = loaded(tmp_path, optimizers=message is not None)
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(engine.model, OTHERS[message](engine.model.parameters()), range(2))
    assert [message in str(w.message) for w in caught if "plain-zero" in str(w.message)] == [True] * bool(message)
    expected = plain_training(OTHERS[message], range(2), plain_training(adamw, range(2)))
    assert_same(engine.full_state_dict(), expected.state_dict())


@pytest.mark.ranks(2)
def test_a_late_optimizer_keeps_what_the_loop_gave_it(tmp_path):
    save_two_steps(tmp_path)
    engine = loaded(tmp_path)
    optimizer = adamw(engine.model.parameters())
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.warns(UserWarning, match="keeps its lr=0.5"):
        engine.add_optimizer(optimizer)
    assert (optimizer.param_groups[0]["lr"], optimizer.state[engine.model.head.bias]["step"]) == (0.5, 2)

    state, engine = trained(steps=1)[1].state_dict(), loaded(tmp_path)
    (optimizer := adamw(engine.model.parameters())).load_state_dict(state)
    with pytest.warns(UserWarning, match="keeps the state that it has"):
        engine.add_optimizer(optimizer)
    assert_same(optimizer.state_dict(), state, 0)


@pytest.mark.ranks(2)
def test_accelerate_prepares_the_optimizer_after_load_state(tmp_path):
    accelerator, model = accelerator_for(ZeroPlugin(stage=2)), tower()
    model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
    train(model, optimizer, range(2))
    accelerator.save_state(tmp_path / "a")
    accelerator = accelerator_for(ZeroPlugin(stage=3))
    model = accelerator.prepare(tower(1))
    accelerator.load_state(tmp_path / "a")
    train(model, accelerator.prepare(adamw(model.parameters())), range(2, 4))
    assert_same(accelerator.get_state_dict(model), plain_training(adamw, range(4)).state_dict())


TABLE = torch.arange(35.0).view(7, 5)


def with_dtensors(values, placement):
    model, mesh = tower(), init_device_mesh(DEVICE, (dist.get_world_size(),))
    for name, layout in (("split", placement), ("copied", Replicate())):
        table = distribute_tensor(values.to(DEVICE, copy=True), mesh, [layout], src_data_rank=None)
        model.register_parameter(name, nn.Parameter(table, requires_grad=False))
    return zero_core.shard(model, **settings_for(3))


def save_dtensors(folder):
    with_dtensors(TABLE, Shard(0)).save(folder, asynchronous=True).result()
    with pytest.raises(ZeroError, match=r"split is a DTensor whose full_tensor\(\) differs"):
        with_dtensors(TABLE + dist.get_rank(), Replicate()).save(folder)


def load_dtensors(folder, dim):
    engine = with_dtensors(torch.zeros(7, 5), Shard(dim))
    engine.load(folder)
    assert engine.model.split.placements == (Shard(dim),)
    assert_same([engine.model.split.full_tensor(), engine.model.copied.to_local()], [TABLE, TABLE], 0)


def test_frozen_dtensors_come_back_on_any_mesh_and_in_an_export(tmp_path):
    ranks.run(2, save_dtensors, folder=tmp_path / "a")
    ranks.run(2, load_dtensors, folder=tmp_path / "a", dim=0)
    ranks.run(3 if DEVICE == "cpu" else 1, load_dtensors, folder=tmp_path / "a", dim=1)
    assert command(["export", str(tmp_path / "a"), str(tmp_path / "out")]) == 0
    assert_same(load_file(tmp_path / "out/model.safetensors")["split"], TABLE, 0)
