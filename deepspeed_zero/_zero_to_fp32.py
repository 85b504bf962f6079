"""`deepspeed.utils.zero_to_fp32`: a checkpoint's weights, whether DeepSpeed saved it or we did, in one process."""

import argparse
import functools
import json
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor, nn

from zero_core import ZeroError, adapter

from ._checkpoints import is_trusted

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict", "convert_zero_checkpoint_to_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint", "load_state_dict_from_zero_checkpoint", "main",
]  # fmt: skip

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in _DTYPES.values()}
_OUTPUT = re.compile(r"(pytorch_model(-\d+-of-\d+)?\.bin|model(-\d+-of-\d+)?\.safetensors)(\.index\.json)?")


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: str | os.PathLike,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Tensor]:
    """Frozen weights keep their dtype. With `lazy_mode` a weight stays on disk until its `contiguous()` is called."""
    folder = checkpoint_dir if tag is None else os.path.join(checkpoint_dir, str(tag))
    state, frozen = adapter.read_weights(folder, is_trusted())

    @functools.cache  # Tied weights stay tied.
    def read(tensor: Tensor, is_frozen: bool) -> Tensor:
        if tensor.is_floating_point() and tensor.itemsize < 4 and not is_frozen:
            return tensor.contiguous().float()
        return tensor if lazy_mode else tensor.contiguous()

    wanted = [name for name in state if not (exclude_frozen_parameters and name in frozen)]
    with adapter.reading("Reading the weights", state):
        return {name: read(state[name], name in frozen) for name in wanted}


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: str | os.PathLike, tag: str | None = None
) -> nn.Module:
    """A plain model is moved to the CPU, as by DeepSpeed. A sharded one stays where it is, and can train on."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    if adapter.engine_of(model) is None:
        model = model.cpu()
    model.load_state_dict(state, strict=False)
    return model


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: str | os.PathLike,
    output_dir: str | os.PathLike,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    convert_zero_checkpoint_to_state_dict(
        checkpoint_dir, output_dir, torch.float32, max_shard_size, safe_serialization, tag, exclude_frozen_parameters
    )


def convert_zero_checkpoint_to_state_dict(
    checkpoint_dir: str | os.PathLike,
    output_dir: str | os.PathLike,
    dtype: torch.dtype | str = torch.float32,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes pytorch_model.bin or model.safetensors, in several files if need be, and holds one of them at a time."""
    if (floats := _DTYPES.get(str(dtype).removeprefix("torch.").lower())) is None:
        raise ValueError(f"dtype is {dtype!r}, not one of {', '.join(_DTYPES)}.")
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters, lazy_mode=True)

    def dtype_of(tensor: Tensor) -> torch.dtype:
        return floats if tensor.is_floating_point() else tensor.dtype

    pattern = "model{suffix}.safetensors" if safe_serialization else "pytorch_model{suffix}.bin"
    split = split_state_dict_into_shards_factory(
        state,
        get_storage_size=lambda tensor: tensor.numel() * dtype_of(tensor).itemsize,
        get_storage_id=(lambda _: None) if safe_serialization else id,  # safetensors cannot hold tied weights.
        filename_pattern=pattern,
        max_shard_size=max_shard_size or sys.maxsize,
    )
    out = Path(output_dir)
    out.mkdir(parents=True, exist_ok=True)
    # The temporary folder leaves earlier output whole after an error.
    with tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as partial, adapter.reading("Converting", state):
        for file, names in split.filename_to_tensors.items():
            read = functools.cache(lambda tensor: tensor.contiguous().to(dtype_of(tensor)))
            if safe_serialization:
                tensors = {name: state[name].to(dtype_of(state[name]), copy=True).contiguous() for name in names}
                save_file(tensors, Path(partial, file), {"format": "pt"})
                Path(partial, file).chmod(out.stat().st_mode & 0o666)  # safetensors ignores the umask.
                del tensors
            else:
                torch.save({name: read(state[name]) for name in names}, Path(partial, file))
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            Path(partial, f"{pattern.format(suffix='')}.index.json").write_text(json.dumps(index, indent=2))
        written = {file.replace(out / file.name) for file in list(Path(partial).iterdir())}
    for path in out.iterdir():  # from_pretrained might prefer the files of an earlier conversion.
        if path not in written and _OUTPUT.fullmatch(path.name) and path.is_file():
            path.unlink()


def main(arguments: Sequence[str] | None = None) -> None:
    """The script zero_to_fp32.py, which each save leaves in its folder."""
    parser = argparse.ArgumentParser(description="Writes the weights of a checkpoint in fp32.")
    parser.add_argument("checkpoint_dir", help="the folder that has `latest`, or the folder of a tag")
    parser.add_argument("output_dir", help="the folder for pytorch_model.bin or model.safetensors")
    parser.add_argument("--max_shard_size", default="5GB", help="of an output file (default: 5GB)")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors")
    parser.add_argument("-t", "--tag", help="the subfolder to read (default: the one that `latest` names)")
    parser.add_argument("--exclude_frozen_parameters", action="store_true", help="leave out frozen weights")
    parser.add_argument("-d", "--debug", action="store_true", help="has no effect")
    options = vars(parser.parse_args(arguments))
    del options["debug"]
    try:
        convert_zero_checkpoint_to_fp32_state_dict(**options)
    except (ZeroError, OSError, ValueError) as error:
        sys.exit(f"zero_to_fp32.py: {error}")
    print(f"Wrote {options['output_dir']}")
