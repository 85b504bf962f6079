"""A tensor-parallel Llama, and the one process that it must equal."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.utils import clip_grad_norm_
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.harness import adamw
from tests.support.probes import forget_leftover_models
from tests.support.ranks import DEVICE

VOCABULARY = 37  # odd, so that the slices of the embedding and the head are uneven


@functools.cache
def mesh_of(**sizes):
    return init_device_mesh(DEVICE, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def usual_mesh():
    forget_leftover_models()
    return mesh_of(dp=dist.get_world_size() // 2, tp=2)


def llama(seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 24, "intermediate_size": 34, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "vocab_size": VOCABULARY, "mlp_bias": True, "initializer_range": 0.2}
    return LlamaForCausalLM(LlamaConfig(**sizes | options, use_cache=False)).to(DEVICE)


def parallelize(model, mesh):
    """The norms stay plain. The biases of the row-wise layers are DTensors that every rank has whole."""
    for layer in model.model.layers:
        columns = "self_attn.q_proj self_attn.k_proj self_attn.v_proj mlp.gate_proj mlp.up_proj".split()
        plan = {name: ColwiseParallel() for name in columns}
        parallelize_module(
            layer, mesh, plan | {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
        )
    head = ColwiseParallel(output_layouts=Replicate())
    embedding = RowwiseParallel(input_layouts=Replicate(), output_layouts=Replicate())
    return parallelize_module(model, mesh, {"lm_head": head, "model.embed_tokens": embedding})


def tokens(step, batch):
    return torch.randint(VOCABULARY, (2, 8), generator=torch.Generator().manual_seed(100 * step + batch)).to(DEVICE)


def loss_of(model, step, batch, uneven=False):
    """With `uneven`, the batches run different layers, and in one step none runs the first."""
    layers = model.model.layers
    route = [[0, 1], [1], [1, 0, 1], [1], [1], [1]][(2 * step + batch) % 6] if uneven else range(len(layers))
    x = tokens(step, batch)
    hidden = model.model.embed_tokens(x)
    rotation = model.model.rotary_emb(hidden, torch.arange(x.shape[1], device=DEVICE)[None])
    for index in route:
        hidden = layers[index](hidden, position_embeddings=rotation)
    logits = model.lm_head(model.model.norm(hidden)).float()
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), x[:, 1:].flatten())


def train(model, optimizer, steps, batches, uneven=False):
    """Returns the norms. A rank is given its own batch, and the one process all."""
    norms = []
    for step in steps:
        optimizer.zero_grad()
        (sum(loss_of(model, step, batch, uneven) for batch in batches) / len(batches)).backward()
        norms.append(clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
    return norms


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def state_of(model, optimizer):
    """As a script that was written for tensor parallelism alone would read it."""
    states = optimizer.state_dict()["state"]
    return {
        "weights": {name: whole(value).cpu() for name, value in model.state_dict().items()},
        "gradients": ["None" if p.grad is None else whole(p.grad).cpu() * 1 for p in model.parameters()],
        "state": {index: {name: whole(value).cpu() for name, value in states[index].items()} for index in states},
    }


def in_one_process(steps, batches, make=adamw, uneven=False):
    model = llama()
    optimizer = make(model.parameters())
    norms = train(model, optimizer, steps, range(batches), uneven)
    return state_of(model, optimizer), norms
