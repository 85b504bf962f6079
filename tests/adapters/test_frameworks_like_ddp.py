"""What scripts rely on under each framework's DDP: buffers, uneven inputs, fp32 calls and optimizers' own methods."""

import copy
import pickle

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.strategies import DDPStrategy as FabricDDPStrategy
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

import accelerate_zero
from accelerate_zero import ZeroPlugin
from lightning_zero import ZeroFabricStrategy, ZeroStrategy
from tests.support import accelerate_runs, lightning_runs
from tests.support.accelerate_runs import Job, accelerator_for, data, reset
from tests.support.harness import WIDTH, Tower, adamw, assert_same
from tests.support.ranks import DEVICE
from zero_core import ZeroError

STAGES = pytest.mark.parametrize("stage", [2, 3])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, WIDTH)
        self.stem = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh())
        self.tower = Tower(1)

    def forward(self, x, labels=None):
        hidden = self.stem(x) + self.table(x.argmax(1) % 5)
        return {"loss": (self.tower(hidden).float() - 0.5).square().mean()}


def rows(count, seed=1):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))


def wait_for_ddp_to_start():
    """Lightning builds DDP on a side stream. There its copy of rank 0's buffers can undo the first forward's update."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()


# Each of these trains a Net for two epochs and calls `after_epoch(model)` on every rank. `model` is the framework's
# wrapper, if it has one. They return the optimizer. A stage of None gives the framework's DDP.


def with_accelerate(stage, net, after_epoch, folder, bf16=False, **switch):
    reset()
    options = {"kwargs_handlers": [accelerate.DistributedDataParallelKwargs(**switch)]}
    options["mixed_precision"] = "bf16" if bf16 else "no"
    if stage:
        accelerator = accelerate_zero.Accelerator(zero_plugin=ZeroPlugin(stage), **options)
    else:
        accelerator = accelerate.Accelerator(**options)
    model, optimizer, loader = accelerator.prepare(net, adamw(net.parameters()), DataLoader(rows(24), 4))
    for _ in range(2):
        for x in loader:
            accelerator.backward(model(x)["loss"])
            optimizer.step()
            optimizer.zero_grad()
        after_epoch(model)
    if stage:
        accelerator.detach()
    return optimizer


def with_fabric(stage, net, after_epoch, folder, bf16=False, **switch):
    strategy = ZeroFabricStrategy(stage, **switch) if stage else FabricDDPStrategy(**switch)
    precision = "bf16-mixed" if bf16 else "32-true"
    fabric = lightning.Fabric(strategy=strategy, precision=precision, **lightning_runs.cluster("lightning.fabric"))
    fabric.launch()
    model, optimizer = fabric.setup(net, adamw(net.parameters()))
    wait_for_ddp_to_start()
    loader = fabric.setup_dataloaders(DataLoader(rows(24), 4))
    for _ in range(2):
        for x in loader:
            fabric.backward(model(x)["loss"])
            optimizer.step()
            optimizer.zero_grad()
        after_epoch(model)
    fabric.barrier()
    return optimizer


class Lit(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def on_train_start(self):
        wait_for_ddp_to_start()

    def training_step(self, x):
        return self.net(x)["loss"]

    def configure_optimizers(self):
        return adamw(self.parameters())


def with_lightning(stage, net, after_epoch, folder, bf16=False, **switch):
    strategy = ZeroStrategy(stage, **switch) if stage else DDPStrategy(**switch)
    callback = lightning.pytorch.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: after_epoch(net))
    trainer = lightning_runs.trainer_for(strategy, callbacks=[callback], precision="bf16-mixed" if bf16 else "32-true")
    trainer.fit(Lit(net), DataLoader(rows(24), 4))
    return trainer.optimizers[0]


def trainer_for(stage, net, folder, **options):
    options = {"max_steps": -1, "num_train_epochs": 2, "per_device_train_batch_size": 4} | options
    options = {"gradient_accumulation_steps": 1, "eval_strategy": "no", "save_strategy": "no"} | options
    trainer = accelerate_runs.trainer_for(stage and ZeroPlugin(stage), net, folder, **options)
    trainer.train_dataset = [{"x": row, "labels": 0} for row in rows(24)]
    trainer.eval_dataset = [{"x": row, "labels": 0} for row in rows(12, seed=2)]
    return trainer


def with_trainer(stage, net, after_epoch, folder, bf16=False, **switch):
    import transformers

    class Callback(transformers.TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            after_epoch(trainer.model_wrapped)

    trainer = trainer_for(stage, net, folder, bf16=bf16, **{f"ddp_{name}": value for name, value in switch.items()})
    trainer.add_callback(Callback)
    trainer.train()
    return trainer.optimizer


FRAMEWORKS = {
    "accelerate": with_accelerate,
    "fabric": with_fabric,
    "lightning": with_lightning,
    "trainer": with_trainer,
}


def new_net():
    torch.manual_seed(0)
    return Net()


def outcome(net, optimizer):
    weights = {name: param.detach().clone() for name, param in net.named_parameters()}
    return [weights, optimizer.state_dict()["state"]]


# Buffers


def validations(framework, stage, folder, **switch):
    class Validated(Lit):
        def validation_step(self, x):
            losses.append(self.net(x)["loss"])

    @torch.no_grad()
    def validate(model):
        model.eval()
        losses.extend(model(x.to(DEVICE))["loss"] for x in rows(8, seed=2).split(4))
        model.train()

    net, losses = new_net(), []
    if framework == "lightning":  # Only its own validation loop goes through DDP's wrapper.
        trainer = lightning_runs.trainer_for(ZeroStrategy(stage, **switch) if stage else DDPStrategy(**switch))
        trainer.fit(Validated(net), DataLoader(rows(24), 4), DataLoader(rows(12, seed=2), 2))
        optimizer = trainer.optimizers[0]
    else:
        optimizer = FRAMEWORKS[framework](stage, net, validate, folder, **switch)
    return [losses, outcome(net, optimizer), dict(net.named_buffers())]


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("switch", [{}, {"broadcast_buffers": False}], ids=["default", "off"])
def test_batch_norm_validates_as_under_ddp(framework, switch, tmp_path):
    expected = validations(framework, None, tmp_path, **switch)
    mean = expected[2]["stem.1.running_mean"].to(DEVICE)
    dist.all_gather(means := [torch.empty_like(mean) for _ in range(dist.get_world_size())], mean)
    assert means[0].equal(means[1]) == (not switch)
    for stage in (2, 3):
        assert_same(validations(framework, stage, tmp_path, **switch), expected)


@pytest.mark.ranks(2)
def test_the_plugin_has_the_switch_for_buffers_too():
    means = []
    for setting in (None, False):
        accelerator, net = accelerator_for(ZeroPlugin(2, broadcast_buffers=setting)), new_net()
        net, optimizer = accelerator.prepare(net, adamw(net.parameters()))
        accelerator.backward(net(rows(4, seed=dist.get_rank()).to(DEVICE))["loss"])
        own = accelerator.gather(net.stem[1].running_mean[None])
        optimizer.step()
        means.append(accelerator.gather(net.stem[1].running_mean[None]))
    assert_same(means, [own[[0, 0]], own], 0)


# One rank reads the weights


@pytest.mark.ranks(2, 3)
def test_a_lightning_callback_reads_the_weights_on_rank_0_alone(tmp_path):
    events = "fit_start train_start train_epoch_start train_batch_end before_zero_grad validation_start".split()
    events += "validation_batch_end validation_epoch_end validation_end train_epoch_end train_end".split()
    results = []
    for strategy in ("zero3", "zero2", lightning_runs.DDP):
        sums = []

        def read(trainer, module, *args, sums=sums, **kwargs):
            if trainer.is_global_zero:
                sums.append(sum(param.sum().item() for param in module.parameters()))

        def callbacks(folder=tmp_path / strategy, read=read):
            reader = type("Reads", (lightning.Callback,), {f"on_{event}": staticmethod(read) for event in events})
            stock = lightning.pytorch.callbacks
            return [reader(), stock.ModelCheckpoint(folder, monitor="error"), stock.EarlyStopping("error")]

        fitted = lightning_runs.fitted(strategy, callbacks=callbacks, limit_train_batches=2)
        results.append([sums, lightning_runs.outcome(*fitted)])
    assert dist.get_rank() or len(results[2][0]) > len(events)
    assert_same(results[:2], [results[2]] * 2, 1e-4)


@pytest.mark.ranks(2, 3)
def test_a_trainer_callback_reads_the_weights_on_rank_0_alone(tmp_path):
    import transformers

    events = "train_begin epoch_begin step_begin substep_end pre_optimizer_step optimizer_step step_end".split()
    events += "log evaluate prediction_step save epoch_end train_end".split()
    results = []
    for stage in (3, 2, None):
        net, sums = new_net(), []

        def read(self, args, state, control, net=net, sums=sums, **kwargs):
            if state.is_world_process_zero:
                sums.append(sum(param.sum().item() for param in net.parameters()))

        options = {"eval_strategy": "epoch", "save_strategy": "epoch", "gradient_accumulation_steps": 2}
        trainer = trainer_for(stage, net, tmp_path / str(stage), **options)
        trainer.add_callback(type("Reads", (transformers.TrainerCallback,), {f"on_{each}": read for each in events}))
        trainer.train()
        results.append([sums, outcome(net, trainer.optimizer)])
    assert dist.get_rank() or len(results[2][0]) > len(events)
    assert_same(results[:2], [results[2]] * 2, 1e-4)


# Uneven inputs


def joined(stage, accumulation):
    """Rank 0 has one batch more than the others."""
    loading = accelerate.DataLoaderConfiguration(even_batches=False)
    loader = data(3 * (4 * dist.get_world_size() + 1))
    job = Job(stage, accumulation=accumulation, loader=loader, dataloader_config=loading)
    for _ in range(2):
        with job.accelerator.join_uneven_inputs([job.model]):
            job.epoch()
    return job.outcome()


def joined_in_one_process(accumulation):
    """The mean of the ranks' losses, in which a rank that has run out of batches has a loss of zero."""
    torch.manual_seed(0)
    model, world = Tower(2), dist.get_world_size()
    optimizer = adamw(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    batches = list(data(3 * (4 * world + 1)))
    for _ in range(2):
        for start in range(0, len(batches), world * accumulation):
            for x in batches[start : start + world * accumulation]:
                (model(x).square().mean() / world / accumulation).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
            optimizer.zero_grad()
            for _ in range(world):
                schedule.step()
    return [model.state_dict(), optimizer.state_dict()["state"], schedule.get_last_lr()]


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize("accumulation", [1, 2])
def test_join_uneven_inputs_equals_one_process(stage, accumulation):
    """DDP is no reference for a second epoch: its optimizer and scheduler stay behind on the ranks that joined."""
    assert_same(joined(stage, accumulation), joined_in_one_process(accumulation))


@pytest.mark.ranks(2, 3)
@STAGES
def test_join_uneven_inputs_equals_ddp(stage):
    loading, results = accelerate.DataLoaderConfiguration(even_batches=False), []
    for each in (stage, None):
        job = Job(each, accumulation=1, loader=data(3 * (2 * dist.get_world_size() + 1)), dataloader_config=loading)
        # On the CPU, Accelerate's own method does not join.
        with job.accelerator.join_uneven_inputs([job.model]) if each else job.model.join():
            job.epoch()
        weights, *rest = job.outcome()
        results.append([weights, rest if dist.get_rank() == 0 else []])
    assert_same(*results)


def fit_on_uneven_batches(strategy, **options):
    loaders = [lightning_runs.data(9 + 3 * dist.get_rank())]
    return lightning_runs.outcome(
        *lightning_runs.fitted(strategy, loaders=loaders, use_distributed_sampler=False, **options)
    )


@pytest.mark.ranks(2)
@STAGES
def test_uneven_batch_counts_in_lightning_equal_ddp_with_max_steps(stage):
    options = {"max_steps": 7, "max_epochs": -1, "make": lambda: Lit(new_net())}
    assert_same(
        fit_on_uneven_batches(f"zero{stage}", **options)["state"], fit_on_uneven_batches("ddp", **options)["state"]
    )
    options["make"] = lightning_runs.Module
    assert_same(fit_on_uneven_batches(f"zero{stage}", **options), fit_on_uneven_batches(lightning_runs.DDP, **options))


@pytest.mark.ranks(2, fresh=True)
@STAGES
@pytest.mark.parametrize("saves", [False, True])
def test_uneven_batch_counts_in_lightning_raise_where_ddp_hangs(stage, saves, tmp_path):
    def callbacks():
        return [lightning.pytorch.callbacks.ModelCheckpoint(tmp_path)] if saves else []

    with pytest.raises(ZeroError, match=rf"(?s)different points.*this rank has {3 + dist.get_rank()} an epoch"):
        fit_on_uneven_batches(f"zero{stage}", max_epochs=1, make=lambda: Lit(new_net()), callbacks=callbacks)
    # Lightning swallows an error in one of its broadcasts, so rank 1 learns of it only when rank 0 ends.
    if dist.get_rank() == 0:
        dist.destroy_process_group()


# Mixed precision


@pytest.mark.ranks(2)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_submodules_take_fp32_outside_autocast(framework, tmp_path):
    def run(stage):
        @torch.no_grad()
        def sample(model):
            if dist.get_rank() == 0:
                net.eval()
                x = rows(4, seed=2).to(DEVICE)
                outputs.append({name: value.float().clone() for name, value in net.state_dict().items()})
                outputs.extend([net.tower.head(x), net.tower(x), net.tower.blocks[0].norm(x), net.stem(x)])
                outputs.extend([net.stem[1](x), net.table(torch.arange(5, device=DEVICE))])
                net.train()

        net, outputs = new_net(), []
        FRAMEWORKS[framework](stage, net, sample, tmp_path, bf16=True)
        if stage and framework != "fabric":  # Fabric leaves its models sharded.
            assert not any("forward" in vars(module) for module in list(net.modules())[1:])
            assert all(type(param) is nn.Parameter and param.dtype == torch.float32 for param in net.parameters())
        return outputs

    expected = run(None)
    assert all(output.dtype == torch.float32 for output in expected if torch.is_tensor(output))
    for stage in (2, 3):
        assert_same(run(stage), expected, 0.05)


@pytest.mark.ranks(2)
@STAGES
def test_a_bf16_model_copies_pickles_unwraps_and_compiles(stage):
    job, x = Job(stage, mixed_precision="bf16").epoch(), rows(4).to(DEVICE)
    with torch.no_grad():
        expected = job.plain.blocks[0](x)
        assert_same(torch.compile(job.plain.head, backend="eager")(x), job.plain.head(x), 0)
        assert_same(torch.compile(job.model, backend="eager")(x), job.model(x), 0)
        model = job.accelerator.unwrap_model(job.model, keep_fp32_wrapper=False)
        assert model(x).dtype == torch.float32
        assert_same(copy.deepcopy(model).blocks[0](x), expected, 0)
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_same(twin.state_dict(), model.state_dict(), 0)
            assert_same(twin.float()(x), model(x), 0.05)
            twin.head.bias.add_(1)
            assert_same(twin(x), model(x) + 1, 0.05)
    job.accelerator.detach()
    assert not any("forward" in vars(module) for module in list(model.modules())[1:])
    torch.manual_seed(0)
    (plain := Tower(2).to(DEVICE)).load_state_dict(model.state_dict())
    assert_same(model(x), plain(x), 0)


def schedule_free_with_accelerate(stage, folder):
    import schedulefree

    accelerator, net = accelerator_for(stage and ZeroPlugin(stage), mixed_precision="bf16"), new_net()
    optimizer = schedulefree.AdamWScheduleFree(net.parameters(), lr=0.02, eps=0.01)
    model, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(rows(24), 4))
    for _ in range(2):
        optimizer.train()
        for x in loader:
            accelerator.backward(model(x)["loss"])
            optimizer.step()
            optimizer.zero_grad()
        optimizer.eval()
    if stage:
        accelerator.detach()
    return outcome(net, optimizer)


