"""What cannot be right when sharded raises an error that names the cause and the fix."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support.harness import WIDTH, Tower, adamw, compare, started
from tests.support.ranks import DEVICE
from zero_core import ZeroConfig, ZeroError, shard


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"stage": 4}, ValueError, "stage must be 1, 2 or 3, not 4"),
        ({"stage": "2"}, ValueError, "stage must be"),
        ({"param_dtype": "bf16"}, ValueError, "param_dtype must be None, torch.float32"),
        ({"bucket_mb": 0}, ValueError, "bucket_mb must be a number above 0"),
        ({"timeout": float("nan")}, ValueError, "timeout must be"),
        ({"bucket_size": 5}, TypeError, "Did you mean 'bucket_mb'"),
        ({"config": {"stage": 2}}, TypeError, "must be a ZeroConfig"),
        ({"stage": 3, "units": ["Blok"]}, ValueError, "no such module. It has: Block"),
    ],
)
def test_bad_settings(settings, error, message):
    model = Tower()
    with pytest.raises(error, match=message):
        shard(model, **settings)
    model(torch.ones(WIDTH)).sum().backward()
    assert type(model.head.weight.grad) is torch.Tensor


def test_one_process_needs_no_process_group():
    model = Tower()
    optimizer = adamw(model.parameters())
    engine = shard(model, optimizer, config=ZeroConfig(stage=1), stage=3)
    before = engine.full_state_dict()
    engine.backward(model(torch.ones(WIDTH)).sum())
    with pytest.raises(ZeroError, match=r"Call optimizer\.step\(\)"):
        engine.step()
    optimizer.step()
    assert engine.config.stage == 3 and not engine.full_state_dict()["head.weight"].equal(before["head.weight"])
    assert "optimizer" in str(engine.memory())
    engine.detach()
    with pytest.raises(ZeroError, match="was detached"):
        engine.add_optimizer(optimizer)


def test_models_that_cannot_be_sharded():
    with pytest.raises(TypeError, match="takes the model first"):
        shard(adamw(Tower().parameters()))
    with pytest.raises(TypeError, match="Expected an optimizer, got int"):
        shard(Tower(), 2)
    with pytest.raises(ZeroError, match="weight has no shape yet"):
        shard(nn.LazyLinear(3))
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = nn.Parameter(model[0].weight.T)
    with pytest.raises(ZeroError, match=r"weight are separate Parameters over the same memory"):
        shard(model)
    model[1].weight = model[0].weight
    shard(model).detach()


@pytest.mark.ranks(2)
def test_lbfgs_sparse_and_create_graph():
    model = Tower().to(DEVICE)
    with pytest.raises(ZeroError, match="LBFGS cannot run on several ranks"):
        shard(model, torch.optim.LBFGS(model.parameters()))
    table = nn.Embedding(5, 3, sparse=True).to(DEVICE)
    shard(table)
    with pytest.raises(ZeroError, match=r"weight got a sparse gradient.*sparse=False"):
        table(torch.tensor([1], device=DEVICE)).sum().backward()
    run, model, optimizer = started()
    with pytest.raises(ZeroError, match=r"create_graph=True\) reached head.*torch.autograd.grad"):
        run.loss(model).backward(create_graph=True)
    run.train(model, optimizer, 1)


@pytest.mark.ranks(3)
def test_ranks_with_different_models_or_settings():
    last = dist.get_rank() == 2
    with pytest.raises(ZeroError, match=r"different models.*ranks 0, 1: weight \[3, 3\].*rank 2: weight \[4, 3\]"):
        shard(nn.Linear(3, 3 + last).to(DEVICE))
    with pytest.raises(ZeroError, match=r"different settings.*ranks 0, 1: stage=1; rank 2: stage=2"):
        shard(Tower().to(DEVICE), stage=1 + last)


@pytest.mark.ranks(2)
def test_ranks_at_different_points():
    run, model, optimizer = started()
    run.backward(run.loss(model))
    with pytest.raises(ZeroError, match=r"rank 0: barrier\(\); rank 1: step\(\) of AdamW"):
        optimizer.step() if run.rank else run.barrier()
    optimizer.param_groups[0]["lr"] = 0.1 + run.rank
    with pytest.raises(ZeroError, match=r"optimizers differ.*lr \[0.1\].*lr \[1.1\]"):
        optimizer.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("act", ["zero", "scale", "mask", "clip"])
def test_gradients_handled_differently_change_no_weight(act):
    run, model, optimizer = started()
    before = run.engines[model].full_state_dict()
    run.backward(run.loss(model))
    if act == "scale":
        model.head.bias.grad.mul_(1 + run.rank)
    elif act == "mask":
        model.head.bias.grad.mul_(run.batch(WIDTH))
    elif run.rank == 0:
        model.head.zero_grad() if act == "zero" else nn.utils.clip_grad_norm_(model.head.parameters(), 0.1)
    with pytest.raises(ZeroError, match=r"different versions of the gradient of head\..*same calls on every rank"):
        optimizer.step()
    assert all(value.equal(before[name]) for name, value in run.engines[model].full_state_dict().items())
    optimizer.zero_grad()
    run.train(model, optimizer, 1)


@pytest.mark.ranks(2)
def test_writes_that_would_be_lost():
    run, model, optimizer = started()
    model.head.bias.grad = (own := torch.zeros(2, WIDTH, device=DEVICE))[0]
    run.backward(run.loss(model))
    own.zero_()
    with pytest.raises(ZeroError, match=r"assigned to head.bias.grad has been written to since"):
        optimizer.step()
    optimizer.zero_grad()
    optimizer.param_groups[0]["params"].append(model.head.bias)
    with pytest.raises(ZeroError, match=r"head.bias is in the optimizer twice"):
        optimizer.step()

    run, model, optimizer = started(3)
    loss = run.loss(model)
    model.head.weight.data = model.head.weight.data + 1
    run.loss(model)
    with pytest.raises(ZeroError, match=r"head.weight.data was replaced between forward and backward"):
        loss.backward()
    run.train(model, optimizer, 1)


@pytest.mark.ranks(2)
def test_a_read_of_optimizer_state_that_another_rank_has_deleted():
    run, _, optimizer = started()
    run.train(run.models[0], optimizer, 1)
    if run.rank:
        optimizer.state.clear()
    with pytest.raises(ZeroError, match=r"optimizer state, that rank 1 has deleted.*dist.barrier"):
        dist.barrier() if run.rank else optimizer.state_dict()


@pytest.mark.ranks(2)
def test_a_new_head_around_a_frozen_model_warns_until_it_is_sharded_too():
    def program(run):
        base, _ = run.start(Tower().requires_grad_(False), make=None)
        outer = nn.Sequential(nn.Sequential(base), nn.Linear(WIDTH, 2).to(DEVICE))
        if run.settings:
            run.loss(outer).backward()
            with pytest.warns(UserWarning, match=r"trains 1.weight of a Sequential.*call shard\(\) on the Seq"):
                adamw(outer.parameters(), lr=0).step()
            outer.zero_grad()
        else:
            run.batch()
        run.models.clear()
        run.engines.clear()
        run.train(*run.start(outer))

    compare(program, 3)


@pytest.mark.ranks(2)
def test_a_clip_over_parameters_outside_the_model_names_the_fix():
    run, model, _ = started()
    outer = nn.Sequential(model, nn.Linear(WIDTH, 2).to(DEVICE))
    optimizer = adamw(outer.parameters())
    with pytest.raises(ZeroError, match="give their optimizer to shard"):
        for _ in range(2):  # On a GPU the factors are compared one step later.
            run.loss(outer).backward()
            nn.utils.clip_grad_norm_(outer.parameters(), 0.001)
            optimizer.step()


@pytest.mark.ranks(2)
def test_a_trainable_parameter_that_ddp_would_leave_to_each_rank_is_refused():
    model = Tower().to(DEVICE)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["head.bias"])
    with pytest.raises(ZeroError, match=r"head.bias is in _ddp_params_and_buffers_to_ignore.*do not shard"):
        shard(model)
    model.head.bias.requires_grad_(False)
    engine = shard(model)
    model.head.bias.requires_grad_(True)
    with pytest.raises(ZeroError, match=r"head.bias is in _ddp_params_and_buffers_to_ignore"):
        model(torch.ones(WIDTH, device=DEVICE)).sum().backward()
    model.head.bias.requires_grad_(False).grad = None
    model(torch.ones(WIDTH, device=DEVICE)).sum().backward()
    engine.detach()
