"""`plain-zero selftest`: tries this job's own ranks, links and folder, and prints a report for a bug tracker."""

import contextlib
import getpass
import os
import shutil
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._base.errors import ZeroError, log
from .._comm import launch, machines
from .._model.services import services_for
from ..config import ZeroConfig
from ..engine import Engine, shard
from . import _doctor

_SETTINGS: dict[str, dict[str, Any]] = {
    "stage 1": {"stage": 1},
    "stage 2": {"stage": 2},
    "stage 3": {"stage": 3},
    "stage 3, offloaded": {"stage": 3, "offload_optimizer": True, "offload_params": True},
}
_COMMON: dict[str, Any] = {"bucket_mb": 0.1, "resident_fraction": 0, "timeout": 120}
_WIDTH, _STEPS, _TOLERANCE = 101, 6, 1e-4  # The width is odd, so that tensors straddle the shards.
_PROBE_BYTES = 2**26


def run(folder: Path) -> None:
    """Every rank calls it, and raises if a check fails."""
    if not folder.is_dir():
        raise ZeroError(f"--folder {folder} is not a folder. Name the one that checkpoints are to go to.")
    log.setLevel("WARNING")
    test = _SelfTest(folder.absolute())
    failed = False
    for name, value in test.describe():
        test.say(name, value)
    for name, check in test.checks():
        try:
            test.say(name, check())
        except _Wrong as error:
            failed = True
            test.say(name, f"FAILED: {error}")
        except Exception as error:  # The ranks may no longer be in step, so this is the end.
            raise ZeroError(test.anonymous(f"{name} FAILED on rank {test.rank}: {error!r}")) from None
    test.say("result", "FAILED" if failed else "passed")
    if dist.is_initialized():
        dist.destroy_process_group()
    if failed:
        raise ZeroError("The self-test failed. Its report names no machine or user, and can go into a bug report.")


class _Wrong(Exception):
    """All ranks raise it together."""


