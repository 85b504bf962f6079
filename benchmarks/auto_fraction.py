"""`offload_fraction="auto"` beside the best fraction that a search by hand finds.

    python benchmarks/auto_fraction.py --model 1b --stored-in-16-bits --cap 18 --tokens 8192 --checkpointing

The flags are those of step_time.py. The search goes down from what "auto" chose until the GPU runs out of memory.
"""

import argparse

import step_time

# isort: split
import torch


def trial(fraction, flags):
    """None if it does not fit."""
    warmup = 5 if fraction == "auto" else 2
    options = step_time.parse([*flags, f"--offload-fraction={fraction}", f"--warmup={warmup}"])
    try:
        (row,) = step_time.measure(options, options.engines[0])
    except torch.OutOfMemoryError:
        print(f"{fraction}: out of memory", flush=True)
        return None
    used, times = row.setdefault("offload_fraction", fraction), f"{row['ms']} ms ({row['min']} to {row['max']})"
    print(f"{fraction}: offloads {used}, {times}, peak {row.get('peak GiB')} GiB", flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--by", type=float, default=0.05, help="the search's stride")
    options, flags = parser.parse_known_args()
    flags = ["--engines", "zero3-offload", "--turns", "1", *flags]
    rows = [auto := trial("auto", flags)]
    while (last := rows[-1]["offload_fraction"]) and (row := trial(max(round(last - options.by, 2), 0), flags)):
        rows.append(row)
    print(f'"auto" takes {auto["ms"] / min(row["ms"] for row in rows):.3f} times as long as the best.', flush=True)


if __name__ == "__main__":
    main()
