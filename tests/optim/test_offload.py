"""Offloading. Without a GPU the same code runs, between two kinds of CPU memory and over a slow link."""

import contextlib
import itertools
import os
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import clip_grad_norm_

import zero_core
import zero_kernels
from accelerate_zero import ZeroPlugin, _plugin
from lightning_zero import ZeroStrategy
from tests.support import accelerate_runs, checkpoint_cases, lightning_runs, optimizer_cases, precision_cases
from tests.support.harness import Run, Tower, adamw, assert_same, compare, offloading, settings_for
from tests.support.loops import LOOPS, NAMES
from tests.support.optimizer_cases import MAKERS
from tests.support.probes import buckets_of
from tests.support.ranks import DEVICE
from tests.support.slow_link import slow_link
from zero_core import ZeroConfig, ZeroError
from zero_core._model import estimate
from zero_core._optim.offloaded_update import OffloadedUpdate
from zero_core._storage import machine, pinned
from zero_core._storage.streams import CopyStream, Event

BOTH = {"offload_optimizer": True, "offload_params": True}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(slice(1, None, 5))
def test_loop_at_stage_2(name):
    with slow_link():
        compare(LOOPS[name], 2, offload_optimizer=True, offload_fraction=0.8)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(slice(2, None, 5))
def test_loop_at_stage_3(name):
    with slow_link():
        compare(LOOPS[name], 3, **BOTH)


@pytest.mark.ranks(3 if DEVICE == "cpu" else 2)
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize(
    ("test", "arguments"),
    [
        (precision_cases.check_masters_follow_an_fp32_optimizer.__name__, (torch.bfloat16, "adamw")),
        (precision_cases.check_masters_follow_an_fp32_optimizer.__name__, (torch.float16, "sgd")),
        (precision_cases.check_sums_are_fp32.__name__, ()),
        (precision_cases.check_stock_scaler_with_fp16_weights.__name__, ()),
        (precision_cases.check_casting_loses_nothing.__name__, ()),
        (precision_cases.check_fp32_adapters_on_a_narrow_base.__name__, ("bf16",)),
    ],
)
def test_precision_holds(test, arguments, stage):
    with slow_link(), offloading():
        getattr(precision_cases, test)(stage, *arguments)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", ["nadam", "adafactor", "unknown"])
def test_other_optimizers(name, stage):
    with slow_link(), offloading():
        optimizer_cases.check_result_reload_and_detach(name, stage)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 3])
def test_resume_is_bit_identical(stage, tmp_path):
    with slow_link(), offloading():
        resume = checkpoint_cases.check_resume_is_bit_identical_and_saving_changes_nothing
        resume(stage, "adam", torch.bfloat16, tmp_path)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("settings", [{"stage": 2, "offload_optimizer": True}, {"stage": 3} | BOTH])
def test_checkpoints_go_between_offloaded_and_resident(settings, tmp_path):
    trained, snapshot, train = checkpoint_cases.trained, checkpoint_cases.snapshot, checkpoint_cases.train
    engine, optimizer = trained(2, 2, param_dtype=torch.bfloat16)
    for step, layout in enumerate((settings, {"stage": 3}), start=2):
        engine.save(tmp_path / "saved")
        train(engine.model, optimizer, [step])
        expected = snapshot(engine, optimizer)
        engine, optimizer = trained(steps=0, param_dtype=torch.bfloat16, **layout)
        engine.load(tmp_path / "saved")
        train(engine.model, optimizer, [step])
        assert_same(snapshot(engine, optimizer), expected, 0)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("settings", [{"stage": 2, "offload_optimizer": True}, {"stage": 3} | BOTH])
