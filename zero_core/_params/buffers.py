"""Gives every rank one rank's buffers at each step, as DDP does, so that BatchNorm evaluates alike everywhere."""

import zlib
from collections import defaultdict

import torch
from torch import Tensor, nn

from .._base import torch_modules, torch_tensors
from .._comm.communicator import Communicator

_SMALL = 2**20  # bytes


class BufferBroadcast:
    """Running statistics change without a new version, so every floating-point buffer counts as changed.

    Large buffers of other dtypes are masks and quantised weights. They are sent only after a write that shows.
    """

    def __init__(self, model: nn.Module) -> None:
        ignored = torch_modules.ignored_by_ddp(model)
        self._places: dict[str, tuple[nn.Module, str]] = {}
        for prefix, module in model.named_modules():
            for name, _ in module.named_buffers(recurse=False):
                if (path := f"{prefix}.{name}" if prefix else name) not in ignored:
                    self._places[path] = (module, name)
        self._versions: dict[str, tuple[int, int]] = {}
        self.changed()

    def changed(self) -> dict[str, Tensor]:
        found = {}
        for path, (module, name) in self._places.items():
            buffer = getattr(module, name, None)
            if type(buffer) is not Tensor or buffer.layout != torch.strided or buffer.is_meta or not buffer.numel():
                continue
            version = (id(buffer), torch_tensors.version(buffer))
            if buffer.is_floating_point() or buffer.nbytes <= _SMALL or version != self._versions.get(path):
                found[path] = buffer
            self._versions[path] = version
        return found


def outline(buffers: dict[str, Tensor]) -> int:
    """The same on ranks that can send these to each other."""
    return zlib.crc32(repr(_described(buffers)).encode())


def broadcast(buffers: dict[str, Tensor], comm: Communicator, source: int, alike: bool) -> None:
    """All ranks call it. Unless their buffers are known to be `alike`, it leaves out those that differ in shape."""
    if not alike:
        common = set.intersection(*map(set, comm.exchange(_described(buffers))))
        buffers = {path: buffers[path] for path, *_ in sorted(common)}
    groups = defaultdict(list)
    for buffer in buffers.values():
        groups[buffer.device, buffer.dtype].append(buffer)
    for group in groups.values():
        flat = torch_tensors.concatenated(group)
        comm.broadcast_(flat, source)
        if comm.rank != source:
            for buffer, values in zip(group, flat.split([buffer.numel() for buffer in group])):
                torch_tensors.overwrite(buffer, values.view(buffer.shape))


def _described(buffers: dict[str, Tensor]) -> list[tuple]:
    return [(path, tuple(buffer.shape), str(buffer.dtype), buffer.device.type) for path, buffer in buffers.items()]
