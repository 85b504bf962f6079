"""The limits on this process's cgroup and on each one above it. Slurm puts a job's limits some levels up."""

import math
from collections.abc import Iterator
from pathlib import Path

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def free_memory() -> list[int]:
    """The bytes that are left under each limit. The page cache counts as free."""
    left = []
    for folder in _folders("memory"):
        for limit, used in (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")):
            if len(numbers := _numbers(folder / limit) + _numbers(folder / used)) == 2:
                stat = table(folder / "memory.stat")  # In version 1, only the totals take in the cgroups below.
                cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
                left.append(numbers[0] - numbers[1] + cached)
    return left


def cores() -> list[int]:
    """What each quota on CPU time amounts to."""
    quotas = []
    for folder in _folders("cpu"):
        version_1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        if len(quota := _numbers(folder / "cpu.max") or version_1) == 2 and quota[0] > 0:
            quotas.append(math.ceil(quota[0] / quota[1]))
    return quotas


def _folders(controller: str) -> Iterator[Path]:
    """Some may not exist: a container can see its own cgroup as the root, under the host's name for it."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Version 2 names none.
            top, own = _ROOT / controller if controllers else _ROOT, Path(path.lstrip("/"))
            yield from (top / each for each in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """Empty if the file is missing or says "max"."""
    try:
        return [int(word) for word in _read(path).split()]
    except ValueError:
        return []


def table(path: Path) -> dict[str, int]:
    """Of a file with a name and a number on each line."""
    try:
        return {name.rstrip(":"): int(value) for name, value, *_ in map(str.split, _read(path).splitlines())}
    except ValueError:
        return {}
