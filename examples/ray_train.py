"""A LoRA fine-tune under Ray Train. `shard` takes the place of `ray.train.torch.prepare_model`.

pip install "ray[train]"
python examples/ray_train.py --workers 2
"""

from pathlib import Path

import ray
import ray.train.torch
import torch

import common
import zero_core


def train(config):
    options, context, device = config["options"], ray.train.get_context(), ray.train.torch.get_device()
    rows, held_out = (each.to(device) for each in common.sequences(options))
    model = common.lora_model(options, on_gpu=device.type == "cuda")
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], options.lr)
    engine = zero_core.shard(model, optimizer, stage=3, device=device)

    @torch.no_grad()
    def held_out_loss():
        return model(held_out, labels=held_out).loss.item()

    before, mine = held_out_loss(), rows[context.get_world_rank() :: context.get_world_size()]
    for step in range(options.steps):
        batch = mine[torch.arange(step * options.batch_size, (step + 1) * options.batch_size) % len(mine)]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    after = held_out_loss()

    if context.get_world_rank() == 0:
        model.save_pretrained(options.out)
        print(f"Held-out loss: {before:.3f} before, {after:.3f} after. The adapter is in {options.out}", flush=True)
    # `report` waits for all workers through Ray, where they could not give rank 0 their shards.
    engine.barrier()
    ray.train.report({"held-out loss": after})


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--workers", type=common.positive, default=2)
    options = parser.parse_args()
    options.out = options.out.absolute()  # The workers have working directories of their own.
    options.data = options.data and options.data.absolute()
    options.model = str(Path(options.model).absolute()) if Path(options.model).exists() else options.model
    ray.cloudpickle.register_pickle_by_value(common)
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"options": options},
        scaling_config=ray.train.ScalingConfig(num_workers=options.workers, use_gpu=torch.cuda.is_available()),
        run_config=ray.train.RunConfig(storage_path=str(options.out / "ray")),
    ).fit()


if __name__ == "__main__":
    main()
