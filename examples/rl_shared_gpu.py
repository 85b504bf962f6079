"""Reinforcement learning on GPUs that the trainer and an inference engine take turns on.

A LoRA policy learns to go on from a prompt with as many digits as it can. `Sampler` stands in for an engine such as
vLLM, and has the same calls. Each rank has one.

torchrun --nproc-per-node 2 examples/rl_shared_gpu.py
"""

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import common
import zero_core

PROMPT, NEW_TOKENS = 8, 8


class Sampler:
    def __init__(self, name, dtype, device):
        self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=dtype).eval()
        self.device = device

    def wake_up(self):
        self.model.to(self.device)

    def sleep(self):
        self.model.cpu()
        torch.cuda.empty_cache()

    def load_weights(self, weights):
        own = self.model.state_dict()
        for name, tensor in weights:
            own[name].copy_(tensor)

    def generate(self, prompts):
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        options = {"attention_mask": torch.ones_like(prompts), "pad_token_id": 0, "do_sample": True, "top_k": 0}
        return self.model.generate(prompts, **lengths, **options)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--stage", type=int, default=3, choices=[1, 2, 3])
    parser.add_argument("--samples", type=common.positive, default=8, help="for each prompt")
    parser.set_defaults(steps=12, batch_size=1, length=PROMPT, lr=2e-3)
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    prompts, _ = common.sequences(options)
    tokenizer = AutoTokenizer.from_pretrained(options.model)

    with zero_core.sharded_init():
        policy = common.lora_model(options, on_gpu=device == "cuda")
    optimizer = torch.optim.AdamW([param for param in policy.parameters() if param.requires_grad], options.lr)
    engine = zero_core.shard(policy, optimizer, stage=options.stage, device=device)
    sampler = Sampler(options.model, policy.dtype, device)
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(rank)

    for step in range(options.steps):
        engine.sleep()
        sampler.wake_up()
        sampler.load_weights(engine.iter_weights(merge_adapters=True))  # This leaves the policy asleep.
        chosen = prompts[torch.randint(len(prompts), (options.batch_size,))]
        texts = sampler.generate(chosen.repeat_interleave(options.samples, 0).to(device))
        sampler.sleep()
        engine.wake()

        new = texts[:, -NEW_TOKENS:]
        rewards = torch.tensor([float(sum(map(str.isdigit, text))) for text in tokenizer.batch_decode(new)]).to(device)
        by_prompt = rewards.view(-1, options.samples)
        advantages = (by_prompt - by_prompt.mean(1, keepdim=True)).view(-1, 1)
        logits = policy(texts).logits[:, -NEW_TOKENS - 1 : -1].float()
        log_probs = logits.log_softmax(-1).gather(-1, new[..., None])[..., 0]
        (-advantages * log_probs).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: {rewards.mean():.2f} digits a sample")

    if rank == 0:
        policy.save_pretrained(options.out)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
