"""Scripts for DeepSpeed's API on which DeepSpeed itself crashes or is wrong give plain PyTorch's result."""

import copy
import dataclasses

import peft
import pytest
import torch
import torch.distributed as dist
from deepspeed_zero.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed_zero.runtime.lr_schedules import WarmupDecayLR
from deepspeed_zero.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import nn

import deepspeed_zero as deepspeed
from tests.support.harness import WIDTH, Run, Tower, adamw, assert_same
from tests.support.ranks import DEVICE
from zero_core import ZeroError

STAGES = pytest.mark.parametrize("stage", [1, 2, 3])
ADAM = {"lr": 0.02, "eps": 0.01, "weight_decay": 0.1}
DECAY = {"total_num_steps": 8, "warmup_min_lr": 0.005, "warmup_max_lr": 0.02, "warmup_num_steps": 2}


class PlainEngine(nn.Module):
    """The reference: what an engine means, in unsharded fp32 PyTorch."""

    def __init__(self, model, optimizer, scheduler, steps):
        super().__init__()
        self.module, self.optimizer, self.scheduler = model.to(DEVICE), optimizer, scheduler
        self.steps, self.micro_steps = steps, 0
        self.ranks = Run()
        self.ranks.shard(model)

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    def backward(self, loss):
        (loss / self.steps).backward()

    def step(self):
        self.micro_steps += 1
        if self.micro_steps % self.steps == 0:
            self.ranks.average()
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            if self.scheduler is not None:
                self.scheduler.step()


class Job(Run):
    """A stage of None gives the reference."""

    def __init__(self, stage):
        super().__init__()
        self.stage, self.started = stage, []
        torch.manual_seed(0)

    def initialize(self, model, make=adamw, decay=False, steps=1, offload=False, **keys):
        optimizer = make and make(model.parameters())
        if self.stage is None:
            engine = PlainEngine(model, optimizer, WarmupDecayLR(optimizer, **DECAY) if decay else None, steps)
        else:
            zero = {"stage": self.stage, "offload_optimizer": {"device": "cpu" if offload else "none"}}
            config = {"train_micro_batch_size_per_gpu": 5, "gradient_accumulation_steps": steps} | keys
            config |= {"zero_optimization": zero}
            config |= {"scheduler": {"type": "WarmupDecayLR", "params": DECAY}} if decay else {}
            engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        self.started.append(engine)
        return engine

    def rows(self, engine):
        return self.batch().to(next(engine.parameters()).dtype)

    def loss_of(self, engine, **options):
        return (engine(self.rows(engine), **options).float() - 0.5).square().mean()

    def native(self, engine, loss):
        """DeepSpeed's API divides a native backward by the accumulation steps."""
        return loss / engine.steps if self.stage is None else loss

    def outcome(self):
        found = []
        for engine in self.started:
            for param in engine.parameters():
                if self.stage is None:
                    state = engine.optimizer.state.get(param, {}) if engine.optimizer else {}
                    found.append([param.detach(), state.get("exp_avg")])
                else:
                    found.append([safe_get_full_fp32_param(param), safe_get_full_optimizer_state(param, "exp_avg")])
        return [self.records, found]


def compare(script, stage, tolerance=1e-5):
    outcomes = []
    for job in map(Job, (stage, None)):
        script(job)
        outcomes.append(job.outcome())
    assert_same(*outcomes, tolerance)


