"""The rest of the engine's API: what it refuses, and what DeepSpeed has no recorded value for."""

import argparse
import copy
import gc
import json
import pickle
import types
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import deepspeed_zero as deepspeed
from deepspeed_zero import utils
from tests.support.deepspeed_scripts import ADAM, batch, config, loss_of, net, start, train, weights
from tests.support.harness import Tower, assert_same
from tests.support.probes import rounds
from tests.support.ranks import DEVICE
from zero_core import ZeroError


@pytest.mark.ranks(2)
def test_what_initialize_refuses_leaves_the_model_plain():
    alone, _ = dist.new_subgroups(1)
    halves = types.SimpleNamespace(get_data_parallel_world_size=lambda: 1, get_data_parallel_group=lambda: alone)
    flagged = argparse.Namespace(deepspeed_config="other.json")
    unsized = {"zero_optimization": {"stage": 3}, "optimizer": ADAM}
    for arguments, message in [
        ({}, "has no config"),
        ({"config": config(3), "args": flagged}, "Keep one"),
        ({"config": 3}, "a dict or the path"),
        ({"config": config(3, train_batch_size=6)}, "train_batch_size is 6, but 2 a device x 1 .* 2 ranks make 4"),
        ({"config": config(3, steps_per_print="often")}, "steps_per_print must be a number"),
        ({"config": unsized, "training_data": [1, 2]}, "must set train_micro_batch_size_per_gpu"),
        ({"config": config(3), "optimizer": "adam"}, "must be a torch optimizer"),
        ({"config": config(3), "mesh_param": (1, 2)}, "sequence parallelism"),
        ({"config": config(3), "mpu": halves}, "splits the model over 2 ranks"),
    ]:
        model = net()
        with pytest.raises((ValueError, TypeError, ZeroError), match=message):
            deepspeed.initialize(model=model, **arguments)
        assert all(type(param) is nn.Parameter for param in model.parameters())


@pytest.mark.ranks(2)
def test_a_config_as_people_save_it_gives_the_same_engine(tmp_path):
    clean = config(3, gradient_accumulation_steps=2, gradient_clipping=0.1)
    text = json.dumps(clean | {"gradient_accumulation_steps": "2", "gradient_clipping": "0.1"}, indent=1)
    path = tmp_path / f"ds {dist.get_rank()}.json"
    path.write_text("// mine\n" + text.replace("gradient_clipping", "Gradient_Clipping"), encoding="utf-16")
    args = deepspeed.add_config_arguments(argparse.ArgumentParser()).parse_args(["--deepscale_config", str(path)])
    engines = [deepspeed.initialize(args, net())[0], deepspeed.initialize(model=net(), config=clean)[0]]
    for engine in engines:
        train(engine, range(4))
    assert weights(deepspeed, engines[0]) == weights(deepspeed, engines[1])
    assert engines[0].global_steps == 2


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_no_sync_at_every_stage(stage):
    synced, unsynced = (start(deepspeed, stage) for _ in range(2))
    synced.backward(loss_of(synced, 0) + loss_of(synced, 1))
    with unsynced.no_sync():
        unsynced.backward(loss_of(unsynced, 0))
    unsynced.backward(loss_of(unsynced, 1))
    synced.step()
    unsynced.step()
    assert_same(weights(deepspeed, unsynced), weights(deepspeed, synced))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("optimizer", [ADAM, {"type": "Lamb", "params": {"lr": 0.02}}], ids=["adam", "lamb"])
def test_masters_and_state_of_odd_sizes_are_read_alone_and_set_in_parts(optimizer):
    settings = config(3, bf16={"enabled": True}, optimizer=optimizer)
    engine = deepspeed.initialize(model=Tower(1), config=settings)[0]
    engine.backward(engine(torch.ones(2, 13, device=DEVICE).bfloat16()).sum())
    engine.step()
    weight = engine.module.blocks[0].up.weight  # 221 elements
    values = torch.arange(221.0, device=DEVICE).view(17, 13) / 7
    utils.safe_set_full_fp32_param(weight, values)
    utils.safe_set_full_optimizer_state(weight, values, "exp_avg")
    utils.safe_set_local_fp32_param(weight, 2 * utils.safe_get_local_fp32_param(weight))
    utils.safe_set_local_optimizer_state(weight, 3 * utils.safe_get_local_optimizer_state(weight, "exp_avg"), "exp_avg")
    if dist.get_rank() == 1:
        assert_same(utils.safe_get_full_fp32_param(weight), 2 * values, 0)
        assert_same(utils.safe_get_full_optimizer_state(weight, "exp_avg"), 3 * values, 0)
        assert_same(weight.detach(), (2 * values).bfloat16(), 0)
        assert utils.safe_get_full_grad(weight) is None
    with pytest.raises(ZeroError, match="no 'momentum' for this parameter"):
        utils.safe_set_full_optimizer_state(weight, values, "momentum")
    dist.barrier()


