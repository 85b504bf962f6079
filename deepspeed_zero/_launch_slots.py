"""Which machines a launch uses, and which GPUs of each. A slot is a GPU's name in CUDA_VISIBLE_DEVICES."""

import os
import re
from pathlib import Path

Slots = dict[str, list[str]]  # by machine, in the order of the ranks

MAX_SLOTS = 1024  # of one machine
VISIBLE = "CUDA_VISIBLE_DEVICES"


def of_hostfile(path: str, include: str, exclude: str, num_nodes: int, num_gpus: int) -> Slots:
    slots = _filtered(_read_hostfile(path), include, exclude, path)
    if num_nodes > len(slots):
        raise ValueError(f"--num_nodes is {num_nodes}, but {path} lists only {len(slots)}.")
    if num_nodes > 0:
        slots = dict(list(slots.items())[:num_nodes])
    if num_gpus > 0:
        slots = {machine: _numbered(num_gpus) for machine in slots}
    return slots


def of_this_machine(include: str, exclude: str, num_gpus: int) -> Slots:
    """--include and --exclude number all of the machine's GPUs. --num_gpus counts those that are visible."""
    gpus = _numbered(usable_gpus())
    if include or exclude:
        named = [int(slot) for slots in _parse_filter(include).values() for slot in slots]
        cpu_ranks = _numbered(min(max(named, default=0) + 1, MAX_SLOTS))
        return _filtered({"localhost": gpus or cpu_ranks}, include, exclude, "this machine, which has no hostfile,")
    if not gpus:
        return {"localhost": _numbered(max(num_gpus, 1))}
    if visible := os.environ.get(VISIBLE):
        gpus = [gpu.strip() for gpu in visible.split(",") if gpu.strip()]
    if num_gpus > len(gpus):
        raise ValueError(f"--num_gpus is {num_gpus}, but only these GPUs are visible: {','.join(gpus)}.")
    return {"localhost": gpus[:num_gpus] if num_gpus > 0 else gpus}


def usable_gpus() -> int:
    """All that the machine has, or none if CUDA_VISIBLE_DEVICES hides them all, which asks for CPU ranks."""
    return 0 if os.environ.get(VISIBLE) in ("", "-1") else installed_gpus()


def installed_gpus() -> int:
    import torch

    visible = os.environ.pop(VISIBLE, None)
    try:
        return torch.cuda.device_count()
    finally:
        if visible is not None:
            os.environ[VISIBLE] = visible


def _numbered(count: int) -> list[str]:
    return [str(slot) for slot in range(count)]


def _read_hostfile(path: str) -> Slots:
    slots: Slots = {}
    for number, line in enumerate(Path(path).read_text("utf-8-sig", errors="replace").splitlines(), 1):
        if not (line := line.partition("#")[0].strip()):
            continue
        # ssh would take a name that starts with a dash for an option.
        match = re.match(r"([^\s-]\S*)\s+slots=(\d{1,9})(\s|$)", line)
        if match is None:
            raise ValueError(f"{path}, line {number}: expected `NAME slots=COUNT`, not {line!r:.80}.")
        machine, count = match[1], int(match[2])
        if machine in slots:
            raise ValueError(f"{path}, line {number}: {machine} is listed twice. Keep one line.")
        if count > MAX_SLOTS:
            raise ValueError(f"{path}, line {number}: a machine can have at most {MAX_SLOTS} slots.")
        slots[machine] = _numbered(count)
    if not any(slots.values()):
        raise ValueError(f"{path} lists no slots. Write a line such as `worker-0 slots=8` for each machine.")
    return slots


def _parse_filter(text: str) -> Slots:
    """An empty list stands for the whole machine."""
    named: Slots = {}
    for part in text.split("@") if text else ():
        match = re.fullmatch(r"([^:]+)(?::(\d{1,9}(?:,\d{1,9})*))?", part.replace(" ", ""))
        if match is None:
            raise ValueError(f"cannot read {text!r:.80}. Name machines and slots as in worker-0@worker-1:0,2.")
        named.setdefault(match[1], []).extend(str(int(slot)) for slot in re.findall(r"\d+", match[2] or ""))
    return named


def _filtered(slots: Slots, include: str, exclude: str, source: str) -> Slots:
    flag = "--include" if include else "--exclude"
    named = _parse_filter(include or exclude)
    for machine, of_machine in named.items():
        if machine not in slots:
            raise ValueError(f"{flag} names {machine}, but {source} has only {', '.join(slots)}.")
        if missing := [slot for slot in of_machine if slot not in slots[machine]]:
            raise ValueError(f"{flag} names slot {missing[0]} of {machine}, which has {len(slots[machine])} slots.")
    kept: Slots = {}
    for machine, of_machine in slots.items():
        chosen = (named[machine] or of_machine) if machine in named else []
        if left := [slot for slot in of_machine if (slot in chosen) == bool(include)]:
            kept[machine] = left
    if not kept:
        raise ValueError(f"{flag} leaves no slot to run on.")
    return kept
