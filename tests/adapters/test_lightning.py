"""The Lightning strategies against Lightning's own DDP, in both of its class trees."""

import importlib.util
import os

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks
from torch import nn

import lightning_zero
from lightning_zero import ZeroFabricStrategy, ZeroStrategy
from tests.support import ranks
from tests.support.checkpoint_cases import on_rank_0
from tests.support.harness import WIDTH, Tower, adamw, assert_same, live_bytes
from tests.support.lightning_runs import (
    DDP,
    Module,
    Steps,
    assert_like_ddp,
    cluster,
    data,
    fitted,
    outcome,
    trainer_for,
)
from tests.support.ranks import DEVICE
from zero_core import ZeroError
from zero_core._commands._cli import main as command

STAGES = pytest.mark.parametrize("stage", [1, 2, 3])


class Unfreeze(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.blocks)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net.blocks[0], optimizer)
        module.net.blocks[0].requires_grad_(epoch >= 1)  # Lightning freezes it again on resume


FEATURES = {
    "accumulation and norm clipping": {"accumulate_grad_batches": 3, "gradient_clip_val": 0.2},
    "value clipping": {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "accumulation schedule": {"callbacks": lambda: [callbacks.GradientAccumulationScheduler({0: 2, 1: 3})]},
    "weight averaging": {"callbacks": lambda: [callbacks.WeightAveraging()]},
}


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("feature", FEATURES)
def test_fit_equals_ddp(stage, feature):
    assert_like_ddp(stage, **FEATURES[feature])


@pytest.mark.ranks(2)
@STAGES
def test_standalone_package(stage):
    import pytorch_lightning

    make = type("Module", (Steps, pytorch_lightning.LightningModule), {})
    assert_like_ddp(stage, make=make, package="pytorch_lightning", gradient_clip_val=0.2)


@pytest.mark.ranks(2)
@STAGES
def test_second_fit_then_test_and_predict_without_fit(stage):
    results = []
    for strategy in (DDP, f"zero{stage}"):
        trainer, module = fitted(strategy)
        assert all(type(param) is nn.Parameter and param.is_cpu for param in module.parameters())
        trainer.fit_loop.max_epochs = 3
        trainer.fit(module, data())
        (trainer := trainer_for(strategy, max_epochs=1)).fit(module, data())
        results.append([outcome(trainer, module), trainer_for(strategy).test(module, data(), verbose=False)])
        with torch.inference_mode():  # as Lightning does on NCCL
            results[-1].append(trainer_for(strategy).predict(module, data()))
    assert_same(*results)


class Averaged(Module):
    """The reference where DDP cannot run: no wrapper sees the backward, and the gradients are averaged by hand."""

    def on_before_optimizer_step(self, optimizer):
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            grads = [None] * dist.get_world_size()
            dist.all_gather_object(grads, None if param.grad is None else param.grad.cpu())
            if found := [grad for grad in grads if grad is not None]:
                param.grad = (sum(found) / len(grads)).to(param.device)


class Unwrapped(lightning.pytorch.strategies.DDPStrategy):
    def configure_ddp(self):
        pass

    def _register_ddp_hooks(self):
        pass


def assert_like_averaging(stage, behaviour, tolerance=1e-5, **options):
    expected = outcome(*fitted(Unwrapped(), type("Reference", (behaviour, Averaged), {}), **options))
    assert_same(outcome(*fitted(f"zero{stage}", type("Own", (behaviour, Module), {}), **options)), expected, tolerance)


@pytest.mark.ranks(2)
@STAGES
def test_finetuning_callback(stage):
    assert_like_averaging(stage, type("Same", (), {}), callbacks=lambda: [Unfreeze()])


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("scaler", [False, True])
def test_training_step_returns_none_on_some_or_all_ranks(stage, scaler):
    class Skips:
        def training_step(self, x, index):
            if index == 3 or index == self.global_rank:
                return torch.zeros((), requires_grad=True) if isinstance(self, Averaged) else None
            return self.loss(x)

    class ScalerOnly(lightning.pytorch.plugins.MixedPrecision):
        def __init__(self):
            super().__init__("16-mixed", DEVICE)
            self.precision = "32-true"

        def autocast_context_manager(self):
            return torch.autocast(DEVICE, enabled=False)

    _, expected = fitted(Unwrapped(), type("Reference", (Skips, Averaged), {}), gradient_clip_val=0.2)
    plugin = ScalerOnly() if scaler else None
    _, module = fitted(f"zero{stage}", type("Own", (Skips, Module), {}), gradient_clip_val=0.2, plugin=plugin)
    assert_same(module.state_dict(), expected.state_dict())


@pytest.mark.ranks(2)
@STAGES
def test_native_backward_inside_a_step(stage):
    class TwoLosses:
        def training_step(self, x):
            self.loss(x, route=[2]).backward()
            return self.loss(x, route=[0])

    assert_like_averaging(stage, TwoLosses, accumulate_grad_batches=2)


@pytest.mark.ranks(2)
@STAGES
def test_gan_example(stage):
    from lightning_gan import Gan, ring

    class Reference(Gan):
        on_before_optimizer_step = Averaged.on_before_optimizer_step

    loaders = [ring(64 * 8)]
    expected = outcome(*fitted(Unwrapped(), Reference, loaders=loaders, max_epochs=1))
    actual = outcome(*fitted(f"zero{stage}", Gan, loaders=loaders, max_epochs=1))
    for result in (expected, actual):  # its gradient is rounding noise around zero, which Adam blows up
        del result["weights"]["critic.4.bias"]
    assert_same(actual, expected, 1e-4)


@pytest.mark.ranks(2)
@STAGES
def test_uneven_validation(stage):
    loaders = data(), data(3 + 9 * dist.get_rank())
    assert_like_averaging(stage, type("Same", (), {}), loaders=loaders, use_distributed_sampler=False)


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true"])
def test_precision(stage, precision):
    """With fp32 weights the arithmetic is DDP's. By default the weights are 16-bit, which is close."""

    def run(strategy):
        seen = []
        spy = callbacks.LambdaCallback(on_train_end=lambda _, module: seen.append(module.net.head.weight.dtype))
        scaled = lightning.pytorch.plugins.MixedPrecision("16-mixed", DEVICE)  # on CPU the flag would mean bf16
        options = {"plugin": scaled} if precision == "16-mixed" else {"precision": precision}
        _, module = fitted(strategy, callbacks=lambda: [spy], gradient_clip_val=0.5, max_epochs=1, **options)
        return module.state_dict(), seen[0]

    expected, _ = run(DDP)
    weights, dtype = run(f"zero{stage}")
    assert dtype == (torch.float16 if precision == "16-mixed" else torch.bfloat16)
    assert_same(weights, expected, 0.02)
    if "mixed" in precision:
        assert_same(run(ZeroStrategy(stage, param_dtype=torch.float32))[0], expected, 1e-4)


@pytest.mark.ranks(4)
def test_memory_in_the_middle_of_an_accumulation():
    class Wide(Module):
        def on_train_batch_end(self, outputs, batch, index):
            if index == 3:  # the first of the second three
                self.held = (live_bytes() - base) / sum(param.numel() for param in self.parameters())

    loader, base, module = data(72, 256), live_bytes(), Wide()
    module.net = Tower(2, 256)
    module.training_step = module.loss
    trainer_for("zero2", accumulate_grad_batches=3, max_epochs=1).fit(module, loader)
    print(f"{module.held:.3f} bytes a parameter")
    assert module.held == pytest.approx(4 + 12 / 4, rel=0.03)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["configure_model", "init_module", "empty"])
