"""Small scripts for DeepSpeed's API. Each takes the package and a stage, and returns what this rank saw.

tests/fixtures/record_deepspeed_api.py runs them under DeepSpeed itself.
"""

import argparse
import csv
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

SCRIPTS = {}  # by name: the function, its stages and the tolerance
ADAM = {"type": "Adam", "params": {"lr": 0.02, "eps": 0.01, "weight_decay": 0.1}}
WARMUP = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.005, "warmup_max_lr": 0.02, "warmup_num_steps": 3}}


def script(*stages, tolerance=1e-5):
    def register(function):
        SCRIPTS[function.__name__] = (function, stages, tolerance)
        return function

    return register


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def config(stage, **keys):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 100}
    return {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, "optimizer": ADAM} | keys


def start(deepspeed, stage, **keys):
    return deepspeed.initialize(model=net(), config=config(stage, **keys))[0]


def batch(engine, index):
    rows = torch.randn(2, 3, generator=torch.Generator().manual_seed(10 * index + dist.get_rank()))
    return rows.to(engine.device, engine.get_data_types()[0])


def loss_of(engine, index):
    """Its gradients have a norm of about 1, so that some steps are clipped and some are not."""
    return (engine(batch(engine, index)).float() - 0.5).square().mean()


def train(engine, indices):
    for index in indices:
        engine.backward(loss_of(engine, index))
        engine.step()


def weights(deepspeed, engine):
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return torch.cat([param.detach().float().flatten() for param in engine.parameters()]).tolist()


def counters(engine):
    return [engine.global_steps, engine.micro_steps, engine.global_samples, engine.skipped_steps]


@script(0, 1, 2, 3)
def accumulation(deepspeed, stage):
    engine, seen = start(deepspeed, stage, gradient_accumulation_steps=3, scheduler=WARMUP), []
    for index in range(10):
        returned = engine.backward(loss_of(engine, index) * (1 + index))
        is_boundary = engine.is_gradient_accumulation_boundary()
        engine.step()
        seen.append([returned.item(), is_boundary, engine.was_step_applied(), engine.get_lr(), counters(engine)])
    return [seen, weights(deepspeed, engine), float(engine.get_global_grad_norm()) if stage else None]


@script(2)
def no_clipping(deepspeed, stage):
    engines = [start(deepspeed, stage, gradient_clipping=bound) for bound in (0, -1)]
    for engine in engines:
        for index in range(3):
            engine.backward(20 * loss_of(engine, index))
            engine.step()
    return [weights(deepspeed, engine) for engine in engines]


@script(1, 2, 3)
def native_backward(deepspeed, stage):
    engine = start(deepspeed, stage, gradient_accumulation_steps=3)
    for index in range(6):
        loss_of(engine, index).backward()
        engine.step()
    return weights(deepspeed, engine)


@script(2, 3)
def boundaries_that_the_script_sets(deepspeed, stage):
    engine = start(deepspeed, stage, gradient_accumulation_steps=4, gradient_clipping=0)
    for index, is_last in enumerate([False, True, True, False, False, True]):
        engine.set_gradient_accumulation_boundary(is_last)
        engine.backward(loss_of(engine, index), scale_wrt_gas=index < 3)
        engine.step()
    return [weights(deepspeed, engine), counters(engine)]


@script(2)
def unmanaged_accumulation(deepspeed, stage):
    engine = start(deepspeed, stage, gradient_accumulation_steps=2, managed_gradient_accumulation=False)
    for indices in ([0, 1, 2], [3]):
        for index in indices:
            engine.backward(loss_of(engine, index))
        engine.step()
    return [weights(deepspeed, engine), counters(engine)]


def zeroing_at_each_micro_step(deepspeed, stage, zeroed):
    own = torch.optim.AdamW((model := net()).parameters(), lr=0.02, eps=0.01)
    settings = config(stage, gradient_accumulation_steps=2)
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=own, config=settings)
    for index in range(4):
        loss = loss_of(engine, index)
        {"engine": engine, "optimizer": optimizer, "model": model, "own": own}[zeroed].zero_grad()
        engine.backward(loss)
        engine.step()
    return weights(deepspeed, engine)


@script(0, 1, 2, 3)
def zeroing_the_engine(deepspeed, stage):
    return zeroing_at_each_micro_step(deepspeed, stage, "engine")


@script(0, 1, 2, 3)
def zeroing_the_returned_optimizer(deepspeed, stage):
    return zeroing_at_each_micro_step(deepspeed, stage, "optimizer")


@script(2, 3)
def zeroing_the_model(deepspeed, stage):
    return zeroing_at_each_micro_step(deepspeed, stage, "model")


@script(1, 2, 3)
def zeroing_the_scripts_own_optimizer(deepspeed, stage):
    return zeroing_at_each_micro_step(deepspeed, stage, "own")


@script(2, 3)
def zeroing_after_each_backward(deepspeed, stage):
    engine = start(deepspeed, stage)
    for index, is_last in enumerate([False, True, True]):
        engine.set_gradient_accumulation_boundary(is_last)
        engine.backward(loss_of(engine, index))
        engine.zero_grad()
        if is_last:
            engine.step()
    return weights(deepspeed, engine)


