"""The kernels against torch's AdamW in float64. Without a GPU, the Triton code runs in Triton's interpreter."""

import importlib.util

import pytest
import torch

import zero_kernels
from ranks import DEVICE
from zero_kernels import AdamSegment, AdamSettings, _reference

SIZES = (1, 4096, 33, 9001, 40_000) + ((3_000_017,) if DEVICE == "cuda" else ())


@pytest.fixture(params=["torch", "triton"], scope="module")
def kernels(request):
    if request.param == "torch":
        return _reference
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    from zero_kernels import _triton

    return _triton


def dtypes(kernels, *pairs):
    if DEVICE == "cpu" and kernels is not _reference and torch.bfloat16 in pairs:
        pytest.skip("Triton's interpreter does not round to bfloat16 as a GPU does")


@pytest.mark.parametrize("shift", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("grad_dtype", [torch.float32, None], ids=["fp32 gradient", "gradient like weight"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_adam_matches_torch(kernels, dtype, grad_dtype, shift):
    dtypes(kernels, dtype)
    torch.manual_seed(0)
    fresh = lambda size: torch.randn(size + shift, device=DEVICE)[shift:]  # noqa: E731
    masters = [fresh(size) for size in SIZES]
    weights = [master if dtype == torch.float32 else master.to(dtype) for master in masters]
    moments = [(torch.zeros_like(master), torch.zeros_like(master)) for master in masters]
    expected = [master.double() for master in masters]
    options = [
        {"lr": 0.01 * (i + 1), "betas": (0.9 - 0.1 * i, 0.99), "eps": 1e-3, "weight_decay": 0.1 * i}
        | {"decoupled_weight_decay": i % 2 == 0, "maximize": i == 2}
        for i in range(len(SIZES))
    ]
    reference = torch.optim.Adam([{"params": [p]} | o for p, o in zip(expected, options)])
    for step in range(4):
        segments = []
        if step == 2:  # a write by the user
            weights[3][::7] = expected[3][::7] = 7.0
        for i, o in enumerate(options):
            expected[i].grad = None
            if (step + i) % 3:  # so the step counts differ
                grad = fresh(SIZES[i]).to(grad_dtype or dtype)
                factor = torch.tensor(0.3, device=DEVICE) if i % 2 else None
                expected[i].grad = grad.double() * (1 if factor is None else factor)
                count = float(reference.state[expected[i]].get("step", 0)) + 1
                flags = o["decoupled_weight_decay"], o["maximize"]
                settings = AdamSettings(o["lr"], *o["betas"], o["eps"], o["weight_decay"], *flags, count)
                segments.append(AdamSegment(masters[i], weights[i], grad, factor, *moments[i], settings))
        reference.step()
        kernels.adam_(segments)
    for param, master, weight, (exp_avg, exp_avg_sq) in zip(expected, masters, weights, moments):
        torch.testing.assert_close(master, param.float(), atol=2e-5, rtol=1e-6)
        torch.testing.assert_close(exp_avg, reference.state[param]["exp_avg"].float(), atol=1e-6, rtol=1e-5)
        torch.testing.assert_close(exp_avg_sq, reference.state[param]["exp_avg_sq"].float(), atol=1e-6, rtol=1e-5)
        assert torch.equal(weight, master.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_norms_and_overflow(kernels, dtype):
    dtypes(kernels, dtype)
    tensors = [(100 * torch.randn(size, device=DEVICE)).to(dtype) for size in (0, *SIZES, 0, 70_000, 5)]
    tensors[-1][2], tensors[-2][69_999] = torch.inf, torch.nan
    half = torch.tensor(0.5, device=DEVICE)
    for factors in ([None] * len(tensors), [half if i % 2 else None for i in range(len(tensors))]):
        expected = torch.stack([t.double().norm() * (1 if f is None else 0.5) for t, f in zip(tensors, factors)])
        actual = kernels.norms(tensors, factors, 2.0)
        torch.testing.assert_close(actual, expected.float(), rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_absorb_takes_only_what_was_written(kernels, dtype):
    dtypes(kernels, dtype)
    master = torch.randn(9001, device=DEVICE)
    expected, weight = master.clone(), master.to(dtype)
    weight[::9] = expected[::9] = 7.0
    kernels.absorb_(master, weight)
    assert master.equal(expected)


@pytest.mark.parametrize("order", [1.0, 2.0, float("inf")])
def test_norms_of_mixed_dtypes_keep_their_order(order):
    tensors = [
        torch.randn(7, device=DEVICE).to(d) for d in (torch.float32, torch.bfloat16, torch.float64, torch.float32)
    ]
    expected = torch.stack([tensor.double().norm(order) for tensor in tensors])
    torch.testing.assert_close(zero_kernels.norms(tensors, [None] * 4, order), expected, rtol=1e-6, atol=0)


def test_backend_is_triton_on_cuda_unless_switched_off(monkeypatch):
    device = torch.empty(0, device=DEVICE).device
    assert zero_kernels.backend.__wrapped__(device) == ("triton" if DEVICE == "cuda" else "torch")
    monkeypatch.setenv("PLAIN_ZERO_TRITON", "0")
    assert zero_kernels.backend.__wrapped__(device) == "torch"