def schedule_free_with_trainer(stage, folder):
    options = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant", "eval_strategy": "epoch"}
    trainer = trainer_for(stage, net := new_net(), folder, bf16=True, **options)
    trainer.train()
    return outcome(net, trainer.optimizer)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("framework", ["accelerate", "trainer"])
def test_schedule_free_adamw_in_bf16(framework, tmp_path):
    pytest.importorskip("schedulefree")
    run = {"accelerate": schedule_free_with_accelerate, "trainer": schedule_free_with_trainer}[framework]
    expected = run(None, tmp_path)
    for stage in (2, 3):
        actual = run(stage, tmp_path)
        assert_same(actual, expected, 0.004)
        weight = actual[0]["tower.head.weight"]
        assert (weight != weight.bfloat16()).float().mean() > 0.9  # eval() has not rounded the masters


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_check_grad_overflow_skips_the_step(stage, framework):
    config = {"zero_optimization": {"stage": stage}, "bf16": {"enabled": True, "check_grad_overflow": True}}
    config["gradient_clipping"] = 0.2

    def run(batches):
        torch.manual_seed(0)
        model = Tower(1)
        if framework == "lightning":
            module = Lit(model)
            module.training_step = lambda x: model(x).float().square().mean()
            options = {"precision": "bf16-mixed", "max_epochs": 1, "use_distributed_sampler": False}
            trainer = lightning_runs.trainer_for(ZeroStrategy(config=config), **options)
            trainer.fit(module, DataLoader(batches, batch_size=None))
            return outcome(model, trainer.optimizers[0])
        accelerator = accelerator_for(ZeroPlugin(config=config))
        model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
        for x in batches:
            accelerator.backward(model(x.to(DEVICE)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        accelerator.detach()
        return outcome(model, optimizer)

    first, bad, last = rows(12, seed=dist.get_rank()).split(4)
    assert_same(run([first, bad * (torch.inf if dist.get_rank() else 1), last]), run([first, last]), 0)
