"""Time and peak CPU memory of loading and exporting a checkpoint in DeepSpeed's layout, on CPU ranks (Linux).

torchrun --nproc-per-node 2 benchmarks/deepspeed_checkpoint_scale.py 8,2048,8 32,2048,8 1000,16,8 1000,16,64
"""

import argparse
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import zero_core
from checkpoint_scale import measured
from zero_core._commands._cli import main as command


def write_stage_3(folder, shapes, ranks):
    """The entries that a load needs, as DeepSpeed lays them out."""
    size = sum(-(-shape.numel() // ranks) for shape in shapes.values())
    for rank in range(ranks):
        module = {"module": {name: torch.empty(0) for name in shapes}, "param_shapes": [shapes], "buffer_names": []}
        torch.save(module | {"dp_world_size": ranks}, folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        state = {0: {"step": 1, "exp_avg": torch.rand(size), "exp_avg_sq": torch.rand(size)}}
        adam = {"state": state, "param_groups": [{"lr": 1e-3, "betas": (0.9, 0.99), "eps": 1e-8, "params": [0]}]}
        zero = {"partition_count": ranks, "fp32_flat_groups": [torch.rand(size)], "optimizer_state_dict": adam}
        torch.save({"optimizer_state_dict": zero}, folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


def run(layers, width, saved_by):
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters())
    engine = zero_core.shard(model, optimizer, stage=3, device="cpu")
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(names := [own])
        if dist.get_rank() == 0:
            write_stage_3(Path(own), {name: param.shape for name, param in model.named_parameters()}, saved_by)
            size = sum(file.stat().st_size for file in Path(own).iterdir()) / 2**20
            print(f"{layers} layers of width {width}, saved by {saved_by} ranks: {size:.0f} MiB")
        engine.barrier()
        with measured("  load, with this rank's new optimizer state"):
            engine.load(names[0])
        if dist.get_rank() == 0:
            with measured("  export"):
                command(["export", own, f"{own}/out", "--file-mb", "50"])
        engine.barrier()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="LAYERS,WIDTH,SAVED_BY")
    for case in parser.parse_args().cases:
        run(*map(int, case.split(",")))
    dist.destroy_process_group()