@script(2, 3, tolerance=3e-3)
def a_leftover_clip_and_the_gradient_in_fp16(deepspeed, stage):
    engine = start(deepspeed, stage, fp16={"enabled": True, "initial_scale_power": 4})
    for index in range(3):
        engine.backward(loss_of(engine, index))
        grad = deepspeed.utils.safe_get_full_grad(engine.module[2].bias).tolist()
        nn.utils.clip_grad_norm_(engine.parameters(), 2.0)
        engine.step()
    return [weights(deepspeed, engine), grad]


@script(0, 2, 3)
def stepping_the_returned_optimizer(deepspeed, stage):
    engine, optimizer, _, _ = deepspeed.initialize(model=net(), config=config(stage, gradient_clipping=0.2))
    for index in range(3):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 0.01 * (index + 1)
        engine.backward(loss_of(engine, index))
        optimizer.step()
    return [weights(deepspeed, engine), counters(engine)]


@script(2, 3)
def callables_and_groups(deepspeed, stage):
    model = net()
    engine, optimizer, loader, scheduler = deepspeed.initialize(
        model=model,
        model_parameters=[{"params": list(model[0].parameters()), "lr": 0.05}, {"params": list(model[2].parameters())}],
        optimizer=lambda groups: torch.optim.AdamW(groups, lr=0.01, eps=0.01),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        config_params=config(stage, scheduler=WARMUP),
    )
    train(engine, range(3))
    kinds = [type(optimizer.optimizer).__name__, type(scheduler).__name__, loader]
    return [weights(deepspeed, engine), engine.get_lr(), engine.get_mom(), kinds]


@script(2)
def a_scheduler_that_counts_samples(deepspeed, stage):
    class Counter:
        samples = 0

        def step(self, increment):
            self.samples += increment

    engine, _, _, counter = deepspeed.initialize(model=net(), lr_scheduler=Counter(), config=config(stage))
    train(engine, range(2))
    engine.set_train_batch_size(8)
    train(engine, range(2, 6))
    return [weights(deepspeed, engine), counter.samples, counters(engine), engine.gradient_accumulation_steps()]


def overflowing(deepspeed, stage, backward, **keys):
    engine, seen = start(deepspeed, stage, scheduler=WARMUP, **keys), []
    for index in range(9):
        backward(engine, loss_of(engine, index) * (float("inf") if index in (1, 2, 3) and dist.get_rank() else 1))
        engine.step()
        seen.append([float(engine.optimizer.loss_scale), bool(engine.optimizer.overflow), engine.get_lr()])
        if index == 5:  # The scale doubles next, and DeepSpeed unscales that step's gradients by the new one.
            seen.append(weights(deepspeed, engine))
    return [seen, counters(engine)]


FP16 = {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 2}


@script(1, 2, 3, tolerance=1e-3)
def fp16_scaling(deepspeed, stage):
    return overflowing(deepspeed, stage, lambda engine, loss: engine.backward(loss), fp16=FP16)


@script(2, tolerance=1e-3)
def fp16_scaling_by_the_script(deepspeed, stage):
    keys = {"fp16": FP16, "gradient_accumulation_steps": 2}
    return overflowing(deepspeed, stage, lambda engine, loss: engine.scale(loss).backward(), **keys)


@script(2, 3)
def an_overflow_in_fp32(deepspeed, stage):
    return overflowing(deepspeed, stage, lambda engine, loss: engine.backward(loss))


@script(2, 3, tolerance=1e-2)
def an_overflow_in_bf16(deepspeed, stage):
    return overflowing(deepspeed, stage, lambda engine, loss: engine.backward(loss), bf16={"enabled": True})


@script(2, tolerance=1e-2)
def autocast(deepspeed, stage):
    engine = start(deepspeed, stage, torch_autocast={"enabled": True, "dtype": "bfloat16"})
    train(engine, range(3))
    dtypes = [str(engine(batch(engine, 0)).dtype), str(engine.module[0].weight.dtype)]
    return [weights(deepspeed, engine), dtypes]