def test_the_result_is_the_resident_one_bit_for_bit_whoever_takes_a_batch(settings, dtype):
    def result(**settings):
        torch.manual_seed(0)
        run = Run(settings_for(param_dtype=dtype, bucket_mb=0.5, **settings))
        model, optimizer = run.start(Tower(3, 301))
        for step in range(4):
            for _ in range(1 + step % 2):
                if DEVICE == "cuda":
                    torch.cuda._sleep(5_000_000)  # the CPU runs ahead
                model(run.batch(7, 301)).float().square().mean().backward()
            torch._foreach_mul_([param.grad for param in model.parameters()], torch.tensor(0.7, device=DEVICE))
            model.head.weight.data[step] = 0.25
            optimizer.step()
            optimizer.zero_grad(set_to_none=step < 2)
        run.record()
        return run.records

    def counted(name):
        return mock.patch.object(OffloadedUpdate, name, autospec=True, side_effect=getattr(OffloadedUpdate, name))

    lagging = mock.patch.object(Event, "reached", side_effect=[True, False, False, False, False] * 10_000)
    with slow_link(batch=20_000), lagging, counted("_run_on_cpu") as cpu, counted("_run_on_device") as device:
        offloaded = result(**settings)
    assert cpu.call_count > 5 and device.call_count > 5
    assert_same(offloaded, result(stage=settings["stage"]), 0)


@pytest.mark.ranks(1)
def test_state_comes_in_during_a_steps_last_backward_and_goes_at_the_next_forward():
    def prefetched():
        return sum(len(copies.state) + len(copies.gradients) for copies in prefetcher._copies.values())

    writes_all_back = mock.patch.object(OffloadedUpdate, "_feed_readers")
    with slow_link(batch=100), writes_all_back:  # several batches to a tensor: to write one back must not void the rest
        run = Run(settings_for(2, offload_optimizer=True))
        model, optimizer = run.start()
        prefetcher, counts = run.engines[model]._services.offloading.prefetchers[model.head.weight.device], []
        for backwards in (2, 2, 3):
            for _ in range(backwards):
                loss = run.loss(model)
                assert not prefetched()
                loss.backward()
                counts.append(prefetched())
            taken, take = [], prefetcher.take
            idle = mock.patch.object(Event, "reached", return_value=True)
            spy = mock.patch.object(prefetcher, "take", lambda *args: taken.append(take(*args)) or taken[-1])  # noqa: B023
            with idle, spy:
                optimizer.step()
            assert not prefetched() and sum(copy is not None for copy in taken) == counts[-1]
    assert [bool(count) for count in counts] == [False, False, False, True, False, True, True]


@pytest.mark.ranks(1)
def test_only_weights_that_were_written_to_go_out_for_the_cpu():
    with slow_link(), mock.patch.object(OffloadedUpdate, "_run_on_device", return_value=False):
        run = Run(settings_for(2, offload_optimizer=True, param_dtype=torch.bfloat16))
        model, optimizer = run.start()
        run.train(model, optimizer, 1)
        to_cpu, sent = run.engines[model]._services.offloading.streams[model.head.weight.device].to_cpu, []
        for write in (False, True, False):
            if write:
                model.head.weight.data[0, 0] = 5
            with mock.patch.object(to_cpu, "copy", wraps=to_cpu.copy) as copy:
                run.train(model, optimizer, 1)
            sent.append(sum(len(call.args[0]) for call in copy.call_args_list))
    assert sent[0] == sent[2] == 0 and 0 < sent[1] < 1100 and model.head.weight[0, 0] > 4.8


@pytest.mark.ranks(1)
def test_a_device_without_room_leaves_the_update_to_the_cpu():
    def program(run):
        model, optimizer = run.start()
        with mock.patch.object(CopyStream, "fetch", side_effect=torch.OutOfMemoryError) as fetch:
            run.train(model, optimizer)
        assert fetch.call_count == (3 if run.engines else 0)

    with slow_link():
        compare(program, 2, offload_optimizer=True)


@pytest.mark.ranks(1)
def test_a_thread_may_train_on_after_the_main_thread_has_returned():
    with slow_link(), mock.patch("concurrent.futures.thread._shutdown", True):  # executors then refuse work
        compare(LOOPS["closure_with_clipping"], 2, offload_optimizer=True)


@pytest.mark.ranks(2)
def test_frozen_weights_are_copied_back_only_when_written():
    model = get_peft_model(Tower(), LoraConfig(r=2, target_modules=["up"])).to(DEVICE)
    optimizer, head = adamw(p for p in model.parameters() if p.requires_grad), model.base_model.model.head
    engine = zero_core.shard(model, optimizer, **settings_for(3, offload_params=True))
    streamed = [bucket for bucket in buckets_of(engine) if bucket.kind.streamed]
    versions = [bucket.weights.shard._version for bucket in streamed]
    Run({}).train(model, optimizer)
    assert streamed and not any(bucket.kind.trainable for bucket in streamed)
    assert versions == [bucket.weights.shard._version for bucket in streamed]
    head.weight.data.fill_(3)
    Run({}).train(model, optimizer, 1)
    assert head.weight.eq(3).all()


