"""Loops with activation checkpointing."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.harness import Block, Tower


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