@script(2)
def the_dtypes_of_inputs(deepspeed, stage):
    class Model(nn.Linear):
        def forward(self, x, time):
            return [str(x.dtype), str(time.dtype)]

    seen = []
    for precision in ({"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "auto_cast": True}}):
        engine = deepspeed.initialize(model=Model(3, 1), config=config(stage, **precision))[0]
        seen.append(engine(torch.ones(3), time=torch.ones(1)))
    return seen


GETTERS = """train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping fp16_enabled
bfloat16_enabled zero_optimization zero_optimization_stage zero_optimization_partition_gradients
zero_optimization_partition_weights zero_use_cpu_optimizer optimizer_name optimizer_params scheduler_name
scheduler_params steps_per_print loss_scale dynamic_loss_scale dataloader_drop_last wall_clock_breakdown
get_global_grad_norm""".split()


@script(0, 3)
def getters(deepspeed, stage):
    seen = []
    for sizes in ({"train_batch_size": 12}, {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 3}):
        args = argparse.Namespace(local_rank=-1, deepspeed_config=None)
        settings = (
            {key: config(stage)[key] for key in ("zero_optimization", "optimizer")} | {"scheduler": WARMUP} | sizes
        )
        (model := net()).note = "of the model"
        engine = deepspeed.initialize(args, model, config=settings | {"steps_per_print": 7})[0]
        seen.append({name: getattr(engine, name)() for name in GETTERS})
        seen.append([engine.global_rank, engine.world_size, engine.dp_world_size, args.local_rank == engine.local_rank])
        seen.append([engine.note, engine.module is model, list(engine.state_dict()), engine.config["steps_per_print"]])
    return seen


@script(2)
def loaders(deepspeed, stage):
    rows, settings = list(range(11)), config(stage, dataloader_drop_last=True)
    engine, _, loader, _ = deepspeed.initialize(model=net(), training_data=rows, collate_fn=list, config=settings)
    seen = [len(loader), list(loader)]
    loader.data_sampler.set_epoch(1)
    repeating = deepspeed.utils.RepeatingLoader(loader)
    seen.append([next(repeating) for _ in range(4)])
    return [*seen, list(engine.deepspeed_io(rows, batch_size=3, route="eval", num_local_io_workers=0))]


@script(1, 2, 3)
def setting_whole_tensors(deepspeed, stage):
    utils, engine = deepspeed.utils, start(deepspeed, stage)
    train(engine, range(1))
    weight = engine.module[0].weight
    values = torch.arange(12.0, device=engine.device).view(4, 3) / 10
    engine.backward(loss_of(engine, 1))
    utils.safe_set_full_grad(weight, utils.safe_get_full_grad(weight) + values)
    utils.safe_set_full_fp32_param(weight, values)
    utils.safe_set_full_optimizer_state(weight, values / 7, "exp_avg")
    engine.step()
    moments = [utils.safe_get_full_optimizer_state(weight, key).tolist() for key in ("exp_avg", "exp_avg_sq")]
    return [moments, utils.safe_get_full_fp32_param(weight).tolist(), weights(deepspeed, engine)]


@script(3)
def setting_local_tensors(deepspeed, stage):
    utils, engine = deepspeed.utils, start(deepspeed, stage)
    train(engine, range(1))
    weight = engine.module[0].weight
    engine.backward(loss_of(engine, 1))
    grad, master = utils.safe_get_local_grad(weight).clone(), utils.safe_get_local_fp32_param(weight).clone()
    moment = utils.safe_get_local_optimizer_state(weight, "exp_avg").clone()
    utils.safe_set_local_grad(weight, grad * (2 + dist.get_rank()))
    utils.safe_set_local_fp32_param(weight, master * (2 + dist.get_rank()))
    utils.safe_set_local_optimizer_state(weight, moment * (2 + dist.get_rank()), "exp_avg")
    engine.step()
    return [grad.tolist(), master.tolist(), moment.tolist(), weights(deepspeed, engine)]


@script(2)
def the_csv_monitor(deepspeed, stage):
    with tempfile.TemporaryDirectory() as folder:
        monitor = {"enabled": True, "output_path": folder, "job_name": "First Run"}
        engine = start(deepspeed, stage, gradient_accumulation_steps=2, scheduler=WARMUP, csv_monitor=monitor)
        train(engine, range(6))
        engine.monitor.write_events([("Own/top 1", 0.5, 3)])
        tables = {}
        for path in sorted(Path(folder).rglob("*.csv")):
            header, *rows = csv.reader(path.read_text().splitlines())
            tables[os.path.relpath(path, folder)] = [header, [[int(step), float(value)] for step, value in rows]]
        return tables


@script(2, 3)
def activation_checkpointing(deepspeed, stage):
    class Model(nn.Sequential):
        def forward(self, x):
            hidden = deepspeed.checkpointing.checkpoint(lambda x, times: (self[1](x) * times,), self[0](x), 2)
            first, second = deepspeed.checkpointing.checkpoint(lambda x: [self[2](x), x], hidden)
            return first + second.mean()

    deepspeed.checkpointing.configure(None, partition_activations=False)
    engine = deepspeed.initialize(model=Model(*net()), config=config(stage))[0]
    train(engine, range(3))
    return [weights(deepspeed, engine), deepspeed.checkpointing.is_configured()]


@script(2)
def comm(deepspeed, stage):
    deepspeed.init_distributed()
    comm, device = deepspeed.comm, deepspeed.get_accelerator().current_device_name()
    total = torch.tensor([1.0 + comm.get_rank()], device=device)
    comm.all_reduce(total, op=comm.ReduceOp.SUM)
    comm.all_gather(parts := [torch.zeros_like(total) for _ in range(comm.get_world_size())], total + comm.get_rank())
    comm.barrier()
    return [torch.cat(parts).tolist(), comm.is_initialized(), comm.get_global_rank(comm.get_world_group(), 1)]