@pytest.mark.ranks(2)
def test_clipping_reads_no_gradient_in_host_memory():
    run = Run(settings_for(2, offload_optimizer=True))
    model, _ = run.start()
    run.backward(run.loss(model))
    with mock.patch.object(zero_kernels, "norms", wraps=zero_kernels.norms) as norms:
        norm = clip_grad_norm_(model.parameters(), 1e9)
    assert {len(tensor) for call in norms.call_args_list for tensor in call.args[0]} == {1}
    assert_same(norm, torch.cat([param.grad.clone().flatten() for param in model.parameters()]).norm())


@pytest.mark.ranks(1)
def test_a_gradient_that_the_user_keeps_is_not_overwritten():
    run = Run(settings_for(2, offload_optimizer=True))
    model, optimizer = run.start()
    run.backward(run.loss(model))
    kept, expected = model.head.weight.grad, model.head.weight.grad.clone()
    optimizer.zero_grad()
    run.backward(run.loss(model))
    assert kept.equal(expected) and not model.head.weight.grad.equal(expected)


@contextlib.contextmanager
def offload_allocations():
    """Yields a list that gets a weak reference to each storage made for offloading, and its size."""
    allocations, allocate = [], pinned.zeros

    def noted(*arguments):
        tensor = allocate(*arguments)
        allocations.append((StorageWeakRef(tensor.untyped_storage()), tensor.nbytes))
        return tensor

    with mock.patch.object(pinned, "zeros", noted):
        yield allocations


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"stage": 2},
        {"stage": 3},
        {"stage": 2, "offload_optimizer": True},
        {"stage": 3, "offload_optimizer": True, "offload_fraction": 0.5},
        {"stage": 3} | BOTH,
    ],
    ids=str,
)
def test_memory_is_where_the_estimate_says(settings, lora):
    model, config = Tower(6, 256), ZeroConfig(param_dtype=torch.bfloat16, device=DEVICE, **settings)
    model = get_peft_model(model.bfloat16(), LoraConfig(r=64, target_modules=["up"])) if lora else model
    expected = estimate.model_state(model, config, torch.distributed.get_world_size())
    optimizer = adamw(p for p in model.parameters() if p.requires_grad)
    with offload_allocations() as allocations:
        engine = zero_core.shard(model, optimizer, config=config)
        model(torch.ones(256, device=DEVICE)).sum().backward()
        optimizer.step()
    for kind, by_device in engine.memory().items():
        total = sum(by_device.values())
        assert total == pytest.approx(expected["cpu", kind] + expected["device", kind], rel=0.03), kind
        if DEVICE != "cpu":
            assert by_device.get("cpu", 0) == pytest.approx(expected["cpu", kind], rel=0.03, abs=200), kind
    # Without a GPU every tensor reports the CPU, so only its allocator tells whether it was offloaded.
    # The buffers through which the update passes weights are working memory, which this estimate leaves out.
    update = engine._services.offloading.updates[next(model.parameters()).device]
    buffers = [buffer.block for buffer in itertools.islice(update._buffers, 100)]
    working = {StorageWeakRef(buffer.block.untyped_storage()) for buffer in buffers if buffer.block is not None}
    offloaded = sum(size for storage, size in allocations if not storage.expired() and storage not in working)
    planned = sum(size for (place, _), size in expected.items() if place == "cpu")
    assert offloaded == pytest.approx(planned, rel=0.03)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_the_frameworks_equal_ddp(stage):
    lightning_runs.assert_like_ddp(f"{stage}_offload", gradient_clip_val=0.2, accumulate_grad_batches=2)
    results = []
    for plugin in (ZeroPlugin(stage, offload_optimizer=True, offload_params=stage == 3), None):
        accelerator = accelerate_runs.accelerator_for(plugin, gradient_accumulation_steps=2)
        results.append(accelerate_runs.epoch(accelerator, *accelerate_runs.prepared(accelerator)))
    assert_same(*results)


