"""What a `device_mesh` means: which ranks shard a tensor between them, which repeat that, and which slice it.

Tensor parallelism cuts a weight into *slices*, one for each rank of a tensor-parallel group. Each slice is sharded over
the data-parallel ranks like a weight of its own.
"""

from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh

from .._base import torch_dtensors
from .._base.errors import ZeroError

REPLICAS, SHARDS, SLICES = range(3)
_ROLES = {"dp_replicate": REPLICAS, "dp": SHARDS, "dp_shard": SHARDS, "fsdp": SHARDS, "cp": SHARDS, "tp": SLICES}
_REFUSED = {"ep": "expert", "pp": "pipeline"}


class Mesh(NamedTuple):
    """The process group's ranks, in order, fill an array whose dimensions have these sizes and roles."""

    sizes: tuple[int, ...]
    roles: tuple[int, ...]

    @staticmethod
    def of(sizes: tuple[int, ...], roles: list[int]) -> "Mesh":
        """In its shortest form, so that meshes that mean the same are equal."""
        merged: list[list[int]] = []
        for size, role in zip(sizes, roles):
            if merged and merged[-1][1] == role:
                merged[-1][0] *= size
            elif size > 1:
                merged.append([size, role])
        return Mesh(tuple(size for size, _ in merged), tuple(role for _, role in merged))

    def teams(self, ranks: list[int], *roles: int) -> list[list[int]]:
        """The sets of ranks that differ only along dimensions with those roles."""
        order = sorted(range(len(self.sizes)), key=lambda dim: self.roles[dim] in roles)
        size = torch.Size([size for size, role in zip(self.sizes, self.roles) if role in roles]).numel()
        return torch.tensor(ranks, device="cpu").view(self.sizes).permute(order).reshape(-1, size).tolist()


def read(mesh: DeviceMesh | tuple[int, int] | None, ranks: list[int]) -> Mesh:
    """From the setting `device_mesh`, and the ranks of the process group."""
    if not isinstance(mesh, DeviceMesh):
        replicas, shards = mesh or (1, len(ranks))
        if len(ranks) % shards or replicas not in (-1, len(ranks) // shards):
            raise ValueError(
                f"device_mesh={mesh} does not fit {len(ranks)} ranks: replicas x shards must be that number."
            )
        return Mesh.of((len(ranks) // shards, shards), [REPLICAS, SHARDS])

    whole = mesh if mesh.size() == len(ranks) else torch_dtensors.root_of(mesh)
    if whole.mesh.flatten().tolist() != ranks:
        raise ValueError(
            f"device_mesh holds the ranks {whole.mesh.tolist()}, but it must hold all {len(ranks)} ranks of the "
            "process group, in order. Make it with init_device_mesh(device_type, (replicas, shards))."
        )
    names = whole.mesh_dim_names or ("",) * whole.ndim
    for name, size in zip(names, whole.shape):
        if name in _REFUSED and size > 1:
            raise ZeroError(
                f"device_mesh has a dimension {name!r}, but plain-zero does not compose with {_REFUSED[name]} "
                "parallelism. Use data, tensor and context parallelism."
            )
    if whole is mesh and ({"tp", "cp"} & set(names) or mesh.ndim > 2):
        return Mesh.of(whole.shape, _roles_by_name(names, whole.shape))
    if mesh.ndim > 2 or "tp" in (mesh.mesh_dim_names or ()):
        raise ValueError(
            f"device_mesh is the part {mesh.mesh_dim_names} of a larger mesh. Pass all of that, or only its "
            "data-parallel dimensions."
        )
    return Mesh.of(
        whole.shape, [REPLICAS, SHARDS][-mesh.ndim :] if whole is mesh else _roles_around(mesh, whole, names)
    )


def _roles_by_name(names: tuple[str, ...], sizes: tuple[int, ...]) -> list[int]:
    for name, size in zip(names, sizes):
        if name not in _ROLES and size > 1:
            raise ValueError(
                f"device_mesh has the dimensions {names}, and plain-zero does not know what {name!r} is for. Name them "
                f'among {", ".join(_ROLES)}, or pass only the data-parallel part, as in device_mesh=mesh["data"].'
            )
    return [_ROLES.get(name, SHARDS) for name in names]


def _roles_around(part: DeviceMesh, whole: DeviceMesh, names: tuple[str, ...]) -> list[int]:
    """`part` is data-parallel. So is any other dimension that says so by its name, and the rest are tensor-parallel."""
    roles = [_ROLES.get(name, SLICES) for name in names]
    coordinates = torch.stack(torch.unravel_index(part.mesh.long() - whole.mesh.min(), whole.shape), dim=-1)
    for dim, role in enumerate([REPLICAS, SHARDS][-part.ndim :]):
        varies = coordinates.diff(dim=dim).reshape(-1, whole.ndim).any(dim=0)
        for index in varies.nonzero().flatten().tolist():
            roles[index] = role
    return roles
