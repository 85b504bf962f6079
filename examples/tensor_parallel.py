"""Full fine-tuning with tensor parallelism inside each pair of ranks, and ZeRO across the pairs.

torchrun --nproc-per-node 4 examples/tensor_parallel.py
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, AutoTokenizer

import common
import zero_core


def split(model, mesh):
    """torch's own tensor parallelism, for a model that is built like Llama. Attention splits only by whole heads."""
    for layer in model.model.layers:
        # The MLP's activations stay DTensors, which know the whole width where it does not divide evenly.
        plan = {f"mlp.{name}_proj": ColwiseParallel(use_local_output=False) for name in ("gate", "up")}
        plan["mlp.down_proj"] = RowwiseParallel()
        if model.config.num_key_value_heads % mesh.size() == 0:
            plan |= {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
            plan["self_attn.o_proj"] = RowwiseParallel()
        parallelize_module(layer, mesh, plan)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--tp", type=common.positive, default=2, help="ranks in a tensor-parallel group")
    parser.set_defaults(lr=1e-4, out=Path("outputs/tensor_parallel"))
    options, world = parser.parse_args(), int(os.environ.get("WORLD_SIZE", 0))
    if not world or world % options.tp:
        parser.error(f"start it with torchrun, on a multiple of {options.tp} ranks")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (world // options.tp, options.tp), mesh_dim_names=("dp", "tp"))

    rows, held_out = (each.to(device) for each in common.sequences(options))
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    split(model, mesh["tp"])
    optimizer = torch.optim.AdamW(model.parameters(), options.lr)
    dtype = torch.bfloat16 if device == "cuda" else None
    engine = zero_core.shard(model, optimizer, stage=3, param_dtype=dtype, device_mesh=mesh["dp"])

    @torch.no_grad()
    def held_out_loss():
        return model(held_out, labels=held_out).loss.item()

    before = held_out_loss()
    mine = rows[mesh.get_local_rank("dp") :: mesh["dp"].size()]  # The ranks of a tensor-parallel group get the same.
    for step in range(options.steps):
        batch = mine[torch.arange(step * options.batch_size, (step + 1) * options.batch_size) % len(mine)]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    after = held_out_loss()

    engine.save(options.out / "checkpoint")
    if dist.get_rank() == 0:
        zero_core.export(options.out / "checkpoint", options.out / "model")
        AutoTokenizer.from_pretrained(options.model).save_pretrained(options.out / "model")
        print(f"Held-out loss: {before:.3f} before, {after:.3f} after\nMemory a rank:\n{engine.memory()}")
        print(f"The whole model is in {options.out / 'model'}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
