"""Which modules form units, and which tensors are too small to be worth releasing.

A *unit* is the parameters that are gathered together while one module runs: a transformer block, say.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from ..config import ZeroConfig

_RESIDENT_NUMEL = 2**17
_LONG_SEQUENTIAL = 4  # layers with weights; a longer one is a stack of blocks, not a block
_BLOCK_BUCKETS = 32  # A block larger than this many buckets is split into its children.


def takes_hooks(module: nn.Module) -> bool:
    """TorchScript runs no hooks, so its parameters always stay gathered."""
    return not isinstance(module, torch.jit.ScriptModule)


def find_units(model: nn.Module, config: ZeroConfig) -> Iterator[tuple[nn.Module, bool]]:
    """Each module that gets hooks, and whether its unit takes in its descendants' parameters as well as its own."""
    sizes = {module: sum(_nbytes(param) for param in module.parameters()) for module in model.modules()}
    bucket_bytes = config.bucket_mb * 2**20
    seen: set[nn.Module] = set()

    def is_chosen(module: nn.Module) -> bool:
        return any(_is_a(module, unit) for unit in config.units)

    @functools.cache
    def is_stack(module: nn.Module) -> bool:
        if not isinstance(module, nn.Sequential | nn.ModuleList):
            return False
        layers = sum(any(param.ndim > 1 for param in child.parameters()) for child in module.children())
        return layers > (_LONG_SEQUENTIAL if isinstance(module, nn.Sequential) else 0)

    @functools.cache
    def repeats_blocks(module: nn.Module) -> bool:
        """A list of unlike layers, as in a T5 block or in the attention of diffusers, is only part of one block."""
        kinds = [type(child) for child in module.children() if sizes[child]]
        return is_stack(module) and (isinstance(module, nn.Sequential) or len(set(kinds)) < len(kinds))

    def is_block(module: nn.Module, in_stack: bool) -> bool:
        has_forward = type(module).forward is not nn.Module.forward or "forward" in vars(module)
        limit = bucket_bytes * _BLOCK_BUCKETS if in_stack else bucket_bytes
        if module is model or not has_forward or sizes[module] > limit:
            return False
        return not any(repeats_blocks(inner) or is_chosen(inner) for inner in module.modules())

    def visit(module: nn.Module, in_stack: bool) -> Iterator[tuple[nn.Module, bool]]:
        if module in seen or not sizes[module] or not takes_hooks(module):
            return
        seen.add(module)
        whole = is_chosen(module) or is_block(module, in_stack)
        yield module, whole
        if not whole:
            for child in module.children():
                yield from visit(child, is_stack(module))

    for unit in config.units:
        if not any(_is_a(module, unit) for module in sizes):
            names = ", ".join(sorted({type(module).__name__ for module, size in sizes.items() if size}))
            raise ValueError(f"`units` names {unit!r}, but the model has no such module. It has: {names}.")
    return visit(model, False)


def resident_limit(params: Iterable[Tensor], fraction: float) -> int:
    """The most elements that a resident tensor has: the smallest tensors stay, up to `fraction` of the model."""
    bytes_by_numel: Counter[int] = Counter()
    for param in params:
        bytes_by_numel[param.numel()] += _nbytes(param)
    limit, room = 0, fraction * sum(bytes_by_numel.values())
    for numel in sorted(bytes_by_numel):
        room -= bytes_by_numel[numel]
        if room < 0 or numel > _RESIDENT_NUMEL:
            break
        limit = numel
    return limit


def _is_a(module: nn.Module, unit: type | str) -> bool:
    return isinstance(module, unit) if isinstance(unit, type) else type(module).__name__ == unit


def _nbytes(param: Tensor) -> int:
    return param.numel() * param.element_size()
