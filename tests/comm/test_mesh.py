"""Two replicas of two shards."""

import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import zero_core
from lightning_zero import ZeroStrategy
from tests.support import checkpoint_cases, harness, lightning_runs, optimizer_cases, precision_cases
from tests.support.checkpoint_cases import snapshot, train, trained
from tests.support.harness import Tower, assert_same, compare
from tests.support.loops import LOOPS, NAMES
from tests.support.processes import finish, start
from tests.support.ranks import DEVICE, free_port
from tests.support.slow_link import slow_link


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", NAMES[::3])
@pytest.mark.sampled(slice(0, None, 5))
def test_loop(name):
    with slow_link():
        index = NAMES.index(name) // 3
        mesh = (4, 1) if index % 5 == 4 else (-1, 2)
        compare(LOOPS[name], 3 - index % 2, device_mesh=mesh, offload_optimizer=index % 3 == 0)


@pytest.mark.ranks(4)
@pytest.mark.exhaustive
def test_precision_optimizers_and_resume(tmp_path):
    with mock.patch.dict(harness.SETTINGS, device_mesh=init_device_mesh(DEVICE, (2, 2))):
        precision_cases.check_masters_follow_an_fp32_optimizer(3, torch.bfloat16, "adamw")
        precision_cases.check_stock_scaler_with_fp16_weights(2)
        for name in ("adafactor", "unknown"):
            optimizer_cases.check_result_reload_and_detach(name, 2)
        checkpoint_cases.check_adapter_only("fp32", tmp_path)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", ["adam", "adafactor"])
def test_a_checkpoint_holds_one_replica_and_loads_in_any_mesh(kind, tmp_path):
    engine, optimizer = trained(3, make=optimizer_cases.MAKERS[kind], device_mesh=(2, 2))
    engine.save(tmp_path / "saved")
    writers = {path.name.partition("-")[0] for path in (tmp_path / "saved").glob("*/*.safetensors")}
    assert writers == {"rank0", "rank1"}
    train(engine.model, optimizer, [2])
    expected = snapshot(engine, optimizer)
    for mesh in (None, (2, 2)):
        engine.detach()
        engine, optimizer = trained(2, 0, optimizer_cases.MAKERS[kind], device_mesh=mesh)
        engine.load(tmp_path / "saved")
        train(engine.model, optimizer, [2])
        assert_same(snapshot(engine, optimizer), expected)


@pytest.mark.ranks(4)
def test_lightning_equals_ddp():
    fitted, outcome = lightning_runs.fitted, lightning_runs.outcome
    assert_same(outcome(*fitted(ZeroStrategy(stage=3, device_mesh=(-1, 2)))), outcome(*fitted(lightning_runs.DDP)))


class Noisy(torch.optim.SGD):
    zero_sharding = "elementwise"

    def step(self):
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                param.data.add_(torch.randn_like(param))


@pytest.mark.ranks(4, fresh=True)
def test_replicas_stay_equal_under_a_random_optimizer_and_beside_a_users_group():
    dist.new_group([0])
    torch.manual_seed(dist.get_rank())
    engine, _ = trained(3, make=Noisy, device_mesh=(2, 2), reduce_dtype=torch.float32)
    dist.all_gather_object(states := [None] * 4, engine.full_state_dict())
    assert_same(states[0], states[3], 0)


@pytest.mark.ranks(4)
def test_a_mesh_that_does_not_fit():
    with pytest.raises(ValueError, match=r"device_mesh=\(2, 3\) does not fit 4 ranks"):
        zero_core.shard(Tower(), device_mesh=(2, 3))
    with pytest.raises(ValueError, match=r"must hold all 4 ranks of the process group, in order"):
        zero_core.shard(Tower(), device_mesh=DeviceMesh(DEVICE, [[0, 2], [1, 3]]))
    engine = zero_core.shard(Tower(), device_mesh=(2, 2))
    with pytest.raises(zero_core.ZeroError, match="different device_mesh"):
        zero_core.shard(Tower())
    size = engine.memory()["weights"][DEVICE]
    assert zero_core.shard(engine.model, stage=3, resident_fraction=0).memory()["weights"][DEVICE] < size / 3
    dist.barrier()


@pytest.mark.ranks(2, fresh=True)
def test_ranks_with_different_meshes():
    with pytest.raises(zero_core.ZeroError, match="rank 0: a device_mesh of 2 shards; rank 1: a device_mesh of 1"):
        zero_core.shard(Tower(), process_group=dist.new_group(), device_mesh=(-1, 2 - dist.get_rank()))


@pytest.mark.skipif(DEVICE != "cpu", reason="starts CPU ranks")
@pytest.mark.exhaustive
def test_two_machines_under_torchrun():
    flags = "--nnodes", 2, "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()
    machines = [start("torchrun", *flags, "--node-rank", node, "tests/scripts/two_machines.py") for node in range(2)]
    output = "".join(map(finish, machines))
    assert "stage 3 on 4 ranks (2 replicas)" in output
    report = json.loads(output.partition("REPORT ")[2].splitlines()[0])
    assert report["error"] < 1e-5 and report["bytes a parameter"] == pytest.approx(16 / 2, rel=0.05)
