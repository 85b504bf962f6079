"""The Accelerator and the Trainer against the stock ones under DDP."""

import functools
import os

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import accelerate_zero
from accelerate_zero import ZeroPlugin
from tests.support.accelerate_runs import (
    accelerator_for,
    data,
    epoch,
    history,
    new_model,
    prepared,
    texts,
    trainer_for,
)
from tests.support.harness import WIDTH, Tower, adamw, assert_same, live_bytes
from tests.support.ranks import DEVICE
from zero_core import ZeroError

STAGES = pytest.mark.parametrize("stage", [1, 2, 3])


@pytest.mark.ranks(2)
@STAGES
def test_accumulation_clipping_and_schedule_equal_ddp(stage):
    results = []
    for plugin in (ZeroPlugin(stage), None):
        accelerator = accelerator_for(plugin, gradient_accumulation_steps=2)
        results.append(epoch(accelerator, *prepared(accelerator)))
    assert_same(*results)


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("precision", ["bf16", "fp16"] if DEVICE == "cuda" else ["bf16"])
def test_mixed_precision(stage, precision):
    def run(plugin):
        accelerator = accelerator_for(plugin, mixed_precision=precision)
        objects = prepared(accelerator)
        return epoch(accelerator, *objects)[0], accelerator.unwrap_model(objects[0]).head.weight.dtype

    (expected, _), (weights, dtype) = run(None), run(ZeroPlugin(stage))
    assert dtype == (torch.bfloat16 if precision == "bf16" else torch.float16)
    assert_same(weights, expected, 0.02)
    assert_same(run(ZeroPlugin(stage, param_dtype=torch.float32))[0], expected, 1e-4)


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("order", ["a b x y t", "x a y t b", "t x y b a"])
def test_several_models_and_optimizers_in_any_order(stage, order):
    results = []
    for plugin in (ZeroPlugin(stage), None):
        accelerator = accelerator_for(plugin)
        things = {"a": Tower(1), "b": Tower(2), "t": Tower(1).requires_grad_(False)}
        things["x"] = adamw([*things["a"].parameters(), *things["b"].head.parameters()])
        things["y"] = torch.optim.SGD(things["b"].blocks.parameters(), 0.1)
        for name in order.split() if plugin else "abxy":
            things[name] = accelerator.prepare(things[name])
        for x in accelerator.prepare(data()):
            accelerator.backward((things["b"](things["a"](x)) - things["t"].to(x.device)(x)).square().mean())
            for name in "xy":
                things[name].step()
                things[name].zero_grad()
        results.append([accelerator.get_state_dict(things[name]) for name in "ab"])
    assert_same(*results)


@pytest.mark.ranks(2)
@STAGES
def test_saving_uneven_evaluation_and_a_second_round(stage, tmp_path):
    results = []
    for plugin in (ZeroPlugin(stage), None):
        accelerator = accelerator_for(plugin)
        model, *rest = prepared(accelerator)
        weights = epoch(accelerator, model, *rest)[0]
        model = accelerator.unwrap_model(model)
        with torch.no_grad():
            outputs = [model(torch.ones(WIDTH, device=DEVICE)) for _ in range(1 + 2 * dist.get_rank())]
        results.append([accelerator.gather_for_metrics(outputs[-1])])
        accelerator.save_model(model, tmp_path)
        with accelerator.local_main_process_first():
            if accelerator.is_main_process:
                torch.save(model.state_dict(), tmp_path / "own.pt")
        accelerator.wait_for_everyone()
        assert_same([load_file(tmp_path / "model.safetensors"), torch.load(tmp_path / "own.pt")], [weights] * 2, 0)
        accelerator.free_memory()
        results[-1].append(epoch(accelerator, *prepared(accelerator, model)))
    assert_same(*results)


@pytest.mark.ranks(4)
def test_memory_in_the_middle_of_an_accumulation():
    accelerator, base = accelerator_for(ZeroPlugin(2), gradient_accumulation_steps=3), live_bytes()
    model, optimizer, _, _ = prepared(accelerator, Tower(2, 256))
    for _ in range(4):
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.ones(256)).sum())
            optimizer.step()
            optimizer.zero_grad()
    held = (live_bytes() - base) / sum(param.numel() for param in model.parameters())
    print(f"{held:.3f} bytes a parameter")
    assert held == pytest.approx(4 + 12 / 4, rel=0.03)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "background"), [(2, False), (3, True)])