@pytest.mark.ranks(2)
def test_a_modifier_rank_that_resizes_alone_or_does_not_exist_is_refused():
    weight = net()[0].weight
    with pytest.raises(ValueError, match="no rank 2"), deepspeed.zero.GatheredParameters(weight, 2):
        pass
    with pytest.raises(ZeroError, match="differ in number, shape"), deepspeed.zero.GatheredParameters(weight, 0):
        weight.data = weight.data[dist.get_rank() :]


@pytest.mark.ranks(2)
def test_a_backward_that_raised_leaves_no_scale_behind():
    class Failing(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: 1 / 0)

    keys = {"fp16": {"enabled": True, "initial_scale_power": 5}, "gradient_accumulation_steps": 2}
    engines = [start(deepspeed, 2, **keys) for _ in range(2)]
    for backward in (engines[0].backward, lambda loss: engines[0].scale(loss).backward()):
        with pytest.raises(ZeroDivisionError):
            backward(Failing.apply(loss_of(engines[0], 0)))
    for engine in engines:
        for index in range(2):
            loss_of(engine, index).backward()
            engine.step()
    assert weights(deepspeed, engines[0]) == weights(deepspeed, engines[1])


@pytest.mark.ranks(2)
def test_what_scripts_read_at_stage_3_without_asking_first():
    engine = start(deepspeed, 3, fp16={"enabled": True})
    weight = engine.module[0].weight
    assert (weight.ds_shape, weight.ds_numel, hasattr(weight, "ds_id")) == ((4, 3), 12, False)
    assert (engine._config.zero_config.stage, engine.zero_offload_optimizer()) == (3, None)
    engine.optimizer.loss_scaler.cur_scale = 8
    engine.optimizer.offload_states(include=None)
    engine.optimizer.reload_states()
    train(engine, range(1))
    assert (engine.optimizer.cur_scale, engine.skipped_steps) == (8, 0)


@pytest.mark.ranks(2)
def test_the_model_copies_and_pickles_and_a_dropped_engine_frees_its_optimizer():
    engine = start(deepspeed, 3, gradient_accumulation_steps=2)
    train(engine, range(3))
    x, model, optimizer = batch(engine, 0), engine.module, weakref.ref(engine.basic_optimizer)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(twin(x), engine(x), 0)
    with pytest.raises(ZeroError, match=r"Use engine\.module"):
        copy.deepcopy(engine)
    del engine, twin
    gc.collect()
    assert optimizer() is None


@pytest.mark.ranks(2)
def test_the_16_bit_state_goes_to_rank_0_and_stays_tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    engine = deepspeed.initialize(model=model, config=config(3, bf16={"enabled": True}))[0]
    expected = {name: value.cpu() for name, value in engine.module_state_dict(exclude_frozen_parameters=True).items()}
    state = engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)
    if dist.get_rank() == 0:
        assert_same(state, expected, 0)
        assert list(state) == ["0.weight", "1.weight", "1.bias"] and state["0.weight"] is state["1.weight"]
    else:
        assert state is None
    dist.barrier()


