"""Programs that are correct in plain PyTorch. test_loops.py runs each function here at every stage."""

import copy
import inspect
import time
import warnings

import numpy
import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

from tests.support.harness import WIDTH, Block, Tower, adamw
from tests.support.ranks import DEVICE

# Backward


def long_steady_run(run):
    """Long enough for the order of collectives to be replayed, then a departure from it."""
    model, optimizer = run.start()
    for step in range(12):
        route = {7: [2, 0], 9: [run.rank % 3]}.get(step)
        run.backward(run.loss(model, route=route))
        optimizer.step()
        optimizer.zero_grad()
    run.record()


def autograd_backward_of_two_losses(run):
    model, optimizer = run.start()
    for _ in range(2):
        torch.autograd.backward([run.loss(model), run.loss(model, route=[1])])
        run.average()
        run.step(optimizer)


def backward_into_some_inputs(run):
    model, optimizer = run.start()
    for _ in range(2):
        run.backward(run.loss(model), inputs=list(model.blocks[1].parameters()))
        run.step(optimizer)


def gradients_in_memory_that_is_used_again(run):
    """Each gradient is overwritten soon after its hook has seen it."""
    workspace = torch.empty(WIDTH, device=DEVICE)
    forms = [lambda: workspace, workspace.detach, lambda: workspace.view(WIDTH), lambda: workspace.data]
    if DEVICE == "cpu":  # each is a new tensor over a new storage
        forms += [lambda: torch.from_numpy(numpy.asarray(workspace))]
    forms += [lambda: torch.from_dlpack(workspace)]

    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, shift, form):
            ctx.form = form
            return x + shift

        @staticmethod
        def backward(ctx, grad):
            torch.sum(grad, 0, out=workspace)
            return 2 * grad, ctx.form(), None

    class DoubleInPlace(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: grad.mul_(2))

    model, optimizer = run.start(nn.ParameterList([*(torch.randn(WIDTH) for _ in range(5)), torch.randn(5, WIDTH)]))
    for step in range(1 + len(forms)):
        x = run.batch()
        for shift in model[:5]:
            x = Shift.apply(x, shift, forms[step - 1 if step else 0])
        run.backward((DoubleInPlace.apply(x) + model[5]).tanh().sum())
        optimizer.step()
        run.record()
        optimizer.zero_grad(set_to_none=False)  # or plain torch would keep the views themselves


def backward_in_inference_mode(run):
    model, optimizer = run.start(nn.Linear(WIDTH, 64, bias=False))  # a bucket without padding
    loss = run.loss(model)
    with torch.inference_mode():
        loss.backward(retain_graph=True)
        loss.backward()
    run.average()
    run.step(optimizer)


def retained_graph(run):
    model, optimizer = run.start()
    for _ in range(2):
        out = model(run.batch())
        run.backward(out.square().mean(), retain_graph=True)
        run.backward(out.sin().mean())
        run.step(optimizer)


def freed_graph_then_carry_on(run):
    model, optimizer = run.start()
    for zero in (True, False):
        old = run.loss(model, route=[0])
        run.backward(old)
        with pytest.raises(RuntimeError, match="second time"):
            (old + run.loss(model, route=[1, 2])).backward()  # the newer part runs before the error
        if zero:
            optimizer.zero_grad()
        run.train(model, optimizer, steps=1)


