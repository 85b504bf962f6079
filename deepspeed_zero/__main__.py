"""`python -m deepspeed_zero train.py`: one rank that another launcher has started, such as torchrun or srun."""

import os
import re
import runpy
import sys

from zero_core import adapter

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

    if tasks := os.environ.get("SLURM_NTASKS"):
        os.environ.setdefault("SLURM_STEP_NUM_TASKS", tasks)
    adapter.take_rank_from_slurm(port=29500)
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


if __name__ == "__main__":
    sys.exit(main())
