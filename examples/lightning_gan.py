"""A Wasserstein GAN with a gradient penalty that learns a ring of points: two optimizers, manual optimisation.

python examples/lightning_gan.py --strategy zero3
"""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_zero  # noqa: F401  (registers the strategies)

RADIUS = 2.0


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, outputs))


def ring(count):
    return DataLoader(RADIUS * nn.functional.normalize(torch.randn(count, 2)), batch_size=64)


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = network(8, 2), network(2, 1)
        self.automatic_optimization = False

    def forward(self, count):
        return self.generator(torch.randn(count, 8, device=self.device))

    def on_train_start(self):
        torch.manual_seed(self.global_rank)  # each rank draws its own noise

    def training_step(self, real):
        generator_optimizer, critic_optimizer = self.optimizers()
        with self.toggled_optimizer(critic_optimizer):
            fake = self(len(real))
            between = torch.lerp(real, fake, torch.rand_like(real[:, :1])).requires_grad_()
            (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
            penalty = (slope.norm(dim=1) - 1).relu().square().mean()
            critic_optimizer.zero_grad()
            self.manual_backward(self.critic(fake).mean() - self.critic(real).mean() + penalty)
            critic_optimizer.step()
        with self.toggled_optimizer(generator_optimizer):
            generator_optimizer.zero_grad()
            (-self.critic(self(len(real))).mean()).backward()  # a native backward works as well
            generator_optimizer.step()

    def configure_optimizers(self):
        rates = {self.generator: 5e-4, self.critic: 5e-3}
        return [torch.optim.Adam(part.parameters(), lr, betas=(0.5, 0.9)) for part, lr in rates.items()]

    @torch.no_grad()
    def distance_from_ring(self):
        return (self(1000).norm(dim=1) - RADIUS).abs().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", default="zero2", choices=["zero1", "zero2", "zero3"])
    parser.add_argument("--batches", type=int, default=400)
    options, gpus = parser.parse_args(), torch.cuda.device_count()
    lightning.seed_everything(0, verbose=False)
    gan, devices = Gan(), gpus or 2
    before = gan.distance_from_ring()
    trainer = lightning.Trainer(
        strategy=options.strategy,
        accelerator="cuda" if gpus else "cpu",
        devices=devices,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(gan, ring(64 * options.batches * devices))
    if trainer.is_global_zero:
        print(f"Mean distance from the ring: {before:.2f} before, {gan.distance_from_ring():.2f} after")


if __name__ == "__main__":
    main()
