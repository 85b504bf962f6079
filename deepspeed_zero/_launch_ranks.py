"""Starts and watches the ranks of one machine, with the process manager of torch's launcher.

torchrun's rendezvous is left out, because the hostfile has fixed the ranks. As under DeepSpeed, rank 0 then serves the
store, so a script may choose an address of its own for `init_process_group`.
"""

import dataclasses
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

from ._install import install_in_children
from ._launch_slots import VISIBLE, Slots, installed_gpus, usable_gpus

GRACE = 30  # seconds that a rank has to end after the signal


@dataclasses.dataclass(frozen=True)
class Job:
    program: list[str]  # what comes before --local_rank=N
    arguments: list[str]  # and after it
    passes_local_rank: bool
    slots: Slots
    address: str
    port: int
    log_folder: str | None
    pid_file: str | None

    @property
    def world_size(self) -> int:
        return sum(map(len, self.slots.values()))


def run_ranks(job: Job, machine: int) -> int:
    """Returns the exit status, once all ranks have ended. The first that fails ends the others, as does a signal."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

    install_in_children()
    environments = dict(enumerate(_environments(job, machine)))
    log_prefix = None
    if job.log_folder is not None:
        os.makedirs(job.log_folder, exist_ok=True)
        log_prefix = os.path.join(job.log_folder, time.strftime("%Y%m%d%H%M%S"))
    commands = [_command(job, environment, log_prefix) for environment in environments.values()]
    arguments = {local_rank: tuple(command[1:]) for local_rank, command in enumerate(commands)}

    # torch's own handlers raise, and would lose the ranks if a signal came while it starts them.
    signals: list[signal.Signals] = []
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN or stop != signal.SIGHUP:  # nohup keeps its effect
            signal.signal(stop, lambda number, frame: signals.append(signal.Signals(number)))
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGQUIT"

    ranks = start_processes("rank", commands[0][0], arguments, environments, DefaultLogsSpecs(os.devnull))
    try:
        if job.pid_file is not None:
            Path(job.pid_file).write_text(str(os.getpid()))
        while not signals:
            if (result := ranks.wait(0)) is not None:
                # The ranks that were ended because of a failure are listed after it.
                return exit_status(next((failure.exitcode for failure in result.failures.values()), 0))
            time.sleep(0.1)
        return exit_status(-signals[0])
    finally:
        ranks.close(signals[0] if signals else signal.SIGTERM, GRACE)
        if job.pid_file is not None:
            Path(job.pid_file).unlink(missing_ok=True)


def exit_status(returncode: int) -> int:
    """As a shell reports it. Python gives a negative one for a signal."""
    return returncode if returncode >= 0 else 128 - returncode


def _environments(job: Job, machine: int) -> list[dict[str, str]]:
    """For each rank here, the variables that DeepSpeed's launcher sets, and torchrun's names for them."""
    all_slots = list(job.slots.values())
    slots, first_rank = all_slots[machine], sum(map(len, all_slots[:machine]))
    shared: dict[str, object] = {"MASTER_ADDR": job.address, "MASTER_PORT": job.port, "WORLD_SIZE": job.world_size}
    shared |= dict.fromkeys(("CROSS_RANK", "GROUP_RANK"), machine)
    shared |= dict.fromkeys(("CROSS_SIZE", "GROUP_WORLD_SIZE"), len(all_slots))
    shared |= dict.fromkeys(("LOCAL_SIZE", "LOCAL_WORLD_SIZE"), len(slots))
    if usable_gpus() or not installed_gpus():  # GPUs that the user has hidden stay hidden.
        shared[VISIBLE] = ",".join(slots)
    if not usable_gpus():
        shared["ACCELERATE_USE_CPU"] = "true"  # or Accelerate would leave the ranks unconnected
        shared["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS") or max((os.cpu_count() or 1) // len(slots), 1)
    return [
        {name: str(value) for name, value in (shared | {"RANK": first_rank + local, "LOCAL_RANK": local}).items()}
        for local in range(len(slots))
    ]


def _command(job: Job, environment: dict[str, str], log_prefix: str | None) -> list[str]:
    local_rank = [f"--local_rank={environment['LOCAL_RANK']}"] if job.passes_local_rank else []
    command = [*job.program, *local_rank, *job.arguments]
    if log_prefix is None:
        return command
    return ["sh", "-c", 'exec "$@" >"$0" 2>&1', f"{log_prefix}_rank{environment['RANK']}.log", *command]


def _serve_ssh() -> int:
    """The other end of `Ssh.run`. The job comes as one line of input, and the end of the input means stop."""
    request = json.loads(sys.stdin.readline())
    connection = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # for the ranks

    def stop_at_the_end_of_input() -> None:
        os.read(connection, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_at_the_end_of_input, daemon=True).start()
    os.environ.update(request["exported"])
    for name, value in request["from_files"]:
        os.environ[name] = os.path.expandvars(value)
    return run_ranks(Job(**request["job"]), request["machine"])


if __name__ == "__main__":
    sys.exit(_serve_ssh())
