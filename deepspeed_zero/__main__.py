"""`python -m deepspeed_zero train.py`: one rank that another launcher has started, such as torchrun or srun."""

import os
import re
import runpy
import sys

from ._install import install, install_in_children

_USAGE = """usage: python -m deepspeed_zero (script.py | -m module) [arguments ...]
Runs the script as one rank, in which `import deepspeed` gives plain-zero's. To start the ranks, use deepspeed-zero."""


def main() -> int:
    command = sys.argv[1:]
    if command and re.match("--local[-_]rank=", command[0]):  # torch.distributed.launch puts it first
        position = 2 if command[1:2] == ["-m"] else 1
        command.insert(position, command.pop(0))
    is_module = command[:1] == ["-m"]
    if is_module:
        del command[0]
    if not command or command[0].startswith("-"):
        print(_USAGE)
        return 0 if command in (["-h"], ["--help"]) else 2
    if not is_module and not os.path.exists(command[0]):
        print(f"deepspeed_zero: there is no file {command[0]!r}. For a module, put -m before it.", file=sys.stderr)
        return 2

    _take_rank_from_slurm()
    install()
    install_in_children()
    sys.argv[:] = command
    if is_module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    else:
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(command[0]))
        runpy.run_path(os.path.abspath(command[0]), run_name="__main__")  # The script may change the directory.
    return 0


def _take_rank_from_slurm() -> None:
    """srun has its own names for the variables that torchrun sets."""
    env = os.environ
    tasks = env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "1")
    if "RANK" in env or "SLURM_PROCID" not in env or tasks == "1":
        return
    env.update(RANK=env["SLURM_PROCID"], WORLD_SIZE=tasks, LOCAL_RANK=env.get("SLURM_LOCALID", "0"))
    # A list of machines looks like "gpu[03-05,09],other".
    machines = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "127.0.0.1")
    env.setdefault("MASTER_ADDR", re.sub(r"\[(\d+)[^]]*]", r"\1", machines).split(",")[0])
    env.setdefault("MASTER_PORT", "29500")
    if counts := env.get("SLURM_STEP_TASKS_PER_NODE"):  # "4(x2),3" stands for 4, 4 and 3
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
        per_machine = [count for count, times in runs for _ in range(int(times or 1))]
        env.setdefault("LOCAL_WORLD_SIZE", per_machine[int(env.get("SLURM_NODEID", "0"))])


if __name__ == "__main__":
    sys.exit(main())