@pytest.mark.ranks(2)
def test_the_tensorboard_monitor(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    engine = start(deepspeed, 2, tensorboard={"enabled": True, "output_path": str(tmp_path), "job_name": "Job"})
    losses = []
    for index in range(2):
        losses.append(engine.backward(loss_of(engine, index)).item())
        engine.step()
    if dist.get_rank() == 0:
        events = EventAccumulator(str(tmp_path / "Job")).Reload()
        found = [[event.step, event.value] for event in events.Scalars("Train/Samples/train_loss")]
        assert_same(found, [[0, losses[0]], [4, losses[1]]])
        assert [event.step for event in events.Scalars("Train/Samples/lr")] == [4, 8]


def test_leaf_modules_are_only_marked():
    model = Tower(2)
    assert utils.set_z3_leaf_modules(model, ["Block"]) == utils.get_z3_leaf_modules(model) == list(model.blocks)
    assert utils.set_z3_leaf_modules_by_suffix(model, ["1", "none"], flag=False) == ([model.blocks[1]], ["none"])
    assert utils.get_z3_leaf_modules(model) == [model.blocks[0]]


def test_any_other_name_imports_and_says_what_to_do_when_it_is_used():
    from deepspeed_zero.moe.layer import MoE
    from deepspeed_zero.pipe import PipelineModule
    from deepspeed_zero.profiling.flops_profiler import get_model_profile

    class Own(PipelineModule):
        pass

    assert not isinstance(Tower(), PipelineModule | MoE)
    for use, message in [
        (Own, "no deepspeed.pipe.PipelineModule. Build the model as an ordinary nn.Module"),
        (MoE, "ordinary mixture of experts"),
        (get_model_profile, "torch.profiler"),
        (deepspeed.init_inference, r"generate\(\) works"),
        (deepspeed.ops.aio.AsyncIOBuilder, "no deepspeed.ops.aio.AsyncIOBuilder"),
    ]:
        with pytest.raises(ZeroError, match=message):
            use()


@pytest.mark.ranks(1)
def test_constants_equal_what_the_engine_says_and_unknown_ones_raise():
    model, runtime = net(), deepspeed.runtime
    groups = [{"params": [], "lr": 0.5}, {"params": list(model.parameters())}]
    settings = {"train_batch_size": 2, "optimizer": {"type": "AdamW", "params": {"lr": 0.25}}}
    settings["zero_optimization"] = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    engine = deepspeed.initialize(model=model, model_parameters=groups, config=settings)[0]
    assert engine.zero_optimization_stage() == runtime.zero.config.ZeroStageEnum.weights
    assert engine.zero_offload_optimizer().device == runtime.zero.offload_config.OffloadDeviceEnum.cpu
    assert engine.optimizer_name() == runtime.config.ADAMW_OPTIMIZER and engine.get_lr() == [0.25]
    assert engine.deepspeed_io(range(8), route=runtime.constants.ROUTE_TRAIN).data_sampler.shuffle
    assert engine._consolidated_16bit_state_dict().keys() == model.state_dict().keys()
    with pytest.raises(ZeroError, match=r"has no deepspeed\.runtime\.config\.MUSGD_OPTIMIZER"):
        assert engine.optimizer_name() != runtime.config.MUSGD_OPTIMIZER
    assert type(model) not in (deepspeed.moe.layer.MoE, None)
    with pytest.raises(AttributeError, match="plain-zero's ZeRO optimizer"):
        engine.optimizer.check_overflow()


def test_the_accelerator_has_one_spelling_for_every_device():
    accelerator = deepspeed.get_accelerator()
    tensor = accelerator.FloatTensor([1, 2]).to(accelerator.current_device())
    assert accelerator.on_accelerator(tensor) and tensor.dtype == torch.float32
    state = accelerator.get_rng_state()
    first = torch.rand(3, device=accelerator.current_device_name())
    accelerator.set_rng_state(state)
    accelerator.synchronize()
    assert torch.rand_like(first).equal(first)
    assert accelerator.total_memory() > accelerator.available_memory() > 0


def test_the_estimates_are_printed(capsys):
    from deepspeed_zero.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs_all_cold

    estimate_zero3_model_states_mem_needs_all_cold(2**30, 1e6, num_gpus_per_node=2, num_nodes=2)
    printed = capsys.readouterr().out  # of 14 bytes a parameter on 4 ranks, and with offload 2 more for the weights
    assert "3.50 a GPU and 0.00 a machine, offloading nothing" in printed
    assert "0.00 a GPU and 8.00 a machine, offloading the optimizer and the weights" in printed


def test_the_helpers_that_replace_layers_and_copy_tensors():
    from deepspeed_zero.checkpoint.utils import clone_tensors_for_torch_save
    from deepspeed_zero.compression.helper import recursive_getattr, recursive_setattr

    with deepspeed.OnDevice(torch.float16):
        layer = nn.Linear(2, 2)
    assert (layer.weight.dtype, layer.weight.is_meta, torch.ones(1).dtype) == (torch.float16, True, torch.float32)
    recursive_setattr(model := Tower(), "blocks.1.up", layer)
    assert recursive_getattr(model, "blocks.1.up") is model.blocks[1].up is layer
    part = torch.arange(100.0)[:2]
    (copied,) = clone_tensors_for_torch_save({"parts": (part,)})["parts"]
    assert copied.equal(part) and copied.untyped_storage().nbytes() == 8


@pytest.mark.ranks(2)
def test_forwards_among_gathered_parameters_need_no_other_rank():
    engine = deepspeed.initialize(model=Tower(), config=config(3))[0]
    x = torch.ones(2, 13, device=DEVICE)
    expected = engine(x)
    with torch.no_grad(), deepspeed.zero.GatheredParameters(engine.parameters()):
        before = rounds()
        assert_same([engine(x) for _ in range(3)], [expected] * 3, 0)
        assert rounds() == before
    assert all(type(block.up.weight) is not nn.Parameter for block in engine.module.blocks)


@pytest.mark.ranks(2)
def test_a_compiled_engine_says_so_and_trains_alike():
    plain, compiled = (deepspeed.initialize(model=net(), config=config(3))[0] for _ in range(2))
    compiled.compile(backend="eager")
    assert compiled.is_compiled and not plain.is_compiled
    for engine in (plain, compiled):
        train(engine, range(2))
    assert weights(deepspeed, compiled) == weights(deepspeed, plain)
