"""The kernels against torch's AdamW in float64. Without a GPU, the Triton code runs in Triton's interpreter."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import zero_kernels
from tests.support.ranks import DEVICE
from zero_kernels import AdamSegment, AdamSettings, _native, _reference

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
    if DEVICE == "cpu" and kernels.__name__.endswith("triton") and torch.bfloat16 in pairs:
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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_absorb_after_a_rounding_misses_no_write_and_no_undoing(dtype):
    kernels = pytest.importorskip("zero_kernels._triton")
    dtypes(kernels, dtype)
    master = torch.randn(3 * 4096 + 48, device=DEVICE)
    known = kernels.round_(weight := torch.empty_like(master, dtype=dtype), master)
    assert weight.equal(master.to(dtype)) and known.equal(kernels.fingerprints(weight.view(torch.int64)))
    expected, before = master.clone(), weight.clone()
    for values in (torch.full_like(weight, 7), before):
        weight[[1, -1]] = values[[1, -1]]
        expected[[1, -1]] = values[[1, -1]].float()
        kernels.absorb_(master, weight, known)
        assert master.equal(expected)
    kernels.absorb_(unread := torch.zeros_like(master), weight, known)
    assert not unread.any()


def test_fingerprints_tell_the_changes_that_a_sum_would_miss(kernels):
    weight = torch.randn(5000, device=DEVICE).half()
    signs = torch.ones_like(weight).index_fill(0, torch.tensor([3, 7], device=DEVICE), -1)  # two words' top bits
    swapped = weight.view(-1, 2, 4).flip(1).flatten()
    changes = [weight, -weight, weight * signs, swapped, weight.roll(4), torch.zeros_like(weight)]
    found = [tuple(kernels.fingerprints(change.view(torch.int64)).tolist()) for change in (*changes, weight.clone())]
    assert len(set(found)) == len(changes) and found[0] == found[-1]


def test_checksums_are_wrapping_sums(kernels):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randint(-(2**63), 2**63 - 1, (size,), generator=generator) for size in (0, 1, 8192, 20_001)]
    expected = [(sum(tensor.tolist()) + 2**63) % 2**64 - 2**63 for tensor in tensors]
    assert kernels.checksums([tensor.to(DEVICE) for tensor in tensors]).tolist() == expected


@pytest.mark.parametrize("name", ["_reference", "_native", "_triton"])
def test_a_blank_weight_is_only_written(name):
    kernels, device = pytest.importorskip(f"zero_kernels.{name}"), DEVICE if name == "_triton" else "cpu"
    master, grad = torch.randn(2, 5003, device=device)
    settings, found = AdamSettings(0.01, 0.9, 0.99, 1e-8, 0.1, True, False, 1), []
    for weight, blank in ((master.half(), False), (torch.ones_like(master).half(), True)):
        moments = torch.zeros_like(master), torch.zeros_like(master)
        kernels.adam_(segments := [AdamSegment(master.clone(), weight, grad, None, *moments, settings, blank)])
        found.append(results(segments))
    torch.testing.assert_close(*found, atol=0, rtol=0)


@pytest.mark.parametrize("order", [1.0, 2.0, float("inf")])
def test_norms_of_mixed_dtypes_keep_their_order(order):
    tensors = [
        torch.randn(7, device=DEVICE).to(d) for d in (torch.float32, torch.bfloat16, torch.float64, torch.float32)
    ]
    expected = torch.stack([tensor.double().norm(order) for tensor in tensors])
    torch.testing.assert_close(zero_kernels.norms(tensors, [None] * 4, order), expected, rtol=1e-6, atol=0)


def test_backend_is_triton_on_cuda_unless_switched_off(monkeypatch):
    device = torch.empty(0, device=DEVICE).device
    assert zero_kernels.backend.__wrapped__(device) == ("triton" if DEVICE == "cuda" else "native")
    monkeypatch.setenv("PLAIN_ZERO_TRITON" if DEVICE == "cuda" else "PLAIN_ZERO_NATIVE", "0")
    assert zero_kernels.backend.__wrapped__(device) == "torch"


def awkward_segments(grad_dtype, weight_dtype, device, size=300_007):
    """Every 16-bit pattern as a gradient and as a weight, and fp32 values of all magnitudes."""
    random = torch.Generator().manual_seed(0)

    def spread(low, high):
        return torch.randn(size, generator=random) * 10 ** torch.empty(size).uniform_(low, high, generator=random)

    master, grad, exp_avg, exp_avg_sq = (
        spread(-9, 5),
        spread(-25, 3).to(grad_dtype),
        spread(-42, 1),
        spread(-42, 1).abs(),
    )
    weight = master if weight_dtype is None else master.to(weight_dtype, copy=True)
    for start, tensor in ((0, grad), (2**16, weight)):
        if tensor.itemsize == 2:
            tensor[start : start + 2**16] = torch.arange(2**16).to(torch.int16).view(tensor.dtype)
    weight[-50:-40] = 3.0
    tensors = [tensor.to(device) for tensor in (master, weight, grad, exp_avg, exp_avg_sq)]
    segments = []
    for index, part in enumerate((slice(0, 3), slice(3, 140_000), slice(140_000, size))):
        master, weight, grad, *moments = (tensor[part] for tensor in tensors)
        settings = AdamSettings(0.01, 0.9, 0.99, 1e-8, 0.1, index != 1, index == 2, 3.0 + index)
        factor = torch.tensor(0.3, device=device) if index else None
        segments.append(AdamSegment(master, weight if weight_dtype else master, grad, factor, *moments, settings))
    return segments


def results(segments):
    return [
        torch.cat([getattr(s, name).cpu() for s in segments]) for name in ("master", "weight", "exp_avg", "exp_avg_sq")
    ]


@pytest.mark.parametrize("weight_dtype", [None, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_cpu_kernel_matches_torch_and_its_variants_agree(grad_dtype, weight_dtype):
    _reference.adam_(expected := awkward_segments(grad_dtype, weight_dtype, "cpu"))
    found = []
    for variant in range(_native.best_variant() + 1):
        _native.adam_(segments := awkward_segments(grad_dtype, weight_dtype, "cpu"), variant)
        found.append(results(segments))
        torch.testing.assert_close(found[-1], found[0], atol=0, rtol=0, equal_nan=True)
    master, weight, *moments = found[0]
    torch.testing.assert_close(weight, master.to(weight.dtype), atol=0, rtol=0, equal_nan=True)
    for actual, wanted in zip((master, *moments), results(expected)[:1] + results(expected)[2:]):
        close = torch.isclose(actual, wanted, rtol=1e-4, atol=1e-30, equal_nan=True)
        assert close.float().mean() > 0.999  # the rest cancel, or overflow a step earlier or later


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_cpu_kernel_and_the_triton_kernel_agree_bit_for_bit(dtype):
    triton_kernels = pytest.importorskip("zero_kernels._triton")
    dtypes(triton_kernels, dtype)
    _native.adam_(on_cpu := awkward_segments(dtype, dtype, "cpu"))
    triton_kernels.adam_(on_device := awkward_segments(dtype, dtype, DEVICE))
    torch.testing.assert_close(results(on_device), results(on_cpu), atol=0, rtol=0, equal_nan=True)


@pytest.mark.exhaustive
def test_without_a_compiler_the_install_works_and_the_log_says_so(tmp_path):
    root, site = Path(__file__).parents[2], tmp_path / "site"
    source = shutil.copytree(root, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "*.so", "outputs", "tests"))
    script = "import torch, zero_kernels; print(zero_kernels.__file__, zero_kernels.describe(torch.device('cpu')))"
    for compiler, expected in (("cc", "the CPU kernel ("), ("no-such-compiler", "reinstall plain-zero with a C")):
        shutil.rmtree(site, ignore_errors=True)
        environment = os.environ | {"CC": compiler, "PYTHONPATH": str(site)}
        build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / compiler]
        subprocess.run(build, cwd=source, env=environment, check=True, capture_output=True)
        shutil.unpack_archive(wheel := next((tmp_path / compiler).iterdir()), site, "zip")
        assert wheel.name.endswith("-py3-none-any.whl") == (not list(site.rglob("*.so"))) == (compiler != "cc")
        output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
        assert str(site) in output and expected in output
