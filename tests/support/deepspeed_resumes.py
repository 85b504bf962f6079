"""Runs that DeepSpeed starts on two ranks, and that go on here. tests/fixtures/deepspeed-checkpoints records them.

Each step has the same six samples at any world size. DeepSpeed saves after `SAVED` steps, and goes on until `STEPS`.
"""

import argparse
import collections
import functools
import io
import tarfile
from pathlib import Path

import lightning
import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests.support.llamas import llama

ARCHIVES = Path(__file__).parents[1] / "fixtures/deepspeed-checkpoints"
SAVED, STEPS, BATCH = 3, 6, 6
ADAM = {"type": "AdamW", "params": {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}}
DECAY = {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 2, "total_num_steps": 9, "warmup_max_lr": 2e-2}}
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 6}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def archive_of(name):
    return ARCHIVES / ("checkpoints-cuda.tar.xz" if name in GPU_ENGINES else "checkpoints.tar.xz")


@functools.cache
def _contents(path):
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def unpacked(name, parent):
    """The folder that DeepSpeed saved. With several ranks, all call it."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        for path, content in _contents(archive_of(name)).items():
            if path.startswith(f"{name}/"):
                (parent / path).parent.mkdir(parents=True, exist_ok=True)
                (parent / path).write_bytes(content)
    if dist.is_initialized():
        dist.barrier()
    return parent / name


def recorded(name):
    """What DeepSpeed had when it saved, and at the end."""
    return torch.load(io.BytesIO(_contents(archive_of(name))[f"{name}.pt"]), map_location="cpu")


class Net(nn.Module):
    """It has odd sizes, a tied weight, a module under two names, a frozen layer and buffers."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.frozen = nn.Embedding(11, 5), nn.Linear(5, 7).requires_grad_(False)
        self.block = self.again = nn.Linear(7, 7)
        self.narrow, self.head = nn.Linear(7, 5), nn.Linear(5, 11, bias=False)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.tensor([0.5]))
        self.register_buffer("shift", torch.randn(5))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, tokens):
        self.calls += 1
        hidden = self.embed(tokens)
        hidden = self.again(self.block(self.frozen(hidden + self.shift.to(hidden.dtype))).tanh()).tanh()
        return nn.functional.cross_entropy(self.head(self.narrow(hidden) * self.gain).float().mT, tokens.roll(1, 1))


def tokens(count=STEPS * BATCH, high=11):
    return torch.randint(0, high, (count, 4), generator=torch.Generator().manual_seed(1))


def batch(step, device):
    return tokens()[step * BATCH : (step + 1) * BATCH][dist.get_rank() :: dist.get_world_size()].to(device)


def groups(model):
    """The first includes a frozen weight, and the last is empty."""
    matrices, others = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    return [{"params": matrices}, {"params": others, "weight_decay": 0.0, "lr": 3e-2}, {"params": []}]


def adamw(model):
    return torch.optim.AdamW(groups(model), lr=1e-2, eps=1e-3, weight_decay=0.1)


def sgd(model):
    return torch.optim.SGD(groups(model), lr=0.1, momentum=0.9)


