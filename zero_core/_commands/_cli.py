"""The `plain-zero` command."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError

from .._base.errors import ZeroError
from .._checkpoint.export import export
from . import _doctor, _inspect, _plan, _selftest

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except (ZeroError, OSError, SafetensorError) as error:
        print(f"plain-zero: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("plain-zero", description="The tools of plain-zero. None needs a GPU.")
    commands = parser.add_subparsers(required=True)
    opens = argparse.ArgumentParser(add_help=False)
    opens.add_argument("checkpoint", help="a checkpoint's folder or URL, from plain-zero or DeepSpeed")
    opens.add_argument("--trust", action="store_true", help="unpickle objects of any class, which can run code")

    command = commands.add_parser("inspect", parents=[opens], help="describe a checkpoint and verify its files")
    command.add_argument("--quick", action="store_true", help="check the files' sizes, not their contents")
    command.set_defaults(run=_print_inspection)

    command = commands.add_parser("export", parents=[opens], help="write files for transformers, PEFT or Lightning")
    command.add_argument("out", help="a new folder for safetensors, or a new file that ends in .ckpt")
    command.add_argument("--model", help="which model, if there are several; `inspect` lists them")
    command.add_argument("--dtype", choices=_DTYPES, help="of the weights (default: as saved)")
    command.add_argument(
        "--file-mb", type=_positive(float), default=500, help="size of a safetensors file (default: 500)"
    )
    command.set_defaults(run=_export)

    command = commands.add_parser("plan", help="the memory that each setting needs, and the fastest that fits")
    command.add_argument(
        "name", metavar="MODEL", help="a transformers or diffusers model's name, folder or config.json"
    )
    command.add_argument("--gpus", type=_positive(int), required=True, help="in all")
    command.add_argument("--gpu-memory", type=_positive(float), required=True, metavar="GIB", help="of each GPU")
    command.add_argument("--lora", type=_positive(int), metavar="RANK", help="train adapters on every linear layer")
    command.add_argument("--host-memory", type=_positive(float), metavar="GIB", help="of each machine")
    command.add_argument("--disk", type=_positive(float), metavar="GIB", help="of each machine, for offload_path")
    command.add_argument("--machines", type=_positive(int), default=1)
    command.add_argument("--activations", type=_positive(float), metavar="GIB", help="default: a fifth of the GPU")
    command.add_argument("--accumulate", action="store_true", help="several backwards a step, whose sum is in fp32")
    command.add_argument("--dtype", choices=_DTYPES, default="bfloat16", help="of the weights (default: bfloat16)")
    command.set_defaults(run=_make_plan)

    command = commands.add_parser("doctor", help="print versions, devices and which kernels are active")
    command.set_defaults(run=_print_doctor)

    command = commands.add_parser("selftest", help="under a launcher: check training, saving, the links and the disk")
    command.add_argument("--folder", type=Path, default=Path(), help="to save in (default: the current one)")
    command.set_defaults(run=lambda options: _selftest.run(options.folder.expanduser()))
    return parser


def _positive(kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not 0 < value < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return value

    return number


def _print_doctor(options: argparse.Namespace) -> None:
    for name, value in _doctor.report():
        print(f"{name:<18} {value}")


def _make_plan(options: argparse.Namespace) -> None:
    if options.gpus % options.machines:
        raise ZeroError(f"{options.gpus} GPUs do not divide evenly over {options.machines} machines.")
    job = _plan.Job(
        gpus=options.gpus,
        gpus_per_machine=options.gpus // options.machines,
        gpu_memory=options.gpu_memory * _plan.GIB,
        cpu_memory=None if options.host_memory is None else options.host_memory * _plan.GIB,
        activations=(options.activations or options.gpu_memory / 5) * _plan.GIB,
        accumulates=options.accumulate,
        disk=None if options.disk is None else options.disk * _plan.GIB,
    )
    print(_plan.report(options.name, _DTYPES[options.dtype], options.lora, job))


def _export(options: argparse.Namespace) -> None:
    choices = {name: getattr(options, name) for name in ("model", "dtype", "file_mb", "trust")}
    remarks = export(options.checkpoint, options.out, **choices)
    print(f"Wrote {options.out}", *remarks, sep="\n")


def _print_inspection(options: argparse.Namespace) -> None:
    print(*_inspect.report(options.checkpoint, contents=not options.quick, trusted=options.trust), sep="\n")
