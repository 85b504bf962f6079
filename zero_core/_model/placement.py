"""Decides each parameter's dtype, device and bucket, moves it there, and makes it plain again in the end."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._base import torch_modules, torch_tensors
from .._comm.coordinator import Coordinator
from .._grads.dot_grad import whole_gradient
from .._grads.reducer import GradReducer
from .._params import init_shards, stand_in
from .._params.bucket import Bucket, BucketKind
from .._params.exact import exact_values
from .._params.model_params import ModelParams
from .._params.param import ZeroParam
from .._params.split import even_numel, pieces_of
from .._stage3.units import find_units, resident_limit, takes_hooks
from .._stage3.unshard_manager import Unit, UnshardManager
from .._storage import machine
from .._storage.layout import dense_stride, split_by_size
from .._storage.streams import CopyStreams, PerDevice
from .admission import is_unusual, refuse_unusual
from .arrivals import Arrivals
from .estimate import offloaded


class Placer:
    """One for each model. Call its methods inside `internal()`."""

    def __init__(
        self,
        model: ModelParams,
        device: torch.device | None,
        coordinator: Coordinator,
        unshard: UnshardManager,
        reducer: GradReducer,
        copy_streams: PerDevice[CopyStreams],
    ) -> None:
        self._model = model
        self.device = device  # None leaves each tensor where it is.
        self._coordinator = coordinator
        self._comm = coordinator.comm
        self._unshard = unshard
        self._reducer = reducer
        self._copy_streams = copy_streams
        self.units: dict[nn.Module, Unit] = {}
        self._cast_by_user: set[ZeroParam] = set()  # `param_dtype` no longer applies to these.
        self.trained: list[Tensor] = []  # by optimizers that `shard` has yet to convert
        self.was_never_whole = False  # whether some of the model came from `sharded_init`

    def place(self, zparams: list[ZeroParam], trainable: set[ZeroParam], cast: bool = True) -> None:
        """Gives them new buckets. All ranks call it with the same ones. It holds one bucket whole at a time."""
        arrivals = Arrivals(zparams, self._comm)
        if arrivals.alike:
            self.was_never_whole = self._model.store.memory_is_short = True
            trained = {*self.trained, *(p for optimizer in self._model.optimizers for p in optimizer.params())}
            idle = {z for z in arrivals.alike if z in trainable and z.public not in trained and z.param.itemsize == 2}
            self._model.late_masters.lacking |= idle
        grads = {zparam: whole_gradient(zparam.param.grad) for zparam in zparams if zparam.param.grad is not None}
        by_kind: dict[BucketKind | None, list[ZeroParam]] = {}
        for zparam, kind in self._kinds(zparams, trainable, cast):
            by_kind.setdefault(kind, []).append(zparam)

        for zparam in zparams:
            zparam.param.grad = None
            if zparam.bucket is None and is_quantised(zparam.param):
                self._move_quantised(zparam)
        for bucket in {zparam.bucket for zparam in zparams if zparam.bucket}:
            self._unshard.remove_bucket(bucket)
        arrivals.gather(by_kind.get(None, []))
        for zparam, value in exact_values(by_kind.pop(None, ())):
            self._leave_whole(zparam, value)
        for kind, members in by_kind.items():
            assert kind is not None
            limit = self._model.bucket_bytes if kind.unit is None else float("inf")
            for run in split_by_size(((z, even_numel(z.public) * kind.dtype.itemsize) for z in members), limit):
                self._make_bucket(kind, run, arrivals)
                machine.note_freed(sum(zparam.param.nbytes for zparam in run))

        for zparam, grad in grads.items():
            zparam.param.grad = grad.to(zparam.param.device, zparam.param.dtype)
        self.units = {module: unit for module, unit in self.units.items() if unit.buckets}
        self._coordinator.forget_plans()

    def _make_bucket(self, kind: BucketKind, zparams: list[ZeroParam], arrivals: Arrivals) -> None:
        arrivals.gather(zparams)
        by_param = dict(exact_values(zparams))
        values = [by_param.pop(zparam) for zparam in zparams]
        alike = kind.pieces == 1 and arrivals.make_alike(zparams, values, kind.device)
        stream = self._copy_streams[kind.device].to_device if kind.streamed else None
        with machine.all_threads(kind.offloaded or kind.streamed):
            bucket = Bucket(
                kind, zparams, values, alike, self._coordinator, self._reducer.launch, self._model.store, stream
            )
        layouts = bucket.layout.params
        if kind.unit is None:
            for zparam, layout in zip(zparams, layouts):
                zparam.enter_bucket(bucket, layout, None)
                zparam.bind()
        else:
            stand_ins = stand_in.make(zparams, [layout.shape for layout in layouts], kind.dtype, kind.device)
            for zparam, layout, data in zip(zparams, layouts, stand_ins):
                zparam.enter_bucket(bucket, layout, data)
            self._unshard.add_bucket(bucket)
        for zparam in zparams:
            if kind.trainable and kind.dtype == torch.float16:
                zparam.param.grad_dtype = None  # This lets `.grad` be fp32, as GradScaler demands.
            zparam.hook_autograd()

    def forget(self) -> None:
        """After the model has left."""
        self.units = {}
        self._cast_by_user = set()

    # Deciding

    def _kinds(
        self, zparams: list[ZeroParam], trainable: set[ZeroParam], cast: bool
    ) -> Iterator[tuple[ZeroParam, BucketKind | None]]:
        """None for a parameter that needs no bucket."""
        config = self._model.config
        castable = self._castable(zparams) if cast and config.param_dtype else set()
        unit_modules = self._unit_modules()
        in_cpu_memory = offloaded([zparam.public for zparam in self._model.zparams if zparam in trainable], config)
        for zparam in zparams:
            param, trains = zparam.param, zparam in trainable
            if is_unusual(param):
                if trains:
                    refuse_unusual(zparam.name, param)
                continue
            dtype, master_dtype = self._dtypes(zparam, trains, zparam in castable)
            unit = None
            if (module := unit_modules.get(zparam.public)) is not None:
                unit = self.units.get(module) or self.units.setdefault(module, Unit(self._unshard))
            if not trains and unit is None and dtype == zparam.stored_dtype:
                yield zparam, None
                continue
            is_offloaded = zparam.public in in_cpu_memory
            is_streamed = config.offload_params and unit is not None and (is_offloaded or not trains)
            device, pieces = self._device_for(zparam), pieces_of(zparam.public)
            yield zparam, BucketKind(device, dtype, master_dtype, trains, unit, is_offloaded, is_streamed, pieces)

    def _dtypes(self, zparam: ZeroParam, trains: bool, castable: bool) -> tuple[torch.dtype, torch.dtype]:
        """To compute with, and of the master."""
        config, param = self._model.config, zparam.param
        if zparam.bucket is not None and param.dtype != zparam.bucket.kind.dtype:
            zparam.stored_dtype = param.dtype
            self._cast_by_user.add(zparam)
        elif zparam.bucket is None and zparam.original is None:
            zparam.stored_dtype = param.dtype
        stored = zparam.stored_dtype
        if not _is_plain_float(param):
            return stored, stored
        dtype = config.param_dtype if config.param_dtype and castable and zparam not in self._cast_by_user else stored
        if trains and not (dtype == stored and zparam in self._model.late_masters.lacking):
            return dtype, torch.promote_types(stored, torch.float32) if config.master_weights else dtype
        loses_nothing = torch.promote_types(stored, dtype) == dtype
        return dtype, dtype if loses_nothing else stored

    def _device_for(self, zparam: ZeroParam) -> torch.device:
        stays = self.device is None or zparam.loose or zparam.no_longer_fits()  # The user has moved it, perhaps.
        return zparam.param.device if stays else self.device  # type: ignore[return-value]

    def _unit_modules(self) -> dict[Tensor, nn.Module]:
        """For each parameter that is to be released, the module whose unit it is in."""
        module, config = self._model.module, self._model.config
        if config.stage < 3:
            return {}
        scripted = {param for inner in module.modules() if not takes_hooks(inner) for param in inner.parameters()}
        small = resident_limit(module.parameters(), config.resident_fraction)
        found: dict[Tensor, nn.Module] = {}
        for unit_module, whole in find_units(module, config):
            for param in unit_module.parameters(recurse=whole):
                if param.numel() > small and param not in scripted:
                    found.setdefault(param, unit_module)
        return found

    def _castable(self, zparams: list[ZeroParam]) -> set[ZeroParam]:
        if not zparams:
            return set()
        modules = filter(_matches_its_buffers, self._model.module.modules())
        exempt = {param for module in modules for param in module.parameters()}
        return {z for z in zparams if _is_plain_float(z.param) and not z.loose and z.public not in exempt}

    def cast_new_params(self, dtype: torch.dtype) -> None:
        """A new layer must run before the ranks next meet and give it a bucket. This needs no communication."""
        for zparam in self._castable([z for z in self._model.zparams if not z.id and z.bucket is None]):
            if zparam.param.dtype != dtype:
                init_shards.gather([zparam.param], for_good=True)
                zparam.original = zparam.param.data
                zparam.stored_dtype = zparam.param.dtype
                zparam.param.data = zparam.original.to(dtype)
                zparam.hook_autograd()

    # Parameters without a bucket

    def _move_quantised(self, zparam: ZeroParam) -> None:
        """The scales of a bitsandbytes weight stay whole on every rank, and must be rank 0's like the weight."""
        param = zparam.param
        if self.device is not None and param.device != self.device:
            param.data = param.to(self.device).data
            zparam.stored_dtype = param.dtype
        state = getattr(param, "quant_state", None)
        for holder in (param, state, getattr(state, "state2", None)):
            for name, value in sorted(vars(holder).items()) if holder is not None else ():
                if isinstance(value, Tensor) and name != "CB":  # CB is the weight itself.
                    self._comm.broadcast_(value)

    def _leave_whole(self, zparam: ZeroParam, value: Tensor) -> None:
        if zparam.param.is_meta:  # It is loose, and still to be made by its own model's shard().
            return
        value = value.to(self._device_for(zparam), zparam.stored_dtype)
        if value.stride() != dense_stride(value):
            value = value.contiguous()
        (self._comm.same_slice if zparam.is_split else self._comm).broadcast_(value)
        zparam.leave(value)
        zparam.hook_autograd()

    def restore(
        self, zparams: Iterable[ZeroParam], device: torch.device | None, then: Callable[[Tensor], Any] | None = None
    ) -> None:
        """Makes them plain parameters that plain-zero no longer knows, whole on every rank. All ranks call it.

        `then` is given each as soon as it is plain.
        """
        for zparam, value in exact_values(zparams):
            param, bucket = zparam.param, zparam.bucket
            grad: Any = None if param.grad is None else whole_gradient(param.grad)
            param.grad = None
            zparam.forget()
            if zparam.original is not None:
                zparam.leave(value)
            elif bucket is not None:
                dtype = zparam.stored_dtype if param.dtype == bucket.kind.dtype else param.dtype
                zparam.leave(value.to(device, dtype))
                self._unshard.remove_bucket(bucket)
                _reset_grad_dtype(param)
            if device is not None and param.device != device and not param.is_meta:
                param.data = param.to(device).data
            param.grad = None if grad is None else grad.to(param.device, param.dtype)
            if zparam.split is not None:
                zparam.split.unlink()
            elif then is not None:
                then(param)


def _reset_grad_dtype(param: nn.Parameter) -> None:
    if param.is_floating_point() and param.grad_dtype is None and not torch_tensors.has_hooks(param):
        with contextlib.suppress(RuntimeError):  # A graph still holds it. Any gradient dtype is then accepted.
            torch_tensors.renew(param, param.data)


def _is_plain_float(param: Tensor) -> bool:
    return param.is_floating_point() and param.itemsize > 1 and not is_quantised(param) and not is_unusual(param)


def _matches_its_buffers(module: nn.Module) -> bool:
    """Layers that compute with a parameter and a buffer together: BatchNorm, spectral normalisation."""
    spectral = "weight_u" in dict(module.named_buffers(recurse=False))
    parametrized = isinstance(module, parametrize.ParametrizationList) and any(True for _ in module.buffers())
    return isinstance(module, torch_modules.NormLayer) or spectral or parametrized


def is_quantised(param: Tensor) -> bool:
    return "quant_state" in vars(param) or "SCB" in vars(param)
