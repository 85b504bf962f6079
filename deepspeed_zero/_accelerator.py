"""`get_accelerator()`, which gives scripts one spelling for CUDA and the CPU, and the builders of DeepSpeed's ops."""

import contextlib
import functools
import os
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "CPUAdagradBuilder", "CPUAdamBuilder", "CPULionBuilder", "FusedAdamBuilder", "FusedLambBuilder", "FusedLionBuilder",
    "UtilsBuilder", "get_accelerator",
]  # fmt: skip


class _Builder:
    """Scripts load an op ahead of time so that the ranks do not race to compile it. Here nothing is compiled."""

    def is_compatible(self, verbose: bool = False) -> bool:
        return True

    def load(self, verbose: bool = False) -> None:
        return None

    jit_load = load


CPUAdagradBuilder = CPUAdamBuilder = CPULionBuilder = UtilsBuilder = _Builder
FusedAdamBuilder = FusedLambBuilder = FusedLionBuilder = _Builder


class _Accelerator:
    """What is not spelt out here is torch.cuda's or torch.cpu's function of the same name."""

    _name: str

    def __getattr__(self, name: str) -> Any:
        if name.endswith("Tensor"):  # FloatTensor and its like
            return functools.partial(torch.tensor, dtype=getattr(torch, name).dtype, device=self._name)
        return getattr(torch.get_device_module(self._name), name)

    def is_available(self) -> bool:
        return True

    def on_accelerator(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._name

    def is_fp16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, *([torch.bfloat16] if self.is_bf16_supported() else [])]

    def random(self) -> Any:
        return torch.random

    def get_compile_backend(self) -> str:
        return "inductor"

    def get_op_builder(self, class_name: str) -> type[_Builder]:
        return _Builder

    def create_op_builder(self, class_name: str) -> _Builder:
        return _Builder()


class _CUDA(_Accelerator):
    _name = "cuda"

    def use_device_of(self, local_rank: int) -> torch.device:
        """A rank may see only its own GPU."""
        index = local_rank % torch.cuda.device_count()
        torch.cuda.set_device(index)
        return torch.device("cuda", index)

    def communication_backend_name(self) -> str:
        return "nccl"

    def device_name(self, device_index: int | None = None) -> str:
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(torch.cuda.current_device())

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def set_rng_state(self, new_state: Tensor, device_index: int | None = None) -> None:
        torch.cuda.set_rng_state(new_state, self.device(device_index))

    def get_rng_state(self, device_index: int | None = None) -> Tensor:
        return torch.cuda.get_rng_state(self.device(device_index))

    def total_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[1]

    def available_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[0]

    def pin_memory(self, tensor: Tensor, align_bytes: int = 1) -> Tensor:
        return tensor.pin_memory()

    memory_cached = staticmethod(torch.cuda.memory_reserved)
    max_memory_cached = staticmethod(torch.cuda.max_memory_reserved)
    range_push = staticmethod(torch.cuda.nvtx.range_push)
    range_pop = staticmethod(torch.cuda.nvtx.range_pop)


class _CPU(_Accelerator):
    _name = "cpu"

    def use_device_of(self, local_rank: int) -> torch.device:
        return torch.device("cpu")

    def communication_backend_name(self) -> str:
        return "gloo"

    def device_name(self, device_index: int | None = None) -> str:
        return "cpu"

    current_device = current_device_name = device_name  # Scripts pass it to `.to()`.

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device("cpu")

    def device_count(self) -> int:
        return int(os.environ.get("LOCAL_SIZE", os.environ.get("LOCAL_WORLD_SIZE", 1)))

    def is_bf16_supported(self) -> bool:
        return True

    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    initial_seed = staticmethod(torch.initial_seed)

    def set_rng_state(self, new_state: Tensor, device_index: int | None = None) -> None:
        torch.set_rng_state(new_state)

    def get_rng_state(self, device_index: int | None = None) -> Tensor:
        return torch.get_rng_state()

    def total_memory(self, device_index: int | None = None) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def available_memory(self, device_index: int | None = None) -> int:
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def memory_allocated(self, device_index: int | None = None) -> int:
        """Torch keeps no count on the CPU."""
        return 0

    max_memory_allocated = memory_reserved = max_memory_reserved = memory_cached = max_memory_cached = memory_allocated

    def memory_stats(self, device_index: int | None = None) -> dict[str, int]:
        return {}

    def pin_memory(self, tensor: Tensor, align_bytes: int = 1) -> Tensor:
        return tensor

    def stream(self, stream: Any) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    def empty_cache(self, *args: Any) -> None:
        return None

    reset_peak_memory_stats = reset_max_memory_allocated = range_push = range_pop = empty_cache


@functools.cache
def get_accelerator() -> _CUDA | _CPU:
    """DS_ACCELERATOR=cpu keeps a job off the GPUs."""
    return _CUDA() if os.environ.get("DS_ACCELERATOR") != "cpu" and torch.cuda.is_available() else _CPU()
