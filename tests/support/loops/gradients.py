"""Loops that read or edit gradients."""

import copy

import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from tests.support.harness import WIDTH, adamw
from tests.support.ranks import DEVICE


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
