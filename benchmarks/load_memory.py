"""Each rank's peak private memory while an fp32 model is loaded as bf16, trained with LoRA for a step, and saved.

    python benchmarks/load_memory.py FOLDER --layers 24 --width 768 [--ways core,trainer] [--ranks 4]

It makes the model in FOLDER once, then starts CPU ranks for each way of loading it. Private memory is RssAnon, sampled
every millisecond, less what the rank had before the load.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

WAYS = "whole core bin accelerate fsdp trainer lightning fabric zero.Init".split()
YAML = {
    "accelerate": "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 3\n  zero3_init_flag: true\n",
    "fsdp": "distributed_type: FSDP\nfsdp_config:\n  fsdp_version: 2\n  fsdp_cpu_ram_efficient_loading: true\n",
}
STAGE_3 = {"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": 1}


class Peak(threading.Thread):
    def __init__(self):
        super().__init__(daemon=True)
        self.base = self.most = self.now()
        self.marks = {}
        self.start()

    @staticmethod
    def now():
        return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024

    def run(self):
        while True:
            self.most = max(self.most, self.now())
            time.sleep(0.001)

    def mark(self, name):
        self.marks[name], self.most = max(self.most, self.now()) - self.base, 0


def make(folder, layers, width):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": width // 64}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8000, num_hidden_layers=layers, **sizes))
    model.save_pretrained(folder / "safetensors")
    model.config.save_pretrained(folder / "bin")
    torch.save(model.state_dict(), folder / "bin" / "pytorch_model.bin")
    (folder / "parameters").write_text(str(model.num_parameters()))


def rank_main(way, folder):
    os.environ["USE_HUB_KERNELS"] = "0"
    import lightning
    import peft
    import transformers
    from transformers import LlamaForCausalLM

    import accelerate_zero
    import deepspeed_zero
    import lightning_zero
    import zero_core
    from accelerate_zero import Trainer

    tokens, out = torch.arange(8)[None], folder / "out"

    def load(folder=folder):
        model = LlamaForCausalLM.from_pretrained(folder / ("bin" if way == "bin" else "safetensors"), dtype="bfloat16")
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))

    def adamw(model):
        return torch.optim.AdamW([param for param in model.parameters() if param.requires_grad])

    def train(model, optimizer):
        peak.mark("load")
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        peak.mark("step")

    # A tiny model goes first, since the libraries import about 100 MB as they are used.
    adamw(tiny := load(folder / "tiny")).step(lambda: tiny(tokens, labels=tokens).loss.backward())
    zero_core.ZeroConfig()
    peak = Peak()
    if way == "trainer":
        options = {"max_steps": 1, "per_device_train_batch_size": 1, "use_cpu": True, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(out, deepspeed=STAGE_3, **options)
        model = load()
        peak.mark("load")
        trainer = Trainer(model, arguments, train_dataset=[{"input_ids": tokens[0], "labels": tokens[0]}] * 8)
        trainer.train()
        peak.mark("step")
        trainer.save_model()
    elif way == "lightning":

        class Module(lightning.LightningModule):
            def configure_model(self):
                self.net = load()

            def configure_optimizers(self):
                return adamw(self.net)

            def training_step(self, batch):
                peak.mark("load")
                return self.net(batch, labels=batch).loss

        options = {"max_steps": 1, "logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
        trainer = lightning.Trainer(strategy="zero3", devices=int(os.environ["WORLD_SIZE"]), **options)
        trainer.fit(module := Module(), torch.utils.data.DataLoader([tokens[0]] * 8))
        model = module.net
        peak.mark("step")
    elif way == "fabric":
        strategy = lightning_zero.ZeroFabricStrategy(3)
        (
            fabric := lightning.Fabric(accelerator="cpu", strategy=strategy, devices=int(os.environ["WORLD_SIZE"]))
        ).launch()
        with fabric.init_module():
            model = load()
        train(model, fabric.setup(model, adamw(model))[1])
    elif way in YAML:
        accelerator = accelerate_zero.Accelerator()
        model = load()
        train(*accelerator.prepare(model, adamw(model)))
    elif way == "zero.Init":
        with deepspeed_zero.zero.Init(config_dict_or_path=STAGE_3):
            model = load()
        train(model, deepspeed_zero.initialize(model=model, optimizer=adamw(model), config=STAGE_3)[1])
    else:
        with zero_core.sharded_init() if way != "whole" else torch.enable_grad():
            model = load()
        zero_core.shard(model, optimizer := adamw(model), stage=3)
        train(model, optimizer)
    if dist.get_rank() == 0:
        model.save_pretrained(out / "adapter")
        model.get_base_model().save_pretrained(out / "all")
    dist.barrier()
    peak.mark("save")
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(peak.marks))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--ways", default=",".join(WAYS))
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder = options.folder
    if options.as_rank:
        return rank_main(options.as_rank, folder)
    if not (folder / "parameters").exists():
        make(folder, options.layers, options.width)
        make(folder / "tiny", 1, 64)
    size = 2 * int((folder / "parameters").read_text())
    print(f"The bf16 model has {size / 2**20:,.0f} MiB. The highest rank's peak, as a share of that:")
    for way in options.ways.split(","):
        command = ["torchrun", "--standalone", "--nproc-per-node", options.ranks]
        if way in YAML:
            (folder / "launch.yaml").write_text(YAML[way])
            command = [
                "accelerate-zero",
                "launch",
                "--config",
                folder / "launch.yaml",
                "--num_processes",
                options.ranks,
            ]
        command += [__file__, folder, "--as-rank", way]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr[-6000:])
        marks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(options.ranks)]
        shares = "  ".join(f"{name} {max(each[name] for each in marks) / size:.2f}" for name in marks[0])
        print(f"{way:<11}{shares}", flush=True)


if __name__ == "__main__":
    main()
