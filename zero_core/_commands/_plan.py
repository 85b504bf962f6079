"""`plain-zero plan`: the memory that each setting needs for a transformers or diffusers model, from its config."""

import contextlib
import dataclasses
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .._base.errors import ZeroError
from .._model.estimate import model_state, working_memory
from .._storage.disk import BUFFER_BYTES, BUFFERS
from ..config import ZeroConfig

GIB = 2**30
_HOST_SHARE = 0.5  # of a machine's memory, which is kept in use beside the disk


@dataclasses.dataclass(frozen=True)
class Job:
    """The hardware to plan for. Memory is in bytes."""

    gpus: int
    gpus_per_machine: int
    gpu_memory: float
    cpu_memory: float | None  # of one machine; None leaves it unchecked
    activations: float
    accumulates: bool
    disk: float | None = None  # likewise of one machine


class Row(NamedTuple):
    """The bytes that one setting needs: `state` and `working` on each GPU, and `cpu` and `disk` on each machine."""

    settings: dict
    state: int
    working: int
    cpu: int
    disk: int
    fits: bool


def meta_model(name: str, dtype: torch.dtype, lora: int | None) -> nn.Module:
    """Stored in `dtype`, with fp32 adapters on every linear layer but the output's, as PEFT's "all-linear" has them."""
    problems = []
    for build in (_from_transformers, _from_diffusers):
        try:
            with torch.device("meta"):
                model = build(name)
            break
        except Exception as error:  # Neither library has a common class for its errors.
            problems.append(error)
    else:
        if all(isinstance(problem, ImportError) for problem in problems):
            raise ZeroError("plan reads the model's config with transformers or diffusers. Install its library.")
        problem = next(problem for problem in problems if not isinstance(problem, ImportError))
        raise ZeroError(
            f"cannot build {name!r}: {(str(problem) or repr(problem)).splitlines()[0]} Give a model's name on the "
            "Hugging Face hub, its folder or its config.json. Its architecture must be one that the installed "
            "transformers or diffusers itself has."
        ) from problem
    nn.Module.to(model, dtype).requires_grad_(not lora)
    if lora:
        _add_adapters(model, lora)
    return model


def _from_transformers(name: str) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    known = [getattr(transformers, n) for n in config.architectures or () if hasattr(transformers, n)]
    return known[0](config) if known else transformers.AutoModelForCausalLM.from_config(config)


def _from_diffusers(name: str) -> nn.Module:
    """Of a pipeline, the part that is trained."""
    diffusers: Any = importlib.import_module("diffusers")
    for subfolder in (None, "transformer", "unet"):
        with contextlib.suppress(OSError):
            config = diffusers.UNet2DModel.load_config(name, subfolder=subfolder)  # Any class reads any config.
            return getattr(diffusers, config["_class_name"]).from_config(config)
    raise OSError("It has no config.json, itself or under transformer/ or unet/.")


def _add_adapters(model: Any, rank: int) -> None:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    for module in model.modules():
        is_linear = isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"  # GPT-2 uses the latter.
        if is_linear and module is not head:
            for index, width in enumerate(module.weight.shape):
                module.register_parameter(f"lora{index}", nn.Parameter(torch.empty(rank, width, device="meta")))


def rows(model: nn.Module, dtype: torch.dtype, job: Job) -> Iterator[Row]:
    """The settings worth considering, the fastest first."""

    def row(**settings: Any) -> Row:
        config = ZeroConfig(param_dtype=dtype).replace(**settings)
        sizes = model_state(model, config, job.gpus, accumulates=job.accumulates)
        state = sum(size for (place, _), size in sizes.items() if place == "device")
        cpu = sum(size for (place, _), size in sizes.items() if place == "cpu") * job.gpus_per_machine
        working = working_memory(model, config, job.gpus)
        disk = 0
        if config.offload_path:
            disk = max(cpu - int(float(config.offload_host_gb) * GIB), 0)
            cpu += BUFFERS * BUFFER_BYTES * job.gpus_per_machine - disk
        fits_gpu = state + working + job.activations <= job.gpu_memory
        fits_cpu = job.cpu_memory is None or cpu <= job.cpu_memory
        fits_disk = job.disk is None or disk <= job.disk
        return Row(settings, state, working, cpu, disk, fits_gpu and fits_cpu and fits_disk)

    without_offload = [row(stage=stage) for stage in (2, 1, 3)]
    yield from without_offload
    if not any(each.fits for each in without_offload):
        # Offloading costs time, so offer the least share that fits, in steps of a twentieth.
        for stage in (2, 3):
            for twentieths in range(1, 20):
                partial = row(stage=stage, offload_optimizer=True, offload_fraction=twentieths / 20)
                if partial.fits:
                    yield partial
                    break
    offloads: list[dict] = [{"stage": stage, "offload_optimizer": True} for stage in (2, 3)]
    if not all(param.requires_grad for param in model.parameters()):
        offloads.append({"stage": 3, "offload_params": True})
    offloads.append({"stage": 3, "offload_optimizer": True, "offload_params": True})
    for settings in offloads:
        yield row(**settings)
    in_memory = {"offload_host_gb": int(job.cpu_memory * _HOST_SHARE / GIB)} if job.cpu_memory else {}
    for settings in (offloads[0], offloads[-1]):
        yield row(**settings, offload_path="DIR", **in_memory)


def report(name: str, dtype: torch.dtype, lora: int | None, job: Job) -> str:
    model = meta_model(name, dtype, lora)
    total = sum(param.numel() for param in model.parameters())
    trainable = sum(param.numel() for param in model.parameters() if param.requires_grad)
    gpus = "1 GPU" if job.gpus == 1 else f"{job.gpus} GPUs"
    table = {", ".join(f"{key}={value}" for key, value in row.settings.items()): row for row in rows(model, dtype, job)}
    width = max(map(len, table))
    lines = [
        f"{name}: {total:,} parameters, {trainable:,} trainable, in {str(dtype).removeprefix('torch.')} with AdamW, "
        f"on {gpus} of {job.gpu_memory / GIB:g} GiB",
        "",
        f"{'GiB':<{width}}  GPU state  GPU buffers  host, a machine  disk, a machine  fits",
    ]
    for label, row in table.items():
        figures = f"{row.state / GIB:>9,.2f}  {row.working / GIB:>11,.2f}  {row.cpu / GIB:>15,.2f}"
        figures += f"  {row.disk / GIB:>15,.2f}"
        lines.append(f"{label:<{width}}  {figures}  {'yes' if row.fits else 'no'}")
    lines += [
        "",
        "State is weights, masters, gradients and moments after backward. Buffers roughly bound what is in flight.",
        f"Left out: activations and CUDA's own memory, for which {job.activations / GIB:g} GiB a GPU are set aside "
        "(--activations), quantisation,",
        "and the host memory that loading the model and the data take.",
    ]
    if job.cpu_memory is None:
        lines[-1] += " Host memory was not checked (--host-memory)."
    if job.disk is None:
        lines[-1] += " The disk was not checked (--disk)."

    fitting = [label for label, row in table.items() if row.fits]
    if fitting:
        verdict = f"Recommended, as the fastest that fits: {fitting[0]}"
    elif lora:
        verdict = "Nothing fits. Use more GPUs, or set less aside."
    else:
        verdict = "Nothing fits. Use more GPUs, or LoRA (--lora 16), or set less aside."
    return "\n".join([*lines, "", verdict])
