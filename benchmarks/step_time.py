"""Step time and peak memory of one workload, on a randomly initialised Llama. run.py has the standard ones.

    python benchmarks/step_time.py --model 1b --tokens 8192,1024 --engines torch,zero2,zero3 floor,fsdp2
    python benchmarks/step_time.py --ranks 2 --model 36m --tokens 32 --engines ddp,ds2,zero2
    python benchmarks/step_time.py --old CHECKOUT --engines old-zero2,zero2 old-zero3,zero3

Engines that are joined by commas are in memory together, and take turns, so that a drift in the machine's speed falls
on all of them. The first is the baseline of the ratios. On a GPU the weights are bf16; on CPU all is fp32.
"""

import argparse
import contextlib
import json
import os
import statistics
from pathlib import Path

from runners import ON_GPU, Rank, Runner

# isort: split
import engines


def parse(arguments=None):
    def listed(kind):
        return lambda text: [kind(part) for part in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=engines.SHAPES, default="1b")
    parser.add_argument("--lora", action="store_true", help="rank 16 on every linear layer")
    parser.add_argument("--tokens", type=listed(int), default=[8192, 1024], help="a rank and step")
    parser.add_argument("--engines", type=listed(str), nargs="+", required=True, help=", ".join(engines.NAMES))
    parser.add_argument("--old", type=lambda text: Path(text).resolve(), help='the checkout of the "old-" engines')
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--stored-in-16-bits", action="store_true", help="as a downloaded model is")
    parser.add_argument("--compile", choices=("blocks", "whole"), help="what torch.compile is given")
    parser.add_argument("--graphs", action="store_true", help='compile with mode="reduce-overhead"')
    parser.add_argument("--offload-fraction", type=lambda text: text if text == "auto" else float(text), default=1.0)
    parser.add_argument("--offload-path")
    parser.add_argument("--offload-host-gb", type=float, default=0)
    parser.add_argument("--cap", type=float, help="GiB of GPU memory")
    parser.add_argument("--expandable-segments", action="store_true", help="of torch's allocator")
    parser.add_argument("--simulate-ranks", type=int, help="be rank 0 of so many, without communication")
    parser.add_argument("--trace", help="a folder for a trace of one more step, from which the overlap is reported")
    parser.add_argument("--warmup", type=int, default=3)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="that are timed in each turn")
    parser.add_argument("--rows", default=os.devnull, help="a file to which each row is added as a line of JSON")
    parser.add_argument("--suite", default="", help="a name for those rows")
    options = parser.parse_args(arguments)
    named = {engine for group in options.engines for engine in group}
    if unknown := named - set(engines.NAMES):
        parser.error(f"no such engine: {', '.join(unknown)}")
    if any(name.startswith("old-") for name in named) and not (options.old and (options.old / "zero_core").is_dir()):
        parser.error("--old must name a checkout of plain-zero")
    return options


def measure(options, group):
    """Yields a row for each number of tokens and each engine."""
    with contextlib.ExitStack() as stack:
        runners = [stack.enter_context(contextlib.closing(Runner(options, engine))) for engine in group]
        for runner in runners:
            runner.answer()
        for tokens in options.tokens:
            _warm_up(options, runners, tokens)
            turns = _take_turns(options, runners, tokens)
            for runner in runners:
                row = {"suite": options.suite, "engine": runner.engine, "tokens": tokens, **_pooled(turns[runner])}
                if runner is not runners[0]:
                    row |= {"baseline": group[0], "ratios": _ratios(turns[runner], turns[runners[0]])}
                if options.trace and ON_GPU:
                    row["overlap"] = runner.call(Rank.overlap, tokens)
                yield row


def _warm_up(options, runners, tokens):
    """One at a time, since their activations may not fit together. But compiling is slow, and needs little memory."""
    for together in [runners] if options.compile else [[runner] for runner in runners]:
        for runner in together:
            runner.ask(Rank.take_steps, tokens, options.warmup, 0, len(runners) > 1)
        for runner in together:
            runner.answer()


def _take_turns(options, runners, tokens):
    """An engine with company frees its cache of GPU memory after each turn, and fills it again in an untimed step."""
    turns, has_company = {runner: [] for runner in runners}, len(runners) > 1
    for turn in range(options.turns):
        for runner in runners[::-1] if turn % 2 else runners:
            turns[runner].append(runner.call(Rank.take_steps, tokens, int(has_company), options.steps, has_company))
    return turns


def _pooled(turns):
    times = [ms for turn in turns for ms in turn["times"]]
    largest = max(reversed(turns), key=lambda turn: turn.get("peak GiB", 0))
    return {"ms": round(statistics.median(times), 1), "min": min(times), "max": max(times)} | largest | {"times": times}


def _ratios(turns, baselines):
    medians = ([statistics.median(turn["times"]) for turn in each] for each in (turns, baselines))
    return [round(own / baseline, 3) for own, baseline in zip(*medians)]


def main(arguments=None):
    options = parse(arguments)
    for group in options.engines:
        for row in measure(options, group):
            print(json.dumps({name: value for name, value in row.items() if name != "times"}), flush=True)
            with open(options.rows, "a") as file:
                print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