def config(stage, zero=None, **keys):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1000} | (zero or {})
    sizes = {"train_micro_batch_size_per_gpu": BATCH // dist.get_world_size(), "gradient_accumulation_steps": 1}
    return {"zero_optimization": zero, "gradient_clipping": 1.0, "zero_allow_untested_optimizer": True} | sizes | keys


# Scripts that call deepspeed.initialize. Each has its stage, and the arguments of `config`.

ENGINES = {
    **{f"stage{stage}": (stage, {}) for stage in range(4)},
    **{f"stage{stage}-bf16": (stage, BF16) for stage in range(4)},
    **{f"stage{stage}-fp16": (stage, FP16) for stage in (0, 2, 3)},
    "stage0-groups": (0, {"optimizer": adamw}),
    "stage0-groups-bf16": (0, {"optimizer": adamw, **BF16}),
    "stage1-fp32-sums-bf16": (1, {"data_types": {"grad_accum_dtype": "fp32"}, **BF16}),
    "stage1-elastic": (1, {"zero": {"elastic_checkpoint": True}, "scheduler": None}),
    "stage1-sgd": (1, {"optimizer": sgd}),
    "stage2-groups": (2, {"optimizer": adamw, "zero": {"round_robin_gradients": True, "parameter_alignment": True}}),
    "stage2-offload": (2, {"zero": OFFLOAD}),
    "stage2-muon": (2, {"optimizer": {"type": "Muon", "params": {"lr": 1e-2}}, "gradient_clipping": 0}),
    "stage2-no-frozen": (2, {}),
    "stage3-groups": (3, {"optimizer": adamw, "zero": {"sub_group_size": 20}}),
    "stage3-offload": (3, {"zero": OFFLOAD | {"offload_param": {"device": "cpu"}}}),
    "stage3-no-frozen": (3, {}),
}
# These ran on a GPU, with DeepSpeed's FusedAdam.
GPU_ENGINES = {f"stage{stage}-bf16-cuda": (stage, BF16) for stage in (1, 2, 3)}


def engine_for(deepspeed, name, seed=0, stage=None):
    saved_stage, keys = (ENGINES | GPU_ENGINES)[name]
    keys, model = {"optimizer": ADAM, "scheduler": DECAY} | keys, Net(seed)
    optimizer = keys.pop("optimizer")(model) if callable(keys["optimizer"]) else None
    settings = config(
        saved_stage if stage is None else stage, **{key: value for key, value in keys.items() if value is not None}
    )
    trained = None if optimizer else [param for param in model.parameters() if param.requires_grad]
    return deepspeed.initialize(model=model, model_parameters=trained, optimizer=optimizer, config=settings)[0]


def train(engine, steps):
    for step in steps:
        engine.backward(engine(batch(step, engine.device)))
        engine.step()


def overflow(engine):
    engine.backward(engine(batch(0, engine.device)) * torch.inf)
    engine.step()


def later_scales(engine, name):
    """The run overflowed once before the save. When the scale grows or falls now shows whether the counts came back."""
    scales = []
    for step in range(3):
        overflow(engine) if name == "stage3-fp16" else train(engine, [step])
        scales.append(float(engine.optimizer.loss_scale))
    return scales


def client_state():
    history = collections.defaultdict(list, loss=[numpy.float64(0.5)])
    args = argparse.Namespace(lr=0.1, out=Path("runs/a"))
    return {"epoch": 4, "rank": dist.get_rank(), "args": args, "history": history, "best": torch.tensor([1.5])}


# The Trainer of transformers. Each has its stage, whether it trains LoRA, and whether the config has the optimizer.

TRAINERS = {"trainer1": (1, False, False), "trainer2": (2, False, True), "trainer3": (3, False, False)}
TRAINERS["trainer3-lora"] = (3, True, False)


def trainer_for(trainer_class, name, folder, seed=0):
    import peft
    import transformers

    stage, has_lora, in_config = TRAINERS[name]
    torch.manual_seed(0 if has_lora else seed)
    model = llama(layers=1, vocab_size=13, hidden_size=4, intermediate_size=5)
    if has_lora:
        torch.manual_seed(seed)
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=["v_proj"], init_lora_weights=False))
    sections = {
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": "auto"}},
    }
    sections["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": "auto", "warmup_max_lr": "auto"}}
    sizes = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    arguments = transformers.TrainingArguments(
        str(folder),
        deepspeed=config(stage, **sizes | (sections if in_config else {})),
        use_cpu=not torch.cuda.is_available() or dist.get_backend() == "gloo",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=BATCH // dist.get_world_size(),
        learning_rate=1e-2,
        adam_epsilon=1e-3,
        weight_decay=0 if in_config else 0.1,
        warmup_steps=5 if in_config else 1,
        max_steps=STEPS,
        save_steps=SAVED,
        optim="adamw_torch",
        disable_tqdm=True,
        log_level="error",
        logging_strategy="no",
        report_to=[],
    )
    samples = [{"input_ids": row, "labels": row} for row in tokens(high=13)]
    trainer = trainer_class(model, arguments, train_dataset=samples)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


# Accelerate. At stage 2 the config has the optimizer and the scheduler.


class Tally:
    def __init__(self):
        self.steps = 0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def accelerate_config(stage):
    return config(stage, **({"optimizer": ADAM, "scheduler": DECAY} if stage == 2 else {}))


def prepared(accelerator, stage, seed=0):
    from accelerate.utils.deepspeed import DummyOptim, DummyScheduler

    model, tally = Net(seed), Tally()
    if stage == 2:
        optimizer = DummyOptim([param for param in model.parameters() if param.requires_grad])
        scheduler = DummyScheduler(optimizer)
    else:
        optimizer = torch.optim.AdamW(groups(model)[:2], lr=1e-2, eps=1e-3, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    accelerator.register_for_checkpointing(tally)
    return *accelerator.prepare(model, optimizer, scheduler), tally


def train_prepared(accelerator, model, optimizer, scheduler, tally, steps):
    for step in steps:
        accelerator.backward(model(batch(step, accelerator.device)))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        tally.steps += 1


# Lightning. An epoch has `SAVED` steps.


class Lit(lightning.LightningModule):
    def __init__(self, seed=0, options=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net(seed)

    def training_step(self, _, index):
        return self.net(batch(self.current_epoch * SAVED + index, self.device))

    def train_dataloader(self):
        return DataLoader(range(SAVED * dist.get_world_size()))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(groups(self)[:2], lr=1e-2, eps=1e-3, weight_decay=0.1)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "step"}]


def train_with_fabric(fabric, model, optimizer, steps):
    for step in steps:
        fabric.backward(model(batch(step, fabric.device)))
        optimizer.step()
        optimizer.zero_grad()
