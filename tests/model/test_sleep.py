"""`sleep`, `wake` and `iter_weights`. Without a GPU the same code moves the state to other CPU memory."""

import contextlib
import copy
import gc
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import clip_grad_norm_

import zero_core
from tests.support.checkpoint_cases import Normed, snapshot, train, trained
from tests.support.harness import Run, Tower, adamw, assert_same, compare, settings_for, started
from tests.support.llamas import llama, lm_loss
from tests.support.loops import LOOPS, NAMES
from tests.support.optimizer_cases import MAKERS
from tests.support.precision_cases import four_bit_tower
from tests.support.ranks import DEVICE
from zero_core import ZeroError
from zero_core._base.errors import warn_once
from zero_core._base.modes import internal
from zero_core._model import memory, sleep


@contextlib.contextmanager
def sleeping_here():
    with mock.patch.object(sleep, "DEVICES", (DEVICE,)), mock.patch.object(sleep, "SMALLEST", 8):
        yield


def is_asleep(engine):
    return engine._params.on_wake is not None


def memory_of(engine):
    """Weak references to all that the engine counts, with their sizes."""
    with internal():
        tensors = [tensor for _, tensor in memory._tensors(engine._params, {}) if isinstance(tensor, torch.Tensor)]
        return [(StorageWeakRef(t.untyped_storage()), t.untyped_storage().nbytes()) for t in tensors]


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("name", ["adam", "adafactor"])
def test_sleep_frees_the_state_and_training_goes_on_bit_for_bit(name, dtype, stage):
    def result(sleeps):
        torch.manual_seed(0)
        net = Tower(3, 64)
        net.blocks[1].requires_grad_(False)
        net.register_buffer("table", torch.randn(64, 64))
        run = Run(settings_for(stage, param_dtype=dtype, bucket_mb=0.03))
        model, optimizer = run.start(net, MAKERS[name])
        engine = run.engines[model]

        def nap():
            if sleeps:
                before = memory_of(engine)
                engine.sleep()
                left = sum(size for storage, size in before if not storage.expired())
                frozen_masters = 0 if dtype is None else 4 * 9000 / run.world  # They are on the CPU as it is.
                assert left < 0.01 * sum(size for _, size in before) + frozen_masters

        for step in range(3):
            for _ in range(2):
                model(run.batch(5, 64)).float().square().mean().backward()
                nap()
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            model.load_state_dict(copy.deepcopy(model.state_dict()))
            nap()
            if step == 1:
                engine.wake()
            run.record()
            optimizer.zero_grad()
        return run.records

    with sleeping_here():
        assert_same(result(sleeps=True), result(sleeps=False), 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.sampled(slice(3, None, 43))
def test_loop_with_one_rank_asleep_after_each_backward_and_step(stage, name):
    def then_sleep(method):
        def call(run, *args, **kwargs):
            method(run, *args, **kwargs)
            for engine in run.engines.values():
                if engine.attached and run.rank == 1:
                    engine.sleep()

        return mock.patch.object(Run, method.__name__, call)

    with sleeping_here(), then_sleep(Run.backward), then_sleep(Run.step), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*sleep")
        compare(LOOPS[name], stage)


def state_of_head(engine, optimizer):
    return optimizer.state[engine.model.head.weight]["exp_avg_sq"]


USES = {
    "a read": lambda engine, optimizer, folder: engine.model.head.weight.sum(),
    "a read past Python": lambda engine, optimizer, folder: torch.tensor(engine.model.head.weight),
    "a write": lambda engine, optimizer, folder: engine.model.head.weight.data.mul_(2),
    "a submodule": lambda engine, optimizer, folder: engine.model.blocks[0].up(Run().batch()),
    "a copy": lambda engine, optimizer, folder: copy.deepcopy(engine.model).state_dict(),
    "a cast": lambda engine, optimizer, folder: engine.model.double().float().state_dict(),
    "a save and a load": lambda engine, optimizer, folder: (engine.save(folder).result(), engine.load(folder)),
    "the optimizer's load": lambda engine, optimizer, folder: optimizer.load_state_dict(optimizer.state_dict()),
    "an edit of its state": lambda engine, optimizer, folder: state_of_head(engine, optimizer).sqrt_() * 1,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("stage", [2, 3])
def test_the_next_use_wakes_it(use, stage, tmp_path):
    def result(sleeps):
        torch.manual_seed(0)
        engine, optimizer = trained(stage, model=Normed())
        if sleeps:
            engine.sleep()
            assert engine.model.head.weight.device.type == DEVICE and is_asleep(engine)
        run = Run()
        run.note(USES[use](engine, optimizer, tmp_path / "saved"))
        assert not is_asleep(engine)
        train(engine.model, optimizer, [2])
        return run.records, snapshot(engine, optimizer)

    with sleeping_here(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "To copy construct")
        assert_same(result(sleeps=True), result(sleeps=False), 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_arithmetic_on_gradients_wakes_it_since_the_cpu_would_round_otherwise(stage):
    run, model, optimizer = started(stage, offload_optimizer=False, offload_params=False)
    engine = run.engines[model]
    for use, wakes in (
        (lambda: clip_grad_norm_(model.parameters(), 0.1), True),
        (lambda: model.head.weight.grad.div_(3), True),
        (lambda: model.head.weight.grad * 1, False),
        (lambda: optimizer.zero_grad(set_to_none=False), False),
    ):
        run.loss(model).backward()
        with sleeping_here():
            engine.sleep()
        use()
        assert is_asleep(engine) != wakes
        engine.barrier()


@pytest.mark.ranks(2)
def test_it_sleeps_on_while_another_model_trains_and_an_alias_stays_true():
    with sleeping_here():
        (sleeper, _optimizer), (other, optimizer) = trained(2), trained(3)
        warn_once.cache_clear()
        alias = sleeper.model.head.weight.data
        with pytest.warns(UserWarning, match="leaves the weights around head.weight"):
            sleeper.sleep()
        train(other.model, optimizer, [2])
        train(other.model, adamw(other.model.parameters()), [3])
        adamw(torch.nn.Linear(2, 2).parameters()).step()
        dist.barrier()
        assert is_asleep(sleeper)
        alias.fill_(3)
        assert sleeper.full_state_dict()["head.weight"].eq(3).all()
        sleeper.detach()
        assert all(type(param) is torch.nn.Parameter for param in sleeper.model.parameters())


@pytest.mark.ranks(1)
def test_waking_goes_on_after_it_has_run_out_of_memory():
    with sleeping_here():
        engine, optimizer = trained(2, param_dtype=torch.bfloat16)
        expected, to_device = snapshot(engine, optimizer), sleep._to_device
        engine.sleep()
        outcomes = [None] * 9 + [torch.OutOfMemoryError()]

        def failing(*args):
            if error := outcomes.pop(0):
                raise error
            return to_device(*args)

        with mock.patch.object(sleep, "_to_device", failing), pytest.raises(torch.OutOfMemoryError):
            engine.wake()
        assert is_asleep(engine)
        engine.wake()
        assert_same(snapshot(engine, optimizer), expected, 0)
        train(engine.model, optimizer, [2])


@pytest.mark.skipif(DEVICE != "cuda", reason="reads CUDA's allocator")
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("stage", [2, 3])
def test_under_a_hundredth_stays_on_the_gpu(stage):
    run = Run(settings_for(stage, param_dtype=torch.bfloat16, bucket_mb=8))
    Tower(1, 1024).to(DEVICE, torch.bfloat16)(run.batch(5, 1024).bfloat16()).sum().backward()  # cuBLAS's workspaces
    gc.collect()
    before = torch.cuda.memory_allocated()
    model, optimizer = run.start(Tower(8, 1024))
    model(run.batch(5, 1024)).float().sum().backward()
    optimizer.step()
    awake = torch.cuda.memory_allocated() - before
    run.engines[model].sleep()
    assert torch.cuda.memory_allocated() - before < 0.01 * awake


# iter_weights


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("asleep", [False, True])
def test_iter_weights_gives_the_state_dict_to_one_rank_alone(stage, asleep):
    with sleeping_here():
        engine, _optimizer = trained(stage, model=Normed(), param_dtype=torch.bfloat16)
        masters, rounded = engine.full_state_dict(), copy.deepcopy(engine.model).state_dict()
        if asleep:
            engine.sleep()
        if dist.get_rank() == 1:
            assert_same(dict(engine.iter_weights()), dict(rounded), 0)
            assert_same(dict(engine.iter_weights(torch.float32)), dict(masters), 0)
            for _, tensor in engine.iter_weights():
                assert type(tensor) is torch.Tensor and tensor.device.type == DEVICE and torch.is_grad_enabled()
                tensor.zero_()
        dist.barrier()
        assert is_asleep(engine) == asleep
        assert_same(engine.full_state_dict(), masters, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True}, {"modules_to_save": ["norm"], "target_modules": ["embed_tokens", "up_proj"]}],
)
def test_merged_weights_are_those_of_merge_and_unload(options, stage):
    base = llama(attention_bias=True)
    base.lm_head.weight = torch.nn.Parameter(base.lm_head.weight.clone())
    model, run = get_peft_model(base, LoraConfig(init_lora_weights=False, **options)), Run(settings_for(stage))
    model.add_adapter("idle", LoraConfig(init_lora_weights=False))
    run.shard(model.to(DEVICE), optimizer := adamw(p for p in model.parameters() if p.requires_grad))
    run.train(model, optimizer, 1, lambda _: lm_loss(run, model))
    engine = run.engines[model]
    before, expected = engine.full_state_dict(), copy.deepcopy(model).merge_and_unload().state_dict()
    with sleeping_here():
        engine.sleep()
        assert_same(dict(engine.iter_weights(merge_adapters=True)), dict(expected), 0)
        assert is_asleep(engine)
    assert_same(engine.full_state_dict(), before, 0)
    with model.disable_adapter():
        expected = copy.deepcopy(model)
        name = "model.layers.0.self_attn.q_proj.weight"
        weight = dict(engine.iter_weights(merge_adapters=True))[name]
    assert_same(weight, expected.base_model.model.model.layers[0].self_attn.q_proj.weight.data, 0)


@pytest.mark.ranks(2)
def test_a_four_bit_base_sleeps_and_stays_packed():
    model = get_peft_model(four_bit_tower(), LoraConfig(r=3, target_modules=["up"], init_lora_weights=False))
    x, expected = Run().batch(5, 64), copy.deepcopy(model)
    engine = zero_core.shard(model, **settings_for(2))
    with sleeping_here():
        engine.sleep()
        assert_same(model(x), expected(x), 0)
        engine.sleep()
        weights = dict(engine.iter_weights(torch.float16, merge_adapters=True))
    merged = expected.merge_and_unload().state_dict()
    assert_same(weights, {k: v if ".up." in k or ".down." in k else v.half() for k, v in merged.items()}, 0)


def test_what_iter_weights_refuses():
    engine = zero_core.shard(get_peft_model(llama(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)))
    with pytest.raises(ZeroError, match="prompt cannot be merged"):
        next(engine.iter_weights(merge_adapters=True))
    with pytest.raises(TypeError, match="floating-point"):
        engine.iter_weights(True)
    engine.detach()
