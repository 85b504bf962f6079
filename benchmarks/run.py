"""Runs plain-zero beside its peers, and writes rows.jsonl, table.md, chart.svg and overlap.svg.

pip install ".[examples]" deepspeed matplotlib
python benchmarks/run.py              # every suite that this machine can run
python benchmarks/run.py full lora    # these alone; the rows of other suites in --out are kept
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import engines
import traces


class Suite(NamedTuple):
    title: str
    engines: str  # in turn; those that are close come several times, since a host's speed drifts
    flags: str
    ranks: int = 1
    device: str = "cuda"


FEW, SLOW = "--warmup 3 --steps 7", "--warmup 2 --steps 5"
CLOSE, COMPILED = "torch zero2 zero3 " * 2, "--warmup 6 --steps 9"
SUITES = {
    "full": Suite(
        "1.24B, full fine-tuning",
        "floor zero2 fsdp2-kept zero3 fsdp2 " * 2 + "torch ds2 ds3",
        f"--tokens 8192,1024 {FEW}",
    ),
    "lora": Suite("1.24B, LoRA", "floor torch zero2 fsdp2 zero3 " * 3 + "ds2 ds3", f"--lora --tokens 1024 {FEW}"),
    "compiled": Suite("1.24B, LoRA, blocks compiled", CLOSE, f"--lora --tokens 1024 --compile blocks {COMPILED}"),
    "graphs": Suite(
        "1.24B, LoRA, blocks as CUDA graphs", CLOSE, f"--lora --tokens 1024 --compile blocks --graphs {COMPILED}"
    ),
    "whole": Suite(
        "1.24B, LoRA, compiled whole with CUDA graphs",
        "torch zero2 zero3",
        f"--lora --tokens 1024 --compile whole --graphs {COMPILED}",
    ),
    "offload": Suite(
        "1.24B, offload",
        "zero2-offload zero3-offload fsdp2-offload ds2-offload ds3-reflow",
        f"--tokens 8192 {SLOW}",
    ),
    "largest": Suite(
        "16B, full fine-tuning",
        "zero3-offload",
        "--model 16b --stored-in-16-bits --checkpointing --tokens 4096 --warmup 1 --steps 1"
        " --offload-fraction 0.78 --offload-path {out} --offload-host-gb 116",
    ),
    "capped": Suite(
        "7B, LoRA within 12 GiB", "zero3-stream", f"--model 7b --lora --cap 12 --checkpointing --tokens 4096 {SLOW}"
    ),
    "one-of-8": Suite("7B, one rank of 8", "fsdp2 zero3", f"--model 7b --simulate-ranks 8 --tokens 1024 {SLOW}"),
    "nccl": Suite(
        "36M, two NCCL ranks",
        "zero2 fsdp2-kept zero3 fsdp2 " * 2 + "ddp ds2 ds3",
        f"--model 36m --tokens 8192 {FEW} --trace {{out}}",
        2,
    ),
    "gloo": Suite(
        "36M, two CPU ranks",
        "ddp zero2 fsdp2-kept zero3 fsdp2 ds2 ds3 " * 3,
        f"--model 36m --tokens 32 {FEW}",
        2,
        "cpu",
    ),
}


def run(name, out):
    suite, script = SUITES[name], Path(__file__).with_name("step_time.py")
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={suite.ranks}"] * (suite.ranks > 1)
    chosen = [e for e in suite.engines.split() if importlib.util.find_spec("deepspeed") or not e.startswith("ds")]
    flags = [flag.format(out=out) for flag in suite.flags.split()]
    flags += ["--engines", ",".join(chosen), "--suite", name, "--rows", out / "rows.jsonl"]
    tight = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"} if name == "largest" else {}
    return subprocess.run([sys.executable, *launcher, script, *flags], env=os.environ | tight).returncode


def panels(rows):
    found = {}
    for name, suite in SUITES.items():
        for row in (row for row in rows if row["suite"] == name):
            title = f"{suite.title}, {row['tokens']:,} tokens a rank"
            found.setdefault(title, {}).setdefault(row["engine"], []).append(row)
    return {title: [pooled(turns[e]) for e in engines.NAMES if e in turns] for title, turns in found.items()}


def pooled(turns):
    """One engine's row over all its turns."""
    times = [ms for row in turns for ms in row["times"]]
    largest = max(turns, key=lambda row: row.get("peak GiB", 0))
    return largest | {"ms": statistics.median(times), "min": min(times), "max": max(times)}


def table(rows):
    lines = []
    for title, members in panels(rows).items():
        floor = next((row["ms"] for row in members if row["engine"] == "floor"), None)
        lines += [f"**{title}**", "", "| | ms | range | overhead | peak GiB |", "|---" * 5 + "|"]
        for row in members:
            cells = [engines.NAMES[row["engine"]], f"{row['ms']:,.0f}", f"{row['min']:,.0f} to {row['max']:,.0f}"]
            cells += [f"{row['ms'] - floor:.0f}" if floor else "", str(row.get("peak GiB", ""))]
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


def chart(rows, path):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "font.size": 9}
    compared = {title: members for title, members in panels(rows).items() if len(members) > 1}
    heights = [len(members) + 1 for members in compared.values()]
    figure, axes = plt.subplots(
        len(compared),
        figsize=(8, 0.6 + 0.26 * sum(heights)),
        height_ratios=heights,
        squeeze=False,
        layout="constrained",
    )
    for (axis,), (title, members) in zip(axes, compared.items()):
        times, names = [row["ms"] for row in members], [engines.NAMES[row["engine"]] for row in members]
        spread = [[row["ms"] - row["min"] for row in members], [row["max"] - row["ms"] for row in members]]
        colours = ["#1f6feb" if row["engine"].startswith("zero") else "#afb8c1" for row in members]
        axis.bar_label(axis.barh(names, times, xerr=spread, color=colours), [f"{ms:,.0f}" for ms in times], padding=3)
        axis.set_title(title, loc="left", fontweight="bold")
        axis.set(xticks=[], xlim=(0, 1.1 * max(row["max"] for row in members)))
        axis.invert_yaxis()
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Median step in ms, with its range. Shorter is better.", fontsize=9)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", help=", ".join(SUITES))
    parser.add_argument("--out", type=Path, default=Path("outputs/benchmarks"))
    parser.add_argument("--report-only", action="store_true", help="run nothing, and draw the rows that --out has")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    names = options.suites or [name for name, suite in SUITES.items() if suite.device == engines.DEVICE]
    names, file = [] if options.report_only else names, options.out / "rows.jsonl"
    options.out.mkdir(parents=True, exist_ok=True)
    old = file.read_text().splitlines(keepends=True) if file.exists() else []
    file.write_text("".join(line for line in old if json.loads(line)["suite"] not in names))
    failed = [name for name in names if run(name, options.out)]
    if rows := [json.loads(line) for line in file.read_text().splitlines()]:
        (options.out / "table.md").write_text(table(rows))
        print(table(rows))
        if any(len(members) > 1 for members in panels(rows).values()):
            chart(rows, options.out / "chart.svg")
    files = {title: options.out / f"{engine}-rank0.json" for engine, title in engines.NAMES.items()}
    if files := {title: file for title, file in files.items() if file.exists()}:
        traces.draw(files, options.out / "overlap.svg")
    sys.exit(f"These suites failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
