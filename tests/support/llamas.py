"""A tiny Llama, its batches and its loss."""

import torch

from tests.support.ranks import DEVICE


def llama(layers=2, **options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 61, "hidden_size": 16, "intermediate_size": 27, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes | options, num_hidden_layers=layers, tie_word_embeddings=True))


def tokens(run, length=7):
    return torch.randint(3, 61, (2, length), generator=run.random).to(DEVICE)


def lm_loss(run, model):
    return model(x := tokens(run), labels=x).loss
