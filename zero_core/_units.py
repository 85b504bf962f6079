"""Stage 3: which modules form units, and which tensors are too small to be worth releasing."""

from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from .config import ZeroConfig

_RESIDENT_NUMEL = 2**17
_LONG_SEQUENTIAL = 4  # layers with weights; a longer one is a stack of blocks, not a block
_BLOCK_BUCKETS = 32  # a block larger than this many buckets is split into its children


def takes_hooks(module: nn.Module) -> bool:
    """TorchScript runs no hooks and asks no guard, so its parameters always stay gathered."""
    return not isinstance(module, torch.jit.ScriptModule)


def find_units(model: nn.Module, config: ZeroConfig) -> Iterator[tuple[nn.Module, bool]]:
    """Each module that gets hooks, and whether its unit takes in its descendants' parameters as well as its own."""
    sizes = {module: sum(_nbytes(p) for p in module.parameters()) for module in model.modules()}
    limit, seen = config.bucket_mb * 2**20, set()

    def is_chosen(module: nn.Module) -> bool:
        return any(isinstance(module, u) if isinstance(u, type) else type(module).__name__ == u for u in config.units)

    def is_stack(module: nn.Module) -> bool:
        layers = sum(any(p.ndim > 1 for p in child.parameters()) for child in module.children())
        long = isinstance(module, nn.Sequential) and layers > _LONG_SEQUENTIAL
        return long or (isinstance(module, nn.ModuleList) and layers > 0)

    def visit(module: nn.Module, in_stack: bool) -> Iterator[tuple[nn.Module, bool]]:
        if module in seen or not sizes[module] or not takes_hooks(module):
            return
        seen.add(module)
        whole = is_chosen(module) or (
            module is not model
            and (type(module).forward is not nn.Module.forward or "forward" in vars(module))
            and sizes[module] <= limit * (_BLOCK_BUCKETS if in_stack else 1)
            and not any(is_stack(inner) or is_chosen(inner) for inner in module.modules())
        )
        yield module, whole
        if not whole:
            for child in module.children():
                yield from visit(child, is_stack(module))

    for unit in config.units:
        if not any(isinstance(m, unit) if isinstance(unit, type) else type(m).__name__ == unit for m in sizes):
            names = ", ".join(sorted({type(module).__name__ for module, size in sizes.items() if size}))
            raise ValueError(f"`units` names {unit!r}, but the model has no such module. It has: {names}.")
    return visit(model, False)


def resident_limit(params: Iterable[Tensor], fraction: float) -> int:
    """The most elements that a resident tensor has: the smallest tensors stay, up to `fraction` of the model."""
    by_size: Counter[int] = Counter()
    for param in params:
        by_size[param.numel()] += _nbytes(param)
    limit, room = 0, fraction * sum(by_size.values())
    for numel in sorted(by_size):
        room -= by_size[numel]
        if room < 0 or numel > _RESIDENT_NUMEL:
            break
        limit = numel
    return limit


def _nbytes(param: Tensor) -> int:
    return param.numel() * param.element_size()
