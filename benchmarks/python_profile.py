"""Where a step's Python time goes, by the function through which plain-zero was entered.

    pip install py-spy
    python benchmarks/python_profile.py --lora --tokens 1024 --steps 300 --engines zero2 zero3

The other flags are those of step_time.py. py-spy needs the right to trace the engine's process, as root has it. It
stops that process for each sample, so the step is longer than it otherwise is.
"""

import argparse
import collections
import contextlib
import re
import signal
import statistics
import subprocess
from pathlib import Path

import step_time
from runners import Rank, Runner

SHIMS = ("_hooks", "torch_optim")  # Calls of many kinds pass through these.


def sample(options, engine, file):
    """Writes the stacks to `file`, and returns the mean step in ms."""
    with contextlib.closing(Runner(options, engine)) as runner:
        runner.answer()
        runner.call(Rank.take_steps, options.tokens[0], options.warmup, 0, False)
        command = ["py-spy", "record", "--format=raw", "--full-filenames", "--rate=200", f"--output={file}"]
        with subprocess.Popen([*command, f"--pid={runner.processes[0].pid}"], stdout=subprocess.DEVNULL) as spy:
            try:
                return statistics.mean(
                    runner.call(Rank.take_steps, options.tokens[0], 0, options.steps, False)["times"]
                )
            finally:
                spy.send_signal(signal.SIGINT)


def entries(file):
    """How many samples fell under each function; None has those outside plain-zero. A waiting thread gives none."""
    counts = collections.Counter()
    for line in file.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        ours = re.findall(r"([^;]+) \([^;]*/zero_core/[^;]*?(\w+)\.py:\d+\)", stack)
        counts[next((f"{module}: {name}" for name, module in ours if module not in SHIMS), None)] += int(count)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("outputs/benchmarks"), help="a folder for the stacks")
    own, flags = parser.parse_known_args()
    options = step_time.parse(flags)
    own.out.mkdir(parents=True, exist_ok=True)
    for engine in (engine for group in options.engines for engine in group):
        ms = sample(options, engine, file := own.out / f"{engine}-stacks.txt")
        counts = entries(file)
        a_sample = ms / counts.total()
        outside = counts.pop(None, 0)
        print(f"{engine}: {ms:.1f} ms a step, of which {ms - outside * a_sample:.1f} are in plain-zero")
        for name, count in counts.most_common():
            print(f"{count * a_sample:8.2f}  {name}", flush=True)


if __name__ == "__main__":
    main()