def test_resume_is_bit_identical(stage, background, tmp_path):
    def run(folder, epochs, resume=False):
        project = ProjectConfiguration(str(tmp_path / folder), automatic_checkpoint_naming=True, total_limit=2)
        precision = "fp16" if DEVICE == "cuda" else "bf16"
        plugin = ZeroPlugin(stage, async_checkpoints=background)
        accelerator = accelerator_for(plugin, project_config=project, mixed_precision=precision)
        torch.manual_seed(dist.get_rank() + 5 * resume)
        objects, counter = prepared(accelerator), nn.BatchNorm1d(1)
        accelerator.register_for_checkpointing(counter)
        if resume:
            accelerator.load_state()
        for _ in range(epochs):
            result = epoch(accelerator, *objects, dropout=0.2)
            counter.num_batches_tracked += 1
            accelerator.save_state()
        accelerator.detach()
        return [result, counter.state_dict()]

    run("stopped", 2)
    assert_same(run("stopped", 1, resume=True), run("straight", 3), 0)
    assert sorted(os.listdir(tmp_path / "stopped" / "checkpoints")) == ["checkpoint_1", "checkpoint_2"]
    run("stopped", 1)  # a new run in the old folder keeps its own checkpoint
    assert sorted(os.listdir(tmp_path / "stopped" / "checkpoints")) == ["checkpoint_0", "checkpoint_2"]


@pytest.mark.ranks(2)
def test_a_stock_checkpoint_resumes_and_hooks_are_kept(tmp_path):
    stock = accelerator_for(None)
    epoch(stock, *(objects := prepared(stock)))
    stock.save_state(tmp_path / "stock")
    stock.wait_for_everyone()
    expected = epoch(stock, *objects)
    accelerator = accelerator_for(ZeroPlugin(3))
    objects = prepared(accelerator)
    accelerator.load_state(tmp_path / "stock")
    assert_same(epoch(accelerator, *objects), expected)

    def save_own(models, weights, folder):
        if accelerator.is_main_process:
            torch.save(weights.pop(), f"{folder}/own.pt")

    accelerator.register_save_state_pre_hook(save_own)
    accelerator.register_load_state_pre_hook(lambda models, f: models.pop().load_state_dict(torch.load(f"{f}/own.pt")))
    accelerator.save_state(tmp_path / "own")
    expected = epoch(accelerator, *objects)
    accelerator.load_state(tmp_path / "own")
    assert_same(epoch(accelerator, *objects), expected, 0)
    accelerator.prepare(Tower())
    with pytest.raises(ZeroError, match="holds 1 models, not 2"):
        accelerator.load_state(tmp_path / "own")


