"""The models, and each engine at its best documented settings. All use fp32 AdamW and clip the gradient norm at 1."""

import functools
import os

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed import fsdp
from transformers import LlamaConfig, LlamaForCausalLM

SHAPES = {  # width, layers, heads, key-value heads, MLP width, vocabulary, tied embeddings
    "36m": (512, 8, 8, 8, 1536, 8192, False),
    "1b": (2048, 16, 32, 8, 8192, 128256, True),
    "3b": (3072, 28, 24, 8, 8192, 128256, True),
    "7b": (4096, 32, 32, 32, 11008, 32000, False),
    "8b": (4096, 32, 32, 8, 14336, 128256, False),
    "13b": (5120, 40, 40, 40, 13824, 32000, False),
    "16b": (5120, 50, 40, 40, 13824, 32000, False),
}
FIELDS = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads intermediate_size vocab_size"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
NAMES = {
    "floor": "forward and backward alone",
    "torch": "plain torch, autocast",
    "ddp": "DDP",
    "fsdp2-kept": "FSDP2, weights kept gathered",
    "fsdp2": "FSDP2, resharded",
    "fsdp2-offload": "FSDP2, CPU offload",
    "ds2": "DeepSpeed stage 2",
    "ds3": "DeepSpeed stage 3",
    "ds2-offload": "DeepSpeed stage 2, offload",
    "ds3-reflow": "DeepSpeed stage 3, Reflow offload",
    "zero2": "plain-zero stage 2",
    "zero3": "plain-zero stage 3",
    "zero2-offload": "plain-zero stage 2, offload",
    "zero3-offload": "plain-zero stage 3, offload",
    "zero3-stream": "plain-zero stage 3, weights offloaded too",
}
NAMES |= {f"old-{engine}": f"{title}, the old checkout" for engine, title in NAMES.items() if engine.startswith("zero")}
NAMES |= {f"eager-{engine}": f"{NAMES[engine]}, not compiled" for engine in ("zero2", "zero3")}


def start_ranks(simulated=None):
    backend = "cuda:nccl,cpu:gloo" if DEVICE == "cuda" else "gloo"
    os.environ.setdefault("LOCAL_RANK", "0")
    if DEVICE == "cuda":
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():  # NCCL must take them for hosts
            os.environ |= {"NCCL_HOSTID": os.environ["RANK"], "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
            os.environ["NCCL_IB_DISABLE"] = "1"
            os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if simulated:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=simulated)
    elif "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def llama_config(name):
    return LlamaConfig(**dict(zip([*FIELDS.split(), "tie_word_embeddings"], SHAPES[name])), use_cache=False)


def build(options, engine):
    torch.manual_seed(0)
    dtype = DTYPE if options.lora or options.stored_in_16_bits else torch.float32
    with torch.device("meta" if options.simulate_ranks else DEVICE):
        model = LlamaForCausalLM._from_config(llama_config(options.model), dtype=dtype)
    if options.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if options.lora:
        adapters = LoraConfig(r=16, target_modules="all-linear")
        model = get_peft_model(model, adapters, autocast_adapter_dtype=engine != "floor")
    return model


