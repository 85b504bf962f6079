"""A LoRA fine-tune with Lightning, on all GPUs or else on two CPU ranks: python examples/lightning_lora.py"""

import lightning
import torch
from torch.utils.data import DataLoader

import common
import lightning_zero  # noqa: F401  (registers the strategies)


class FineTune(lightning.LightningModule):
    def __init__(self, model, lr):
        super().__init__()
        self.model, self.lr = model, lr

    def training_step(self, x):
        loss = self.model(x, labels=x).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, x):
        self.log("held_out", self.model(x, labels=x).loss, sync_dist=True)

    def on_train_end(self):
        self.memory = self.trainer.strategy.engine.memory()

    def configure_optimizers(self):
        return torch.optim.AdamW([param for param in self.parameters() if param.requires_grad], self.lr)


def main():
    parser = common.parser(__doc__)
    parser.add_argument(
        "--strategy", default="zero2", choices=["zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"]
    )
    options, gpus = parser.parse_args(), torch.cuda.device_count()
    lightning.seed_everything(0, verbose=False)
    train, held_out = common.sequences(options)
    train, held_out = DataLoader(train, options.batch_size, shuffle=True), DataLoader(held_out, 1)
    module = FineTune(common.lora_model(options, on_gpu=gpus > 0), options.lr)
    ddp = common.ddp_bytes(module)

    trainer = lightning.Trainer(
        strategy=options.strategy,
        accelerator="cuda" if gpus else "cpu",
        devices=gpus or 2,
        precision="bf16-mixed" if gpus else "32-true",
        max_steps=options.steps,
        limit_train_batches=options.steps,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    (before,) = trainer.validate(module, held_out, verbose=False)
    trainer.fit(module, train)
    (after,) = trainer.validate(module, held_out, verbose=False)
    if trainer.is_global_zero:  # between these calls the model is a plain one
        module.model.save_pretrained(options.out)
        common.report(before["held_out"], after["held_out"], module.memory, ddp, options.out)


if __name__ == "__main__":
    main()
