"""Runs `_launch_ranks` on each machine of a job, through ssh.

The job travels on ssh's input, so no shell reads the user's arguments and `ps` shows no variable's value. The input
then stays open. Its end stops that machine's ranks, even if this process was killed.
"""

import contextlib
import dataclasses
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from ._launch_ranks import GRACE, Job, exit_status

_EXPORTED = ("NCCL", "PYTHON", "MV2", "UCX", "MLFLOW", "PLAIN_ZERO")  # how the names of the variables to pass on start


@dataclasses.dataclass(frozen=True)
class Ssh:
    options: list[str]
    venv_script: str | None

    def _command(self, machine: str, remote: str) -> list[str]:
        return ["ssh", *self.options, "-o", "BatchMode=yes", machine, remote]

    def address_of(self, machine: str) -> str:
        """Its name in the hostfile may be one that only this machine's ssh knows."""
        command = self._command(machine, "hostname -I")
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
        if answer.returncode or not answer.stdout.strip():
            raise ValueError(
                f"`{shlex.join(command)}` gave no address. Check that ssh reaches {machine} without a password, or "
                "pass --master_addr."
            )
        return answer.stdout.strip().splitlines()[-1].split()[0]  # A login script may have printed lines before it.

    def run(self, job: Job) -> int:
        """Returns the exit status, once all machines have ended. The first that fails ends the others."""
        exported = {name: value for name, value in os.environ.items() if name.startswith(_EXPORTED)}
        exported["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
        request = {"job": dataclasses.asdict(job), "exported": exported, "from_files": _read_environment_files()}
        python = ["env", f"PYTHONPATH={exported['PYTHONPATH']}", sys.executable, "-m", "deepspeed_zero._launch_ranks"]
        remote = f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(python)}"
        if self.venv_script is not None:
            remote = f". {shlex.quote(os.path.abspath(self.venv_script))} && {remote}"

        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda number, frame: sys.exit(128 + number))
        connections: dict[str, subprocess.Popen] = {}
        try:
            for machine in job.slots:
                # In a session of its own, ssh outlives Ctrl-C, and so tells when the machine's ranks have ended.
                command = self._command(machine, remote)
                connections[machine] = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            for number, connection in enumerate(connections.values()):
                assert connection.stdin is not None
                with contextlib.suppress(BrokenPipeError):  # `_wait` reports it.
                    connection.stdin.write(f"{json.dumps(request | {'machine': number})}\n".encode())
                    connection.stdin.flush()
            return _wait(connections)
        finally:
            _hang_up(list(connections.values()))


def _wait(connections: dict[str, subprocess.Popen]) -> int:
    while True:
        statuses = {machine: connection.poll() for machine, connection in connections.items()}
        for machine, status in statuses.items():
            if status:
                cause = " (as when ssh cannot log in without a password)" if status == 255 else ""
                print(f"deepspeed-zero: {machine} ended with status {status}{cause}.", file=sys.stderr)
                return exit_status(status)
        if None not in statuses.values():
            return 0
        time.sleep(0.1)


def _hang_up(connections: list[subprocess.Popen]) -> None:
    for connection in connections:
        assert connection.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            connection.stdin.close()
    deadline = time.monotonic() + GRACE + 5
    for connection in connections:
        try:
            connection.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            connection.kill()


def _read_environment_files() -> list[tuple[str, str]]:
    """The lines of `.deepspeed_env` in the home folder, then in the working directory."""
    file = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    variables = []
    for path in filter(Path.is_file, dict.fromkeys([Path.home() / file, Path.cwd() / file])):
        for number, line in enumerate(map(str.strip, path.read_text().splitlines()), 1):
            if not line or line.startswith("#"):
                continue
            match = re.fullmatch(r"""(?:export\s+)?(\w+)\s*=\s*(["']?)(.*)\2""", line)
            if match is None:
                raise ValueError(f"{path}, line {number}: expected NAME=VALUE.")
            variables.append((match[1], match[3]))
    return variables
