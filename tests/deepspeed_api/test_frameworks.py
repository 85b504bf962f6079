"""After `install()`, the frameworks' DeepSpeed options give DDP's result. Here it runs after their import."""

import copy
import importlib.metadata
import importlib.util
import os
import pickle
import weakref
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState

import deepspeed_zero
from tests.support import accelerate_runs, lightning_runs
from tests.support.accelerate_runs import accelerator_for, epoch, new_model, prepared, reset, trainer_for
from tests.support.harness import Tower, adamw, assert_same
from tests.support.lightning_runs import DDP, Steps, cluster, fitted, outcome
from tests.support.loading import everything_counts, pretrained, share_released
from tests.support.ranks import DEVICE
from zero_core import adapter

ADAMW = {"type": "AdamW", "params": {"lr": "auto", "eps": 0.01, "weight_decay": "auto"}}


def stage_of(model):
    engine = adapter.engine_of(model)
    return engine and engine.config.stage


# Accelerate


def check_one_plugin():
    stock = accelerator_for(None, gradient_accumulation_steps=2)
    assert type(stock) is Accelerator and stock.deepspeed_plugin is None
    expected = epoch(stock, *prepared(stock))

    class Own(Accelerator):
        def __init__(self, plugin):
            super().__init__(gradient_accumulation_steps=2, deepspeed_plugin=plugin)

    reset()
    accelerator = Own(plugin := DeepSpeedPlugin(zero_stage=3))
    assert isinstance(accelerator, Own) and AcceleratorState().deepspeed_plugin is plugin
    objects = prepared(accelerator)
    assert_same(epoch(accelerator, *objects), expected)
    assert stage_of(objects[0]) == 3
    assert plugin.deepspeed_config["train_batch_size"] == 3 * 2 * dist.get_world_size()
    assert Accelerator().deepspeed_plugin is plugin

    # The script changes the config, whose clipping then wins over the loop's.
    reset()
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin())
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    config.update(gradient_accumulation_steps=2, gradient_clipping=0.2, train_micro_batch_size_per_gpu=3)
    config["zero_optimization"]["stage"] = 1
    objects = prepared(accelerator)
    assert_same(epoch(accelerator, *objects, clip=0.01), expected)
    assert stage_of(objects[0]) == 1

    reset()
    launched = {"USE_DEEPSPEED": "true", "DEEPSPEED_ZERO_STAGE": "3", "GRADIENT_ACCUMULATION_STEPS": "2"}
    with mock.patch.dict(os.environ, {f"ACCELERATE_{name}": value for name, value in launched.items()}):
        accelerate.PartialState()
        objects = prepared(accelerator := Accelerator())
        assert_same(epoch(accelerator, *objects), expected)
        assert stage_of(objects[0]) == 3 and os.environ["ACCELERATE_USE_DEEPSPEED"] == "true"


def check_loops_that_rely_on_deepspeed():
    def train(accelerator, zeroes):
        model, optimizer, loader, _ = prepared(accelerator)
        for x in loader:
            accelerator.backward(model(x).square().mean())
            optimizer.step()
            if zeroes:
                optimizer.zero_grad()
        return accelerator.get_state_dict(model)

    expected = train(accelerator_for(None), zeroes=True)
    assert_same(train(accelerator_for(None, deepspeed_plugin=DeepSpeedPlugin()), zeroes=False), expected)

    model, _, loader, _ = prepared(accelerator := accelerator_for(None, deepspeed_plugin=DeepSpeedPlugin()))
    x = next(iter(loader))
    with pytest.warns(UserWarning, match=r"call optimizer.step\(\)"):
        for _ in range(32):
            accelerator.backward(model(x).sum())


