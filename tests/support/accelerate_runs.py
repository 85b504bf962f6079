"""Small training runs under Accelerate and the Trainer of transformers."""

import os
import warnings

import accelerate
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import DataLoader

import accelerate_zero
from accelerate_zero import ZeroPlugin
from tests.support.harness import WIDTH, Tower, adamw
from tests.support.llamas import llama
from tests.support.ranks import DEVICE
from zero_core import adapter


def reset():
    warnings.simplefilter("ignore")
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ["ACCELERATE_USE_CPU"] = str(DEVICE == "cpu")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.manual_seed(0)


def accelerator_for(plugin, **options):
    """The stock one for None."""
    reset()
    if plugin is None:
        unused = accelerate.DistributedDataParallelKwargs(find_unused_parameters=True)
        return accelerate.Accelerator(kwargs_handlers=[unused], **options)
    return accelerate_zero.Accelerator(zero_plugin=plugin, **options)


def data(count=30, width=WIDTH):
    return DataLoader(torch.randn(count, width, generator=torch.Generator().manual_seed(1)), batch_size=3)


def prepared(accelerator, model=None):
    model = model or Tower()
    optimizer = adamw(model.parameters())
    return accelerator.prepare(model, optimizer, data(), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95))


def epoch(accelerator, model, optimizer, loader, schedule, clip=0.2, dropout=0.0):
    norms = []
    for x in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(nn.functional.dropout(x, dropout), route=[0, 2]).square().mean())
            if accelerator.sync_gradients and clip:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), clip))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return [accelerator.get_state_dict(model), optimizer.state_dict()["state"], schedule.get_last_lr(), norms]


def texts(count, seed=0):
    rows = torch.randint(3, 61, (count, 6), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in rows]


def trainer_for(plugin, model, folder, cls=None, seed=0, **options):
    import transformers

    transformers.logging.set_verbosity_error()
    reset()
    options = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.02,
        "adam_epsilon": 0.01,
        "max_grad_norm": 0.3,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "disable_tqdm": True,
        "use_cpu": DEVICE == "cpu",
    } | options
    arguments = (transformers.Seq2SeqTrainingArguments if cls else transformers.TrainingArguments)(folder, **options)
    parts = {"model": model, "args": arguments, "train_dataset": texts(32, seed), "eval_dataset": texts(7, 9)}
    if plugin is None:
        return (cls or transformers.Trainer)(**parts)
    sharded = type("Sharded", (accelerate_zero.ZeroMixin, cls), {}) if cls else accelerate_zero.Trainer
    return sharded(**parts, zero=plugin or None)


def new_model(lora=False):
    torch.manual_seed(0)
    return get_peft_model(llama(), LoraConfig(init_lora_weights=False, lora_dropout=0.1)) if lora else llama()


def history(trainer):
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss")
    return [{key: float(entry[key]) for key in keys if key in entry} for entry in trainer.state.log_history]


class Job:
    """A script's objects. A stage of None gives stock DDP."""

    def __init__(self, stage, background=False, accumulation=2, loader=None, **options):
        plugin = stage and ZeroPlugin(stage, async_checkpoints=background)
        self.accelerator = accelerator_for(plugin, gradient_accumulation_steps=accumulation, **options)
        model = Tower(2)
        optimizer = adamw(model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        loader = loader or data(12 * dist.get_world_size())
        objects = self.accelerator.prepare(model, optimizer, loader, schedule)
        self.model, self.optimizer, self.loader, self.schedule = objects
        self.plain = self.accelerator.unwrap_model(self.model)

    def epoch(self, after_step=lambda: None):
        for x in self.loader:
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(x).square().mean())
                if self.accelerator.sync_gradients:
                    self.accelerator.clip_grad_norm_(self.model.parameters(), 0.2)
                self.optimizer.step()
                self.schedule.step()
                self.optimizer.zero_grad()
            if self.accelerator.sync_gradients:
                after_step()
        return self

    def outcome(self):
        state = self.optimizer.state_dict()["state"]
        return [self.accelerator.get_state_dict(self.model), state, self.schedule.get_last_lr()]

    def wait_for_files(self):
        adapter.wait_for_saves()
        self.accelerator.wait_for_everyone()
