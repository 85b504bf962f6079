"""`deepspeed-zero`: the flags of DeepSpeed's launcher. docs/deepspeed-launcher.md says what becomes of each."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence

from zero_core import ZeroConfig
from zero_core.adapter import deepspeed_files

from . import _launch_slots
from ._launch_ranks import Job, run_ranks
from ._launch_ssh import Ssh

_DEFAULT_HOSTFILE = "/job/hostfile"


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    try:
        _check(flags)
        deepspeed_files.export_overrides(flags.zero)
        ZeroConfig()  # A wrong value is reported here once, and not by every rank.
        return _launch(flags)
    except (ValueError, OSError) as error:
        print(f"deepspeed-zero: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "deepspeed-zero",
        usage="deepspeed-zero [flags] script.py [arguments ...]",
        description="Starts a script's ranks as DeepSpeed's launcher does. `import deepspeed` gives them plain-zero's.",
    )
    add = parser.add_argument_group("where to run").add_argument
    add("-H", "--hostfile", default=_DEFAULT_HOSTFILE, help="lines such as `worker-0 slots=8` (default: %(default)s)")
    add("-i", "--include", default="", help="only these machines and GPUs, as in worker-0@worker-1:0,2")
    add("-e", "--exclude", default="", help="all but these")
    add("--num_nodes", type=int, default=-1, help="the hostfile's first so many machines")
    add("--num_gpus", "--num_accelerators", type=int, default=-1, help="ranks on each machine; without GPUs, CPU ranks")
    add("--master_addr", default="", help="the first machine's address")
    add("--master_port", type=int, default=29500, help="a free port there (default: %(default)s)")

    add = parser.add_argument_group("several machines").add_argument
    add("--no_ssh", action="store_true", help="start only this machine's ranks; run the command on each machine")
    add("--node_rank", type=int, default=-1, help="with --no_ssh, this machine's place in the hostfile, from 0")
    add("--force_multi", action="store_true", help="use ssh even for one machine")
    add("--ssh_port", type=int)
    add("--venv_script", help="a file that each machine's shell sources first")
    add("--launcher", default="pdsh", help="only pdsh, for which ssh is used")
    add("--launcher_args", default="", help="not supported")

    add = parser.add_argument_group("the ranks").add_argument
    add("--zero", action="append", default=[], metavar="NAME=VALUE", help=deepspeed_files.FLAG_HELP)
    add("--module", action="store_true", help="the script is a module, as with python -m")
    add("--no_python", action="store_true", help="the script is a program")
    add("--no_local_rank", action="store_true", help="do not give the script --local_rank=N")
    add("--enable_each_rank_log", default="None", metavar="FOLDER", help="write each rank's output to a file there")
    add("--save_pid", action="store_true", help="write this process's id to /tmp/ID.deepspeed while it runs")
    add("--log_level", default="info", choices=["debug", "info", "warning", "error", "critical"], help="the launcher's")
    add("-q", "--quiet", dest="log_level", action="store_const", const="error", help="the same as --log_level error")

    add = parser.add_argument_group("without effect").add_argument
    add("--no_ssh_check", action="store_true")
    add("--bind_cores_to_rank", action="store_true")
    add("--bind_core_list")
    add("--autotuning", default="", help="not supported")

    parser.add_argument("script", help=argparse.SUPPRESS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _check(flags: argparse.Namespace) -> None:
    if flags.autotuning:
        raise ValueError("--autotuning is not supported. Remove it; `plain-zero plan` suggests settings that fit.")
    if flags.module and flags.no_python:
        raise ValueError("--module runs the script with Python, and --no_python without. Keep one.")
    if flags.include and flags.exclude:
        raise ValueError("--include and --exclude cannot be combined. Keep one.")
    if (flags.include or flags.exclude) and max(flags.num_nodes, flags.num_gpus) > 0:
        raise ValueError("--include and --exclude cannot be combined with --num_nodes or --num_gpus. Keep one kind.")
    if flags.num_gpus > _launch_slots.MAX_SLOTS:
        raise ValueError(f"--num_gpus counts the ranks of one machine, and can be at most {_launch_slots.MAX_SLOTS}.")
    if not 0 < flags.master_port < 2**16:
        raise ValueError(f"--master_port must be from 1 to 65535, not {flags.master_port}.")
    if flags.bind_cores_to_rank or flags.bind_core_list:
        _say(flags, "warning", "--bind_cores_to_rank and --bind_core_list are ignored.")


def _launch(flags: argparse.Namespace) -> int:
    has_hostfile = os.path.isfile(flags.hostfile)
    if has_hostfile:
        slots = _launch_slots.of_hostfile(flags.hostfile, flags.include, flags.exclude, flags.num_nodes, flags.num_gpus)
    elif flags.num_nodes > 1:
        raise ValueError(f"--num_nodes {flags.num_nodes} needs a hostfile, and there is no {flags.hostfile!r}.")
    else:
        if flags.hostfile != _DEFAULT_HOSTFILE:
            _say(flags, "warning", f"there is no hostfile {flags.hostfile!r}, so only this machine is used.")
        slots = _launch_slots.of_this_machine(flags.include, flags.exclude, flags.num_gpus)

    ssh = None
    if flags.no_ssh:
        if not 0 <= flags.node_rank < len(slots):
            raise ValueError(f"--no_ssh needs --node_rank, from 0 to {len(slots) - 1} for these machines.")
    elif len(slots) > 1 or flags.force_multi:
        ssh = _ssh(flags)
    elif not (flags.module or flags.no_python or os.path.exists(flags.script)):
        raise ValueError(f"there is no file {flags.script!r}. For a module, add --module.")

    first = next(iter(slots))
    if len(slots) == 1:
        address = (has_hostfile and flags.master_addr) or "127.0.0.1"
    else:
        address = flags.master_addr or (ssh.address_of(first) if ssh else first.rpartition("@")[2])
    python = [sys.executable, "-u", "-m"] if flags.module else [sys.executable, "-u"]
    job = Job(
        program=[flags.script] if flags.no_python else [*python, flags.script],
        arguments=flags.arguments,
        passes_local_rank=not flags.no_local_rank,
        slots=slots,
        address=address,
        port=flags.master_port,
        log_folder=None if flags.enable_each_rank_log == "None" else flags.enable_each_rank_log,
        pid_file=f"/tmp/{os.getpid()}.deepspeed" if flags.save_pid else None,
    )
    where = "@".join(f"{machine}:{','.join(of_machine)}" for machine, of_machine in slots.items())
    _say(flags, "info", f"world size {job.world_size}, on {where}; rank 0 listens at {address}:{job.port}")
    return ssh.run(job) if ssh else run_ranks(job, flags.node_rank if flags.no_ssh else 0)


def _ssh(flags: argparse.Namespace) -> Ssh:
    if flags.launcher.lower() != "pdsh":
        raise ValueError(
            f"--launcher {flags.launcher} is not supported. Leave it out to use ssh. Or have your scheduler start the "
            "ranks, as in `srun python -m deepspeed_zero train.py`, or this command with --no_ssh on each machine."
        )
    if flags.launcher_args:
        raise ValueError("--launcher_args is not supported. Put options for ssh in PDSH_SSH_ARGS_APPEND.")
    options = shlex.split(os.environ.get("PDSH_SSH_ARGS_APPEND", ""))
    if flags.ssh_port is not None:
        options += ["-p", str(flags.ssh_port)]
    return Ssh(options, flags.venv_script)


def _say(flags: argparse.Namespace, level: str, message: str) -> None:
    if flags.log_level in ("debug", "info", level):
        print(f"deepspeed-zero: {message}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
