"""What the Trainer's strategy and Fabric's have in common. Each is this, then Lightning's DDPStrategy."""

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

import zero_core
from zero_core import ZeroConfig, adapter
from zero_core.adapter import deepspeed_files

_DDP_ARGUMENTS = {
    *("accelerator", "parallel_devices", "cluster_environment", "checkpoint_io", "precision_plugin", "precision"),
    *("process_group_backend", "start_method"),
}
_PRECISIONS = {"16-mixed": "fp16", "16-true": "fp16", "bf16-mixed": "bf16", "bf16-true": "bf16"}

Strategy: Any = object


def is_sharded(path: str | Path) -> bool:
    """Whether a checkpoint is for plain-zero to read. A single file is Lightning's own to load."""
    if str(path).startswith(("http://", "https://")):  # Such a server may answer for any name below the file's.
        return False
    return Path(path).expanduser().is_dir() or adapter.is_deepspeeds(path) or adapter.holds_checkpoint(path)


def _has_default_settings(scaler: torch.amp.GradScaler) -> bool:
    return scaler.state_dict() == torch.amp.GradScaler("cpu").state_dict()


class CommonMixin(Strategy):
    _package: str
    config: ZeroConfig
    _scaler_set = False  # a second fit keeps the scale

    def __init__(
        self,
        stage: int | None = None,
        config: str | Path | dict | ZeroConfig | None = None,
        *,
        sharded_checkpoints: bool = True,
        async_checkpoints: bool = False,
        adapter_only: bool = False,
        tensor_parallel_size: int | None = None,
        # Any field of ZeroConfig is a keyword. These are spelt out for LightningCLI, which reads the signature.
        master_weights: bool | None = None,
        bucket_mb: float | None = None,
        timeout: float | timedelta | None = None,
        hold_in_no_sync: bool | None = None,
        units: Sequence[str] | None = None,
        broadcast_buffers: bool | None = None,
        **kwargs: Any,
    ) -> None:
        ddp = {name: kwargs.pop(name) for name in _DDP_ARGUMENTS & kwargs.keys()}
        timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        named: dict[str, Any] = {
            "stage": stage,
            "master_weights": master_weights,
            "bucket_mb": bucket_mb,
            "timeout": timeout,
        }
        named |= {"hold_in_no_sync": hold_in_no_sync, "units": units, "broadcast_buffers": broadcast_buffers}
        self.config = adapter.make_config(config, **kwargs, **{k: v for k, v in named.items() if v is not None})
        super().__init__(timeout=timedelta(seconds=self.config.timeout), **ddp)
        self._sharded_checkpoints, self._asynchronous = sharded_checkpoints, async_checkpoints
        self._adapter_only = adapter_only
        self._snapshot: adapter.Snapshot | None = None
        if not (tensor_parallel_size is None or (type(tensor_parallel_size) is int and tensor_parallel_size > 0)):
            raise ValueError(f"tensor_parallel_size must be None or 1, 2, ..., not {tensor_parallel_size!r}.")
        if tensor_parallel_size is not None and self.config.device_mesh is not None:
            raise ValueError("Both tensor_parallel_size and device_mesh lay out the ranks. Keep one.")
        self._tensor_parallel_size = tensor_parallel_size
        self.device_mesh: DeviceMesh | None = None  # with a tensor_parallel_size, once the ranks are connected
        self._mesh_is_over: Any = None

    def setup_environment(self) -> None:
        super().setup_environment()
        size = self._tensor_parallel_size
        if size is None or self._mesh_is_over is torch.distributed.group.WORLD:
            return
        if self.world_size % size:
            raise ValueError(f"tensor_parallel_size={size} does not divide the {self.world_size} processes.")
        names = ("data_parallel", "tensor_parallel")  # as ModelParallelStrategy has them
        self.device_mesh = init_device_mesh(
            self.root_device.type, (self.world_size // size, size), mesh_dim_names=names
        )
        self.config = self.config.replace(device_mesh=self.device_mesh["data_parallel"])
        self._mesh_is_over = torch.distributed.group.WORLD

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """The ranks of a tensor-parallel group get the same batches."""
        if self._tensor_parallel_size is None:
            return super().distributed_sampler_kwargs
        return {"num_replicas": self._batches_at_once, "rank": self.global_rank // self._tensor_parallel_size}

    @property
    def _batches_at_once(self) -> int:
        return self.world_size // (self._tensor_parallel_size or 1)

    @property
    def zero_config(self) -> ZeroConfig:
        """Use this and not `config`, which is a dict in the subclass that stands in for `DeepSpeedStrategy`."""
        return self.config

    def _import(self, module: str) -> Any:
        return importlib.import_module(f"{self._package}.{module}")

    def _shard(self, model: nn.Module, plugin: Any, *optimizers: Optimizer) -> zero_core.Engine:
        precision, sections = _PRECISIONS.get(plugin.precision, "no"), self.zero_config.sections
        script = f"Lightning's precision={plugin.precision!r}"
        adapter.agreed("The precision", sections.precision, self.zero_config.source, precision, script)
        if sections.scaler is not None and getattr(plugin, "scaler", None) is not None and not self._scaler_set:
            # Lightning's default scaler gives way to DeepSpeed's defaults. One that the script has set up gives way
            # only to values in the file.
            if sections.scaler or _has_default_settings(plugin.scaler):
                plugin.scaler = deepspeed_files.LossScaler(self.root_device.type, **sections.scaler)
            self._scaler_set = True
        config = adapter.for_engine(
            self.zero_config, precision, self.root_device, autocast=plugin.precision.endswith("-mixed")
        )
        engine = zero_core.shard(model, *optimizers, config=config)
        model.to(self.root_device)  # for what is neither parameter nor buffer, such as the state of metrics
        return engine

    @contextlib.contextmanager
    def _stage_3_init(self, empty_init: bool | None) -> Iterator[None]:
        """Builds off the GPU, and in shards.

        The Trainer's `init_module` comes before the ranks are connected. Only rank 0's values count, so there the other
        ranks leave their memory untouched.
        """
        fabric = "lightning.fabric" if self._package.startswith("lightning.") else "lightning_fabric"
        skip_init = importlib.import_module(f"{fabric}.utilities.init")._EmptyInit
        emptied = WeakIdKeyDictionary()

        def to_meta(module: nn.Module, name: str, param: Any) -> Any:
            """Parameters alone, so that buffers and the state of metrics keep their values."""
            if type(param) is not nn.Parameter or param.is_meta:
                return None
            return emptied.setdefault(param, nn.Parameter(param.to("meta"), param.requires_grad))

        if empty_init:
            with nn.modules.module.register_module_parameter_registration_hook(to_meta):
                yield
        elif torch.distributed.is_initialized():
            with zero_core.sharded_init(self.zero_config):
                yield
        else:
            with skip_init(enabled=self.global_rank != 0):
                yield

    def _snapshot_for(self) -> adapter.Snapshot:
        self._snapshot = adapter.snapshot(self.zero_config)
        return self._snapshot

    def _save(self, tree: dict[str, Any], path: Any, storage_options: Any) -> Any:
        snapshot, self._snapshot = self._snapshot or self._snapshot_for(), None
        if storage_options is not None:
            raise TypeError("Sharded checkpoints take no storage_options. Set sharded_checkpoints=False to use them.")
        return snapshot.save(path, tree, adapter.random_state(self.root_device), self._asynchronous)

    def _open(self, path: Any, weights_only: bool | None, weights_alone: bool) -> adapter.Checkpoint | None:
        """None for a file, which is Lightning's own to load."""
        adapter.wait_for_saves()
        if not is_sharded(path):
            return None
        return adapter.open_checkpoint(self.zero_config, path, weights_only is False, weights_alone)
