"""A LoRA fine-tune of a tiny diffusion model, in the style of diffusers' training scripts.

Nothing here knows of plain-zero. The main process alone validates, writes checkpoints and saves the result.

accelerate-zero launch --config examples/configs/zero3_cpu.yaml examples/accelerate_diffusion_lora.py  # sharded
ACCELERATE_USE_CPU=true torchrun --nproc-per-node 2 examples/accelerate_diffusion_lora.py              # DDP
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers import DDIMScheduler, UNet2DModel
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel, cast_training_params
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

SIZE = 8  # pixels
DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("out/diffusion_lora"))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--adam-epsilon", type=float, default=1e-8)
    parser.add_argument("--mixed-precision", choices=DTYPES, help="by default, the launcher's")
    parser.add_argument("--validate-every", type=int, default=10)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--resume", type=Path, help="a checkpoint-N folder")
    return parser.parse_args(arguments)


def stripes(count):
    """Images of waves with random directions and phases."""
    generator = torch.Generator().manual_seed(0)
    across, down, phase = torch.randn(3, count, 1, 1, 1, generator=generator)
    pixels = torch.arange(SIZE)
    return torch.sin(across * pixels + down * pixels[:, None] + phase)


def unet_with_lora(dtype):
    """Its frozen weights have `dtype`, and its adapters are fp32."""
    unet = UNet2DModel(
        sample_size=SIZE,
        in_channels=1,
        out_channels=1,
        layers_per_block=1,
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    unet.requires_grad_(False).to(dtype)
    config = LoraConfig(r=2, init_lora_weights="gaussian", target_modules=["to_q", "to_v", "conv_out"])
    unet = inject_adapter_in_model(config, unet)
    cast_training_params(unet, torch.float32)
    return unet


def denoising_loss(unet, noising, images, seed):
    """The noise follows from `seed`, since a checkpoint holds the random state of the main process alone."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(images.shape, generator=generator).to(images.device)
    times = torch.randint(len(noising), (len(images),), generator=generator).to(images.device)
    predicted = unet(noising.add_noise(images, noise, times), times).sample
    return torch.nn.functional.mse_loss(predicted.float(), noise)


@torch.no_grad()
def sample(unet, noising, device):
    sampler = DDIMScheduler.from_config(noising.config)
    sampler.set_timesteps(3)
    images = torch.randn(2, 1, SIZE, SIZE, generator=torch.Generator().manual_seed(0)).to(device)
    for time in sampler.timesteps:
        images = sampler.step(unet(images, time).sample.float(), time, images).prev_sample
    return images


def register_hooks(accelerator, ema):
    """Checkpoints hold the adapters and their average in place of the whole model."""

    def save(models, weights, folder):
        if accelerator.is_main_process:
            weights.pop()
            adapters = get_peft_model_state_dict(accelerator.unwrap_model(models[0]))
            save_file(adapters, Path(folder, "lora.safetensors"))
            torch.save(ema.state_dict(), Path(folder, "ema.pt"))

    def load(models, folder):
        set_peft_model_state_dict(accelerator.unwrap_model(models.pop()), load_file(Path(folder, "lora.safetensors")))
        ema.load_state_dict(torch.load(Path(folder, "ema.pt")))
        ema.to(accelerator.device)

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def main(arguments=None):
    options = parse(arguments)
    accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision=options.mixed_precision)
    options.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    unet = unet_with_lora(DTYPES[accelerator.mixed_precision])
    noising = DDIMScheduler(num_train_timesteps=100)
    adapters = [param for param in unet.parameters() if param.requires_grad]
    ema = EMAModel(adapters, decay=0.9)
    ema.to(accelerator.device)
    register_hooks(accelerator, ema)

    optimizer = torch.optim.AdamW(adapters, options.lr, eps=options.adam_epsilon)
    ticks = options.steps * accelerator.num_processes  # Accelerate steps a schedule once for each process
    schedule = get_scheduler("cosine", optimizer, num_warmup_steps=0, num_training_steps=ticks)
    loader = DataLoader(stripes(32 * accelerator.num_processes), batch_size=4)
    unet, optimizer, loader, schedule = accelerator.prepare(unet, optimizer, loader, schedule)

    step = 0
    if options.resume:
        accelerator.load_state(options.resume)
        step = int(options.resume.name.removeprefix("checkpoint-"))
    seen = step * accelerator.gradient_accumulation_steps  # batches

    while step < options.steps:
        done = seen % len(loader)
        for images in accelerator.skip_first_batches(loader, done) if done else loader:
            with accelerator.accumulate(unet):
                seed = seen * accelerator.num_processes + accelerator.process_index
                loss = denoising_loss(unet, noising, images, seed)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(adapters, 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            seen += 1
            if not accelerator.sync_gradients:
                continue
            step += 1
            ema.step(adapters)
            if accelerator.is_main_process and step % options.save_every == 0:
                accelerator.save_state(options.out / f"checkpoint-{step}")
            if accelerator.is_main_process and step % options.validate_every == 0:
                ema.store(adapters)
                ema.copy_to(adapters)
                images = sample(accelerator.unwrap_model(unet), noising, accelerator.device)
                ema.restore(adapters)
                save_file({"images": images}, options.out / f"samples-{step}.safetensors")
                print(f"step {step}: loss {loss.item():.4f}")
            if step == options.steps:
                break

    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        unet = accelerator.unwrap_model(unet).to(torch.float32)
        save_file(get_peft_model_state_dict(unet), options.out / "lora.safetensors")
        ema.copy_to(adapters)
        save_file(get_peft_model_state_dict(unet), options.out / "lora_ema.safetensors")
        print(f"Saved the adapters and their average in {options.out}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