def check_several_plugins():
    from accelerate.utils import DummyOptim
    from deepspeed.runtime.lr_schedules import WarmupLR

    def distil(accelerator, make_optimizer, select):
        student, teacher = Tower(), Tower()
        student, optimizer, loader = accelerator.prepare(student, make_optimizer(student), accelerate_runs.data())
        schedule = accelerator.prepare(WarmupLR(optimizer, 0.001, 0.02, 100, "linear"))
        select("teacher")
        teacher = accelerator.prepare_model(teacher, evaluation_mode=True)
        for x in loader:
            with accelerator.accumulate(student):
                with torch.no_grad():
                    target = teacher(x)
                accelerator.backward((student(x) - target).square().mean())
                if accelerator.sync_gradients and accelerator.deepspeed_plugin is None:
                    accelerator.clip_grad_norm_(student.parameters(), 0.1)
                optimizer.step()
                if accelerator.deepspeed_plugin is not None:
                    schedule.step()
                elif accelerator.sync_gradients:
                    schedule.scheduler.step()  # once an update, as DeepSpeed's engine does
                optimizer.zero_grad()
        return (stage_of(student), stage_of(teacher)), accelerator.get_state_dict(student)

    stock = accelerator_for(None, gradient_accumulation_steps=2)
    _, expected = distil(stock, lambda model: torch.optim.AdamW(model.parameters(), 0.02, eps=0.01), lambda name: None)
    reset()
    student = {"zero_optimization": {"stage": 2}, "optimizer": ADAMW}
    plugins = {
        "student": DeepSpeedPlugin(student | {"gradient_accumulation_steps": 2, "gradient_clipping": 0.1}),
        "teacher": DeepSpeedPlugin({"zero_optimization": {"stage": 3}}),
    }
    accelerator = Accelerator(deepspeed_plugins=plugins)
    select = accelerator.state.select_deepspeed_plugin
    stages, weights = distil(accelerator, lambda model: DummyOptim(model.parameters(), 0.02, 0.01), select)
    assert stages == (2, 3)
    assert accelerator.deepspeed_plugin is accelerator.state.get_deepspeed_plugin("teacher") is plugins["teacher"]
    assert_same(weights, expected)


@pytest.mark.ranks(2, fresh=True)
def test_accelerates_plugins():
    deepspeed_zero.install()
    assert importlib.metadata.version("deepspeed") == deepspeed_zero.__version__
    check_one_plugin()
    check_loops_that_rely_on_deepspeed()
    check_several_plugins()


# transformers


