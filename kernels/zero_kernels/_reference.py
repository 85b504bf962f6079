"""The kernels in torch's own operations, for any device."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from ._segments import MIXERS, SPREAD, AdamSegment

_BLOCK = 2**16  # words of a fingerprint; its ten passes then stay in the cache


def _scaled(tensor: torch.Tensor, factor: torch.Tensor | None) -> torch.Tensor:
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return wide if factor is None else wide * factor


def fingerprints(words: torch.Tensor) -> torch.Tensor:
    sums = []
    for block in words.split(_BLOCK):
        mixed = block + torch.arange(1, len(block) + 1, device=block.device) * SPREAD
        for factor in MIXERS:
            mixed = (mixed ^ (mixed >> 32 & 0xFFFFFFFF)) * factor
        sums.append((mixed ^ (mixed >> 32 & 0xFFFFFFFF)).sum())
    return torch.stack(sums)


def checksums(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([tensor.sum() for tensor in tensors])


def absorb_(master: torch.Tensor, weight: torch.Tensor, known: torch.Tensor | None = None) -> None:
    torch.where(master.to(weight.dtype) == weight, master, weight, out=master)


def adam_(segments: Sequence[AdamSegment]) -> None:
    copies = [s for s in segments if s.weight is not s.master]
    for s in copies:
        if not s.blank:
            absorb_(s.master, s.weight)
    batches = defaultdict(list)
    for segment in segments:
        batches[segment.settings].append(segment)
    for settings, batch in batches.items():
        step = torch.full((), settings.step, dtype=torch.float32, device=batch[0].master.device)
        (torch._fused_adamw_ if settings.decoupled else torch._fused_adam_)(
            [s.master for s in batch],
            [_scaled(s.grad, s.factor) for s in batch],
            [s.exp_avg for s in batch],
            [s.exp_avg_sq for s in batch],
            [],
            [step] * len(batch),
            lr=settings.lr,
            beta1=settings.beta1,
            beta2=settings.beta2,
            weight_decay=settings.weight_decay,
            eps=settings.eps,
            amsgrad=False,
            maximize=settings.maximize,
        )
    if copies:
        torch._foreach_copy_([s.weight for s in copies], [s.master for s in copies])


def norms(tensors: Sequence[torch.Tensor], factors: Sequence[torch.Tensor | None], order: float) -> torch.Tensor:
    zero = tensors[0].new_zeros(1)  # The maximum of nothing is an error in torch, and on many ranks most are empty.
    tensors = [t if t.numel() else zero for t in tensors]
    if all([factor is None for factor in factors]):
        wide = torch.promote_types(tensors[0].dtype, torch.float32)
        return torch.stack(torch._foreach_norm(tensors, order, dtype=wide))
    return torch.stack([torch.linalg.vector_norm(_scaled(t, f), order) for t, f in zip(tensors, factors)])
