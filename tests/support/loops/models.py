"""Loops with several models or adapters."""

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

from tests.support.harness import WIDTH, Tower, adamw
from tests.support.ranks import DEVICE


def gan_with_gradient_penalty(run):
    (generator, g_optimizer), (critic, c_optimizer) = run.start(), run.start()
    for step in range(5):
        critic.requires_grad_(True)
        c_optimizer.zero_grad()
        fake = generator(run.batch())
        mixed = (0.3 * fake.detach() + 0.7 * run.batch()).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        run.backward(critic(fake.detach()).mean() + (slope.norm(dim=1) - 1).square().mean())
        c_optimizer.step()
        critic.requires_grad_(step % 2 == 0)
        g_optimizer.zero_grad()
        run.backward(-critic(fake).mean())
        run.step(g_optimizer, zero=False)


def one_optimizer_for_two_models_and_a_loose_parameter(run):
    first, second = Tower(1).to(DEVICE), Tower(2).to(DEVICE)
    temperature = nn.Parameter(torch.tensor(0.7, device=DEVICE))
    optimizer = adamw([*first.parameters(), *second.parameters(), temperature])
    run.shard(first, optimizer)
    run.shard(second, optimizer)
    for _ in range(3):
        run.backward((second(first(run.batch())) * temperature).square().mean())
        run.note(clip_grad_norm_(run.params(), 0.4))
        run.step(optimizer)
    run.note(temperature)


def two_optimizers_for_one_model(run):
    model, _ = run.start(make=None)
    matrices = run.add_optimizer(model, adamw([p for p in model.parameters() if p.ndim == 2]))
    vectors = run.add_optimizer(model, torch.optim.SGD([p for p in model.parameters() if p.ndim < 2], 0.1, 0.9))
    for step in range(4):
        run.backward(run.loss(model))
        run.step(matrices)
        if step % 2:
            run.step(vectors)


def models_that_share_a_block(run):
    first, second = Tower(2), Tower(2)
    second.blocks[0] = first.blocks[1]
    (first, a), (second, b) = run.start(first), run.start(second)
    for _ in range(2):
        run.train(first, a, 1)
        run.train(second, b, 1)


def teacher_without_an_optimizer(run):
    (student, optimizer), (teacher, _) = run.start(), run.start(Tower().requires_grad_(False), make=None)
    for _ in range(3):
        x = run.batch()
        with torch.inference_mode():
            target = teacher(x)
        run.backward((teacher(student(x)) - target.clone()).square().mean())
        run.step(optimizer)
        with torch.no_grad():
            for slow, fast in zip(teacher.parameters(), student.parameters()):
                slow.lerp_(fast, 0.1)


def sharded_again_with_old_and_new_optimizers(run):
    model, first = run.start()
    run.train(model, first, 2)
    run.backward(run.loss(model))
    run.shard(model, first)
    run.train(model, first, 1)
    run.shard(model, second := adamw(model.parameters()))
    run.train(model, second, 1)
    run.train(model, first, 1)


def detached_midway(run):
    model, optimizer = run.start()
    run.train(model, optimizer, 2)
    run.backward(run.loss(model))
    for engine in run.engines.values():
        engine.detach()
    run.step(optimizer)
    run.loss(model).backward()
    run.average(force=True)
    run.step(optimizer)
    run.shard(model, optimizer)
    run.train(model, optimizer, 1)


def optimizer_that_the_engine_was_not_told_of(run):
    model, _ = run.start(make=None)
    run.optimizers.append(optimizer := adamw(model.parameters()))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(3):
        run.train(model, optimizer, 1)
        schedule.step()


def first_step_of_such_an_optimizer_raises(run):
    model, _ = run.start(make=None)
    run.optimizers.append(optimizer := adamw(model.parameters()))
    run.backward(run.loss(model))
    optimizer.param_groups[0]["betas"] = None
    with pytest.raises(TypeError):
        optimizer.step()
    optimizer.param_groups[0]["betas"] = (0.9, 0.99)
    optimizer.zero_grad()
    run.train(model, optimizer, 2)


def complex_weights(run):
    """Conjugates and real parts are views of a weight, but not with its values."""

    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix = nn.Parameter(0.2 * torch.randn(WIDTH, WIDTH, dtype=torch.cfloat))
            self.gain = nn.Parameter(torch.randn(WIDTH, dtype=torch.cfloat))

        def forward(self, x):
            mixed = (torch.fft.fft(x, norm="ortho") @ self.matrix.mH) * self.gain.conj()
            return (mixed @ self.matrix).real * self.gain.conj().imag + x * torch.view_as_real(self.gain)[:, 0]

    tower = Tower(2)
    tower.blocks.extend([Mixer(), Mixer()])
    model, optimizer = run.start(tower)
    for _ in range(3):
        run.backward(run.loss(model))
        run.note(clip_grad_norm_(model.parameters(), 0.5))
        run.step(optimizer)


def layers_swapped_for_quantisation_aware_ones(run):
    """torch.ao gives each new layer the old one's parameters and hooks."""
    layers = [nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)]
    model, optimizer = run.start(nn.Sequential(*layers))
    run.train(model, optimizer, 1)
    model.qconfig = torch.ao.quantization.QConfig(nn.Identity, nn.Identity)  # Rounding would magnify the last bits.
    torch.ao.quantization.prepare_qat(model, inplace=True)
    run.train(model, optimizer, 2)
    run.barrier()
    for engine in run.engines.values():
        engine.detach()
    if run.rank == 0:
        run.note(model(run.batch()))