@pytest.mark.ranks(2)
def test_deepspeed_config_with_dummies():
    from accelerate.utils import DummyOptim, DummyScheduler

    config = {
        "zero_optimization": {"stage": 3},
        "gradient_clipping": 0.2,
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": 0.01, "weight_decay": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto", "warmup_type": "linear"}},
    }
    accelerator, model = accelerator_for(ZeroPlugin(config=config)), Tower()
    assert "optimizer" in accelerator.state.deepspeed_plugin.deepspeed_config
    dummy = DummyOptim(model.parameters(), lr=0.02, weight_decay=0.1)
    objects = accelerator.prepare(model, dummy, data(), DummyScheduler(dummy, warmup_num_steps=4))
    actual = epoch(accelerator, *objects, clip=None)
    with pytest.raises(ValueError, match=r"clipping is 0.2 in the DeepSpeed config, but 1.0 in the script"):
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(ValueError, match=r"Both the DeepSpeed config and the script define the optimizer.*DummyOptim"):
        prepared(accelerator)
    with pytest.raises(
        ValueError, match="gradient_accumulation_steps is 2 in the DeepSpeed config, but 3 in the script"
    ):
        accelerator_for(ZeroPlugin(config=config), gradient_accumulation_steps=3)

    stock, model = accelerator_for(None, gradient_accumulation_steps=2), Tower()
    optimizer = adamw(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda ticks: max(ticks // 2 - 1, 0) / 4)  # two an update
    schedule._step_count = 1
    assert_same(actual[:3], epoch(stock, *stock.prepare(model, optimizer, data(), schedule))[:3])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("split_batches", [False, True])
def test_dummy_scheduler_ends_with_the_loader(split_batches):
    from accelerate.utils import DummyOptim, DummyScheduler

    lengths = dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    config = {"optimizer": {"type": "SGD", "params": {"lr": "auto"}}}
    config["scheduler"] = {"type": "WarmupDecayLR", "params": lengths}
    loading = accelerate.DataLoaderConfiguration(split_batches=split_batches)
    accelerator, model = accelerator_for(ZeroPlugin(2, config), dataloader_config=loading), Tower()
    dummy, loader = DummyOptim(model.parameters(), lr=0.01), DataLoader(torch.ones(18, WIDTH), batch_size=2)
    schedule = DummyScheduler(dummy, total_num_steps=len(loader), warmup_num_steps=2)
    model, optimizer, loader, schedule = accelerator.prepare(model, dummy, loader, schedule)
    assert len(loader) == (9 if split_batches else 5)
    # The schedule lags a step, as DeepSpeed's does, so one step of the decay is left.
    assert epoch(accelerator, model, optimizer, loader, schedule)[2] == pytest.approx([0.01 / (len(loader) - 2)])


@pytest.mark.ranks(2)
def test_the_loss_scale_follows_the_deepspeed_file_across_a_resume(tmp_path):
    stock_init = accelerate.Accelerator.__init__

    def init_with_a_scaler(self, *args, **kwargs):
        """Accelerate makes none on the CPU."""
        stock_init(self, *args, **kwargs)
        self.scaler = torch.amp.GradScaler(DEVICE)

    def scale_after_an_overflow_on_rank_1(resume):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(accelerate.Accelerator, "__init__", functools.wraps(stock_init)(init_with_a_scaler))
            accelerator = accelerator_for(ZeroPlugin(2, {"fp16": {"initial_scale_power": 4}}))
        model, optimizer, _, _ = prepared(accelerator)
        if resume:
            accelerator.load_state(tmp_path)
        accelerator.backward(model(torch.ones(WIDTH, device=DEVICE)).sum() * (torch.inf if dist.get_rank() else 1))
        optimizer.step()
        assert optimizer.step_was_skipped and accelerator.scaler.get_growth_interval() == 1000
        accelerator.save_state(tmp_path)
        return accelerator.scaler.get_scale()

    assert [scale_after_an_overflow_on_rank_1(resume) for resume in (False, True)] == [16, 8]


@pytest.mark.ranks(2)
def test_configured_clipping_covers_what_the_script_leaves():
    accelerator, models = accelerator_for(ZeroPlugin(gradient_clipping=0.01)), (Tower(1), Tower(1))
    optimizers = [accelerator.prepare(model, torch.optim.SGD(model.parameters()))[1] for model in models]
    accelerator.backward(models[0](models[1](torch.ones(WIDTH, device=DEVICE))).sum())
    accelerator.clip_grad_norm_(models[1].parameters(), 0.01)
    for model, optimizer in zip(models, optimizers):
        optimizer.step()
        assert nn.utils.get_total_norm([p.grad for p in model.parameters()]).item() == pytest.approx(0.01)


# The Trainer of transformers


def forget_stock_prepare(model):
    """Stock Accelerate leaves out DDP for a model that it has prepared before, even if only to evaluate."""
    vars(model).pop("_is_accelerate_prepared", None)


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("lora", [False, True])
def test_trainers_one_after_another_equal_ddp(stage, lora, tmp_path):
    results = []
    for plugin in (ZeroPlugin(stage), None):
        model, folder, logs = new_model(lora), tmp_path / str(plugin is None), []
        for seed, each in enumerate((plugin, plugin, None)):  # the last one must get its DDP
            trainer = trainer_for(
                each, model, folder / str(seed), seed=seed, load_best_model_at_end=True, greater_is_better=True
            )
            logs.append(trainer.evaluate()["eval_loss"] if seed == 1 else None)
            forget_stock_prepare(model) if plugin is None else None
            trainer.train()
            logs.append(history(trainer))
            forget_stock_prepare(model) if each is None else None
        trainer = trainer_for(plugin, model, folder / "last")
        trainer.evaluate()
        trainer.save_model()
        trainer.accelerator.wait_for_everyone()
        results.append([logs, load_file(next((folder / "last").glob("*.safetensors")))])
    assert_same(*results, 2e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("lora", [False, True])
def test_bf16_trainer_with_validation_resumes_bit_identically(stage, lora, tmp_path):
    def run(checkpoint=None):
        trainer = trainer_for(ZeroPlugin(stage), new_model(lora), tmp_path, bf16=True)
        trainer.train(checkpoint)
        return [trainer.model.state_dict(), trainer.optimizer.state_dict()["state"], history(trainer)[:-1]]

    expected = run()
    assert_same(run(str(tmp_path / "checkpoint-2")), expected, 0)


@pytest.mark.ranks(2)
@STAGES
def test_seq2seq_evaluation_with_generation(stage, tmp_path):
    import transformers

    results = []
    for plugin in (ZeroPlugin(stage), None):
        torch.manual_seed(0)
        sizes = {"vocab_size": 61, "d_model": 16, "d_kv": 8, "d_ff": 19, "num_layers": 1, "num_heads": 2}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
        options = {"predict_with_generate": True, "generation_max_length": 5, "save_strategy": "no"}
        trainer = trainer_for(plugin, model, tmp_path, transformers.Seq2SeqTrainer, **options)
        trainer.compute_metrics = lambda result: {"loss_of_tokens": float(result.predictions.sum())}
        results.append([torch.tensor(trainer.predict(texts(5)).predictions)])
        forget_stock_prepare(model) if plugin is None else None
        trainer.train()
        results[-1] += [history(trainer), trainer.state.log_history[-2]["eval_loss_of_tokens"]]
    assert_same(*results, 2e-5)


@pytest.mark.ranks(2)
def test_a_callback_reads_the_weights_on_rank_0_alone(tmp_path):
    import transformers

    def read(self, args, state, control, model, **_):
        sums.extend([model.lm_head.weight.sum().item()] if dist.get_rank() == 0 and state.global_step else [])

    trainer, sums = trainer_for(ZeroPlugin(3), new_model(), tmp_path), []
    events = dict.fromkeys(("on_step_end", "on_evaluate", "on_save", "on_epoch_end"), read)
    trainer.add_callback(type("Reads", (transformers.TrainerCallback,), events))
    trainer.train()
    assert dist.get_rank() or (len(sums), sums[-1]) == (9, trainer.model.lm_head.weight.sum().item())


@pytest.mark.ranks(2)
def test_training_arguments_take_a_deepspeed_file(tmp_path):
    accelerate_zero.Trainer  # noqa: B018  (importing it teaches TrainingArguments)
    config = {
        "zero_optimization": {"stage": 3, "overlap_comm": True},
        "bf16": {"enabled": "auto"},
        "train_batch_size": 8,
        "gradient_clipping": "auto",
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
        "scheduler": {
            "type": "WarmupDecayLR",
            "params": {"warmup_max_lr": "auto", "warmup_num_steps": 2, "total_num_steps": "auto"},
        },
    }
    trainer = trainer_for(False, new_model(), tmp_path, deepspeed=config, gradient_accumulation_steps=1, max_steps=6)
    trainer.train()
    assert (trainer.accelerator.zero_config.stage, trainer.args.gradient_accumulation_steps) == (3, 2)
    rates = [entry["learning_rate"] for entry in history(trainer) if "learning_rate" in entry]
    assert rates == pytest.approx([0, 0, 0.02, 0.02, 0.015, 0.01])
    with pytest.raises(ValueError, match=r"train_batch_size is 8 in the DeepSpeed config, but 12 in TrainingArguments"):
        trainer_for(False, new_model(), tmp_path, deepspeed=config, gradient_accumulation_steps=3)
