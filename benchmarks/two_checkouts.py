"""Step times of two checkouts, which take turns so that a drift in the machine's speed falls on both.

    python benchmarks/two_checkouts.py OLD NEW --model 1b --tokens 8192,1024
    python benchmarks/two_checkouts.py OLD NEW --ranks 2 --model 36m --tokens 32

Other flags go to step_time.py. Both checkouts run the copy beside this file, so only the library differs.
Imports take longer than a turn, so each checkout starts once, both at the same time, and sleeps between its turns.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

POLL_SECONDS = 0.05


def take_turns(folder):
    """Runs on each rank of a checkout. Files in `folder` carry the signals, since every rank can see those."""
    # The parent process needs none of these, and they are slow to import.
    import torch.distributed as dist

    import step_time
    import zero_core

    job = json.loads((folder / "job.json").read_text())
    if Path(zero_core.__file__).resolve().parents[1] != Path(job["checkout"]):
        sys.exit(f"zero_core came from {zero_core.__file__}, not from {job['checkout']}.")
    step_time.start_ranks(step_time.parse(job["flags"]).simulate_ranks)
    (folder / f"ready-{dist.get_rank()}").touch()
    for turn in range(job["turns"]):
        wait_for_signal(folder / f"go-{turn}")
        step_time.main([*job["flags"], "--rows", str(folder / "rows.jsonl")])
        (folder / f"done-{turn}-{dist.get_rank()}").touch()
    wait_for_signal(folder / "end")  # shutting down now would disturb the other checkout's last turn
    dist.destroy_process_group()


def wait_for_signal(path):
    parent = os.getppid()
    while not path.exists():
        if os.getppid() != parent or not path.parent.exists():
            sys.exit("The comparison has ended.")
        time.sleep(POLL_SECONDS)


def free_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]


class Checkout:
    def __init__(self, path, folder, options, flags):
        self.path, self.folder, self.ranks = path, folder, options.ranks
        folder.mkdir()
        (folder / "job.json").write_text(json.dumps({"checkout": str(path), "turns": options.turns, "flags": flags}))
        command = [sys.executable]
        if options.ranks > 1:
            command += ["-m", "torch.distributed.run", f"--nproc-per-node={options.ranks}"]
            command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        search_path = [str(path), str(path / "kernels")]
        if inherited := os.environ.get("PYTHONPATH"):
            search_path.append(inherited)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "TWO_CHECKOUTS_FOLDER": str(folder)}
        self.process = subprocess.Popen([*command, __file__], env=environment)

    def wait_until(self, signal):
        while not all((self.folder / f"{signal}-{rank}").exists() for rank in range(self.ranks)):
            if self.process.poll() is not None:
                sys.exit(f"The run of {self.path} ended with status {self.process.returncode}.")
            time.sleep(POLL_SECONDS)

    def take_turn(self, turn):
        print(f"turn {turn + 1}: {self.path}", flush=True)
        (self.folder / f"go-{turn}").touch()
        self.wait_until(f"done-{turn}")

    def rows(self):
        """By engine and number of tokens, a row for each turn."""
        rows = defaultdict(list)
        for line in (self.folder / "rows.jsonl").read_text().splitlines():
            row = json.loads(line)
            rows[row["engine"], row["tokens"]].append(row)
        return rows


def report(checkouts):
    print(f"\n{'engine':14} {'tokens':>6} {'median ms':>10} {'range of turns':>18} {'range of steps':>18}  checkout")
    results = [(checkout.path, checkout.rows()) for checkout in checkouts]
    for engine, tokens in results[0][1]:
        for path, rows in results:
            turns = [row["ms"] for row in rows[engine, tokens]]
            steps = [ms for row in rows[engine, tokens] for ms in row["times"]]
            ranges = " ".join(f"{min(times):.1f} to {max(times):.1f}".rjust(18) for times in (turns, steps))
            print(f"{engine:14} {tokens:6} {statistics.median(steps):10.1f} {ranges}  {path}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("checkouts", nargs=2, type=lambda text: Path(text).resolve(), metavar="CHECKOUT")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--engines", default="zero2,zero3")
    options, flags = parser.parse_known_args()
    if options.turns < 1 or options.ranks < 1:
        parser.error("it takes at least one turn and one rank")
    for path in options.checkouts:
        if not (path / "zero_core").is_dir():
            parser.error(f"{path} is not a checkout")
    flags += ["--engines", options.engines, "--no-estimate"]

    with tempfile.TemporaryDirectory() as folder:
        checkouts = []
        try:
            for index, path in enumerate(options.checkouts):
                checkouts.append(Checkout(path, Path(folder, str(index)), options, flags))
            for checkout in checkouts:
                checkout.wait_until("ready")
            for turn in range(options.turns):
                order = checkouts if turn % 2 == 0 else checkouts[::-1]  # neither always finds the machine warm
                for checkout in order:
                    checkout.take_turn(turn)
            report(checkouts)
            for checkout in checkouts:
                (checkout.folder / "end").touch()
            for checkout in checkouts:
                checkout.process.wait()
        finally:
            for checkout in checkouts:
                checkout.process.terminate()
                checkout.process.wait()


if __name__ == "__main__":
    if "TWO_CHECKOUTS_FOLDER" in os.environ:
        take_turns(Path(os.environ["TWO_CHECKOUTS_FOLDER"]))
    else:
        main()