class _SelfTest:
    def __init__(self, folder: Path) -> None:
        if torch.cuda.is_available():
            launch.choose_gpu()
        self._folder = folder
        self._device = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
        self._comm = services_for(ZeroConfig(), self._device).comm
        self._comm.set_timeout(_COMMON["timeout"])
        self.rank = self._comm.rank

    def anonymous(self, text: str) -> str:
        private = {str(self._folder): "FOLDER", os.path.expanduser("~"): "~", socket.gethostname(): "HOST"}
        private[os.environ.get("MASTER_ADDR", "")] = "MASTER"
        with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
            private[getpass.getuser()] = "USER"
        for word, placeholder in private.items():
            text = text.replace(word, placeholder) if len(word) > 1 else text
        return text

    def say(self, name: str, value: str) -> None:
        if self.rank == 0:
            print(f"{name:<20} {value}", flush=True)

    def describe(self) -> Iterator[tuple[str, str]]:
        yield from _doctor.report(self._device)
        count = len(set(self._comm.exchange(machines.name_of_this_machine())))
        backend = dist.get_backend() if dist.is_initialized() else "no process group"
        yield "ranks", f"{self._comm.world} on {count} machine{'s' * (count > 1)}, {self._device.type}, {backend}"

    def checks(self) -> Iterator[tuple[str, Callable[[], str]]]:
        for name, settings in _SETTINGS.items():
            yield name, lambda settings=settings: self._equals_ddp(settings)  # type: ignore[misc]
        yield "save and resume", self._resumes
        if self._comm.world > 1:
            yield "links", self._links
        yield "disk", self._disk

    # Training

    def _build(self, seed: int = 0) -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.manual_seed(seed)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.LayerNorm(_WIDTH)) for _ in range(6)))
        # With this eps an update depends on the gradient's scale, so a wrong scale shows in the weights.
        return model.to(self._device), torch.optim.AdamW(model.parameters(), 0.01, eps=0.01)

    def _sharded(self, settings: dict[str, Any], seed: int = 0) -> tuple[Engine, torch.optim.Optimizer]:
        model, optimizer = self._build(seed)
        return shard(model, optimizer, **settings, **_COMMON), optimizer

    def _train(self, model: nn.Module, optimizer: torch.optim.Optimizer, steps: range) -> None:
        for step in steps:
            generator = torch.Generator().manual_seed(step * self._comm.world + self.rank)
            x, y = torch.randn(2, 8, _WIDTH, generator=generator).to(self._device)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

    def _largest_difference(self, actual: list[Tensor], expected: list[Tensor]) -> float:
        mine = torch.stack([(a.cpu() - b.cpu()).abs().max() for a, b in zip(actual, expected, strict=True)]).max()
        return torch.tensor(self._comm.exchange(mine.item())).max().item()  # Unlike Python's, this max keeps a NaN.

    def _equals_ddp(self, settings: dict[str, Any]) -> str:
        plain, plain_optimizer = self._build()
        wrapped = nn.parallel.DistributedDataParallel(plain) if dist.is_initialized() else plain
        self._train(wrapped, plain_optimizer, range(_STEPS))
        engine, optimizer = self._sharded(settings)
        self._train(engine.model, optimizer, range(_STEPS))
        difference = self._largest_difference(_final(engine, optimizer), _state(plain, plain_optimizer))
        if not difference <= _TOLERANCE:
            raise _Wrong(f"weights or optimizer state differ from DDP's by {difference:.1e}")
        return f"equals DDP within {difference:.1e}"

    def _resumes(self) -> str:
        scratch = self._comm.exchange(tempfile.mkdtemp(".plain-zero", dir=self._folder) if self.rank == 0 else None)[0]
        try:
            engine, optimizer = self._sharded(_SETTINGS["stage 3"])
            self._train(engine.model, optimizer, range(_STEPS // 2))
            engine.save(Path(scratch, "checkpoint"))
            self._train(engine.model, optimizer, range(_STEPS // 2, _STEPS))
            expected = _final(engine, optimizer)
            engine, optimizer = self._sharded(_SETTINGS["stage 3"], seed=1)
            engine.load(Path(scratch, "checkpoint"))
            self._train(engine.model, optimizer, range(_STEPS // 2, _STEPS))
            difference = self._largest_difference(_final(engine, optimizer), expected)
        finally:
            if self.rank == 0:
                shutil.rmtree(scratch, ignore_errors=True)
        if not difference <= _TOLERANCE:
            raise _Wrong(f"the resumed run differs by {difference:.1e}")
        return "bit for bit" if difference == 0 else f"within {difference:.1e}"

    # Speeds

    def _seconds(self, action: Callable[[], Any], repeats: int) -> float:
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            action()
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def _links(self) -> str:
        comm = self._comm
        comm.find_machines()
        flat = torch.zeros(_PROBE_BYTES // 2 // comm.world * comm.world, dtype=torch.bfloat16, device=self._device)
        sent = flat.nbytes * (comm.world - 1) / comm.world / 1e9
        gather = sent / self._seconds(lambda: comm.all_gather_(flat).wait(), 3)
        reduce = sent / self._seconds(lambda: comm.reduce_scatter(flat, in_its_dtype=False).wait(), 3)
        latency = 1000 * self._seconds(lambda: comm.exchange(None), 50)
        return f"gather {gather:.2f} GB/s, reduce {reduce:.2f} GB/s a rank; a round of messages {latency:.2f} ms"

    def _disk(self) -> str:
        data = os.urandom(_PROBE_BYTES)
        with tempfile.TemporaryFile(dir=self._folder, buffering=0) as file:
            self._comm.exchange(None)
            written = self._seconds(lambda: file.write(data), 1) + self._seconds(lambda: os.fsync(file.fileno()), 1)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            read = self._seconds(lambda: os.pread(file.fileno(), _PROBE_BYTES, 0), 1)
        write_rate, read_rate = (
            len(each) * _PROBE_BYTES / max(each) / 1e9 for each in zip(*self._comm.exchange((written, read)))
        )
        return f"write {write_rate:.2f} GB/s, read {read_rate:.2f} GB/s over all ranks"


def _state(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[Tensor]:
    moments = [optimizer.state[param][name] for param in model.parameters() for name in ("exp_avg", "exp_avg_sq")]
    return [*model.state_dict().values(), *moments]


def _final(engine: Engine, optimizer: torch.optim.Optimizer) -> list[Tensor]:
    engine.detach()
    return _state(engine.model, optimizer)