@pytest.mark.ranks(2)
def test_a_job_that_cannot_fit_is_refused_before_anything_changes():
    with torch.device("meta"):
        giant = Tower(4, 2**19)
    with pytest.raises(ZeroError, match=r"needs 36,8\d\d\.\d GiB .* 2 ranks .*masters 4,608.*room for .*fraction"):
        zero_core.shard(giant, adamw(giant.parameters()), stage=3, offload_optimizer=True)
    assert giant.head.weight.is_meta

    model = Tower(2, 256).to(DEVICE)
    engine, optimizer = zero_core.shard(model, offload_optimizer=True), adamw(model.parameters())
    with mock.patch.object(machine, "free_memory", return_value=0), pytest.raises(ZeroError, match=r"optimizer 0\.00"):
        engine.add_optimizer(optimizer)
    assert "step" not in vars(optimizer)


@pytest.mark.parametrize("name", ["sgd", "adam", "amsgrad", "rmsprop", "nadam", "asgd", "adadelta", "adagrad"])
def test_the_estimate_counts_what_an_optimizer_keeps(name):
    optimizer = MAKERS[name]([param := torch.nn.Parameter(torch.ones(3))])
    param.grad = torch.ones(3)
    optimizer.step()
    kept = sum(value.shape == param.shape for value in optimizer.state[param].values())
    fp32_gradients = 0 if name == "adam" else 1
    assert estimate.tensors_kept(optimizer) == kept + fp32_gradients


def test_settings():
    with pytest.raises(ValueError, match="for NVMe, add offload_path"):
        ZeroConfig(offload_optimizer="nvme")
    with pytest.raises(ValueError, match="offload_fraction must be 1 unless offload_optimizer=True"):
        ZeroConfig(offload_fraction=0.5)
    section = {"stage": 3, "offload_optimizer": {"device": "cpu", "ratio": 0.3}}
    assert ZeroConfig.from_deepspeed({"zero_optimization": section}).offload_fraction == 0.3
    model = Tower()
    with pytest.raises(ZeroError, match="capturable=False"):
        zero_core.shard(model, adamw(model.parameters(), capturable=True), offload_optimizer=True)


def test_a_script_and_a_launchers_file_share_the_settings(monkeypatch):
    def launched_with(**section):
        settings = {"deepspeed": {"zero_optimization": section}, "source": "ds.json"}
        monkeypatch.setattr(_plugin, "launch", lambda: settings)

    cpu = {"device": "cpu"}
    launched_with(stage="auto", offload_param=cpu)
    assert ZeroPlugin(3)._resolved().offload_params and not ZeroPlugin(2)._resolved().offload_params
    assert ZeroStrategy(stage=3, config=_plugin.launch()["deepspeed"]).config.offload_params
    launched_with(stage=3, offload_optimizer=cpu)
    config = ZeroPlugin(offload_fraction=0.3, offload_params=True)._resolved()
    assert config == ZeroConfig(stage=3, offload_fraction=0.3, sections=config.sections, **BOTH)
    launched_with(stage=2, offload_optimizer=cpu | {"ratio": 0.3})
    with pytest.raises(ValueError, match=r"offload_fraction is 0\.3 in ds\.json, but 0\.9"):
        ZeroPlugin(offload_fraction=0.9)._resolved()


@pytest.mark.ranks(2)
def test_ranks_share_the_cores_during_a_step():
    run, seen = Run(settings_for(2, offload_optimizer=True)), set()
    model, optimizer = run.start()
    spy = mock.patch.object(zero_kernels, "adam_", side_effect=lambda *_: seen.add(torch.get_num_threads()))
    only_cpu = mock.patch.object(OffloadedUpdate, "_run_on_device", return_value=False)
    with spy, only_cpu, mock.patch.object(machine, "_cores", return_value=(12, 12)):
        run.train(model, optimizer, 1)
        with mock.patch.dict(os.environ, PLAIN_ZERO_THREADS="3"):
            run.train(model, optimizer, 1)
    assert seen == {6, 3} and torch.get_num_threads() == 1
