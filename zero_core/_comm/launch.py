"""Starts the default process group from the variables of torchrun or of Slurm's srun."""

import os
import re

import torch
import torch.distributed as dist

_PORTS = range(20_000, 30_000)  # below those that Linux hands out by itself


def take_rank_from_slurm(port: int | None = None) -> None:
    """srun has its own names for the variables that torchrun sets. Without a `port`, each job step has another."""
    env = os.environ
    # A batch script has a rank and a number of tasks too, but what it starts without srun is one process.
    tasks = env.get("SLURM_STEP_NUM_TASKS", "1")
    if "RANK" in env or "SLURM_PROCID" not in env or tasks == "1" or dist.is_initialized():
        return
    env.update(RANK=env["SLURM_PROCID"], WORLD_SIZE=tasks, LOCAL_RANK=env.get("SLURM_LOCALID", "0"))
    # A list of machines looks like "gpu[03-05,09],other".
    machines = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "127.0.0.1")
    env.setdefault("MASTER_ADDR", re.sub(r"\[(\d+)[^]]*]", r"\1", machines).split(",")[0])
    step = 17 * int(env.get("SLURM_JOB_ID", "0")) + int(env.get("SLURM_STEP_ID", "0"))
    env.setdefault("MASTER_PORT", str(port or _PORTS[step % len(_PORTS)]))
    if counts := env.get("SLURM_STEP_TASKS_PER_NODE"):  # "4(x2),3" stands for 4, 4 and 3
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
        per_machine = [count for count, times in runs for _ in range(int(times or 1))]
        env.setdefault("LOCAL_WORLD_SIZE", per_machine[int(env.get("SLURM_NODEID", "0"))])


def choose_gpu() -> None:
    """Makes this rank's GPU the current one. A program that has made the process group has chosen already."""
    take_rank_from_slurm()
    if dist.is_initialized():
        if (device := dist.group.WORLD.bound_device_id) is not None and device.type == "cuda":  # type: ignore[union-attr]
            torch.cuda.set_device(device)
    elif "LOCAL_RANK" in os.environ:  # Slurm may show each task only its own GPU.
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def connect(device: torch.device) -> None:
    """Does nothing if the program has, or if this is the only process."""
    take_rank_from_slurm()
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