def test_stage_3_builds_off_the_device_and_starts_from_rank_0(how):
    class Late(Module):
        def configure_model(self):
            if how == "configure_model":
                torch.manual_seed(0)
                self.net = Tower()
                assert self.net.head.weight.is_cpu

    trainer = trainer_for("zero3")
    with trainer.init_module(empty_init=how == "empty"):
        torch.manual_seed(0)
        module = Late()
    assert module.net.head.weight.device.type == ("meta" if how == "empty" else "cpu")
    torch.manual_seed(0)
    trainer.validate(module, data(), verbose=False)
    torch.manual_seed(0)
    with torch.device(DEVICE if how == "empty" else "cpu"):
        assert_same(module.net.state_dict(), Tower().state_dict(), 0)


@pytest.mark.ranks(2)
def test_an_error_in_a_step_comes_out():
    class Fails(Module):
        def training_step(self, x):
            raise KeyError("own")

    with pytest.raises(KeyError, match="own"):
        fitted("zero3", Fails)


# Checkpoints


def saver(folder, **options):
    return callbacks.ModelCheckpoint(folder, "{epoch}", monitor="step", mode="max", save_last=True, **options)


RESUMES = {
    "fp32": ({}, {}),
    "bf16, in the background": ({"async_checkpoints": True}, {"precision": "bf16-mixed"}),
    "single files": ({"sharded_checkpoints": False}, {"precision": "bf16-mixed"}),
    "finetuning, adapters only": ({"adapter_only": True}, {"extra": Unfreeze}),
    "weight averaging": ({}, {"extra": callbacks.WeightAveraging}),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("case", RESUMES)
@pytest.mark.sampled(slice(0, None, 3))
def test_resume_is_bit_identical(stage, case, tmp_path):
    class Stop(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 3:
                raise InterruptedError

    settings, options = RESUMES[case]

    def fit(folder, *more, ckpt_path=None):
        extra = [options["extra"]()] if "extra" in options else []
        dropout = 0.0 if case == "single files" else 0.2  # Lightning's own files hold no random state
        return fitted(
            ZeroStrategy(stage, **settings),
            lambda: Module(dropout),
            lambda: [saver(tmp_path / folder, save_top_k=2), *extra, *more],
            ckpt_path,
            max_epochs=4,
            precision=options.get("precision", "32-true"),
        )

    expected = outcome(*fit("straight"))
    with pytest.raises(InterruptedError):
        fit("stopped", Stop())
    assert_same(outcome(*fit("stopped", ckpt_path="last")), expected, 0)
    dist.barrier()
    assert sorted(os.listdir(tmp_path / "stopped")) == ["epoch=2.ckpt", "epoch=3.ckpt", "last.ckpt"]


@pytest.mark.ranks(2)
def test_from_ddp_to_zero_and_back(tmp_path):
    expected = outcome(*fitted(DDP, max_epochs=3))
    fitted(DDP, max_epochs=1)[0].save_checkpoint(tmp_path / "a.ckpt")
    trainer, module = fitted("zero3", ckpt_path=tmp_path / "a.ckpt")
    trainer.save_checkpoint(tmp_path / "a.ckpt")  # after fit, and over a file
    if dist.get_rank() == 0:
        assert command(["export", str(tmp_path / "a.ckpt"), str(tmp_path / "b.ckpt")]) == 0
    dist.barrier()
    assert_same(Module.load_from_checkpoint(tmp_path / "b.ckpt").state_dict(), module.state_dict(), 0)
    assert_same(outcome(*fitted(DDP, ckpt_path=tmp_path / "b.ckpt", max_epochs=3)), expected)
    tested = [
        trainer_for(s).test(Module(), data(), tmp_path / f, False) for s, f in [(DDP, "b.ckpt"), ("zero2", "a.ckpt")]
    ]
    assert_same(*tested)
    other = Module()
    other.net = Tower(4)
    with pytest.raises(ZeroError, match="is from another model"):
        trainer_for("zero2").test(other, data(), tmp_path / "a.ckpt")


class Wraps(Module):
    def __init__(self, net=None):
        super().__init__()
        self.net = net or self.net
        self._hparams["net"] = net  # as save_hyperparameters() does unless told to ignore it

    def state_dict(self, *args, **kwargs):
        return dict(super().state_dict(*args, **kwargs))


@pytest.mark.ranks(2)
def test_a_module_among_the_hyperparameters_and_a_state_dict_of_own(tmp_path):
    _, module = fitted("zero3", lambda: Wraps(Tower()), lambda: [saver(tmp_path)], max_epochs=1)
    trainer_for("zero2").test(other := Wraps(), data(), tmp_path / "last.ckpt", verbose=False, weights_only=False)
    assert_same(other.state_dict(), module.state_dict(), 0)


# Settings


@pytest.mark.ranks(2)
def test_deepspeed_config():
    config = {
        "zero_optimization": {"stage": 3},
        "gradient_clipping": 0.2,
        "train_batch_size": 12,
        "train_micro_batch_size_per_gpu": 3,
    }
    expected = outcome(*fitted(DDP, gradient_clip_val=0.2, accumulate_grad_batches=2))
    assert_same(outcome(*fitted(ZeroStrategy(config=config))), expected)
    with pytest.raises(ValueError, match=r"clipping is 0.2 in the DeepSpeed config, but 0.5 in the Trainer"):
        fitted(ZeroStrategy(config=config), gradient_clip_val=0.5)
    with pytest.raises(ValueError, match="stage is 3 in the DeepSpeed config, but 2 in the script"):
        ZeroStrategy(2, config)
    assert ZeroStrategy(3, {"gradient_clipping": 1}).config.stage == 3
    with pytest.raises(ValueError, match="precision is bf16 in the DeepSpeed config, but fp16 in Lightning"):
        fitted(ZeroStrategy(config={"bf16": {"enabled": True}}), precision="16-true")

    config = {
        "optimizer": {"type": "Adam", "params": {"lr": 0.1}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 14, "warmup_type": "linear"}},
    }
    with pytest.raises(ValueError, match=r"Both the DeepSpeed config and configure_optimizers\(\)"):
        fitted(ZeroStrategy(config=config))
    trainer, _ = fitted(ZeroStrategy(config=config), type("Bare", (Module,), {"configure_optimizers": lambda _: None}))
    assert type(trainer.optimizers[0]) is torch.optim.AdamW and trainer.optimizers[0].param_groups[0]["lr"] == 0.05


class CliData(lightning.LightningDataModule):
    def train_dataloader(self):
        return data()


class CliModule(Module):
    def __init__(self, dropout: float = 0.0):
        super().__init__(dropout)


@pytest.mark.skipif(not importlib.util.find_spec("jsonargparse"), reason="LightningCLI needs jsonargparse")
@pytest.mark.ranks(2)
def test_lightning_cli():
    from lightning.pytorch.cli import LightningCLI

    def run(strategy):
        defaults = cluster() | {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        arguments = {"fit": {"seed_everything": 0, "trainer": {"strategy": strategy, "max_epochs": 1}}}
        return LightningCLI(CliModule, CliData, None, trainer_defaults=defaults, args=arguments)

    cli = run({"class_path": "lightning_zero.ZeroStrategy", "init_args": {"stage": 3, "bucket_mb": 2}})
    assert (cli.trainer.strategy.config.stage, cli.trainer.strategy.config.bucket_mb) == (3, 2)
    assert_same(cli.model.state_dict(), run(DDP).model.state_dict())
    del os.environ["PL_GLOBAL_SEED"]


def test_registered_names():
    for package, registry in [("lightning.pytorch", "StrategyRegistry"), ("lightning_fabric", "STRATEGY_REGISTRY")]:
        strategies = getattr(importlib.import_module(f"{package}.strategies"), registry)
        assert [strategies.get(f"zero{name}").config.stage for name in ("1", "2", "3", "3_offload")] == [1, 2, 3, 3]
    with pytest.raises(TypeError, match="Did you mean 'bucket_mb'"):
        lightning_zero.ZeroStrategy(bucket=3)


# Fabric


def fabric_run(strategy, package="lightning.fabric", steps=range(4), folder=None, load=False, **options):
    fabric = importlib.import_module(package).Fabric(strategy=strategy, **cluster(package), **options)
    fabric.launch()
    torch.manual_seed(load)
    first, second = Tower(2), Tower(2)
    first, a = fabric.setup(first, adamw(first.parameters()))
    second = fabric.setup_module(second)
    b = fabric.setup_optimizers(torch.optim.SGD(second.parameters(), 0.1, 0.9))
    state = {"first": first, "a": a, "second": second, "b": b, "step": steps.stop}
    if load:
        assert fabric.load(folder, state) == {"note": "kept"} and state["step"] == steps.start
    for step in steps:
        x = fabric.to_device(
            torch.randn(2, 3, WIDTH, generator=torch.Generator().manual_seed(step + 9 * fabric.global_rank))
        )
        for index in range(2):
            with fabric.no_backward_sync(first, index == 0), fabric.no_backward_sync(second, index == 0):
                fabric.backward(second(first(x[index])).square().mean())
        norm = fabric.clip_gradients(first, a, max_norm=0.2)
        fabric.clip_gradients(second, b, clip_val=0.02)
        for optimizer in (a, b):
            optimizer.step()
            optimizer.zero_grad()
    if folder and not load:
        fabric.save(folder, state | {"note": "kept"})
    weights = [fabric.strategy.get_module_state_dict(model.module) for model in (first, second)]
    return [weights, a.state_dict()["state"], b.state_dict()["state"], fabric.all_reduce(norm)]


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_fabric_equals_ddp(stage, package):
    assert_same(fabric_run(f"zero{stage}", package), fabric_run("ddp", package))


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("sharded", [True, False])
def test_fabric_resume(stage, sharded, tmp_path):
    def run(**options):
        return fabric_run(ZeroFabricStrategy(stage, sharded_checkpoints=sharded), precision="bf16-mixed", **options)

    run(steps=range(2), folder=tmp_path / "a")
    assert_same(run(steps=range(2, 4), folder=tmp_path / "a", load=True), run(), 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_load_from_checkpoint_reads_the_folder(package, tmp_path):
    root = importlib.import_module(package)

    class Net(Steps, root.LightningModule):
        pass

    class Data(root.LightningDataModule):
        def __init__(self, count=3):
            super().__init__()
            self.save_hyperparameters({"count": count})

        def train_dataloader(self):
            return data(self.hparams.count)

    best, module = root.callbacks.ModelCheckpoint(tmp_path), Net(dropout=0.25)
    options = {"callbacks": [best], "enable_checkpointing": True, "max_epochs": 1, "limit_val_batches": 0}
    trainer_for("zero3", package, **options).fit(module, datamodule=Data(12))
    for _ in range(1 + dist.get_rank()):  # The second time, rank 1 is alone.
        loaded = Net.load_from_checkpoint(best.best_model_path, map_location="cpu")
        assert_same(loaded.state_dict(), module.state_dict(), 0)
    assert (loaded.dropout.p, Data.load_from_checkpoint(best.best_model_path).hparams.count) == (0.25, 12)
    for where in (DEVICE, {"cpu": DEVICE}, lambda storage, _: storage.to(device=torch.device(DEVICE))):
        assert Net.load_from_checkpoint(best.best_model_path, map_location=where).device.type == DEVICE
    assert Net.load_from_checkpoint(best.best_model_path, dropout=0.5).dropout.p == 0.5

    class Wider(Net):
        def configure_model(self):
            self.extra = nn.Linear(1, 1)

    with pytest.raises(RuntimeError, match="Missing key"):
        Wider.load_from_checkpoint(best.best_model_path)
    assert_same(Wider.load_from_checkpoint(best.best_model_path, strict=False).net.head.bias, module.net.head.bias, 0)


class OnFrozenBase(Module):
    def __init__(self, base_seed=0):
        torch.manual_seed(base_seed)
        super().__init__()
        self.net.blocks.requires_grad_(False)


def save_adapters(folder, precision):
    strategy = ZeroStrategy(stage=3, adapter_only=True)
    trainer, module = fitted(strategy, OnFrozenBase, precision=precision, max_epochs=1, limit_val_batches=0)
    trainer.save_checkpoint(folder / "last.ckpt")
    on_rank_0(lambda: torch.save(module.net.head.weight.detach().float(), folder / "head.pt"))


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_load_from_an_adapter_only_checkpoint_in_another_process(precision, tmp_path):
    ranks.run(2, save_adapters, folder=tmp_path, precision=precision)
    module = OnFrozenBase.load_from_checkpoint(tmp_path / "last.ckpt")
    assert_same(module.net.head.weight.detach(), torch.load(tmp_path / "head.pt"), 0)
    assert_same(module.net.blocks.state_dict(), OnFrozenBase().net.blocks.state_dict(), 0)
    with pytest.raises(ZeroError, match=r"trained on another base: net\.blocks\.0"):
        OnFrozenBase.load_from_checkpoint(tmp_path / "last.ckpt", base_seed=1)
