"""A rank serves the others before it blocks in a collective of the program's own, and nothing else starts to wait."""

import gc
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import barrier as imported_barrier

from tests.support.harness import WIDTH, Run, Tower, adamw, assert_same, compare, settings_for
from tests.support.probes import rounds
from tests.support.processes import finish, start, starts_ranks
from tests.support.ranks import DEVICE
from zero_core import ZeroError, shard


def ones(size=2):
    return torch.ones(size, device=DEVICE)


COLLECTIVES = {
    "barrier": lambda world: imported_barrier(),
    "all_reduce": lambda world: dist.all_reduce(ones()),
    "broadcast": lambda world: dist.broadcast(ones(), world - 1),
    "reduce": lambda world: dist.reduce(ones(), 0),
    "all_gather": lambda world: dist.all_gather([ones() for _ in range(world)], ones()),
    "all_gather_into_tensor": lambda world: dist.all_gather_into_tensor(ones(2 * world), ones()),
    "reduce_scatter_tensor": lambda world: dist.reduce_scatter_tensor(ones(), ones(2 * world)),
    "all_to_all_single": lambda world: dist.all_to_all_single(ones(world), ones(world)),
    "gather_object": lambda world: dist.gather_object(1, [None] * world if dist.get_rank() == 0 else None),
    "broadcast_object_list": lambda world: dist.broadcast_object_list([1]),
}


@pytest.mark.ranks(2, 3)
def test_rank_0_reads_while_the_others_wait_in_any_collective():
    def program(run):
        model, optimizer = run.start()
        for collective in (*COLLECTIVES.values(), lambda world: dist.monitored_barrier(other_group)):
            run.train(model, optimizer, 1)
            if run.rank == 0:
                run.note([model.state_dict(), optimizer.state_dict()["state"]])
            collective(run.world)

    other_group = dist.new_group(backend="gloo")
    compare(program, 3)
    dist.destroy_process_group(other_group)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_collective_after_a_skipped_backward_or_unequal_forwards(stage):
    def program(run):
        model, optimizer = run.start()
        for _ in range(3):
            if run.rank:
                run.loss(model).backward()
            run.average()
            with torch.no_grad():
                total = sum(run.loss(model) for _ in range(1 + run.rank))
            dist.all_reduce(total)
            run.note(total)
            run.step(optimizer)

    compare(program, stage)


@pytest.mark.ranks(3)
def test_a_subgroups_collectives_pass():
    def program(run):
        model, optimizer = run.start()
        for _ in range(2):
            if run.rank:
                dist.all_reduce(total := ones() * run.rank, group=pair)
                run.note(total)
            run.train(model, optimizer, 1)

    pair = dist.new_group([1, 2])
    compare(program, 3)


@pytest.mark.ranks(2, 3)
def test_rank_0_reads_while_the_others_shard_a_model_on_another_group_of_all_ranks():
    def program(run):
        model, optimizer = run.start()
        run.train(model, optimizer, 1)
        run.note(model.state_dict() if run.rank == 0 else None)
        if run.engines:
            shard(Tower().to(DEVICE), stage=3, process_group=everyone).detach()

    everyone = dist.new_group()
    compare(program, 3)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("then", ["detach", "step"])
def test_rank_0_reads_after_a_later_model_on_another_group(then):
    def program(run):
        model, optimizer = run.start()
        engine = shard(Tower().to(DEVICE), stage=3, process_group=teams) if run.engines else None
        if then == "step":
            run.train(model, optimizer, 1)
        elif engine:
            engine.detach()
        run.note(model.state_dict() if run.rank == 0 else None)
        dist.barrier()

    teams, _ = dist.new_subgroups_by_enumeration([[0, 1], [2]])
    compare(program, 3)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("others_block", [False, True])
def test_an_asynchronous_collective_among_sends_and_receives(others_block):
    """Rank 0 launches it before its send, and the others only after their receive."""

    def program(run):
        model, optimizer = run.start()
        for turn in range(4):
            total, message = torch.full((2,), 1.0 + run.rank), torch.full((2,), float(turn * (run.rank == 0)))
            if run.rank == 0:
                work = dist.all_reduce(total, group=gloo, async_op=True)
                for rank in range(1, run.world):
                    dist.send(message, rank, gloo)
            else:
                dist.recv(message, 0, gloo)
                work = dist.all_reduce(total, group=gloo, async_op=not others_block)
            if work is not None:
                work.wait()
            run.note([total, message])
            if turn % 2:  # so that two come in a row, too
                run.train(model, optimizer, 1)

    gloo = dist.new_group(backend="gloo")
    compare(program, 3)
    dist.destroy_process_group(gloo)


