"""Runs test functions on real ranks. The processes stay warm between tests and are replaced after a failure."""

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import socket
import sys
import time
import traceback
from collections import deque
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from zero_core._params.model_params import attached_models

DEVICE = os.environ.get("ZERO_TEST_DEVICE", "cpu")
TIMEOUT = float(os.environ.get("ZERO_TEST_TIMEOUT", 120))

_context = multiprocessing.get_context("forkserver")
# What is imported before the fork costs a new rank nothing, and the garbage collector can leave it out.
_libraries = ["torch", "torch._dynamo", "torch.distributed.optim", "pydantic.type_adapter", "pydantic.fields"]
_libraries += ["zero_core", "pytest", "hypothesis", "lightning", "accelerate", "datasets"]
_libraries += ["transformers.models.llama.modeling_llama"]
if DEVICE == "cpu":  # These import bitsandbytes. That starts CUDA, which a fork then cannot use.
    _libraries += ["peft", "peft.tuners.lora.bnb", "transformers.trainer"]
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # So would the others' `torch.cuda.is_available()`.
_context.set_forkserver_preload(_libraries)


_reserved = deque(maxlen=16)


def free_port():
    """It stays bound but not listening, so a server can take it while no other test's connection is given it."""
    if len(_reserved) == _reserved.maxlen:
        _reserved[0].close()
    _reserved.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def _serve(rank, world, port, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", PLAIN_ZERO_LOG="warning")
    if hasattr(os, "SCHED_BATCH"):  # spares the reference's collectives the spinning of gloo's threads
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if DEVICE == "cuda":  # NCCL lets ranks share a GPU if it takes them for different hosts
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
        os.environ["LOCAL_RANK"] = str(rank % torch.cuda.device_count())
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    multiprocessing.set_start_method(None, force=True)  # A DataLoader's workers then start as they do in a script.
    modules = 0
    while True:
        if len(sys.modules) > modules and not attached_models():  # A frozen model would stay sharded for good.
            gc.freeze()  # keeps what has been imported out of the many collections
            modules = len(sys.modules)
        module, name, arguments = pipe.recv()
        faulthandler.dump_traceback_later(TIMEOUT - 2)
        try:
            torch.manual_seed(0)
            torch.set_num_threads(1)  # Lightning raises it on a machine with more cores than ranks.
            getattr(importlib.import_module(module), name)(**arguments)
            gc.collect()
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}:\n{traceback.format_exc()}")
        faulthandler.cancel_dump_traceback_later()


class Pool:
    def __init__(self, world):
        port, self.pipes, self.processes = free_port(), [], []
        for rank in range(world):
            ours, theirs = _context.Pipe()
            self.processes.append(_context.Process(target=_serve, args=(rank, world, port, theirs)))
            self.processes[-1].start()
            self.pipes.append(ours)

    def run(self, function, arguments):
        """Returns what went wrong, or None."""
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        waiting, errors, deadline = list(self.pipes), [], time.monotonic() + TIMEOUT
        while waiting and (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    error = pipe.recv()
                except (EOFError, ConnectionError):
                    error = f"rank {self.pipes.index(pipe)} crashed"
                if error:
                    errors.append(error)
                    deadline = min(deadline, time.monotonic() + 1)
        return "\n".join(errors) or (f"ranks {[self.pipes.index(p) for p in waiting]} hang" if waiting else None)

    def close(self):
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            process.join()


_pools = {}


def run(world, function, /, fresh=False, **arguments):
    """Calls `function(**arguments)` on every rank. `fresh` is for a function that leaves the ranks unusable."""
    pool = _pools.pop(world, None) or Pool(world)
    error = "interrupted"
    try:
        error = pool.run(function, arguments)
    finally:
        if error or fresh:
            pool.close()
        else:
            _pools[world] = pool
    assert error is None, error


def close_all():
    while _pools:
        _pools.popitem()[1].close()
