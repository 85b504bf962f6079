"""The `plain-zero` command."""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from ._checkpoint._export import export, models_in, optimizers_in
from ._checkpoint._format import is_checkpoint
from ._checkpoint._read import Files
from ._errors import ZeroError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("plain-zero", description="Tools for plain-zero checkpoints. None needs a GPU.")
    commands = parser.add_subparsers(required=True)
    opens = argparse.ArgumentParser(add_help=False)
    opens.add_argument("checkpoint", type=Path, help="a checkpoint's folder")
    opens.add_argument("--trust", action="store_true", help="unpickle objects of any class, which can run code")

    command = commands.add_parser("inspect", parents=[opens], help="describe a checkpoint and verify its files")
    command.add_argument("--quick", action="store_true", help="check the files' sizes, not their contents")
    command.set_defaults(run=_inspect)

    command = commands.add_parser("export", parents=[opens], help="write files for transformers, PEFT or Lightning")
    command.add_argument("out", type=Path, help="a new folder for safetensors, or a new file that ends in .ckpt")
    command.add_argument("--model", help="which model, if there are several; `inspect` lists them")
    command.add_argument("--dtype", choices=_DTYPES, help="of the weights (default: as saved)")
    command.add_argument("--file-mb", type=float, default=500, help="size of a safetensors file (default: 500)")
    command.set_defaults(run=_export)

    options = parser.parse_args(arguments)
    if is_checkpoint(options.checkpoint / "zero"):  # a checkpoint-N of the Trainer of transformers
        options.checkpoint /= "zero"
    try:
        options.run(options)
    except (ZeroError, OSError, SafetensorError) as error:
        print(f"plain-zero: {error}", file=sys.stderr)
        return 1
    return 0


def _export(options: argparse.Namespace) -> None:
    dtype, file_bytes = _DTYPES.get(options.dtype), options.file_mb * 2**20
    remarks = export(options.checkpoint, options.out.absolute(), options.model, dtype, file_bytes, options.trust)
    print(f"Wrote {options.out}", *remarks, sep="\n")


def _inspect(options: argparse.Namespace) -> None:
    files = Files(options.checkpoint)
    files.verify(contents=not options.quick)
    manifest, shared = files.manifest, files.tree(all_lazy=True, trusted=options.trust)
    size = sum(file["bytes"] for file in manifest["files"].values())
    print(f"format version {manifest['version']}, saved by {manifest['ranks']} ranks")
    print(f"{len(manifest['files'])} files, {size / 2**20:,.1f} MiB, {'sizes' if options.quick else 'checksums'} right")
    for path, state in models_in(shared).items():
        counts: Counter[str] = Counter()
        for tensor in {value for value in state.values() if isinstance(value, Tensor)}:
            counts[str(tensor.dtype).removeprefix("torch.")] += tensor.numel()
        print(f"model {path}: {', '.join(f'{n:,} {dtype}' for dtype, n in counts.most_common()) or 'no'} values")
        notes = shared["models"][path]
        if notes["adapter_only"]:
            print(f"  adapters only: leaves out {len(notes['base'])} frozen tensors")
        for library in notes["libraries"]:
            what = (
                f"PEFT adapters {', '.join(library['adapters'])}" if "adapters" in library else "a transformers model"
            )
            print(f"  {what}{f' under {prefix}' if (prefix := library['prefix'].rstrip('.')) else ''}")
    for path, saved in optimizers_in(shared["state"]):
        steps = [
            float(state["step"]) for state in saved["state"].values() if isinstance(state, dict) and "step" in state
        ]
        total = sum(len(group["params"]) for group in saved["param_groups"])
        progress = f", at step {max(steps):g}" if steps else ""
        print(f"optimizer {path}: {saved['class']}, state for {len(saved['state'])} of {total} tensors{progress}")
    if isinstance(shared["state"], dict):
        print(f"entries: {', '.join(map(str, shared['state']))}")
