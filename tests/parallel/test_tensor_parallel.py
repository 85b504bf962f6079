"""ZeRO over the data-parallel ranks of a tensor-parallel model equals one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import zero_core
from tests.support import tensor_parallel as tp
from tests.support.harness import adamw, assert_same, live_bytes, settings_for
from tests.support.probes import warnings_of
from tests.support.ranks import DEVICE
from zero_core import ZeroError

STAGES = pytest.mark.parametrize("stage", [2, 3])
TWO_BY_TWO = pytest.mark.ranks(4 if DEVICE == "cpu" else 2)
TOLERANCE = 2e-5


def started(stage, make=adamw, **settings):
    mesh = tp.usual_mesh()
    model = tp.parallelize(tp.llama(), mesh["tp"])
    optimizer = make(model.parameters())
    engine = zero_core.shard(model, optimizer, **settings_for(stage, device_mesh=mesh["dp"], **settings))
    return model, optimizer, engine, [mesh.get_local_rank("dp")]


def expected(steps, **options):
    return tp.in_one_process(range(steps), dist.get_world_size() // 2, **options)


def momentum(params):
    return torch.optim.SGD(params, 0.1, momentum=0.9, weight_decay=0.01)


@TWO_BY_TWO
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize("make", [adamw, momentum])
@pytest.mark.parametrize("offload", [False, True])
def test_it_equals_one_process(stage, uneven, make, offload):
    offloading = {"offload_optimizer": True, "offload_params": stage == 3} if offload else {}
    model, optimizer, _, mine = started(stage, make, **offloading)
    params = list(model.parameters())
    norms = tp.train(model, optimizer, range(6), mine, uneven)
    assert_same((tp.state_of(model, optimizer), norms), expected(6, make=make, uneven=uneven), TOLERANCE)
    assert all(a is b is c for a, b, c in zip(params, model.parameters(), optimizer.param_groups[0]["params"]))
    weight = model.lm_head.weight
    assert isinstance(weight, DTensor) and isinstance(weight, nn.Parameter) and weight.grad.placements == (Shard(0),)


@pytest.mark.ranks(4, fresh=True)
@pytest.mark.crowded
@pytest.mark.skipif(DEVICE != "cuda", reason="on the CPU the test above has four ranks")
def test_two_by_two_nccl_ranks_equal_one_process():
    for stage in (2, 3):
        test_it_equals_one_process(stage, uneven=True, make=adamw, offload=False)


@pytest.mark.ranks(8, fresh=True)
@pytest.mark.exhaustive
def test_replicas_shards_and_slices_in_any_order():
    for names in (("dp_replicate", "dp_shard", "tp"), ("tp", "cp", "dp"), ("dp_shard", "tp", "dp_replicate")):
        mesh = tp.mesh_of(**dict.fromkeys(names, 2))
        first, second = (mesh.get_local_rank(name) for name in names if name != "tp")
        model = tp.parallelize(tp.llama(), mesh["tp"])
        optimizer = adamw(model.parameters())
        engine = zero_core.shard(model, optimizer, **settings_for(3, device_mesh=mesh))
        norms = tp.train(model, optimizer, range(4), [2 * first + second], uneven=True)
        assert_same((tp.state_of(model, optimizer), norms), tp.in_one_process(range(4), 4, uneven=True), TOLERANCE)
        engine.detach()


@TWO_BY_TWO
@STAGES
@pytest.mark.sampled(slice(-1, None))
def test_a_partial_gradient_is_summed_over_the_tensor_parallel_group(stage):
    def run(mesh):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7)).to(DEVICE)
        batches = [torch.randn(2, 6, 7).to(DEVICE) for _ in range(dist.get_world_size() // 2)]
        optimizer = adamw(model.parameters())
        if mesh is not None:
            parallelize_module(model[1], mesh["tp"], SequenceParallel())
            optimizer = adamw(model.parameters())
            zero_core.shard(model, optimizer, **settings_for(stage, device_mesh=mesh))
            batches = [distribute_tensor(batches[mesh.get_local_rank("dp")], mesh["tp"], [Shard(1)])]
        (sum(tp.whole(model[1](x)).sin().sum() for x in batches) / len(batches)).backward()
        norm = clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return tp.state_of(model, optimizer), norm

    assert_same(run(tp.usual_mesh()), run(None), TOLERANCE)


def by_hand(model, optimizer):
    with torch.no_grad():
        for param in model.parameters():
            param -= 0.1 * param.grad


def decays_and_clips_each(model, optimizer):
    for param in model.parameters():
        param.grad.add_(param.data, alpha=0.1)
    for param in model.parameters():
        param.grad.data.mul_(0.5)
    clip_grad_value_(model.parameters(), 0.05)
    optimizer.step()


def assigns_gradients(model, optimizer):
    for param in model.parameters():
        param.grad = param.grad * 2
    optimizer.step()


def clamps_weights(model, optimizer):
    optimizer.step()
    for param in model.parameters():
        param.data.clamp_(-0.3, 0.3)


def freezes_and_moves(model, optimizer):
    optimizer.step()
    model.lm_head.requires_grad_(not model.lm_head.weight.requires_grad).to(DEVICE).float()


def other_norms(model, optimizer):
    clip_grad_norm_(model.parameters(), 0.1, "inf")
    clip_grad_norm_(model.parameters(), 5.0, 1, foreach=False)
    optimizer.step()


def swaps_state(model, optimizer):
    optimizer.step()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    model.load_state_dict(copy.deepcopy(model).state_dict())


@TWO_BY_TWO
@STAGES
@pytest.mark.parametrize(
    "update",
    [by_hand, decays_and_clips_each, assigns_gradients, clamps_weights, freezes_and_moves, other_norms, swaps_state],
)
@pytest.mark.sampled(slice(0, None, 5))
def test_loops_that_touch_gradients_and_weights(stage, update):
    def loop(model, optimizer, batches):
        for step in range(3):
            model.zero_grad(set_to_none=step != 1)
            for micro in range(2):
                (sum(tp.loss_of(model, 2 * step + micro, batch) for batch in batches) / len(batches)).backward()
            update(model, optimizer)
        return tp.state_of(model, optimizer)

    model, optimizer, _, mine = started(stage)
    plain = tp.llama()
    reference = loop(plain, adamw(plain.parameters()), range(dist.get_world_size() // 2))
    assert_same(loop(model, optimizer, mine), reference, TOLERANCE)


@TWO_BY_TWO
@STAGES
@pytest.mark.sampled(slice(-1, None))
def test_recomputation_and_autograd_grad(stage):
    model, _, _, mine = started(stage)
    plain, x = tp.llama(), tp.tokens(0, mine[0])
    model.gradient_checkpointing_enable({"use_reentrant": False})
    wanted = [torch.autograd.grad(each(x, labels=x).loss, list(each.parameters())) for each in (model, plain)]
    assert_same([tp.whole(grad) for grad in wanted[0]], wanted[1], TOLERANCE)
    assert all(param.grad is None for param in model.parameters())


@TWO_BY_TWO
@STAGES
@pytest.mark.sampled(slice(-1, None))
def test_all_ranks_skip_a_step_that_overflows_in_one_slice(stage):
    model, optimizer, engine, mine = started(stage, param_dtype=torch.float16)
    scaler, before = torch.amp.GradScaler(DEVICE, 4.0), engine.full_state_dict()
    assert model.lm_head.weight.dtype == torch.float16 and before["lm_head.weight"].dtype == torch.float32
    factor = torch.tensor([1.0] * (tp.VOCABULARY - 1) + [torch.inf], device=DEVICE)[:, None]
    factor = distribute_tensor(factor.half(), tp.usual_mesh()["tp"], [Shard(0)])
    for overflows in (True, False):
        assert_same(engine.full_state_dict(), before, 0)
        with model.lm_head.weight.register_hook(lambda grad, on=overflows: grad * factor if on else grad):
            scaler.scale(tp.loss_of(model, 0, mine[0])).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 2 and optimizer.state[model.lm_head.weight]["step"] == 1
    assert not engine.full_state_dict()["lm_head.weight"].equal(before["lm_head.weight"])


@TWO_BY_TWO
@STAGES
@pytest.mark.sampled(slice(-1, None))
def test_one_rank_reads_and_saves_alone_while_the_others_train_on(stage, tmp_path):
    model, optimizer, engine, mine = started(stage)
    for step in range(6):
        tp.train(model, optimizer, [step], mine)
        if step == 4 and dist.get_rank() == 1:
            assert_same(engine.full_state_dict(), expected(5)[0]["weights"], TOLERANCE)
            assert_same(dict(engine.iter_weights()), expected(5)[0]["weights"], TOLERANCE)
            engine.save(tmp_path / "alone")
    engine.load(tmp_path / "alone")
    tp.train(model, optimizer, [5], mine)
    assert_same(tp.state_of(model, optimizer), expected(6)[0], TOLERANCE)


@TWO_BY_TWO
@STAGES
@pytest.mark.parametrize("lazily", [False, True])
@pytest.mark.sampled(slice(-1, None))
def test_detach_leaves_ordinary_dtensors_and_shard_takes_them_again(stage, lazily):
    model, optimizer, engine, mine = started(stage, param_dtype=torch.bfloat16)
    engine.detach()
    assert type(model.lm_head.weight) is DTensor and model.lm_head.weight.dtype == torch.float32
    settings = settings_for(stage, device_mesh=tp.usual_mesh())
    engine = zero_core.shard(model, optimizer, **settings)
    tp.train(model, optimizer, range(2), mine)
    engine.detach(optimizer_state=not lazily)
    assert_same(tp.state_of(model, optimizer), expected(2)[0], TOLERANCE)
    zero_core.shard(model, optimizer, **settings)
    tp.train(model, optimizer, [2], mine)
    zero_core.shard(model, optimizer, **settings | {"stage": 5 - stage})
    tp.train(model, optimizer, [3], mine)
    assert_same(tp.state_of(model, optimizer), expected(4)[0], TOLERANCE)


@functools.cache
def alone():
    return dist.new_subgroups(1)[0]


@pytest.mark.ranks(4)
@STAGES
@pytest.mark.parametrize("layouts", ["mesh one", "mesh four", "one mesh", "four mesh"])
@pytest.mark.sampled(slice(1, None, 4))
def test_a_checkpoint_resumes_under_another_mesh(stage, layouts, tmp_path):
    def start(layout, seed):
        mesh, model = tp.usual_mesh(), tp.llama(seed)
        settings, batches = {
            "mesh": ({"device_mesh": mesh}, [mesh.get_local_rank("dp")]),
            "four": ({}, [dist.get_rank() % 2]),
            "one": ({"process_group": alone()}, [0, 1]),
        }[layout]
        optimizer = adamw((tp.parallelize(model, mesh["tp"]) if layout == "mesh" else model).parameters())
        return model, optimizer, zero_core.shard(model, optimizer, **settings_for(stage, **settings)), batches

    first, second = layouts.split()
    model, optimizer, engine, batches = start(first, seed=0)
    tp.train(model, optimizer, range(2), batches)
    if first != "one" or dist.get_rank() == 0:
        engine.save(tmp_path / "saved")
    engine.detach()
    dist.barrier()
    model, optimizer, engine, batches = start(second, seed=1)
    engine.load(tmp_path / "saved")
    tp.train(model, optimizer, range(2, 4), batches)
    assert_same(tp.state_of(model, optimizer), expected(4)[0], TOLERANCE)


@TWO_BY_TWO
@STAGES
@pytest.mark.sampled(slice(-1, None))
def test_masters_are_saved_exported_and_loaded_in_full_and_a_frozen_base_is_known_again(stage, tmp_path):
    def start(seed):
        model = tp.llama()
        nn.init.normal_(model.lm_head.weight, generator=torch.Generator(DEVICE).manual_seed(seed))
        tp.parallelize(model, tp.usual_mesh()["tp"]).model.requires_grad_(False)
        optimizer = adamw(model.lm_head.parameters())
        settings = settings_for(stage, device_mesh=tp.usual_mesh(), param_dtype=torch.bfloat16)
        return model, optimizer, zero_core.shard(model, optimizer, **settings)

    model, optimizer, engine = start(0)
    tp.train(model, optimizer, range(2), [dist.get_rank() // 2])
    engine.save(tmp_path / "all")
    engine.save(tmp_path / "head", adapter_only=True)
    weights = engine.full_state_dict()
    assert weights["model.embed_tokens.weight"].equal(tp.llama().model.embed_tokens.weight.cpu())
    for folder in ("all", "head"):
        _, _, other = start(1)
        other.load(tmp_path / folder)
        assert_same(other.full_state_dict(), weights, 0)
    if dist.get_rank() == 0:
        zero_core.export(tmp_path / "all", tmp_path / "out")
        assert_same(type(model).from_pretrained(tmp_path / "out").state_dict(), weights, 0)


@pytest.mark.ranks(4)
@STAGES
def test_memory_is_by_the_formula(stage):
    mesh, before = tp.usual_mesh(), live_bytes()
    model = tp.parallelize(tp.llama(hidden_size=128, intermediate_size=384, num_hidden_layers=4), mesh["tp"])
    optimizer = adamw(model.parameters())
    engine = zero_core.shard(model, optimizer, stage=stage, device_mesh=mesh["dp"], resident_fraction=0)
    tp.train(model, optimizer, range(2), [0])
    formula = sum(param.numel() for param in model.parameters()) / 2 * (4 + 12 / 2 if stage == 2 else 16 / 2)
    print(f"stage {stage}: {(live_bytes() - before) / formula:.3f} of the formula")
    assert live_bytes() - before == pytest.approx(formula, rel=0.05)
    assert engine.memory().total == pytest.approx(formula, rel=0.05)


@pytest.mark.ranks(4)
def test_stage_3_keeps_no_weight_for_backward():
    mesh = tp.usual_mesh()
    model = tp.parallelize(tp.llama(hidden_size=128, intermediate_size=384, num_hidden_layers=4), mesh["tp"])
    engine = zero_core.shard(model, stage=3, device_mesh=mesh, resident_fraction=0)
    at_rest, x = engine.memory().total, tp.tokens(0, 0)
    loss = model(x, labels=x).loss
    assert engine.memory().total == at_rest
    loss.backward()


@TWO_BY_TWO
def test_what_cannot_work_is_refused_by_name():
    mesh, world = tp.usual_mesh(), dist.get_world_size()
    model = tp.parallelize(tp.llama(), mesh["tp"])
    with pytest.raises(ZeroError, match=r"Adafactor works on whole tensors.*element-wise optimizer"):
        zero_core.shard(model, torch.optim.Adafactor(model.parameters()), device_mesh=mesh["dp"])
    with pytest.raises(ZeroError, match=r'embed_tokens.weight is a trainable DTensor.*device_mesh=mesh\["dp"\]'):
        zero_core.shard(model)
    for name, word in (("ep", "expert"), ("pp", "pipeline")):
        other = tp.mesh_of(**{name: 2, "dp": world // 2})
        for given in (other, other["dp"]):
            with pytest.raises(ZeroError, match=f"dimension '{name}'.*{word} parallelism"):
                zero_core.shard(nn.Linear(2, 2), device_mesh=given)
    with pytest.raises(ValueError, match="does not know what 'data' is for"):
        zero_core.shard(model, device_mesh=tp.mesh_of(data=2, tp=world // 2))
    assert type(model.lm_head.weight) is DTensor

    model.requires_grad_(False)
    optimizer = torch.optim.Adafactor(model.parameters())
    _engine = zero_core.shard(model, optimizer, device_mesh=mesh["dp"])
    model.requires_grad_(True)
    with pytest.raises(ZeroError, match="Adafactor works on whole tensors"):
        optimizer.step()


@TWO_BY_TWO
@STAGES
@pytest.mark.sampled(slice(-1, None))
def test_a_write_that_differs_is_named_and_one_that_differs_only_by_slice_is_not(stage):
    model, optimizer, _, mine = started(stage)

    def train(write):
        write(model.lm_head.weight.data)
        tp.train(model, optimizer, range(2), mine)

    assert not warnings_of(lambda: train(lambda weight: weight.mul_(0.5)))
    if dist.get_world_size() > 2:
        (warning,) = warnings_of(lambda: train(lambda weight: weight.mul_(1 + mine[0])))
        assert "different values to lm_head.weight." in warning


@TWO_BY_TWO
@STAGES
@pytest.mark.exhaustive
def test_compiled_blocks(stage):
    model, optimizer, _, mine = started(stage)
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.mlp.compile(backend="aot_eager")
    norms = tp.train(model, optimizer, range(4), mine)
    assert_same((tp.state_of(model, optimizer), norms), expected(4), TOLERANCE)


@TWO_BY_TWO
def test_uneven_evaluation_and_then_a_collective_of_the_data_parallel_ranks():
    model, optimizer, _, mine = started(2, timeout=20)
    tp.train(model, optimizer, range(2), mine)
    count = torch.zeros(1, device=DEVICE)
    with torch.no_grad():
        for _ in range(1 + 2 * mine[0]):
            count += model(tp.tokens(0, 0)).logits.isfinite().all()
    dist.all_reduce(count, group=tp.usual_mesh()["dp"].get_group())
    assert count == (dist.get_world_size() // 2) ** 2


@TWO_BY_TWO
def test_each_slice_may_be_scaled_by_its_own_norm():
    model, optimizer, _, mine = started(2)
    tp.loss_of(model, 0, mine[0]).backward()
    for scale in (lambda grad: grad.div_(grad.norm()), lambda grad: grad.mul_(2 / grad.norm())):
        scale(model.lm_head.weight.grad.to_local())
    optimizer.step()
    assert_same(model.lm_head.weight.grad.to_local().norm().item(), 2.0)
