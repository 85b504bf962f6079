"""`offload_fraction="auto"` beside the best fraction that a search by hand finds.

    python benchmarks/auto_fraction.py --model 1b --cap 18 --tokens 8192 --checkpointing

The flags are those of step_time.py. The search goes down from what "auto" chose until the GPU runs out of memory. Each
fraction has a process of its own, since "auto" counts a process's earlier peaks.
"""

import argparse
import logging
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Otherwise the imports start CUDA, which a fork then cannot use.
sys.modules["bitsandbytes"] = None  # PEFT would import it, and it starts CUDA in any case.

import torch  # noqa: E402

import step_time  # noqa: E402


def trial(fraction, flags):
    """The fraction that was in use and the row, or None if it does not fit."""
    messages, listener = [], logging.Handler()
    listener.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("plain_zero").addHandler(listener)
    warmup = 5 if fraction == "auto" else 2
    options = step_time.parse([*flags, f"--offload-fraction={fraction}", f"--warmup={warmup}"])
    step_time.start_ranks()
    try:
        row = next(step_time.measure(options, options.engines[0]))
    except torch.OutOfMemoryError:
        return None
    chosen = re.findall(r"offload_fraction is ([\d.]+)", " ".join(messages))
    return float(chosen[-1]) if chosen else fraction, row


def in_new_process(fraction, flags):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        result = process.submit(trial, fraction, flags).result()
    if result is None:
        print(f"{fraction}: out of memory", flush=True)
    else:
        used, row = result
        times = f"{row['ms']} ms ({row['min']} to {row['max']})"
        print(f"{fraction}: offloads {used}, {times}, peak {row.get('peak GiB')} GiB", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--by", type=float, default=0.05, help="the search's stride")
    options, flags = parser.parse_known_args()
    flags = ["--engines", "zero3-offload", "--steps", "4", *flags]
    fraction, auto = in_new_process("auto", flags)
    times = [auto["ms"]]
    while fraction > 0 and (result := in_new_process(max(round(fraction - options.by, 2), 0), flags)):
        fraction, row = result
        times.append(row["ms"])
    print(f'"auto" takes {auto["ms"] / min(times):.3f} times as long as the best.')


if __name__ == "__main__":
    main()
