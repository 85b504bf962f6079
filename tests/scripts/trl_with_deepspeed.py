"""QLoRA, GRPO, and DPO with a reference that follows the model. It knows nothing of plain-zero."""

import argparse

import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("out")
parser.add_argument("--deepspeed")
parser.add_argument("--local_rank")
flags = parser.parse_args()

words = [f"{n} plus one is" for n in range(16)]
common = {
    **{"output_dir": flags.out, "deepspeed": flags.deepspeed, "save_strategy": "no", "disable_tqdm": True},
    **{"max_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
    **{"learning_rate": 0.01, "adam_epsilon": 0.001, "bf16": False},
}
follows = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.5}


def qlora():
    config = SFTConfig(**common)
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(flags.model, quantization_config=four_bits, device_map={"": "cpu"})
    texts = Dataset.from_dict({"text": [f"{word} {n + 1}" for n, word in enumerate(words)]})
    lora = LoraConfig(target_modules="all-linear")
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    return SFTTrainer(model, config, train_dataset=texts, peft_config=lora, processing_class=tokenizer)


def grpo():
    def reward(completion_ids, **_):
        return [sum(ids) / 1000 for ids in completion_ids]

    config = GRPOConfig(**common, **follows, beta=0.1, num_generations=2, max_completion_length=4)
    return GRPOTrainer(flags.model, reward, config, train_dataset=Dataset.from_dict({"prompt": words}))


def dpo():
    pairs = Dataset.from_dict({"prompt": words, "chosen": [" more"] * 16, "rejected": [" less"] * 16})
    return DPOTrainer(flags.model, args=DPOConfig(**common, **follows), train_dataset=pairs)


def weights(model):
    return {name: param.detach().clone() for name, param in model.named_parameters()}


class Start(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        self.weights = weights(model)


report = {}
for make in (qlora, grpo, dpo):
    torch.manual_seed(0)
    trainer = make()
    trainer.add_callback(start := Start())
    trainer.train()
    plugin, reference = AcceleratorState().deepspeed_plugin, getattr(trainer, "ref_model", None)
    report[make.__name__] = {
        "stage": plugin and plugin.zero_stage,
        "start": start.weights,
        "model": weights(trainer.model),
        "reference": weights(trainer.accelerator.unwrap_model(reference)) if reference is not None else {},
    }
torch.save(report, f"{flags.out}/rank{trainer.args.process_index}.pt")
trainer.accelerator.wait_for_everyone()
