"""What the Trainer of transformers saves, loads and refuses, and TRL's trainers, against the stock ones under DDP."""

import importlib.util
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import accelerate_zero
from accelerate_zero import ZeroPlugin
from tests.support.accelerate_runs import history, new_model, reset, trainer_for
from tests.support.harness import assert_same
from tests.support.llamas import llama
from tests.support.ranks import DEVICE
from zero_core import adapter

SHORT = {"max_steps": 2, "gradient_accumulation_steps": 1, "save_steps": 1, "eval_steps": 1}


def lora(**options):
    return peft.LoraConfig(**{"target_modules": ["q_proj"], "init_lora_weights": False} | options)


def injected(model):
    model = peft.inject_adapter_in_model(lora(), model)
    model.model.norm.requires_grad_()
    return model


def added(model):
    model.add_adapter(lora(modules_to_save=["norm"]))
    return model


def resized(model):
    model.resize_token_embeddings(64, mean_resizing=False)
    return peft.get_peft_model(model, lora())


def two_adapters(model):
    model = peft.get_peft_model(model, lora())
    model.add_adapter("other", lora(target_modules=["v_proj"]))
    return model


def wrapped(config):
    return lambda model: peft.get_peft_model(model, config())


SETUPS = {
    "tied": lambda model: model,
    "injected": injected,
    "add_adapter": added,
    "resized": resized,
    "two adapters": two_adapters,
    "modules_to_save": wrapped(lambda: lora(modules_to_save=["lm_head", "norm"])),
    "trainable tokens": wrapped(lambda: lora(trainable_token_indices=[3, 4])),
    "biases": wrapped(lambda: lora(bias="all")),
    "embedding": wrapped(lambda: lora(target_modules=["embed_tokens"])),
    "vera": wrapped(lambda: peft.VeraConfig(r=4, target_modules=["q_proj"])),
    "prompt": wrapped(lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
}


def model_for(setup, folder):
    """From a folder, since PEFT looks there to learn whether the vocabulary has grown."""
    torch.manual_seed(0)
    (model := llama(1, attention_bias=True)).save_pretrained(base := folder / "base")
    dist.barrier()
    return SETUPS[setup](type(model).from_pretrained(base))


def files(folder):
    return {str(path.relative_to(folder)): load_file(path) for path in sorted(folder.glob("**/*.safetensors"))}


def weights_of(checkpoint):
    return {name: tensors for name, tensors in files(checkpoint).items() if not name.startswith("zero")}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.sampled(slice(0, None, 2))
def test_checkpoints_and_the_best_model_equal_ddp(setup, tmp_path):
    results = []
    # The stock Trainer cannot load the best model after `add_adapter`.
    best = {"load_best_model_at_end": setup != "add_adapter", "greater_is_better": True}
    for plugin in (ZeroPlugin(3), None):
        model, folder = model_for(setup, tmp_path), tmp_path / str(plugin is None)
        trainer_for(plugin, model, folder, **SHORT, **best).train()
        dist.barrier()
        results.append([weights_of(folder / "checkpoint-2"), model.state_dict()])
    assert results[1][0]
    assert_same(*results, 2e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_the_best_adapters_come_back_at_full_precision(stage, tmp_path):
    model = model_for("modules_to_save", tmp_path)
    options = {"bf16": True, "load_best_model_at_end": True, "greater_is_better": True}
    (trainer := trainer_for(ZeroPlugin(stage), model, tmp_path, **SHORT, **options)).train()
    assert trainer.state.best_global_step == 1
    saved = load_file(tmp_path / "checkpoint-1" / "adapter_model.safetensors", device=DEVICE)
    assert all(value.dtype == torch.float32 for value in saved.values())
    assert_same(dict(sorted(peft.get_peft_model_state_dict(model).items())), dict(sorted(saved.items())), 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["two adapters", "add_adapter"])
def test_a_frozen_base_is_not_gathered(setup, tmp_path):
    trainer, gathered = trainer_for(ZeroPlugin(3), model_for(setup, tmp_path), tmp_path), []
    trainer.accelerator.prepare(trainer.model)
    stored_state_dict = adapter.stored_state_dict

    def recording(model, keep, wanted, folder):
        gathered.extend(filter(wanted, model.state_dict(keep_vars=True)))
        return stored_state_dict(model, keep, wanted, folder)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adapter, "stored_state_dict", recording)
        trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    assert gathered and all("lora_" in name or "modules_to_save" in name for name in gathered)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_subclass_writes_frozen_weights_that_peft_would_not(stage, tmp_path):
    import transformers

    class SavesAll(transformers.Seq2SeqTrainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            state = self.model.state_dict() if state_dict is None else state_dict
            layers = {name: value for name, value in state.items() if ".layers." in name}
            if self.args.should_save:
                save_file(layers, f"{output_dir}/layers.safetensors")
                torch.save(state, f"{output_dir}/all.pt")

    results = []
    for plugin in (ZeroPlugin(stage), None):
        folder = tmp_path / str(plugin is None)
        trainer_for(plugin, new_model(lora=True), folder, SavesAll, **SHORT).train()
        dist.barrier()
        results.append([weights_of(folder / "checkpoint-2"), dict(torch.load(folder / "checkpoint-2" / "all.pt"))])
    assert_same(*results, 2e-5)


@pytest.mark.ranks(2)
def test_one_warning_names_what_the_file_overrides(tmp_path):
    def warned(optimizer, scheduler, **options):
        config = {
            "optimizer": {"type": "AdamW", "params": optimizer},
            "scheduler": {"type": "WarmupLR", "params": scheduler},
        }
        trainer = trainer_for(ZeroPlugin(2, config), new_model(), tmp_path, **SHORT, weight_decay=0.1, **options)
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer.train()
        return [str(each.message) for each in caught if "overrides" in str(each.message)]

    automatic = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
    assert not warned(automatic | {"lr": 0.02, "betas": [0.9, 0.999]}, {"warmup_num_steps": "auto"})
    messages = warned({"lr": 0.5, "eps": "auto"}, {"warmup_num_steps": 7}, lr_scheduler_type="cosine")
    assert len(messages) == (dist.get_rank() == 0)
    for message in messages:
        assert "optimizer.params.lr is 0.5 (learning_rate: 0.02)" in message
        assert "optimizer.params.weight_decay is 0.0 (weight_decay: 0.1)" in message
        assert "scheduler.params.warmup_num_steps is 7 (warmup_steps: 0)" in message
        assert "scheduler.type is warmuplr (lr_scheduler_type: cosine)" in message
        assert "params.eps" not in message


# TRL

NEEDS_TRL = pytest.mark.skipif(importlib.util.find_spec("trl") is None, reason="TRL is not installed")


def trl_trainer(method, stage, folder, with_lora=True, **options):
    """The stock trainer for stage 0."""
    import datasets
    import tokenizers
    import transformers
    import trl

    mixin = accelerate_zero.ZeroMixin  # Importing it teaches TrainingArguments to read the file.
    reset()
    datasets.disable_progress_bars()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(61)}, "2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    llama(1).save_pretrained(base := folder / "base")

    prompts = [f"{n + 3} {n + 4}" for n in range(8)]
    good, bad = [f" {n + 20} " for n in range(8)], [f" {n + 40} 5 " for n in range(8)]
    columns = {
        "SFT": {"prompt": prompts, "completion": good},
        "DPO": {"prompt": prompts, "chosen": good, "rejected": bad},
        "Reward": {"prompt": prompts, "chosen": good, "rejected": bad},
        "KTO": {"prompt": prompts, "completion": good, "label": [True, False] * 4},
    }.get(method, {"prompt": prompts})
    # TRL's ranks share the reference's log-probabilities through a file beside the data.
    data = str(folder / f"data{stage}")
    if dist.get_rank() == 0:
        datasets.Dataset.from_dict(columns).save_to_disk(data)
    dist.barrier()
    parts = {"train_dataset": datasets.load_from_disk(data), "processing_class": tokenizer}
    if with_lora:
        parts["peft_config"] = lora(task_type="SEQ_CLS" if method == "Reward" else "CAUSAL_LM")
    if method in ("GRPO", "RLOO"):
        parts["reward_funcs"] = lambda completion_ids, **_: [sum(ids) / 100 for ids in completion_ids]
        options |= {"num_generations": 2, "max_completion_length": 3, "beta": 0.1}
    args = getattr(trl, f"{method}Config")(
        str(folder / str(stage)),
        deepspeed={"zero_optimization": {"stage": stage}} if stage else None,
        **{"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.02, "adam_epsilon": 0.01},
        **{"logging_steps": 1, "disable_tqdm": True, "use_cpu": DEVICE == "cpu", "bf16": False} | options,
    )
    stock = getattr(trl, f"{method}Trainer")
    torch.manual_seed(0)
    return (type("Sharded", (mixin, stock), {}) if stage else stock)(str(base), args=args, **parts)


@NEEDS_TRL
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("method", "with_lora"),
    [*((method, True) for method in ("SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO")), ("DPO", False), ("GRPO", False)],
)
def test_trl_with_a_deepspeed_config_equals_ddp(method, with_lora, tmp_path):
    results = []
    for stage in (3, 0):
        (trainer := trl_trainer(method, stage, tmp_path, with_lora)).train()
        results.append([history(trainer), trainer.model.state_dict()])
    assert results[1][0][0]["grad_norm"] > 0
    assert_same(*results, 2e-5)


@NEEDS_TRL
@pytest.mark.ranks(2)
@pytest.mark.parametrize(("method", "with_lora"), [("DPO", True), ("DPO", False), ("KTO", True)])
def test_reference_log_probs_are_precomputed_on_the_sharded_model(method, with_lora, tmp_path):
    results = []
    for stage in (3, 0):
        trainer = trl_trainer(method, stage, tmp_path, with_lora, precompute_ref_log_probs=True)
        assert (adapter.engine_of(trainer.model) is not None) == (stage == 3)
        trainer.train()
        results.append([history(trainer), trainer.model.state_dict()])
    assert_same(*results, 2e-5)


@NEEDS_TRL
@pytest.mark.ranks(2)
def test_a_model_that_was_sharded_to_precompute_resumes_bit_identically_in_bf16(tmp_path):
    results = []
    for run, checkpoint in (("straight", None), ("resumed", str(tmp_path / "straight" / "3" / "checkpoint-1"))):
        trainer = trl_trainer("DPO", 3, tmp_path / run, precompute_ref_log_probs=True, bf16=True, save_steps=1)
        trainer.train(checkpoint)
        results.append(trainer.model.state_dict())
    assert_same(*results, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_checkpoint_of_a_mixed_precision_run_loads_in_fp32(stage, tmp_path):
    model = new_model()
    trainer_for(ZeroPlugin(stage), model, tmp_path, bf16=True, max_steps=1, save_steps=1, eval_strategy="no").train()
    dist.barrier()
    assert_same(type(model).from_pretrained(tmp_path / "checkpoint-1").state_dict(), model.state_dict(), 0)
    reset()
