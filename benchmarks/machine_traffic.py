"""The bytes of bf16 gradients that leave one machine in a step: counted on CPU ranks, and by the cost model.

    python benchmarks/machine_traffic.py

With M machines of L ranks, (M - 1) / M of the elements belong to another machine. Sent straight to their owners, each
leaves L times in 2 bytes. Summed within the machine first, each leaves once in 4. NCCL_HOSTID stands for the machines.
"""

import os
import tempfile
from unittest import mock

import torch
import torch.distributed as dist

import zero_core
from many_ranks import in_children

PARAMETERS, LINK = 7e9, 50e9  # of the projection; 50 GB/s is one 400 Gbit/s port for the whole machine


def model_bytes(machines, ranks_each):
    """For each parameter: straight to the owners, and summed first."""
    foreign = (machines - 1) / machines
    return 2 * ranks_each * foreign, min(4, 2 * ranks_each) * foreign


def count(rank, machines, ranks_each, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=machines * ranks_each)
    counted = []
    for host in ("one", str(rank // ranks_each)):
        os.environ["NCCL_HOSTID"] = host
        model = torch.nn.Sequential(*(torch.nn.Linear(384, 384, bias=False) for _ in range(8)))
        engine = zero_core.shard(model, param_dtype=torch.bfloat16)
        with mock.patch.object(dist, "isend", side_effect=dist.isend) as isend:
            model(torch.ones(384)).sum().backward()
        sends = [
            (c.args[0].nbytes, dist.get_global_rank(c.kwargs["group"], c.kwargs["group_dst"])) for c in isend.mock_calls
        ]
        leaving = torch.tensor(sum(size for size, to in sends if to // ranks_each != rank // ranks_each))
        engine.detach()
        dist.all_reduce(leaving)
        counted.append(leaving.item() / machines / sum(param.numel() for param in model.parameters()))
    if rank == 0:
        cells = " | ".join(f"{a:.3f} | {b:.3f}" for a, b in zip(counted, model_bytes(machines, ranks_each)))
        print(f"| {machines} x {ranks_each} | {cells} |", flush=True)
    dist.destroy_process_group()


def main():
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "PLAIN_ZERO_LOG": "warning"}
    torch.set_num_threads(1)
    print(
        "| machines x ranks | straight, counted | model | summed first, counted | model |\n" + "|---" * 5 + "|",
        flush=True,
    )
    for machines, ranks_each in ((2, 4), (2, 8), (4, 3), (4, 2)):
        with tempfile.TemporaryDirectory() as folder:
            in_children(count, *((rank, machines, ranks_each, folder) for rank in range(machines * ranks_each)))
    print("\n| GPUs, 8 a machine | straight, GB | s | summed first, GB | s |\n" + "|---" * 5 + "|")
    for gpus in (8, 16, 32, 64, 128, 256, 512):
        sizes = [each * PARAMETERS for each in model_bytes(gpus // 8, 8)]
        print(f"| {gpus} | " + " | ".join(f"{size / 1e9:.0f} | {size / LINK:.2f}" for size in sizes) + " |")


if __name__ == "__main__":
    main()
