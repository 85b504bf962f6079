"""Describes models and optimizers for a checkpoint, by parameter name. No tensor moves until the save."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .._base import torch_tensors
from .._base.errors import ZeroError
from .._base.torch_dtensors import local_of
from .._grads.sharded_tensor import ShardedTensor
from .._grads.split_tensor import SplitTensor
from .._optim.sharded_optimizer import CONVERTED
from .._params import init_shards
from .._params.param import PARAMS
from . import format, remote
from .late_optimizers import WaitingState, hyperparameters
from .libraries import library_configs
from .names import parameter_names, plain_name, sharded_models_in
from .save import SaveOptions, Saver
from .slices import LazySplit


class Snapshot:
    """Builds one checkpoint. One rank alone may."""

    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._notes: dict[str, dict] = {}
        self._buffers: dict[str, dict[str, Tensor]] = {}
        self._weights: dict[Tensor, ShardedTensor] = {}
        self._last_read: dict = {}
        self._models: list[nn.Module] = []

    def _weight(self, name: str, param: Tensor) -> ShardedTensor:
        if param not in self._weights:
            init_shards.gather([param], for_good=True)  # The lead writes it alone, when no rank can serve it.
            shard = self._saver.describe_weight(name, param, self._last_read)
            self._weights[param] = ShardedTensor.over(shard, shard.dtype)
        return self._weights[param]

    def model(self, model: nn.Module, path: str, adapter_only: bool = False) -> dict[str, Any]:
        """Its state dict. `path` is where that will be in the saved tree, as in "models/0"."""
        for sharded in sharded_models_in([model]):
            if sharded.store.damage:
                raise ZeroError(f"Nothing was saved, since an earlier {sharded.store.damage}")
        self._models.append(model)
        state, base = model.state_dict(keep_vars=True), {}
        buffers = {buffer for buffer in model.buffers() if not isinstance(buffer, DTensor)}
        scales = tuple(f"{name}." for name, param in model.named_parameters() if "quant_state" in vars(param))
        own = {name: value for name, value in state.items() if isinstance(value, Tensor) and value in buffers}
        frozen = [name for name, value in state.items() if isinstance(value, nn.Parameter) and not value.requires_grad]
        for name, value in list(state.items()):
            zparam = PARAMS.get(id(value))
            is_linked = zparam is not None and zparam.split is not None
            if isinstance(value, DTensor) and not is_linked:
                state[name] = self._weight(name, value)
            elif is_linked or (isinstance(value, nn.Parameter) and not torch_tensors.is_wrapper(value)):
                if adapter_only and not (value.requires_grad or (zparam and zparam.trainable)):
                    base[plain_name(name)] = state.pop(name)
                else:
                    state[name] = self._weight(name, value)
            elif name.startswith(scales):  # bitsandbytes saves these but cannot load them, so they have to match
                base[plain_name(name)] = state.pop(name) if adapter_only else value
        self._notes[path] = {
            "adapter_only": adapter_only,
            "base": self._saver.fingerprints(base),
            "frozen": [plain_name(name) for name in frozen],
            "libraries": library_configs(model),
        }
        self._buffers[path] = {plain_name(name): buffer for name, buffer in own.items()}
        return state

    def optimizer(self, optimizer: Optimizer, models: Sequence[nn.Module]) -> dict[str, Any]:
        """Its state dict, with names in place of positions."""
        converted, (names, loose) = CONVERTED.get(id(optimizer)), parameter_names(optimizer, models)
        saved = optimizer.state_dict() if converted is None else converted.state.lazy_state_dict()
        params = dict(enumerate(param for group in optimizer.param_groups for param in group["params"]))
        states = {key: self._state(state, params.get(key)) for key, state in saved["state"].items()}
        return saved | {
            "state": {names[key] if type(key) is int else key: state for key, state in states.items()},
            "param_groups": [
                group | {"params": [names[i] for i in group["params"]]} for group in saved["param_groups"]
            ],
            "class": type(optimizer).__name__,
            "built_with": hyperparameters(optimizer.defaults),
            "loose": {name: self._weight(name, param) for name, param in loose.items()},
        }

    def _state(self, state: Any, param: Tensor | None) -> Any:
        """That of a DTensor parameter is saved whole."""
        if (zparam := PARAMS.get(id(param))) is None or zparam.split is None:
            return state

        def whole(value: SplitTensor) -> Tensor:
            if not zparam.is_split:
                return local_of(value)
            return ShardedTensor.over(LazySplit(self._saver.slices, zparam, value.shard), value.dtype)

        return torch_tensors.tree_map_only(SplitTensor, whole, state)

    def save(
        self,
        folder: str | os.PathLike,
        tree: Any,
        own: Any = None,
        asynchronous: bool = False,
        any_classes: bool = False,
        after_commit: Callable[[], None] | None = None,
        on_each_machine: bool = False,
    ) -> Future[None]:
        """`own` is saved for each rank that calls this, and comes back at the same world size.

        `folder` may be a URL, unless `after_commit` is to add to it. `SaveOptions` has the other arguments.
        """
        models = sharded_models_in(self._models)
        if any(model.store.folder for model in models):  # A save in the background holds all its state in memory.
            asynchronous = False
        shared = {"state": tree, "models": self._notes}
        options = SaveOptions(asynchronous, any_classes, after_commit, on_each_machine)
        # `own` is pickled once the ranks have met, when a sharded tensor in it could no longer be gathered.
        own = format.map_leaves(lambda leaf, _: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, own)
        if format.is_url(folder) and after_commit is None:
            saving = self._save_to_url(str(folder), shared, own, options)
        else:
            saving = self._saver.save(format.as_path(folder), shared, own, self._buffers, options)
        for model in models:
            if isinstance(model.on_new_optimizer, WaitingState):
                model.on_new_optimizer.warn_of_save()
        return saving

    def _save_to_url(self, url: str, shared: Any, own: Any, options: SaveOptions) -> Future[None]:
        staged = remote.LocalCopy(url)
        options = options._replace(after_commit=staged.upload, on_each_machine=False)
        try:
            saving = self._saver.save(staged.folder, shared, own, self._buffers, options)
        except BaseException:
            staged.remove()
            raise
        saving.add_done_callback(lambda _: staged.remove())
        return saving