@pytest.mark.ranks(2)
def test_a_background_thread_with_a_group_of_its_own():
    def chatter():
        time.sleep(0.05 * dist.get_rank())
        for _ in range(30):
            dist.all_reduce(total := torch.ones(2), group=group)
            totals.append(total[0].item())

    def program(run):
        model, optimizer = run.start()
        (thread := threading.Thread(target=chatter)).start()
        run.train(model, optimizer, 4)
        dist.barrier()
        thread.join()

    group, totals = dist.new_group(backend="gloo"), []
    compare(program, 3)
    assert totals == [2] * 60
    dist.destroy_process_group(group)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.clone())
        return grad


class SyncedNorm(nn.BatchNorm1d):
    """Communicates in forward and in backward, as SyncBatchNorm does, which runs only on a GPU."""

    def forward(self, x):
        return (x - _Summed.apply(x.mean(0)) / dist.get_world_size()) * self.weight + self.bias


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_sync_batch_norm_with_a_rank_that_reads_alone_between_steps(stage):
    def program(run):
        norm = nn.SyncBatchNorm if DEVICE == "cuda" else SyncedNorm
        layers = [layer for _ in range(5) for layer in (nn.Linear(WIDTH, WIDTH, bias=False), norm(WIDTH), nn.Tanh())]
        model, optimizer = run.start(nn.Sequential(*layers))
        for _ in range(4):
            run.backward(run.loss(model))
            optimizer.step()
            optimizer.zero_grad()
            if run.rank == 0:
                run.note(optimizer.state_dict()["state"])
        run.record()

    compare(program, stage, 1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_ddp_model_beside_a_sharded_one(stage):
    def program(run):
        critic = nn.parallel.DistributedDataParallel(nn.Sequential(Tower(1), nn.BatchNorm1d(WIDTH)).to(DEVICE))
        critic_optimizer = adamw(critic.parameters())
        model, optimizer = run.start()
        for _ in range(4):
            run.backward((critic(model(run.batch())) - run.batch()).square().mean())
            critic_optimizer.step()
            critic_optimizer.zero_grad()
            run.step(optimizer)
        with critic.join():
            for _ in range(1 + run.rank):
                critic(run.batch()).square().mean().backward()
        run.note(critic.state_dict())

    compare(program, stage, 1e-4)


@pytest.mark.ranks(2)
def test_a_collective_against_a_step_is_named_at_once():
    run = Run(settings_for(2))
    model, optimizer = run.start()
    run.backward(run.loss(model))
    with pytest.raises(ZeroError, match=r"rank 0: a collective of the program's own.*rank 1: step\(\) of AdamW"):
        optimizer.step() if run.rank else dist.barrier()
    run.train(model, optimizer, 1)
    if run.rank == 0:
        assert optimizer.state_dict()["state"][0]["exp_avg"].any()
    dist.barrier()


@pytest.mark.ranks(2, fresh=True)
def test_a_collective_takes_one_round_and_none_once_nothing_is_sharded():
    gc.collect()
    run = Run(settings_for(2))
    model, _ = run.start()
    before = rounds()
    dist.all_reduce(ones())
    dist.all_reduce(ones(), async_op=True).wait()
    assert rounds() == before + 1
    run.engines[model].detach()
    dist.barrier()
    before = rounds()
    dist.barrier()
    assert rounds() == before


@starts_ranks
@pytest.mark.parametrize("ending", ["destroy", "exit"])
@pytest.mark.sampled(slice(1, None))
def test_rank_0_saves_while_the_others_end(ending, tmp_path):
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 3
    output = finish(start(*launcher, "tests/scripts/last_save.py", ending, tmp_path))
    assert ("process group has been destroyed" in output) == (ending == "destroy")
    model = nn.Sequential(*(nn.Linear(31, 31) for _ in range(6)))
    engine = shard(model)
    engine.load(tmp_path / "checkpoint", optimizers=False)
    engine.detach()
    assert_same(model.state_dict(), torch.load(tmp_path / "weights.pt"), 0)