def fp16(power):
    return {"fp16": {"enabled": True, "initial_scale_power": power}}


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize("steps", [1, 2])
def test_a_gan_with_a_gradient_penalty_in_fp16_with_offload(stage, steps):
    """The two loss scales differ, and nothing zeroes what the generator's backward leaves in the critic."""

    def script(job):
        options = {"make": lambda params: DeepSpeedCPUAdam(params, **ADAM), "offload": True, "steps": steps}
        generator, critic = (
            job.initialize(Tower(1), **options, **fp16(9)),
            job.initialize(Tower(1), **options, **fp16(5)),
        )
        for _ in range(4):
            real, fake = job.rows(critic), generator(job.rows(generator))
            between = (real / 2 + fake.detach() / 2).requires_grad_()
            (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
            penalty = (slope.float().norm(dim=1) - 1).square().mean()
            critic.backward(critic(fake.detach()).float().mean() - critic(real).float().mean() + penalty / 10)
            critic.step()
            generator.backward(-critic(fake).float().mean())
            generator.step()
        assert job.stage is None or generator.skipped_steps == critic.skipped_steps == 0

    compare(script, stage, 3e-3)


@pytest.mark.ranks(2, 3)
@STAGES
def test_three_adapters_of_which_one_is_idle(stage):
    def script(job):
        lora = peft.LoraConfig(r=3, target_modules=["up", "down"], init_lora_weights=False)
        model = peft.get_peft_model(Tower(2), lora, "first")
        for name in ("second", "idle"):
            model.add_adapter(name, copy.deepcopy(lora))
        adapters = [param for name, param in model.named_parameters() if "lora_" in name]
        for param in adapters:
            param.requires_grad_()
        engine = job.initialize(model, lambda _: FusedAdam(adapters, **ADAM))
        for _ in range(3):
            losses = []
            for name in ("first", "second"):
                engine.module.set_adapter(name)
                losses.append(job.loss_of(engine))
            for param in adapters:
                param.requires_grad_()
            engine.backward(sum(losses))
            engine.step()

    compare(script, stage)


@pytest.mark.ranks(2, 3)
def test_no_optimizer_at_stage_3():
    """The script makes one afterwards, and steps that itself."""

    def script(job):
        engine = job.initialize(Tower(2), make=None)
        with torch.no_grad():
            job.note(engine(job.batch()))
        optimizer = adamw(engine.parameters())
        for _ in range(3):
            engine.backward(job.loss_of(engine))
            if job.stage is None:
                engine.ranks.average()
            optimizer.step()
            optimizer.zero_grad()
        if job.stage is None:
            engine.optimizer = optimizer
        else:
            with pytest.raises(ZeroError, match="no optimizer to step"):
                engine.step()

    compare(script, 3)


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize("precision", [{}, fp16(16)], ids=["fp32", "fp16"])
@pytest.mark.parametrize("stepped", ["engine", "optimizer"])
def test_a_scaler_of_the_scripts_own(stage, precision, stepped):
    def script(job):
        engine = job.initialize(Tower(2), lambda params: FusedAdam(params, **ADAM), decay=True, **precision)
        scaler = torch.amp.GradScaler(DEVICE, init_scale=64)
        for _ in range(4):
            scaler.scale(job.loss_of(engine)).backward(create_graph=False)
            scaler.unscale_(engine.optimizer)
            if job.stage is None or stepped == "engine":
                engine.step()
            else:
                scaler.step(engine.optimizer)
                engine.lr_scheduler.step()
            scaler.update()

    compare(script, stage, 3e-3 if precision else 1e-5)


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize("precision", [{}, fp16(8)], ids=["fp32", "fp16"])
@pytest.mark.parametrize("by_engine", [(), (0,), (2,)], ids=["native", "engine-first", "engine-last"])
def test_a_gradient_cache(stage, precision, by_engine):
    """The loss is over all chunks, and each chunk is then run again to take its part of the gradient."""

    def script(job):
        engine = job.initialize(Tower(2), lambda params: FusedAdam(params, **ADAM), decay=True, steps=2, **precision)
        for _ in range(4):
            chunks = [job.rows(engine) for _ in range(3)]
            with torch.no_grad():
                cached = [engine(chunk).float().requires_grad_() for chunk in chunks]
            embeddings = torch.cat(cached)
            (embeddings @ embeddings.T).logsumexp(1).mean().backward()
            for index, (chunk, embedding) in enumerate(zip(chunks, cached)):
                surrogate = (engine(chunk).float() * embedding.grad).sum()
                if index in by_engine:
                    engine.backward(surrogate)
                else:
                    job.native(engine, surrogate).backward()
            engine.step()

    compare(script, stage, 3e-3 if precision else 1e-5)


class Recompute(torch.autograd.Function):
    """As in guided diffusion's code: the weights are inputs, and the backward is by `autograd.grad`."""

    @staticmethod
    def forward(ctx, block, x, *params):
        ctx.block, ctx.x, ctx.params = block, x, params
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            output = ctx.block(x)
        return None, *torch.autograd.grad(output, [x, *ctx.params], grad)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("is_native", [False, True])
def test_a_checkpoint_function_of_the_scripts_own_at_stage_3(is_native):
    def script(job):
        engine = job.initialize(Tower(), steps=2)
        for _ in range(4):
            loss = job.loss_of(engine, through=lambda block, x: Recompute.apply(block, x, *block.parameters()))
            job.native(engine, loss).backward() if is_native else engine.backward(loss)
            engine.step()

    compare(script, 3)


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize("again", ["model", "engine", "destroyed"])
def test_a_second_round_on_the_same_model(stage, again):
    def script(job):
        model = Tower(2)
        for _ in range(2):
            job.started.clear()
            engine = job.initialize(model, decay=True)
            for _ in range(3):
                engine.backward(job.loss_of(engine))
                engine.step()
            job.note(engine.module.state_dict())
            if job.stage and again == "engine":
                model = engine
            elif job.stage and again == "destroyed" and len(job.records) == 1:
                engine.destroy()

    compare(script, stage)


@pytest.mark.ranks(2)
@STAGES
def test_two_engines_take_turns_on_one_model(stage):
    def script(job):
        model = Tower(2)
        engines = [job.initialize(model, lambda _, part=part: adamw(part.parameters())) for part in model.children()]
        for engine in engines * 2:
            engine.zero_grad()
            engine.backward(job.loss_of(engine))
            if job.stage is None:  # Each engine clips its own optimizer's gradients.
                (model.head if engine is engines[0] else model.blocks).zero_grad()
            engine.step()
        job.note(model.state_dict())
        job.started.clear()

    compare(script, stage)


@pytest.mark.ranks(2)
@STAGES
def test_a_native_backward_through_two_engines_is_divided_once(stage):
    def script(job):
        first, second = job.initialize(Tower(1), steps=3), job.initialize(Tower(1), steps=3)
        for _ in range(6):
            job.native(first, second(first(first(job.batch()))).square().mean()).backward()
            first.step()
            second.step()

    compare(script, stage)


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize("precision", [{}, fp16(8)], ids=["fp32", "fp16"])
def test_a_rank_skips_its_backward(stage, precision):
    def script(job):
        engine = job.initialize(Tower(2), steps=2, **precision)
        for index in range(6):
            loss = job.loss_of(engine)
            if job.rank != index // 2:
                engine.backward(3 * loss)
            engine.step()

    compare(script, stage, 3e-3 if precision else 1e-5)


@pytest.mark.ranks(2, 3)
@STAGES
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("steps", [1, 3])
def test_the_script_sees_and_clips_unscaled_gradients_in_fp16(stage, offload, steps):
    def script(job):
        engine = job.initialize(Tower(2), steps=steps, offload=offload, **fp16(12))
        for _ in range(2 * steps):
            engine.backward(job.loss_of(engine))
            if job.stage is None:
                engine.ranks.average()
            job.note([engine.module.head.weight.grad, nn.utils.clip_grad_norm_(engine.parameters(), 0.7)])
            engine.step()

    compare(script, stage, 3e-3)


@pytest.mark.ranks(2, 3)
@STAGES
def test_ranks_that_mix_native_and_scaled_backwards(stage):
    """The output is a dataclass, and the loss also uses a layer after the engine has returned."""

    @dataclasses.dataclass
    class Output:
        hidden: torch.Tensor

    class Model(Tower):
        def forward(self, x):
            return Output(self.blocks[1](self.blocks[0](x)))

    def script(job):
        engine = job.initialize(Model(2), steps=2, **fp16(10))
        for index in range(4):
            hidden = engine(job.rows(engine)).hidden
            if index % job.world == job.rank:
                engine.backward(engine.module.head(hidden).float().square().mean())
            elif job.stage is None:  # What comes after the engine's output is not divided.
                hidden.register_hook(lambda grad: grad / 2)
                engine.module.head(hidden).square().mean().backward()
            else:
                engine.module.head(hidden).float().square().mean().backward()
            engine.step()

    compare(script, stage, 3e-3)


@pytest.mark.ranks(2)
@STAGES
def test_a_batch_is_dropped_by_zeroing_after_its_backward(stage):
    def script(job):
        engine = job.initialize(Tower(2))
        for index in range(4):
            engine.backward(job.loss_of(engine))
            engine.zero_grad() if index == 1 else engine.step()

    compare(script, stage)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("when", ["before initialize", "no optimizer", "training"])
@pytest.mark.parametrize("precision", [{}, {"bf16": {"enabled": True}}], ids=["fp32", "bf16"])
def test_the_modifier_ranks_values_reach_all(stage, when, precision):
    job = Job(stage)
    model, last = Tower(2), job.world - 1
    if when != "before initialize":
        engine = job.initialize(model, make=adamw if when == "training" else None, **precision)
    if when == "training":
        engine.backward(job.loss_of(engine))
        engine.step()
    expected = {name: safe_get_full_fp32_param(param) for name, param in model.named_parameters()}
    expected["blocks.1.up.weight"][2], expected["head.bias"][:] = 0.25, 0.5

    with deepspeed.zero.GatheredParameters(model.parameters(), modifier_rank=last):
        if job.rank == last:
            model.blocks[1].up.weight.data[2] = 0.25
        else:
            model.blocks[0].down.weight.data.zero_()
    with deepspeed.zero.GatheredParameters([model.head.bias, None]):
        model.head.bias.data.fill_(0.5)

    assert_same({name: safe_get_full_fp32_param(param) for name, param in model.named_parameters()}, expected, 0)
    x = torch.ones(2, WIDTH).to(model.head.bias)
    dist.all_gather_object(outputs := [None] * job.world, model(x).tolist())
    assert all(output == outputs[0] for output in outputs)