def step_between_forward_and_backward_is_an_error(run):
    model, optimizer = run.start()
    stale = run.loss(model)
    run.train(model, optimizer, steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    optimizer.zero_grad()
    run.train(model, optimizer, steps=1)


def closure_with_clipping(run):
    model, optimizer = run.start()

    def closure():
        optimizer.zero_grad()
        run.backward(loss := run.loss(model))
        clip_grad_norm_(model.parameters(), 0.2)
        return loss

    for _ in range(3):
        run.note(optimizer.step(closure=closure))
        run.record()


def accumulation_with_no_sync(run):
    model, optimizer = run.start()
    for micro_steps in (3, 1, 2):
        for index in range(micro_steps - 1):
            with run.no_sync(model):
                run.loss(model, route=[(index + run.rank) % 3]).backward()
        run.backward(run.loss(model, route=[0]))
        run.note(clip_grad_norm_(model.parameters(), 0.3))
        run.step(optimizer)


def no_sync_to_the_end_and_zeroed_midway(run):
    model, optimizer = run.start()
    for _ in range(2):
        with run.no_sync(model):
            run.loss(model).backward()
            model.zero_grad()
            run.loss(model, route=[run.rank % 3]).backward()
        run.average()
        run.note(clip_grad_norm_(model.parameters(), 0.3))
        run.step(optimizer)


def uneven_micro_batches_then_own_collective(run):
    model, optimizer = run.start()
    for _ in range(2):
        with run.no_sync(model):
            for _ in range(run.rank):
                run.loss(model).backward()
        run.backward(loss := run.loss(model))
        dist.all_reduce(total := loss.detach())
        run.note(total)
        run.step(optimizer)


def uneven_backwards(run):
    model, optimizer = run.start()
    for step in range(3):
        for _ in range(1 + (run.rank + step) % 3):
            run.loss(model).backward()
        run.average()
        clip_grad_norm_(model.parameters(), 0.3)
        run.step(optimizer)


def norms_before_and_after_an_extra_backward(run):
    model, optimizer = run.start()
    params = list(model.parameters())
    for edit in (lambda: None, lambda: params[-1].grad.mul_(2)):  # the norms known by then are all, or all but one
        run.backward(run.loss(model))
        run.note([param.grad.norm() for param in params])
        edit()
        if run.rank == 0:
            run.loss(model).backward()
        run.average()
        run.note(clip_grad_norm_(params, 0.3))
        run.step(optimizer)


def one_rank_skips_backward_and_the_rest_clip(run):
    model, optimizer = run.start()
    for step in range(3):
        if run.rank != step % 2 or run.world == 1:
            run.loss(model).backward()
        run.average()
        clip_grad_norm_(model.parameters(), 0.2)
        clip_grad_value_(model.parameters(), 0.01) if any(p.grad is not None for p in model.parameters()) else None
        run.step(optimizer)


def slow_ranks(run):
    model, optimizer = run.start()
    pause = lambda *_: time.sleep(0.003 * run.rank)  # noqa: E731
    model.blocks[1].register_full_backward_pre_hook(pause)
    run.train(model, optimizer, steps=5)


# Checkpointing


class _Recompute(torch.autograd.Function):
    """The hand-written kind, which takes the parameters as inputs and calls autograd.grad."""

    @staticmethod
    def forward(ctx, block, x, *params):
        ctx.block = block
        ctx.save_for_backward(x, *params)
        return block(x)

    @staticmethod
    def backward(ctx, upstream):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            out = ctx.block(x)
        return None, *torch.autograd.grad(out, [x, *ctx.block.parameters()], upstream, allow_unused=True)


def checkpoint_function_of_own(run):
    net = Tower()
    net.blocks[0].spare = nn.Parameter(torch.ones(2))
    model, optimizer = run.start(net)
    through = lambda block, x: _Recompute.apply(block, x, *block.parameters())  # noqa: E731
    run.train(model, optimizer, 5, lambda _: run.loss(model, route=[0, 1 + run.rank % 2, 0], through=through))


def checkpoint_both_kinds_nested(run):
    model, optimizer = run.start()
    for outer in (True, False):
        for inner in (True, False):

            def twice(block, x, outer=outer, inner=inner):
                return checkpoint(lambda y: block(checkpoint(block, y, use_reentrant=inner)), x, use_reentrant=outer)

            run.train(model, optimizer, 1, lambda _, f=twice: run.loss(model, route=[0, 1, 0], through=f))


def checkpoint_over_many_frozen_blocks(run):
    net = Tower(depth=6)
    net.blocks[1:].requires_grad_(False)
    model, optimizer = run.start(net)
    for reentrant in (False, True):
        run.backward(checkpoint(model, run.batch().requires_grad_(), use_reentrant=reentrant).square().mean())
        run.step(optimizer)


def checkpoint_inside_a_block(run):
    class Inner(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    net = Tower()
    net.blocks = nn.ModuleList(Inner() for _ in range(4))
    net.blocks[2].requires_grad_(False)
    run.train(*run.start(net))


def selective_checkpointing(run):
    from torch.utils.checkpoint import create_selective_checkpoint_contexts as contexts

    model, optimizer = run.start()
    keep = lambda: contexts([torch.ops.aten.addmm.default])  # noqa: E731
    through = lambda block, x: checkpoint(block, x, use_reentrant=False, context_fn=keep)  # noqa: E731
    run.train(model, optimizer, loss=lambda _: run.loss(model, through=through))


def reentrant_past_torchs_depth_limit(run):
    model, optimizer = run.start()

    def descend(x, depth):
        x = model.blocks[depth % 3](x) * 0.7 if depth % 30 == 0 else x.tanh()
        return checkpoint(descend, x, depth - 1, use_reentrant=True) if depth else x

    run.train(model, optimizer, 1, lambda _: descend(run.batch().requires_grad_(), 64).square().mean())


def saved_tensor_hooks_of_own(run):
    model, optimizer = run.start()
    for hooks in (torch.autograd.graph.save_on_cpu(), torch.autograd.graph.saved_tensors_hooks(*[lambda x: x] * 2)):
        with hooks:
            loss = run.loss(model)
        run.backward(loss)
        run.step(optimizer)


# Graphs that differ


def idle_on_all_ranks_then_used(run):
    model, optimizer = run.start()
    run.train(model, optimizer, 4, lambda step: run.loss(model, route=[[0], [2, 0], [1], [0, 1, 2]][step]))


def routes_differ_by_rank(run):
    model, optimizer = run.start(Tower(depth=5))
    routes = lambda: torch.randint(5, (1 + run.rank * 2,), generator=run.random).tolist()  # noqa: E731
    run.train(model, optimizer, 6, lambda _: run.loss(model, route=routes()))


def routes_differ_steadily(run):
    model, optimizer = run.start(Tower(depth=4))
    for _ in range(7):
        run.backward(run.loss(model, route=[[0, 1, 2, 3], [0, 3, 2], [0]][run.rank % 3]))
        optimizer.step()
        optimizer.zero_grad()
    run.record()


def zero_gradient_is_still_a_gradient(run):
    model, optimizer = run.start()
    run.train(model, optimizer, loss=lambda _: 0 * run.loss(model, route=[0]) + run.loss(model, route=[1]))


def _lora(*names):
    config = LoraConfig(r=3, target_modules=["up", "down"], init_lora_weights=False)
    model = get_peft_model(Tower(), config, names[0])
    for name in names[1:]:
        model.add_adapter(name, copy.deepcopy(config))
    return model


def adapters_in_one_graph(run):
    """PEFT leaves only the first trainable at the time of sharding."""
    model, optimizer = run.start(_lora("a", "b", "c"))

    def loss(step):
        total = 0
        for name, uses in {"a": 2, "b": step % 2, "c": run.rank}.items():
            model.set_adapter(name)
            total += sum(run.loss(model) for _ in range(uses))
        for name, param in model.named_parameters():
            param.requires_grad_("lora" in name)
        return total

    run.train(model, optimizer, 4, loss)


def adapter_frozen_since_its_forward(run):
    model, optimizer = run.start(_lora("a", "b"))
    for _ in range(2):
        model.set_adapter("a")
        first = run.loss(model)
        model.set_adapter("b")
        with warnings.catch_warnings(action="ignore"):
            run.backward(first + run.loss(model))
        run.step(optimizer)


def each_rank_its_own_adapter(run):
    model, optimizer = run.start(_lora("a", "b", "c"))
    for step in range(3):
        model.set_adapter("abc"[(run.rank + step) % 3])
        run.train(model, optimizer, 1)


def adapter_added_later(run):
    model, optimizer = run.start(_lora("a"))
    run.train(model, optimizer, 1)
    model.add_adapter("b", LoraConfig(r=2, target_modules=["head"], init_lora_weights=False))
    model.set_adapter("b")
    optimizer.add_param_group({"params": [p for p in model.parameters() if p.requires_grad], "lr": 0.05})
    run.train(model, optimizer)
    merged = model.merge_and_unload()
    run.note(merged.state_dict())
    run.note(merged(run.batch()))


def unfrozen_block_by_block(run):
    net = Tower()
    net.blocks.requires_grad_(False)
    model, optimizer = run.start(net, lambda _: adamw(net.head.parameters()))
    for block in model.blocks:
        run.train(model, optimizer, 1)
        optimizer.add_param_group({"params": list(block.parameters()), "weight_decay": 0})
        block.requires_grad_(True)
    model.head.requires_grad_(False)
    run.train(model, optimizer, 1)
    model.head.requires_grad_(True)
    run.train(model, optimizer, 1)


def everything_frozen_at_first(run):
    model, optimizer = run.start(Tower().requires_grad_(False))
    model.head.requires_grad_(True)
    for _ in range(2):
        run.backward(model.head(run.batch()).square().mean())
        run.note(clip_grad_norm_(model.parameters(), 0.1))
        run.step(optimizer)


def head_replaced_and_embedding_resized(run):
    model, optimizer = run.start(make=lambda params: torch.optim.SGD(params, 0.1))
    run.train(model, optimizer, 1)
    model.head = nn.Linear(WIDTH, 4).to(DEVICE)
    optimizer.param_groups[0]["params"] += list(model.head.parameters())
    run.train(model, optimizer, 1)
    model.head.weight.data = torch.cat([model.head.weight.data, torch.ones(2, WIDTH, device=DEVICE)])
    model.head.bias.data = torch.cat([model.head.bias.data, torch.ones(2, device=DEVICE)])
    run.train(model, optimizer, 2)


def one_tensor_of_a_bucket_resized(run):
    model, optimizer = run.start()
    block = model.blocks[1]
    block.up.weight.data, block.up.bias.data = block.up.weight.data[:5].clone(), block.up.bias.data[:5].clone()
    block.down.weight.data = block.down.weight.data[:, :5].clone()
    run.train(model, optimizer, 2)


def reparametrised_and_scripted(run):
    net = Tower()
    with warnings.catch_warnings(action="ignore"):
        net.blocks[0] = torch.jit.script(net.blocks[0])
    model, _ = run.start(net, make=None)
    nn.utils.parametrizations.weight_norm(model.head)
    run.train(model, run.add_optimizer(model, adamw(model.parameters())), 2)


def cast_after_sharding(run):
    model, optimizer = run.start()
    model.double()
    run.train(model, optimizer, 2, lambda _: model(run.batch().double()).square().mean())


def cast_there_and_back_mid_accumulation(run):
    model, optimizer = run.start()
    for _ in range(2):
        run.backward(run.loss(model))
        for param in model.parameters():
            param.data = param.data.double()
            param.data = param.data.float()
        run.backward(model.head(run.batch()).square().mean())  # not through the model's own forward
        run.step(optimizer)


def odd_tensors(run):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.scalar, self.empty = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.zeros(0, 3))
            self.turned, self.wide = nn.Parameter(torch.randn(9, WIDTH).T), nn.Parameter(torch.randn(9).double())
            self.counts = nn.Parameter(torch.arange(9), requires_grad=False)
            self.conv = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
            self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
            self.second.weight = self.first.weight

        def forward(self, x):
            x = self.second(self.first(x).tanh()) @ self.turned * self.scalar + self.empty.sum()
            return self.conv((x * self.wide + self.counts / 9).float().reshape(1, 3, 5, 3))

    model, optimizer = run.start(Odd())
    for _ in range(3):
        run.backward(run.loss(model))
        run.note(clip_grad_norm_(model.parameters(), 0.5))
        run.step(optimizer)
    run.note([model.conv.weight.stride(), model.turned.stride()])


def recurrent_and_attention_layers(run):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.rnn = nn.BatchNorm1d(WIDTH), nn.GRU(WIDTH, 8)
            self.layer, self.out = nn.TransformerEncoderLayer(8, 2, 9, dropout=0), nn.Linear(8, 3)
            nn.utils.parametrizations.spectral_norm(nn.utils.parametrizations.weight_norm(self.out))

        def forward(self, x):
            return self.out(self.layer(self.rnn(self.norm(x))[0]))

    run.train(*run.start(Mixed()))


# Several models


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


# Gradients


def clipping_of_every_kind(run):
    model, optimizer = run.start()
    params = list(model.parameters())
    for clip in (
        lambda: clip_grad_norm_(params, 0.1, foreach=False),
        lambda: clip_grad_norm_(params, 0.01, norm_type="inf"),
        lambda: clip_grad_norm_(params[3:9], 0.3, norm_type=1, error_if_nonfinite=True),
        lambda: [clip_grad_norm_(params, 0.2), clip_grad_norm_(params, 0.1), clip_grad_norm_(params, float("inf"))],
        lambda: clip_grad_value_(params, 0.01),
        lambda: clip_grad_value_(params, 0.01, foreach=False),
        lambda: [clip_grad_norm_(param, 0.02) for param in params],
    ):
        run.backward(run.loss(model))
        run.note(clip())
        run.step(optimizer)


def clipped_then_accumulated(run):
    model, optimizer = run.start()
    for _ in range(2):
        for route in ([0, 1], [1, 2]):
            run.backward(run.loss(model, route=route))
            clip_grad_norm_(model.parameters(), 0.1)
        run.step(optimizer, zero=False)


def every_way_to_zero(run):
    model, optimizer = run.start()

    def by_hand():
        for param in model.blocks[0].parameters():
            param.grad = None
        model.head.weight.grad.data.zero_()

    for zero in (model.zero_grad, by_hand, lambda: optimizer.zero_grad(False), lambda: model.zero_grad(False), by_hand):
        run.backward(run.loss(model, route=[run.rank % 2, 0]))
        run.step(optimizer, zero=False)
        zero()
    run.step(optimizer)


def zeroed_between_forward_and_backward(run):
    model, optimizer = run.start()
    for _ in range(6):
        with torch.no_grad():
            for _ in range(run.rank):
                model(run.batch())
        loss = run.loss(model)
        optimizer.zero_grad()
        run.backward(loss)
        optimizer.step()
    run.record()


def gradients_edited(run):
    model, optimizer = run.start()
    weight, bias = model.blocks[1].up.weight, model.head.bias

    def rows():
        weight.grad[2:9] = 0
        weight.grad.data[torch.tensor([0, 11]), :] *= 3
        weight.grad.view(-1)[::5].neg_()

    def assigned():
        weight.grad = weight.grad - weight.grad.mean(1, keepdim=True)
        bias.grad.data = bias.grad.data.sign() * 0.1
        model.head.weight.grad = torch.full_like(model.head.weight, 0.01)

    def by_own_all_reduce():
        dist.all_reduce(weight.grad)
        weight.grad /= run.world

    for edit in (
        rows,
        assigned,
        by_own_all_reduce,
        lambda: weight.grad.add_(weight.data, alpha=0.1).mul_(torch.arange(WIDTH, device=DEVICE) / 9),
        lambda: weight.grad.nan_to_num_().copy_(weight.grad * 2 + 0.01).masked_fill_(weight.data > 0, 0),
        lambda: torch._foreach_div_([p.grad for p in model.parameters()], 3.0),
        lambda: torch.mul(weight.grad, 2, out=weight.grad),
    ):
        run.backward(run.loss(model))
        edit()
        run.note(clip_grad_norm_(model.parameters(), 0.5))
        run.step(optimizer)


def gradients_read(run):
    model, optimizer = run.start()
    run.backward(run.loss(model))
    grad = model.head.weight.grad
    run.note([grad.shape, grad.dtype == torch.float32, grad.tolist(), grad.data.norm(2).item(), grad.flatten().norm()])
    run.note([grad.T @ grad, grad[3], grad.abs().max(), grad.norm(dim=0), copy.deepcopy(grad), grad.isfinite().all()])
    run.note([torch.from_numpy(grad.cpu().numpy()), torch.cat([p.grad.view(-1) for p in model.parameters()])])
    with torch.inference_mode():
        run.note([grad.reshape(-1)[4:9].clone(), grad.to(torch.float64), grad.detach().norm()])
    if run.rank == 0:
        run.note([p.grad.std() for p in model.parameters()])
    clip_grad_norm_(model.parameters(), 0.1)
    run.step(optimizer)
    if run.rank == 0:
        run.note(optimizer.state_dict()["state"])
        run.note(optimizer.state[model.head.weight]["exp_avg"].mean())
    run.train(model, optimizer, 1)


def gradients_kept_across_zeroing(run):
    """Gradient surgery: two tasks' gradients are combined by hand."""
    model, optimizer = run.start()
    for _ in range(2):
        tasks = []
        for _ in range(2):
            optimizer.zero_grad()
            run.backward(run.loss(model))
            tasks.append([param.grad for param in model.parameters()])
        for param, a, b in zip(model.parameters(), *tasks):
            param.grad = a - (a * b).sum() * b
        run.step(optimizer)


def gradients_from_autograd_grad(run):
    model, optimizer = run.start()
    for _ in range(2):
        params = list(model.parameters())
        grads = torch.autograd.grad(run.loss(model, route=[run.rank % 3]), params, materialize_grads=True)
        for param, grad in zip(params, grads):
            param.grad = grad
        run.average()
        run.step(optimizer)


def local_gradients_added_or_copied_in(run):
    model, optimizer = run.start()
    for write in (torch.Tensor.add_, torch.Tensor.copy_, lambda target, grad: target.copy_(grad.cpu())):
        run.backward(run.loss(model))
        clip_grad_norm_(model.parameters(), 0.1)
        params = list(model.head.parameters())
        for param, grad in zip(params, torch.autograd.grad(run.loss(model), params)):
            write(param.grad, grad)
        run.average()
        run.note(clip_grad_norm_(model.parameters(), 0.3))
        run.step(optimizer)


def penalty_on_parameter_gradients(run):
    model, optimizer = run.start()
    for _ in range(2):
        loss = run.loss(model)
        grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        run.backward(loss + 0.1 * sum(grad.square().sum() for grad in grads))
        run.step(optimizer)


def tensor_hooks(run):
    model, optimizer = run.start()
    model.head.weight.register_hook(lambda grad: grad * 3)
    seen = []
    model.head.bias.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad is not None))

    def double(param):
        param.grad.mul_(2)

    model.blocks[1].up.weight.register_post_accumulate_grad_hook(double)
    run.train(model, optimizer)
    run.note(seen)


def grad_scaler_with_clipping_and_overflow(run):
    for options in ({}, {"fused": True}):
        model, optimizer = run.start(make=lambda params, options=options: adamw(params, **options))
        scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**10, growth_interval=2)
        for step in range(5):
            spike = float("inf") if (step, run.rank) == (2, run.world - 1) else 1
            run.backward(scaler.scale(run.loss(model) + spike * model.head.bias[0]))
            if step % 2:
                scaler.unscale_(optimizer)
                run.note(clip_grad_norm_(model.parameters(), 0.2))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            run.note(scaler.get_scale())
        run.record()


# Optimizers and weights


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


NAMES = sorted(
    name
    for name, function in list(globals().items())
    if inspect.isfunction(function) and function.__module__ == __name__ and not name.startswith("_")
)
