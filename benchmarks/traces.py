"""Reads a profiler's trace for how far communication overlaps compute."""

import json
from pathlib import Path


def spans(path):
    """The compute kernels' (start, end) pairs, and NCCL's, in ms from the first kernel."""
    kernels = [event for event in json.loads(Path(path).read_text())["traceEvents"] if event.get("cat") == "kernel"]
    first, found = min(kernel["ts"] for kernel in kernels), ([], [])
    for kernel in kernels:
        start = (kernel["ts"] - first) / 1000
        found["nccl" in kernel["name"]].append((start, start + kernel["dur"] / 1000))
    return found


def overlap(compute, communication):
    """The share of the compute kernels' time during which a communication kernel ran too."""
    both = sum(min(sum(max(min(b, d) - max(a, c), 0) for c, d in communication), b - a) for a, b in compute)
    return both / sum(b - a for a, b in compute)


def draw(traces, path):
    """A timeline for each of `traces`, which maps titles to files."""
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "font.size": 9}
    size = 8, 0.4 + 0.9 * len(traces)
    figure, axes = plt.subplots(len(traces), figsize=size, sharex=True, squeeze=False, layout="constrained")
    for (axis,), (title, file) in zip(axes, traces.items()):
        rows = spans(file)
        for height, row, colour in zip((1, 0), rows, ("#1f6feb", "#bf8700")):
            axis.broken_barh(_joined(row), (height - 0.4, 0.8), color=colour, linewidth=0)
        axis.set_title(f"{title}: {overlap(*rows):.0%} of compute overlapped", loc="left", fontweight="bold")
        axis.set_yticks([1, 0], ["compute", "NCCL"])
        axis.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Rank 0's kernels in one profiled step, in ms", fontsize=9)
    figure.savefig(path)


def _joined(row, unseen=0.05):
    """(start, width) pairs, without the gaps that are too narrow to see."""
    runs = []
    for start, end in sorted(row):
        if runs and start - runs[-1][1] < unseen:
            runs[-1][1] = max(runs[-1][1], end)
        else:
            runs.append([start, end])
    return [(start, end - start) for start, end in runs]
