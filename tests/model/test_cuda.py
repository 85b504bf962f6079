"""What only a GPU can show. Run the whole suite there with ZERO_TEST_DEVICE=cuda."""

from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import zero_core
from tests.support.harness import WIDTH, Tower, adamw, compare, started
from tests.support.probes import forget_leftover_models, watching_enqueued
from tests.support.ranks import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs ZERO_TEST_DEVICE=cuda and a GPU")


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_bf16_step_never_waits_for_the_device(stage):
    forget_leftover_models()  # A step may look at their frozen weights.
    model, x = Tower(4, 512).cuda(), torch.ones(8, 512, device="cuda")
    optimizer = adamw(model.parameters())
    zero_core.shard(model, optimizer, stage=stage, param_dtype=torch.bfloat16, bucket_mb=1)
    try:
        for step in range(6):
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            for _ in range(2):
                model(x).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[model.head.weight]["step"] == 6


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("side_stream", [False, True])
def test_results_hold_while_the_host_runs_far_ahead(stage, side_stream):
    """Large buckets on a slow link, and a device that lags, so that a missing wait between streams would show."""

    def through(block, x):
        torch.cuda._sleep(2_000_000)
        return checkpoint(block, x, use_reentrant=False)

    def program(run):
        model, optimizer = run.start(Tower(6, 701))
        batches = [run.batch(64, 701) for _ in range(8)]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream() if side_stream else torch.cuda.current_stream()):
            for step, x in enumerate(batches):
                route = [5, run.rank, 3] if step == 6 else None
                run.backward(model(x, route=route, through=through).square().mean())
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        torch.cuda.synchronize()
        run.record()

    compare(program, stage, bucket_mb=4)


def spying_on(method):
    graph = torch.cuda.CUDAGraph
    return mock.patch.object(graph, method, autospec=True, side_effect=getattr(graph, method))


@pytest.mark.ranks(2, fresh=True)
def test_blocks_as_cuda_graphs_equal_eager_and_are_not_recorded_again():
    def program(run):
        torch.compiler.reset()
        model, optimizer = run.start()
        for block in model.blocks if run.engines else ():
            block.compile(mode="reduce-overhead")
        for step in range(10):
            if step == 7:
                record.reset_mock()
            torch.compiler.cudagraph_mark_step_begin()
            run.backward(run.loss(model))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            run.step(optimizer)

    for stage in (2, 3):
        with spying_on("replay") as replay, spying_on("capture_begin") as record:
            compare(program, stage, tolerance=1e-4)
        assert replay.call_count >= 6 and not record.called


@pytest.mark.ranks(1, fresh=True)
def test_a_cuda_graphs_gradients_are_not_copied():
    model, x = Tower(6).cuda(), torch.ones(5, WIDTH, device="cuda")
    optimizer = adamw(model.parameters())
    for block in model.blocks:
        block.compile(mode="reduce-overhead")
    zero_core.shard(model, optimizer, stage=2)
    for _ in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        with watching_enqueued(torch._C._is_cached_tensor) as from_graph, spying_on("capture_begin") as record:
            model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    # Torch keeps no tensor for an output that is a view, as the sum for a bias is. Those are still copied.
    assert sum(from_graph) >= 2 * len(model.blocks) and not record.called


@pytest.mark.ranks(1, fresh=True)
@pytest.mark.parametrize("recomputed", [False, True])
def test_cuda_graphs_accumulate_into_gradients_that_are_kept(recomputed):
    """That is how torch asks for it to be done. Without a marked step, a recomputed forward begins an iteration."""

    def through(block, x):
        return checkpoint(block, x, use_reentrant=True) if recomputed else block(x)

    def program(run):
        torch.compiler.reset()
        model = Tower()
        for block in model.blocks:
            block.up = torch.compile(block.up, mode="reduce-overhead")
        model, optimizer = run.start(model)
        for param in model.parameters():
            param.grad = torch.zeros_like(param)
        for _ in range(4):
            optimizer.zero_grad(set_to_none=False)
            for _ in range(2):
                run.loss(model, through=through).backward()
            run.step(optimizer, zero=False)

    for bucket_mb in (1, 1e-6):
        compare(program, 2, tolerance=1e-4, bucket_mb=bucket_mb)


@pytest.mark.ranks(1, fresh=True)
def test_a_real_capture_of_a_step_is_refused():
    run, model, optimizer = started()
    run.train(model, optimizer, 1)
    run.backward(run.loss(model))
    with pytest.raises(zero_core.ZeroError, match="cannot capture the step"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
    optimizer.step()
    assert optimizer.state[model.head.weight]["step"] == 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_model_on_the_cpu_goes_to_the_gpu_bucket_by_bucket(stage):
    model = Tower(24, 512)
    optimizer, size = adamw(model.parameters()), sum(param.nbytes for param in model.parameters())
    base = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    engine = zero_core.shard(model, optimizer, stage=stage, bucket_mb=6)
    assert torch.cuda.max_memory_allocated() - base < size * (0.65 if stage == 3 else 1.15)
    model(torch.ones(512, device="cuda")).sum().backward()
    optimizer.step()
    engine.detach("cpu")
    assert model.head.weight.is_cpu and optimizer.state[model.head.weight]["exp_avg"].is_cpu


@pytest.mark.ranks(1)
def test_state_that_comes_in_early_does_not_raise_the_peak():
    model, x = Tower(12, 1024).cuda(), torch.ones(8192, 1024, device="cuda")
    optimizer, peaks, early = adamw(model.parameters()), [], []
    engine = zero_core.shard(model, optimizer, offload_optimizer=True, bucket_mb=8)
    for _ in range(4):
        torch.cuda.reset_peak_memory_stats()
        model(x).square().mean().backward()
        peaks.append(torch.cuda.max_memory_allocated())
        early.append(engine._services.offloading.prefetchers[x.device]._held)
        optimizer.step()
        optimizer.zero_grad()
    # The first step may make cuBLAS's workspaces. The second still has no backward to tell it what is safe to fetch.
    assert early[0] == early[1] == 0 and early[-1] > 2**24 and peaks[-1] <= peaks[1] + 2**20
