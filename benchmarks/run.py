"""Runs plain-zero beside its peers, and keeps the rows in rows.jsonl. From those it writes table.md and chart.svg.

pip install ".[examples]" deepspeed matplotlib
python benchmarks/run.py              # every suite that this machine can run
python benchmarks/run.py full lora    # these alone; the rows of other suites in --out are kept
"""

import argparse
import importlib.util
import json
import statistics
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import step_time

# isort: split
import engines
import traces


class Suite(NamedTuple):
    title: str
    engines: str  # as step_time.py takes them; a group must fit into the memory together
    flags: str
    device: str = "cuda"


SLOW, CLOSE = "--warmup 2 --turns 1", "--turns 7 --steps 3"
LORA = f"--lora --tokens 1024 {CLOSE}"
SUITES = {
    "full": Suite(
        "1.24B, full fine-tuning",
        "torch,zero2,floor zero3,fsdp2-kept fsdp2,ds2 ds3",
        "--tokens 8192 --turns 3 --steps 3",
    ),
    "full-short": Suite(
        "1.24B, full fine-tuning", "torch,zero2,zero3,floor fsdp2-kept,fsdp2 ds2,ds3", f"--tokens 1024 {CLOSE}"
    ),
    "lora": Suite("1.24B, LoRA", "torch,zero2,zero3,floor fsdp2,ds2,ds3", LORA),
    "compiled": Suite("1.24B, LoRA, blocks compiled", "torch,zero2,zero3", f"{LORA} --compile blocks"),
    "graphs": Suite(
        "1.24B, LoRA, blocks as CUDA graphs", "torch,zero2,zero3", f"{LORA} --compile blocks --graphs --warmup 6"
    ),
    "whole": Suite(
        "1.24B, LoRA, compiled whole with CUDA graphs",
        "torch,zero2,zero3,eager-zero2,eager-zero3",
        f"{LORA} --compile whole --graphs --warmup 6",
    ),
    "release": Suite(
        "1.24B, beside the old checkout", "old-zero2,zero2 old-zero3,zero3", "--tokens 8192,1024 --turns 5 --steps 3"
    ),
    "offload": Suite(
        "1.24B, offload",
        "old-zero2-offload,zero2-offload,zero3-offload ds2-offload ds3-reflow fsdp2-offload",
        "--tokens 8192 --warmup 4 --turns 2 --steps 4",
    ),
    "largest": Suite(
        "16B, full fine-tuning within 78 GiB",
        "zero3-offload",
        "--model 16b --stored-in-16-bits --checkpointing --tokens 4096 --warmup 1 --turns 1 --steps 1"
        " --cap 78 --expandable-segments --offload-fraction 0.77 --offload-path {out} --offload-host-gb 114",
    ),
    "capped": Suite(
        "7B, LoRA within 12 GiB", "zero3-stream", f"--model 7b --lora --cap 12 --checkpointing --tokens 4096 {SLOW}"
    ),
    "one-of-8": Suite("7B, one rank of 8", "fsdp2,zero3", f"--model 7b --simulate-ranks 8 --tokens 1024 {SLOW}"),
    "nccl": Suite(
        "36M, two NCCL ranks",
        "ddp,zero2,fsdp2-kept,zero3,fsdp2,ds2,ds3",
        "--ranks 2 --model 36m --tokens 8192 --turns 2 --trace {out}",
    ),
    "lora-nccl": Suite(
        "1.24B, LoRA, two NCCL ranks", "ddp,zero2,zero3", "--ranks 2 --lora --tokens 1024 --turns 2 --steps 2"
    ),
    "release-gloo": Suite(
        "36M, two CPU ranks, beside the old checkout",
        "old-zero2,zero2 old-zero3,zero3",
        "--ranks 2 --model 36m --tokens 32 --turns 8 --steps 4",
        "cpu",
    ),
    "gloo": Suite(
        "36M, two CPU ranks", "ddp,zero2,fsdp2-kept,zero3 fsdp2,ds2,ds3", "--ranks 2 --model 36m --tokens 32", "cpu"
    ),
}


def can_run(engine, old):
    if engine.startswith("old-"):
        return old is not None
    return not engine.startswith("ds") or importlib.util.find_spec("deepspeed") is not None


def run(name, out, old):
    """False if it has failed."""
    suite = SUITES[name]
    groups = [group.split(",") for group in suite.engines.split()]
    groups = [",".join(engine for engine in group if can_run(engine, old)) for group in groups]
    flags = [flag.format(out=out) for flag in suite.flags.split()]
    if old is not None:
        flags += ["--old", old]
    try:
        step_time.main([*flags, "--engines", *filter(None, groups), "--suite", name, "--rows", str(out / "rows.jsonl")])
    except RuntimeError:
        traceback.print_exc()
        return False
    return True


def panels(rows):
    found = {}
    for name, suite in SUITES.items():
        for row in (row for row in rows if row["suite"] == name):
            found.setdefault(f"{suite.title}, {row['tokens']:,} tokens a rank", {})[row["engine"]] = row
    return {title: [members[e] for e in engines.NAMES if e in members] for title, members in found.items()}


def table(rows):
    lines = []
    for title, members in panels(rows).items():
        floor = next((row["ms"] for row in members if row["engine"] == "floor"), None)
        lines += [f"**{title}**", "", "| | ms | overhead | ratio | peak GiB |", "|---" * 5 + "|"]
        for row in members:
            cells = [engines.NAMES[row["engine"]], f"{row['ms']:,.0f} ({row['min']:,.0f} to {row['max']:,.0f})"]
            cells += [f"{row['ms'] - floor:.1f}" if floor else "", _ratio(row), str(row.get("peak GiB", ""))]
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


def _ratio(row):
    if not (ratios := row.get("ratios")):
        return ""
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) of {row['baseline']}"


def chart(rows, path):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "font.size": 9}
    compared = {title: members for title, members in panels(rows).items() if len(members) > 1}
    compared = {title: members for title, members in compared.items() if "old checkout" not in title}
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
    parser.add_argument("--old", help="an earlier checkout of plain-zero, to compare with")
    parser.add_argument("--report-only", action="store_true", help="run nothing, and draw the rows that --out has")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    needs_old = set() if options.old else {"release", "release-gloo"}
    if lacking := needs_old.intersection(options.suites):
        parser.error(f"{lacking.pop()} compares with an earlier checkout: name one with --old")
    names = options.suites or [
        n for n, suite in SUITES.items() if suite.device == engines.DEVICE and n not in needs_old
    ]
    names, file = [] if options.report_only else names, options.out / "rows.jsonl"
    options.out.mkdir(parents=True, exist_ok=True)
    old = file.read_text().splitlines(keepends=True) if file.exists() else []
    file.write_text("".join(line for line in old if json.loads(line)["suite"] not in names))
    failed = [name for name in names if not run(name, options.out, options.old)]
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