@pytest.mark.ranks(2, fresh=True)
def test_the_trainer(tmp_path):
    import transformers
    from transformers.integrations import HfDeepSpeedConfig, deepspeed_config, is_deepspeed_zero3_enabled

    class Own(transformers.Seq2SeqTrainer):
        def training_step(self, model, *args, **kwargs):
            self.stage = stage_of(model)
            return super().training_step(model, *args, **kwargs)

    deepspeed_zero.install()
    config = {
        "zero_optimization": {"stage": 3},
        "train_batch_size": "auto",
        "fp16": "auto",
        "gradient_clipping": "auto",
    }
    kept = HfDeepSpeedConfig(config)
    assert kept.is_zero3() and deepspeed_config() == config and not is_deepspeed_zero3_enabled()

    (stock := trainer_for(None, new_model(), tmp_path / "ddp", Own)).train()
    assert type(stock) is Own and stock.stage is None and AcceleratorState().deepspeed_plugin is None

    trainer = trainer_for(None, new_model(), tmp_path / "zero", Own, deepspeed=config)
    plugin = AcceleratorState().deepspeed_plugin
    assert plugin.zero_stage == 3 and plugin.deepspeed_config["train_batch_size"] == 8
    assert trainer.args.hf_deepspeed_config.is_zero3() and not is_deepspeed_zero3_enabled()
    assert pickle.loads(pickle.dumps(trainer.args)).deepspeed == config
    trainer.train()
    assert trainer.stage == 3 and isinstance(trainer, Own)
    assert_same(trainer.accelerator.get_state_dict(trainer.deepspeed), stock.model.state_dict())
    assert_same(trainer.optimizer.state_dict()["state"], stock.optimizer.state_dict()["state"])
    trainer.deepspeed.save_16bit_model(tmp_path)
    dist.barrier()
    assert_same(torch.load(tmp_path / "pytorch_model.bin"), stock.model.state_dict())

    # FastChat saves by the first, and transformers' manual by the others.
    assert trainer.is_deepspeed_enabled and trainer.model_wrapped.config is trainer.model.config
    deleted = weakref.ref(other := torch.nn.Linear(1, 1))
    assert trainer.is_deepspeed_enabled
    del other
    assert deleted() is None, "the property has kept a copy of its caller's locals"
    trainer.save_model(tmp_path / "final")
    assert_same(trainer.model_wrapped._zero3_consolidated_16bit_state_dict(), stock.model.state_dict())
    with pytest.warns(UserWarning, match="gets only the weights"):
        trainer.model_wrapped.save_checkpoint(tmp_path / "last")
    dist.barrier()
    in_fp32 = deepspeed_zero.utils.zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path / "last")
    assert_same(in_fp32, stock.model.state_dict())
    assert_same(*(each.evaluate(each.train_dataset)["eval_loss"] for each in (trainer, stock)))

    # TRL's prepare_deepspeed does this for a reference model.
    reference = deepspeed_zero.initialize(model=new_model(), config=copy.deepcopy(plugin.deepspeed_config))[0]
    assert stage_of(trainer.accelerator.unwrap_model(reference)) == 3

    with mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_ZERO_STAGE="1"):
        launched = trainer_for(None, new_model(), tmp_path / "launched", Own)
        launched.train(str(tmp_path / "zero/checkpoint-2"))
    assert launched.stage == 1
    assert_same(launched.model.state_dict(), stock.model.state_dict())

    # Qwen's fine-tuning scripts do this.
    args = transformers.Seq2SeqTrainingArguments(tmp_path, deepspeed=config, use_cpu=DEVICE == "cpu")
    args.distributed_state.distributed_type = accelerate.DistributedType.DEEPSPEED
    assert Own(new_model(), args).accelerator.distributed_type == ("MULTI_CPU" if DEVICE == "cpu" else "MULTI_GPU")


# Lightning


def check_lightnings_trainer(package, folder):
    lightning = importlib.import_module(package)
    strategy_class = lightning.strategies.DeepSpeedStrategy

    class Module(Steps, lightning.LightningModule):
        def on_train_start(self):
            self.stage = stage_of(self)

    class Own(strategy_class):
        def __init__(self):
            super().__init__(stage=1, allgather_bucket_size=5e8, logging_batch_size_per_gpu=3)

    def fit(strategy, clip=0.05, **options):
        options |= {"accumulate_grad_batches": 2, "gradient_clip_val": clip, "enable_model_summary": True}
        trainer, module = fitted(strategy, Module, package=package, **options)
        return trainer, module.stage, outcome(trainer, module)

    *_, expected = fit(DDP)
    saver, changed = lightning.callbacks.ModelCheckpoint(folder, "end"), Own()
    changed.config["zero_optimization"]["stage"] = 3
    clips = strategy_class(config={"zero_optimization": {"stage": 2}, "gradient_clipping": 0.05})
    for strategy, stage, options in [
        ("deepspeed_stage_2_offload", 2, {}),
        (clips, 2, {"clip": 9, "plugin": lightning.plugins.DeepSpeedPrecision("32-true")}),
        (changed, 3, {"callbacks": lambda: [saver], "enable_checkpointing": True}),
    ]:
        trainer, found, result = fit(strategy, **options)
        assert found == stage and isinstance(trainer.strategy, strategy_class)
        assert trainer.strategy.zero_stage_3 == (stage == 3)
        assert_same(result, expected)

    # In 16 bits, with an optimizer that the config defines over the script's.
    section = {"type": "AdamW", "params": {"lr": 0.02, "eps": 0.01, "weight_decay": 0.1}}
    config = {"zero_optimization": {"stage": 3}, "optimizer": section}

    class Plain(Module):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), **section["params"])

    runs = [("zero3", Plain), (strategy_class(config=config), Module)]
    ours, theirs = (outcome(*fitted(*run, package=package, precision="bf16-mixed")) for run in runs)
    assert_same(theirs, ours)

    convert = importlib.import_module(f"{package}.utilities.deepspeed").convert_zero_checkpoint_to_fp32_state_dict
    convert(folder / "end.ckpt", folder / "one.ckpt")
    assert_same(torch.load(folder / "one.ckpt", weights_only=False)["state_dict"], expected["weights"])


