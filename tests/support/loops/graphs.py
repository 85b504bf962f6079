"""Loops whose graphs differ between ranks or between steps."""

import copy
import warnings

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.utils import clip_grad_norm_

from tests.support.harness import WIDTH, Block, Tower, adamw
from tests.support.ranks import DEVICE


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


def second_adapter_after_a_merge(run):
    """The new wrapper and the new optimizer are never shown to the engine."""
    model, optimizer = run.start(_lora("a"))
    run.train(model, optimizer, 1)
    config = LoraConfig(r=2, target_modules=["head"], init_lora_weights=False)
    again = get_peft_model(model.merge_and_unload(), config)
    run.optimizers[:] = [optimizer := adamw([param for param in again.parameters() if param.requires_grad])]
    for _ in range(2):
        run.backward(run.loss(again))
        clip_grad_norm_(again.parameters(), 0.01)
        run.step(optimizer)


def _train_with_a_new_optimizer(run, model, new):
    run.optimizers[:] = [optimizer := adamw(new.parameters())]
    for _ in range(2):
        run.backward(run.loss(model))
        run.note(clip_grad_norm_(new.parameters(), 0.01))
        run.step(optimizer)


def new_layer_that_runs_past_every_hook(run):
    model, optimizer = run.start()
    run.train(model, optimizer, 1)
    model.blocks[1].probes = nn.ModuleDict()
    model.blocks[1].probes["first"] = probe = nn.Linear(WIDTH, 2).to(DEVICE)
    _train_with_a_new_optimizer(run, probe, probe)


def layers_that_torch_does_not_announce(run):
    model, optimizer = run.start()
    run.train(model, optimizer, 1)
    model.requires_grad_(False).blocks.insert(1, new := Block().to(DEVICE))
    _train_with_a_new_optimizer(run, model, new)
    del model.blocks[0]
    model.requires_grad_(False).blocks._modules["1"] = new = Block().to(DEVICE)
    _train_with_a_new_optimizer(run, model, new)
    model.requires_grad_(False).head._parameters["bias"] = bias = nn.Parameter(torch.ones(WIDTH, device=DEVICE))
    run.optimizers[:] = [optimizer := adamw([bias])]
    run.train(model, optimizer, 2)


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
