"""What it costs that a rank serves its peers before each collective of the program's own, on two gloo ranks.

    python benchmarks/fence_cost.py

"requests" are the coordinator's rounds. "exchanges" are all blocking rounds among the ranks, those included. The models
are tiny, so the times are overheads. Each is the median over the repeats, on rank 0.
"""

import argparse
import itertools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

import zero_core
from zero_core._comm.communicator import Communicator
from zero_core._comm.coordinator import Coordinator
from zero_core._model.services import all_services

WIDTH, BATCH, WARM_UP = 32, 4, 5


class Meter:
    """Takes a reading at each `tick`, and reports what lies between two of them."""

    exchanges = 0

    def __init__(self) -> None:
        self.readings: list[tuple[int, int, float]] = []

    def tick(self, *_: object, **__: object) -> None:
        requests = sum(services.coordinator.rounds for services in all_services())
        self.readings.append((requests, Meter.exchanges, time.perf_counter()))

    def report(self, name: str) -> None:
        pairs = itertools.pairwise(self.readings[WARM_UP:])
        requests, exchanges, seconds = zip(*([b - a for a, b in zip(*pair)] for pair in pairs))
        rounds = f"{statistics.mean(requests):9.2f} {statistics.mean(exchanges):9.2f}"
        if dist.get_rank() == 0:
            print(f"{name:52} {rounds} {statistics.median(seconds) * 1e3:9.3f}", flush=True)


def count_exchanges() -> None:
    """The fence starts one and waits for it. A rank that goes ahead starts one too, and does not."""

    def counting(owner: type, name: str, change: Callable[[object], int]) -> None:
        stock = getattr(owner, name)

        def counted(*args: object) -> object:
            result = stock(*args)
            Meter.exchanges += change(result)
            return result

        setattr(owner, name, counted)

    counting(Communicator, "exchange", lambda _: 1)
    counting(Communicator, "start_exchange", lambda _: 1)
    counting(Coordinator, "_try_going_ahead", lambda went_ahead: -bool(went_ahead))


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        for layer in self.layers:
            x = layer(x).tanh()
        return {"loss": x.square().mean()}


def measure(name: str, action: Callable[[], object], repeats: int) -> None:
    meter = Meter()
    for _ in range(WARM_UP + repeats + 1):
        meter.tick()
        action()
    meter.report(name)


def collectives(state: str, repeats: int) -> None:
    value = torch.zeros(1)
    measure(f"all_reduce, {state}", lambda: dist.all_reduce(value), repeats)
    measure(f"asynchronous all_reduce, {state}", lambda: dist.all_reduce(value, async_op=True).wait(), repeats)


def plain_loop(stage: int, repeats: int) -> None:
    model, x = Net(), torch.randn(BATCH, WIDTH)
    optimizer = torch.optim.AdamW(model.parameters())
    engine = zero_core.shard(model, optimizer, stage=stage)

    def step() -> None:
        model(x)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    measure(f"plain step, stage {stage}", step, repeats)
    collectives(f"stage {stage}", repeats)
    engine.detach()


def lightning_loop(stage: int, repeats: int, sync_dist: bool) -> None:
    import lightning

    import lightning_zero

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = Net()

        def training_step(self, x: Tensor) -> Tensor:
            meter.tick()
            self.log("loss", loss := self.net(x)["loss"], sync_dist=sync_dist)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    logging.disable(logging.INFO)
    meter, strategy = Meter(), lightning_zero.ZeroStrategy(stage)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **quiet)
    trainer.fit(Module(), DataLoader(torch.randn(2 * BATCH * (WARM_UP + repeats + 1), WIDTH), BATCH))
    meter.report(f"Lightning step{', log(sync_dist=True)' if sync_dist else ''}, stage {stage}")


def trainer_loop(stage: int, repeats: int, logs: bool) -> None:
    import transformers

    import accelerate_zero

    meter, steps = Meter(), WARM_UP + repeats + 1
    options = {"logging_steps": 1} if logs else {"logging_strategy": "no"}
    options |= {"per_device_train_batch_size": BATCH, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        trainer = accelerate_zero.Trainer(
            model=Net(),
            args=transformers.TrainingArguments(folder, max_steps=steps, **options),
            train_dataset=[{"x": row} for row in torch.randn(2 * BATCH * steps, WIDTH)],
            callbacks=[type("Ticks", (transformers.TrainerCallback,), {"on_step_begin": staticmethod(meter.tick)})],
            zero=accelerate_zero.ZeroPlugin(stage),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    meter.report(f"Trainer step{', logging_steps=1' if logs else ''}, stage {stage}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=200)
    repeats = parser.parse_args().repeats
    if "RANK" not in os.environ:
        launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PLAIN_ZERO_LOG": "warning", "CUDA_VISIBLE_DEVICES": ""}
        sys.exit(subprocess.call([*launcher, *sys.argv], env=environment))

    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    count_exchanges()
    if dist.get_rank() == 0:
        print(f"{os.path.dirname(zero_core.__file__):52} {'requests':>9} {'exchanges':>9} {'ms':>9}")
    collectives("before anything is sharded", repeats)
    for stage in (2, 3):
        plain_loop(stage, repeats)
    collectives("after detach()", repeats)
    for loop, stage, logs in itertools.product((lightning_loop, trainer_loop), (2, 3), (False, True)):
        loop(stage, repeats, logs)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