def check_fabric(package):
    lightning = importlib.import_module(package)

    def train(strategy, by_hand):
        """By hand, the loop accumulates and clips. Otherwise it is lit-llama's, which leaves both to DeepSpeed."""
        torch.manual_seed(0)
        (fabric := lightning.Fabric(strategy=strategy, **cluster(package))).launch()
        model, optimizer = fabric.setup(plain := Tower(), adamw(plain.parameters()))
        for index, x in enumerate(fabric.setup_dataloaders(lightning_runs.data(36))):
            fabric.backward(model(x).square().mean() / (2 if by_hand else 1))
            if by_hand and index % 2 == 0:
                continue
            if by_hand:
                fabric.clip_gradients(model, optimizer, max_norm=0.05)
            optimizer.step()
            optimizer.zero_grad()
        return stage_of(plain), [fabric.strategy.get_module_state_dict(plain), optimizer.state_dict()["state"]]

    _, expected = train(DDP, by_hand=True)
    config = {"zero_optimization": {"stage": 2}, "gradient_accumulation_steps": 2, "gradient_clipping": 0.05}
    assert_same(train("deepspeed_stage_3", by_hand=True), (3, expected))
    assert_same(train(lightning.strategies.DeepSpeedStrategy(config=config), by_hand=False), (2, expected))


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize(
    "packages",
    [
        "lightning.pytorch lightning.fabric",
        pytest.param("pytorch_lightning lightning_fabric", marks=pytest.mark.exhaustive),
    ],
)
def test_lightnings_strategy(packages, tmp_path):
    from lightning.pytorch.strategies import DeepSpeedStrategy

    if importlib.util.find_spec("deepspeed") is None:
        with pytest.raises(Exception, match="must have DeepSpeed installed"):  # Lightning remembers that it is absent.
            DeepSpeedStrategy()
    deepspeed_zero.install()
    trainer_package, fabric_package = packages.split()
    check_lightnings_trainer(trainer_package, tmp_path)
    check_fabric(fabric_package)


@pytest.mark.ranks(2, fresh=True)
def test_each_way_to_load_in_shards(tmp_path):
    from transformers import AutoModelForCausalLM
    from transformers.integrations import deepspeed as integration

    deepspeed_zero.install()
    folder, config = pretrained(new_model(), tmp_path), {"zero_optimization": {"stage": 3}}

    def loaded():
        return share_released(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16))

    with everything_counts():
        with deepspeed_zero.zero.Init(config_dict_or_path=config):
            assert share_released(Tower()) < 1 and loaded() > 0.9  # The last parameter waits for the next.
        deepspeed_zero.zero.Init(module=(model := Tower()))
        assert share_released(model) == 1 and loaded() == 0

        _kept_alive = integration.HfDeepSpeedConfig(config)
        assert loaded() == 1
        integration.unset_hf_deepspeed_config()
        assert loaded() == 0

        reset()
        plugin = Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_stage=3, zero3_init_flag=True)).deepspeed_plugin
        assert loaded() == 1
        plugin.zero3_init_flag = False
        assert loaded() == 0


@pytest.mark.exhaustive
@pytest.mark.ranks(3, fresh=True)
def test_on_three_ranks(tmp_path):
    deepspeed_zero.install()
    check_one_plugin()
    check_several_plugins()
    check_lightnings_trainer("lightning.pytorch", tmp_path)
    check_fabric("lightning.fabric")
