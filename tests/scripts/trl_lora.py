"""SFT, then DPO. It knows nothing of plain-zero.

Arguments: a model, an output folder, and --resume to run each again from its middle.
"""

import json
import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

model, out, *resume = sys.argv[1:]
words = [f"{n} plus one is" for n in range(16)]
texts = Dataset.from_dict({"text": [f"{word} {n + 1}" for n, word in enumerate(words)]})
pairs = Dataset.from_dict({"prompt": words, "chosen": [" more"] * 16, "rejected": [" less"] * 16})
report = {}
for name, trainer_class, config_class, data in [
    ("sft", SFTTrainer, SFTConfig, texts),
    ("dpo", DPOTrainer, DPOConfig, pairs),
]:
    for checkpoint in [None, f"{out}/{name}/checkpoint-2"] if resume else [None]:
        torch.manual_seed(0)
        sizes = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 2}
        config = config_class(
            f"{out}/{name}", **sizes, learning_rate=0.01, adam_epsilon=0.001, bf16=False, disable_tqdm=True
        )
        trainer = trainer_class(model, args=config, train_dataset=data, peft_config=LoraConfig())
        trainer.train(checkpoint)
        trainer.save_model()
        adapter = torch.cat([p.detach().flatten() for p in trainer.model.parameters() if p.requires_grad])
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        report[f"{name}{' resumed' * bool(checkpoint)}"] = {"losses": losses, "adapter": adapter.tolist()}
if trainer.is_world_process_zero():
    with open(f"{out}/report.json", "w") as file:
        json.dump(report, file)
