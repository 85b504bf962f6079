"""Writes the loss, the learning rate and the script's own figures to TensorBoard, CSV files or Weights & Biases."""

import csv
import importlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from zero_core import ZeroError

from ._config import DeepSpeedConfig

__all__ = ["MonitorMaster"]

Writer = Callable[[str, float, int], None]  # takes a label, its value and the step


class MonitorMaster:
    """Only rank 0 writes."""

    def __init__(self, config: DeepSpeedConfig) -> None:
        sections = [section for section in _WRITERS if config.value(f"{section}.enabled")]
        self.enabled = bool(sections)
        self._writers = [_WRITERS[section](config) for section in sections if dist.get_rank() == 0]

    def write_events(self, event_list: Iterable[tuple[str, Any, int]]) -> None:
        for label, value, step in event_list:
            for write in self._writers:
                write(label, float(value), step)


def _folder(config: DeepSpeedConfig, section: str) -> Path:
    job = config.text(f"{section}.job_name") or "DeepSpeedJobName"
    folder = Path(str(config.text(f"{section}.output_path") or ""), str(job))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _import(module: str, section: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ZeroError(f"The config enables {section}. Run `pip install {section}`, or switch it off.") from error


def _tensorboard(config: DeepSpeedConfig) -> Writer:
    writer = _import("torch.utils.tensorboard", "tensorboard").SummaryWriter(_folder(config, "tensorboard"))

    def write(label: str, value: float, step: int) -> None:
        writer.add_scalar(label, value, step)
        writer.flush()

    return write


def _csv(config: DeepSpeedConfig) -> Writer:
    folder = _folder(config, "csv_monitor")

    def write(label: str, value: float, step: int) -> None:
        with (folder / f"{re.sub('[/ ]', '_', label)}.csv").open("a", newline="") as file:
            if file.tell() == 0:
                csv.writer(file).writerow(["step", label.rpartition("/")[2]])
            csv.writer(file).writerow([step, value])

    return write


def _wandb(config: DeepSpeedConfig) -> Writer:
    wandb = _import("wandb", "wandb")
    project = config.text("wandb.project") or "deepspeed"
    wandb.init(project=project, group=config.text("wandb.group"), entity=config.text("wandb.team"))
    return lambda label, value, step: wandb.log({label: value}, step=step)


_WRITERS = {"tensorboard": _tensorboard, "csv_monitor": _csv, "wandb": _wandb}
