"""What agreement costs as the world grows, on the CPU: a round between real ranks, then one rank of a large world.

The second part has torch's fake process group stand in for the other ranks. Its model has the 1.24B Llama's tensors at
a 32nd of their width, so that the time is the host's.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

import zero_core
from zero_core._comm.communicator import Communicator
from zero_core._comm.messages import Messenger


def rounds(rank, world, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world)
    cells = [world]
    for stage in (2, 3):
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(6)))
        optimizer = torch.optim.AdamW(model.parameters())
        engine = zero_core.shard(model, optimizer, stage=stage)
        for _ in range(5):
            with counting(Communicator, "exchange") as blocking:
                model(torch.randn(8)).sum().backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        cells.append(blocking.call_count)
    with counting(Messenger, "_send") as sent:
        engine.barrier()
    times = []
    for _ in range(220):
        began = time.perf_counter()
        engine.barrier()
        times.append(1000 * (time.perf_counter() - began))
    if rank == 0:
        low, *_, high = statistics.quantiles(times[20:], n=10)
        cells += [sent.call_count * world, f"{statistics.median(times[20:]):.2f} ({low:.2f} to {high:.2f})"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    engine.detach()
    dist.destroy_process_group()


def counting(cls, name):
    return mock.patch.object(cls, name, autospec=True, side_effect=getattr(cls, name))


def one_of_many(world, stage, layers):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=4008, num_hidden_layers=layers, tie_word_embeddings=True))
    optimizer, x, times = torch.optim.AdamW(model.parameters()), torch.zeros(1, 2, dtype=torch.long), []
    engine = zero_core.shard(model, optimizer, stage=stage, resident_fraction=0.002)
    for _ in range(25):
        optimizer.zero_grad()
        began = time.thread_time()
        with counting(Communicator, "exchange") as exchange:
            model(x, labels=x).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        times.append(1000 * (time.thread_time() - began))
    size = engine.memory().total / sum(param.numel() for param in model.parameters())
    formula = 4 + 12 / world if stage == 2 else 16 / world
    cells = f"{exchange.call_count} | {statistics.median(times[5:]):.0f} | {size:.3f} | {formula:.3f}"
    print(f"| {world} | {stage} | {layers} | {cells} |", flush=True)
    engine.detach(optimizer_state=False)  # The fake backend cannot gather it.
    dist.destroy_process_group()


def in_children(function, *calls):
    children = [multiprocessing.get_context("fork").Process(target=function, args=call) for call in calls]
    for child in children:
        child.start()
    for child in children:
        child.join()


def main():
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "PLAIN_ZERO_LOG": "warning"}
    torch.set_num_threads(1)
    header = (
        f"| ranks, on {os.cpu_count()} cores | blocking rounds, stage 2 | stage 3 | messages a round | ms a round |"
    )
    print(f"{header}\n" + "|---" * 5 + "|", flush=True)
    for world in (2, 3, 4, 8, 16):
        with tempfile.TemporaryDirectory() as folder:
            in_children(rounds, *((rank, world, folder) for rank in range(world)))
    header = "| world | stage | layers | rounds a step | host ms | bytes a parameter | formula |"
    print(f"\n{header}\n" + "|---" * 7 + "|", flush=True)
    for stage in (2, 3):
        for world, layers in ((8, 64), (8, 16), (64, 16), (512, 16)):
            in_children(one_of_many, (world, stage, layers))


if __name__ == "__main__":
    main()
