"""An engine in processes of its own, one for each rank, which sleep between its turns.

They are forked, so the imports are paid for once. Import this module before torch.
"""

# ruff: noqa: E402

import contextlib
import logging
import multiprocessing
import os
import re
import socket
import sys
import time

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Otherwise the imports start CUDA, which a fork then cannot use.
sys.modules["bitsandbytes"] = None  # PEFT would import it, and it starts CUDA in any case.

import psutil
import torch
import torch.distributed as dist

import engines
import traces
from engines import DEVICE

ON_GPU = DEVICE == "cuda"


class Rank:
    """What runs in each process."""

    def __init__(self, options, engine):
        if engine.startswith("old-"):
            sys.path[:0] = [str(options.old), str(options.old / "kernels")]
        if options.expandable_segments:
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        engines.start_ranks(options.simulate_ranks)
        self.options, self.engine, self.notes = options, engine, {}
        listener = logging.Handler()
        listener.emit = self._note_fraction
        logging.getLogger("plain_zero").addHandler(listener)

        model = engines.build(options, engine)
        if options.cap and ON_GPU:
            if torch.cuda.memory_allocated() > options.cap * 2**30 / 2:
                model.cpu()
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(options.cap * 2**30 / torch.cuda.mem_get_info()[1])
        self.notes["parameters"] = sum(param.numel() for param in model.parameters())
        self.vocabulary = model.config.vocab_size
        self.step = engines.prepare(model, engine, options, self.notes)

    def _note_fraction(self, record):
        if chosen := re.search(r"offload_fraction is ([\d.]+)", record.getMessage()):
            self.notes["offload_fraction"] = float(chosen[1])

    def take_steps(self, tokens, untimed, timed, then_free):
        """The clock waits for the GPU's compute stream alone. Work that is left for later counts in the next step."""
        times, read_before = [], 0
        for number in range(untimed + timed):
            x = engines.batch(self.vocabulary, tokens)
            if number == untimed:
                read_before = _disk_bytes()
                if ON_GPU:
                    torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            loss = self.step(x).item()
            times.append(round(1000 * (time.perf_counter() - start), 1))
        figures = {"times": times[untimed:], **self.notes}
        if not self.options.simulate_ranks:  # There the other ranks' shards are whatever the memory held.
            figures["loss"] = round(loss, 3)
        if self.options.offload_path and timed:
            figures["disk GiB a step"] = round((_disk_bytes() - read_before) / timed / 2**30, 2)
        if ON_GPU:
            figures["peak GiB"] = round(torch.cuda.max_memory_allocated() / 2**30, 2)
            if then_free:
                torch.cuda.empty_cache()
        return figures

    def overlap(self, tokens):
        path = f"{self.options.trace}/{self.engine}-rank{dist.get_rank()}.json"
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.step(engines.batch(self.vocabulary, tokens))
            torch.cuda.synchronize()
        profile.export_chrome_trace(path)
        return round(traces.overlap(*traces.spans(path)), 3)


def _disk_bytes():
    counts = psutil.Process().io_counters()
    return counts.read_bytes + counts.write_bytes


def _serve(options, engine, rank, port, pipe):
    if options.ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ.update(WORLD_SIZE=str(options.ranks), LOCAL_WORLD_SIZE=str(options.ranks))
        torch.set_num_threads(1)  # as under torchrun
    try:
        here = Rank(options, engine)
        pipe.send(None)
        for method, arguments in iter(pipe.recv, None):
            pipe.send(getattr(here, method)(*arguments))
    except torch.OutOfMemoryError as error:
        pipe.send(torch.OutOfMemoryError(f"{engine}: {error}"))


class Runner:
    """The parent's handle. It starts to build the engine at once, and the first `answer` waits for that."""

    def __init__(self, options, engine):
        self.engine = engine
        self.processes, self._pipes = [], []
        context = multiprocessing.get_context("fork")
        with socket.socket() as holder:
            holder.bind(("127.0.0.1", 0))
            port = holder.getsockname()[1]
        for rank in range(options.ranks):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(options, engine, rank, port, theirs)))
            self.processes[-1].start()
            theirs.close()  # so that `answer` sees the process end
            self._pipes.append(ours)

    def ask(self, method, *arguments):
        for pipe in self._pipes:
            pipe.send((method.__name__, arguments))

    def answer(self):
        """Rank 0's."""
        try:
            answers = [pipe.recv() for pipe in self._pipes]
        except EOFError:
            raise RuntimeError(f"{self.engine} has failed.") from None
        for error in answers:
            if isinstance(error, Exception):
                raise error
        return answers[0]

    def call(self, method, *arguments):
        self.ask(method, *arguments)
        return self.answer()

    def close(self):
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send(None)
        for process in self.processes:
            process.join(10)
            process.kill()  # Its peer may have failed, and left it waiting.
            process.join()