def batch(vocabulary, tokens):
    return torch.randint(vocabulary, (max(tokens // 2048, 1), min(tokens, 2048)), device=DEVICE)


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def blocks(model):
    return [module for module in model.modules() if type(module).__name__ == "LlamaDecoderLayer"]


def note_estimate(model, config, notes):
    from zero_core._model.estimate import model_state

    for (place, _), size in model_state(model, config, dist.get_world_size()).items():
        notes[f"planned {place} GiB"] = round(notes.get(f"planned {place} GiB", 0) + size / 2**30, 3)


def prepare(model, engine, options, notes):
    """Returns a function that takes one step on a batch of tokens and returns the loss. Adds figures to `notes`."""
    compiling = {"mode": "reduce-overhead" if options.graphs else None, "dynamic": False}
    compiled = None if engine.startswith("eager-") else options.compile
    for module in {"blocks": blocks(model), "whole": [model], None: []}[compiled]:
        module.compile(**compiling)
    engine = engine.removeprefix("eager-")
    if engine.startswith("ds"):
        return deepspeed_step(model, engine)
    forward = model
    if engine == "floor":
        model.to(DTYPE)
    elif engine in ("torch", "ddp"):
        forward = (
            torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True) if engine == "ddp" else model
        )
        forward = torch.autocast(DEVICE, DTYPE)(forward) if DEVICE == "cuda" else forward
    elif engine.startswith("fsdp2"):
        shard_with_fsdp2(model, engine)
    params = trainable(model)
    optimizer = torch.optim.AdamW(params, 1e-5, fused="zero" not in engine)
    if "zero" in engine:
        shard_with_plain_zero(model, optimizer, engine, options, notes)

    def step(x):
        if options.graphs:
            torch.compiler.cudagraph_mark_step_begin()
        loss = forward(x, labels=x).loss
        loss.backward()
        if engine != "floor":
            torch.nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()
        if DEVICE == "cuda" and "state GiB" not in notes:
            notes["state GiB"] = round(torch.cuda.memory_allocated() / 2**30, 2)
        optimizer.zero_grad()
        return loss.detach()

    return step


def shard_with_plain_zero(model, optimizer, engine, options, notes):
    import zero_core  # Only now is it known from which checkout.

    is_old, engine = engine.startswith("old-"), engine.removeprefix("old-")
    if is_old and not zero_core.__file__.startswith(str(options.old)):
        raise RuntimeError(f"zero_core came from {zero_core.__file__}, not from {options.old}.")
    settings = {"stage": int(engine[4]), "param_dtype": DTYPE, "device": DEVICE}
    if "-" in engine:
        settings |= {"offload_optimizer": True, "offload_fraction": options.offload_fraction}
    if options.offload_path:
        settings |= {"offload_path": options.offload_path, "offload_host_gb": options.offload_host_gb}
    config = zero_core.ZeroConfig(**settings, offload_params=engine.endswith("stream"))
    if not is_old and options.offload_fraction != "auto":
        note_estimate(model, config, notes)
    zero_core.shard(model, optimizer, config=config)


def shard_with_fsdp2(model, engine):
    shard = functools.partial(
        fsdp.fully_shard,
        mesh=dist.device_mesh.init_device_mesh(DEVICE, (dist.get_world_size(),)),
        mp_policy=fsdp.MixedPrecisionPolicy(DTYPE, DTYPE if dist.get_world_size() > 1 else torch.float32),
        reshard_after_forward=engine != "fsdp2-kept",
        offload_policy=fsdp.CPUOffloadPolicy() if "offload" in engine else fsdp.OffloadPolicy(),
    )
    for module in (*blocks(model), model):
        shard(module)
    if next(model.parameters()).is_meta:
        model.to_empty(device=DEVICE).init_weights()


def deepspeed_step(model, engine):
    import deepspeed

    zero = {"stage": int(engine[2]), "overlap_comm": DEVICE == "cuda"}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": DEVICE == "cuda"}, "gradient_clipping": 1.0}
    if "-" in engine:  # its own CPU Adam
        zero |= {"offload_optimizer": {"device": "cpu", "pin_memory": True}} | (
            {"reflow": {}} if "reflow" in engine else {}
        )
        config["optimizer"] = {"type": "AdamW", "params": {"lr": 1e-5}}
        given = {"model_parameters": trainable(model)}
    else:
        given = {"optimizer": torch.optim.AdamW(trainable(model), 1e-5, fused=True)}
    wrapped, *_ = deepspeed.initialize(model=model, config=config | {"zero_optimization": zero}, **given)

    def step(x):
        loss = wrapped(x, labels=x).loss
        wrapped.backward(loss)
        wrapped.step()
        return loss.detach()

    return step
