"""Loops that change their optimizers or write to weights."""

import copy
import warnings

import torch
from torch import nn

from tests.support.harness import Tower, adamw
from tests.support.ranks import DEVICE


def schedulers_before_and_after(run):
    model = Tower().to(DEVICE)
    optimizer = adamw([{"params": model.blocks.parameters()}, {"params": model.head.parameters(), "lr": 0.1}])
    before = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.1], total_steps=9)
    run.shard(model, optimizer)
    after = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    with warnings.catch_warnings(action="error"):
        for _ in range(4):
            run.train(model, optimizer, 1)
            before.step()
            after.step()


def step_hooks_see_whole_parameters(run):
    model, optimizer = run.start(make=lambda params: torch.optim.SGD(params, 0.1))
    optimizer.register_step_pre_hook(lambda o, *_: run.note(o.param_groups[0]["params"][2].grad))
    optimizer.register_step_post_hook(lambda o, *_: run.note(o.param_groups[0]["params"][2]))
    run.train(model, optimizer, 2)


def state_edited_and_reloaded(run):
    model, optimizer = run.start()
    run.train(model, optimizer, 2)
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.state[model.head.weight]["exp_avg"][::2] = 0
    optimizer.state[model.head.bias]["exp_avg_sq"] = torch.ones_like(model.head.bias)
    del optimizer.state[model.blocks[0].up.weight]
    run.train(model, optimizer, 1)
    optimizer.load_state_dict(saved)
    run.train(model, optimizer, 1)
    optimizer.state.clear()
    run.train(model, optimizer, 1)


def everything_changed_between_backward_and_step(run):
    """After steady steps, by which the engine may have read ahead."""
    model, optimizer = run.start()
    first = model.blocks[0].up.weight
    saved = copy.deepcopy(model.state_dict())
    changes = [
        lambda: optimizer.state[first]["exp_avg"].mul_(-3),
        lambda: optimizer.state[first]["exp_avg_sq"].zero_(),
        lambda: first.grad.neg_(),
        lambda: model.load_state_dict(saved),
        lambda: first.data.mul_(0.5),
        lambda: optimizer.load_state_dict(state),
        lambda: model(run.batch()).detach(),
    ]
    run.train(model, optimizer, 2)
    state = copy.deepcopy(optimizer.state_dict())
    for change in changes:
        run.backward(run.loss(model))
        change()
        run.step(optimizer)


def load_undone_by_a_write(run):
    model, optimizer = run.start()
    run.train(model, optimizer, 2)
    before = [param.detach().clone() for param in model.parameters()]
    run.backward(run.loss(model))
    model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
    for param, old in zip(model.parameters(), before):
        param.data.copy_(old)
    run.step(optimizer)


def weights_written(run):
    model, optimizer = run.start()
    weight, start = model.head.weight, copy.deepcopy(model.state_dict())

    def assigned():
        for param in model.parameters():
            param.data = param.data * 0.9

    def from_vector():
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()).tanh(), model.parameters())

    for write in (
        lambda: [param.data.clamp_(-0.2, 0.2) for param in model.parameters()],
        lambda: weight.detach().div_(weight.detach().norm(dim=0)),
        lambda: nn.init.eye_(weight),
        lambda: model.load_state_dict(start),
        lambda: [value.mul_(0.5) for value in model.state_dict().values()],
        assigned,
        from_vector,
    ):
        write()
        run.train(model, optimizer, 1)


def weights_updated_by_hand(run):
    model, _ = run.start(make=None)
    for _ in range(3):
        run.backward(run.loss(model))
        with torch.no_grad():
            for param in model.parameters():
                param -= 0.1 * param.grad
        model.zero_grad()
    run.record()


def average_swapped_in_for_evaluation(run):
    model, optimizer = run.start()
    shadow = [param.data.clone() for param in model.parameters()]
    for _ in range(3):
        run.train(model, optimizer, 1)
        shadow = [0.5 * old + 0.5 * param.data for old, param in zip(shadow, model.parameters())]
        backup = [param.data for param in model.parameters()]
        for param, value in zip(model.parameters(), shadow):
            param.data = value
        run.note(model(run.batch()))
        for param, value in zip(model.parameters(), backup):
            param.data = value
        del backup, value


def old_weights_held_across_a_step(run):
    model, optimizer = run.start()
    for _ in range(2):
        old = model.head.weight.data
        model.head.weight.data = old * 0.5
        run.train(model, optimizer, 1)
        run.note([old, model.head.weight])


def weights_in_the_users_memory(run):
    model, optimizer = run.start()
    vector = nn.utils.parameters_to_vector(model.blocks.parameters()).detach()
    nn.utils.vector_to_parameters(vector, model.blocks.parameters())
    model.head.share_memory()
    for _ in range(3):
        run.train(model, optimizer, 1)
        run.note([vector, model.head.weight.is_shared()])
        vector.mul_(0.9)


def noise_in_forward_only(run):
    model, optimizer = run.start()
    for _ in range(2):
        clean = model.head.weight.data.clone()
        model.head.weight.data = clean + 0.1
        loss = run.loss(model)
        model.head.weight.data = clean
        run.backward(loss)
        run.step(optimizer)


def aliases_follow_and_write(run):
    model, optimizer = run.start()
    alias = model.blocks[0].up.weight.detach()
    watched = model.head.weight.data if run.rank == 0 else None
    for _ in range(3):
        run.train(model, optimizer, 1)
        run.note([alias, watched])
        alias[:3].mul_(0.5)


def weights_used_outside_their_module(run):
    model, optimizer = run.start(Tower(depth=5))

    def loss(_):
        features = model.blocks[0].up(run.batch()) @ model.blocks[4].up.weight
        return features.square().mean() + run.loss(model) + 0.01 * sum(p.square().sum() for p in model.parameters())

    run.train(model, optimizer, loss=loss)


def copies_are_independent(run):
    model, optimizer = run.start()
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5))
    for _ in range(2):
        run.train(model, optimizer, 1)
        average.update_parameters(model)
    assert all(type(param) is nn.Parameter for param in average.parameters())
    if run.rank == 0:  # the copy needs no other rank
        average(run.batch()).sum().backward()
        run.note([param.grad for param in average.parameters()])
    run.note(average.state_dict())


def evaluation_of_uneven_length(run):
    model, optimizer = run.start()
    for _ in range(2):
        with torch.inference_mode():
            x = run.batch()
            for _ in range(3 * run.rank):
                x = model(x).tanh()
        run.note(x)
        run.train(model, optimizer, 1)
