"""`plain-zero plan`: the memory that each setting needs for a transformers model, from its config alone."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from .._errors import ZeroError
from .._estimate import model_state, working_memory
from ..config import ZeroConfig

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Job:
    gpus: int
    gpus_per_machine: int
    gpu_memory: float  # bytes, as are the next two
    host_memory: float | None
    activations: float
    accumulates: bool


class Row(NamedTuple):
    settings: dict
    state: int
    working: int
    host: int
    fits: bool


def meta_model(name: str, dtype: torch.dtype, lora: int | None) -> nn.Module:
    """Stored in `dtype`, with fp32 adapters on every linear layer but the output's, as PEFT's "all-linear" has them."""
    try:
        import transformers
    except ImportError:
        raise ZeroError("plan reads the model's config with transformers. Run: pip install transformers") from None
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        known = [getattr(transformers, n) for n in config.architectures or () if hasattr(transformers, n)]
        with torch.device("meta"):
            model = known[0](config) if known else transformers.AutoModelForCausalLM.from_config(config)
    except Exception as error:  # transformers raises many kinds
        raise ZeroError(
            f"cannot build {name!r}: {(str(error) or repr(error)).splitlines()[0]} Give a model's name on the Hugging "
            "Face hub, its folder or its config.json. Its architecture must be one that transformers itself has."
        ) from error
    model.to(dtype).requires_grad_(not lora)
    head = model.get_output_embeddings()
    for module in list(model.modules()) if lora else ():
        if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D") and module is not head:
            for index, width in enumerate(module.weight.shape):
                module.register_parameter(f"lora{index}", nn.Parameter(torch.empty(lora or 0, width, device="meta")))
    return model


def rows(model: nn.Module, dtype: torch.dtype, job: Job) -> Iterator[Row]:
    """The fastest first."""

    def row(**settings: object) -> Row:
        config = ZeroConfig(param_dtype=dtype).replace(**settings)
        sizes = model_state(model, config, job.gpus, accumulates=job.accumulates)
        state, host = (sum(n for (place, _), n in sizes.items() if place == wanted) for wanted in ("device", "host"))
        working, host = working_memory(model, config, job.gpus), host * job.gpus_per_machine
        fits = state + working + job.activations <= job.gpu_memory and host <= (job.host_memory or host)
        return Row(settings, state, working, host, fits)

    resident = [row(stage=stage) for stage in (2, 1, 3)]
    yield from resident
    for stage in (2, 3) if not any(each.fits for each in resident) else ():
        partial = (row(stage=stage, offload_optimizer=True, offload_fraction=n / 20) for n in range(1, 20))
        if least := next((each for each in partial if each.fits), None):
            yield least
    for stage in (2, 3):
        yield row(stage=stage, offload_optimizer=True)
    if not all(param.requires_grad for param in model.parameters()):
        yield row(stage=3, offload_params=True)
    yield row(stage=3, offload_optimizer=True, offload_params=True)


def report(name: str, dtype: torch.dtype, lora: int | None, job: Job) -> str:
    model = meta_model(name, dtype, lora)
    sizes = [sum(p.numel() for p in model.parameters() if every or p.requires_grad) for every in (True, False)]
    table = {", ".join(f"{key}={value}" for key, value in row.settings.items()): row for row in rows(model, dtype, job)}
    width = max(map(len, table))
    lines = [
        f"{name}: {sizes[0]:,} parameters, {sizes[1]:,} trainable, in {str(dtype).removeprefix('torch.')} with AdamW, "
        f"on {job.gpus} GPU{'s' * (job.gpus > 1)} of {job.gpu_memory / GIB:g} GiB",
        "",
        f"{'GiB':<{width}}  GPU state  GPU buffers  host, a machine  fits",
    ]
    for label, row in table.items():
        figures = f"{row.state / GIB:>9,.2f}  {row.working / GIB:>11,.2f}  {row.host / GIB:>15,.2f}"
        lines.append(f"{label:<{width}}  {figures}  {'yes' if row.fits else 'no'}")
    best = next((label for label, row in table.items() if row.fits), None)
    lines += [
        "",
        "State is weights, masters, gradients and moments after backward. Buffers roughly bound what is in flight.",
        f"Left out: activations and CUDA's own memory, for which {job.activations / GIB:g} GiB a GPU are set aside "
        "(--activations), quantisation,",
        "and the host memory that loading the model and the data take."
        + " Host memory was not checked (--host-memory)." * (job.host_memory is None),
        "",
        f"Recommended, as the fastest that fits: {best}"
        if best
        else f"Nothing fits. Use more GPUs{'' if lora else ', or LoRA (--lora 16)'}, or set less aside.",
    ]
    return "\n".join(lines)
