"""What torch's allocator knows of a GPU's memory. It resets no statistic, since the program may be reading them."""

from collections import Counter

import torch

_USABLE = 0.9  # of what this process can get; the rest is for fragmentation and for longer batches

_peaks: dict[torch.device, int] = {}
_harmless: Counter[torch.device] = Counter()


def note_peak(device: torch.device) -> None:
    """Goes at each step, since the program may reset torch's peak after that."""
    if device.type == "cuda":
        _peaks[device] = max(_peaks.get(device, 0), torch.cuda.max_memory_allocated(device))


def room(device: torch.device) -> int:
    """The bytes that could have been allocated even at the peak so far."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    capacity = min(free + torch.cuda.memory_reserved(device), allowed)
    note_peak(device)
    return int(capacity * _USABLE) - _peaks[device]


def note_harmless_failure(device: torch.device) -> None:
    """For an allocation of our own that only would have saved time."""
    _harmless[device] += 1


def failures(device: torch.device) -> int:
    """How many other allocations have run out of memory."""
    if device.type != "cuda":
        return 0
    return torch.cuda.memory_stats_as_nested_dict(device)["num_ooms"] - _harmless[device]
