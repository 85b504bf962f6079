"""`plain-zero doctor`: what a bug report needs."""

import importlib.metadata
import platform
from collections.abc import Iterator

import torch
import torch.distributed as dist

import zero_kernels

from .._storage import machine

_PACKAGES = "plain-zero torch triton lightning pytorch-lightning accelerate transformers peft trl bitsandbytes".split()


def report(only: torch.device | None = None) -> Iterator[tuple[str, str]]:
    """A rank names its own device, since to try the kernel on a GPU takes memory there."""
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    for package in _PACKAGES:
        try:
            yield package, importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            yield package, "not installed"
    backends = [name for name in ("gloo", "nccl") if dist.is_available() and dist.is_backend_available(name)]
    yield "backends", ", ".join(backends) or "none"
    free = machine.free_memory()
    memory = "unknown" if free is None else f"{free / 2**30:.1f} GiB"
    yield "cpu", f"{machine.threads()} threads, {memory} free; Adam by {zero_kernels.describe(torch.device('cpu'))}"
    for index in range(torch.cuda.device_count()):
        if only not in (None, torch.device("cuda", index)):
            continue
        gpu = torch.cuda.get_device_properties(index)
        kernel = zero_kernels.describe(torch.device("cuda", index))
        yield (
            f"cuda:{index}",
            f"{gpu.name}, {gpu.total_memory / 2**30:.1f} GiB, CUDA {torch.version.cuda}; Adam by {kernel}",
        )
    if not torch.cuda.device_count():
        yield "cuda", "no GPU is visible" if torch.version.cuda else "this build of torch has no CUDA"
