"""The life of a sharded model: it is attached, laid out anew whenever its parameters change, and detached."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base import torch_modules
from .._base.modes import internal
from .._comm.requests import Phase
from .._grads.dot_grad import require_same_gradients
from .._grads.sharded_tensor import ShardedTensor
from .._hooks import Hook
from .._optim import step_hooks
from .._optim.sharded_optimizer import ShardedOptimizer
from .._params import model_params
from .._params.buffers import BufferBroadcast
from .._params.model_params import ModelParams
from .._params.param import PARAMS, ZeroParam, hook_swapped_again
from .._params.split import even_numel
from .._stage3 import module_hooks
from .._stage3.units import takes_hooks
from .._storage.offload_store import OffloadStore
from ..config import ZeroConfig
from . import admission, dtensors, meta_init, precision_hooks, save_pretrained, saved_dtype
from .auto_offload import AutoOffload
from .memory import Memory, measure
from .placement import Placer
from .same_on_all_ranks import require_same, require_same_model
from .services import Services
from .sleep import Sleep

_SMALLEST_CPU_BUCKET = 2**20  # bytes
_SMALLEST_GPU_BUCKET = 2**24  # A smaller one costs more CPU time than it hides.

_SHARDED: weakref.WeakValueDictionary[int, "ShardedModel"] = weakref.WeakValueDictionary()  # by id() of `params`


def sharded_model_of(params: ModelParams) -> "ShardedModel":
    return _SHARDED[id(params)]


class ShardedModel:
    def __init__(
        self,
        module: nn.Module,
        config: ZeroConfig,
        services: Services,
        device: torch.device | None,
        store: OffloadStore,
    ) -> None:
        self.services = services
        self._coordinator = services.coordinator
        self._comm = services.comm
        self._gradients = gradients = services.gradients
        self._unshard = services.unshard
        self.id = 0  # set by `attach`
        on_gradient = gradients.accumulator.on_gradient
        bucket_bytes, link = _bucket_bytes(module, config, device), functools.partial(dtensors.link, comm=self._comm)
        join = services.saver.slices.request_weight
        self.params = ModelParams(module, config, store, bucket_bytes, on_gradient, self._ask_relayout, link, join)
        streams = services.offloading.streams
        self.placer = Placer(self.params, device, self._coordinator, self._unshard, gradients.reducer, streams)
        self._casts_inputs = config.param_dtype is not None  # until the user casts the model
        self._hooks = contextlib.ExitStack()
        self._sleep = Sleep(self.params)
        self._auto_offload: AutoOffload | None = None
        _SHARDED[id(self.params)] = self

    def attach(
        self, predecessors: list["ShardedModel"], init: Callable[[nn.Module], Any] | None, trained: list[Tensor]
    ) -> None:
        """Takes in the model, straight from the buckets of the engines that it replaces. All ranks call it."""
        model, module, services = self.params, self.params.module, self.services
        services.init_keeper.put_away(retries=float("inf"))
        services.fence.switch_on()
        services.meet("shard()")
        services.init_keeper.free_dropped()
        self._comm.find_machines()
        is_on_meta = require_same_model(module, model.config, self._comm)
        model.bucket_bytes = self._comm.exchange(model.bucket_bytes)[0]
        self.id = self._coordinator.register(self)
        model.id = self._coordinator.register(model)
        if model.config.offload_fraction == "auto":
            self._auto_offload = AutoOffload(model, services)
        for old in predecessors:
            self.placer.was_never_whole |= old.placer.was_never_whole
            old.close(keep=set(module.parameters()), plain_state=False)
        blanks = meta_init.fill_with_nan(module, self.placer.device or torch.device("cpu"))
        services.models.add(model)
        with internal():
            self._take_over_params()
            torch_modules.map_buffers(module, lambda buffer: buffer.to(self.placer.device))
            self.placer.trained = trained
            self._relayout(cast=not is_on_meta)
            self.placer.trained = []
            for buffer in module.buffers():
                self._comm.broadcast_(buffer)
        if is_on_meta:
            meta_init.initialise(model, blanks, init, self.placer.device, self._coordinator, self._unshard)
            if model.config.param_dtype is not None:  # This comes only now, so that the masters get every bit.
                with internal():
                    self.placer.place(model.zparams, {zparam for zparam in model.zparams if zparam.trainable})
                self._install_hooks()
        _update_global_hooks()

    def _take_over_params(self) -> None:
        """From engines that have been closed, and from those that knew them only through an optimizer."""
        model, losers = self.params, set()
        for name, param in model.module.named_parameters():
            zparam = PARAMS.get(id(param))
            if zparam is not None and (zparam.loose or not zparam.model.id):
                losers.add(zparam.model)
                zparam.model, zparam.name, zparam.id, zparam.loose = model, name, 0, False
                model.zparams.append(zparam)
        for loser in losers:
            loser.zparams = [zparam for zparam in loser.zparams if zparam.model is loser]

    def close(
        self, keep: set[Tensor], plain_state: bool, device: torch.device | None = None, lazily: bool = False
    ) -> None:
        """Makes all parameters but `keep` plain again. All ranks call it.

        `lazily` leaves them as `sharded_init` does: in shards, until they are used.
        """
        model = self.params
        model.wake()
        with internal():
            require_same_gradients(self.services.registry, model.zparams)
        self._unshard.unwind()
        for optimizer in model.live_optimizers():
            optimizer.remove_model(model, plain_state, device)
        self._hooks.close()
        with internal():
            keeper = self.services.init_keeper
            leaving = [zparam for zparam in model.zparams if zparam.public not in keep]
            keep_in_shards = functools.partial(keeper.add, store=OffloadStore(), rank_0_wins=None)
            self.placer.restore(leaving, device, keep_in_shards if lazily else None)
            if lazily:
                keeper.put_away()
                self._coordinator.meet("detach()")
            if device is not None:
                torch_modules.map_buffers(model.module, lambda buffer: buffer.to(device))
        model.zparams = [zparam for zparam in model.zparams if zparam.public in keep]
        model.id = 0
        self.placer.forget()
        self.services.models.discard(model)
        self._coordinator.forget_plans()
        model_params.search_all_again()

    def detach(self, device: torch.device | None, plain_state: bool, lazily: bool = False) -> None:
        """All ranks call it."""
        self._gradients.settle([self.params], refresh=False)  # A rank may have cast or moved its own copy.
        self._coordinator.meet("detach()")
        self.close(set(), plain_state, device, lazily)
        self.services.fence.go_last_if_idle()
        self.params.on_new_optimizer = None
        _update_global_hooks()

    def keeping_gathered(self) -> contextlib.AbstractContextManager:
        units = list(self.placer.units.values())
        return self._unshard.keeping(units) if units else contextlib.nullcontext()

    def sleep(self) -> None:
        """One rank alone may call it."""
        self._gradients.settle()
        self._unshard.end_pass()
        self._unshard.free_buffers()
        self.services.offloading.drop_prefetched()
        self._sleep.begin()

    def memory(self) -> Memory:
        offloading = self.services.offloading
        return measure(self.params, offloading.gradients)

    # Following changes

    def _ask_relayout(self) -> None:
        self._coordinator.request(Phase.RELAYOUT, self._relayout)

    def _relayout(self, cast: bool = True) -> None:
        """A request. Parameters that are new, unfrozen, resized or recast get a bucket, and replaced ones leave."""
        model = self.params
        model.wake()
        self._undo_lone_casts()
        self._gradients.publish()
        self._unshard.release_all()
        model.scan(search=True)
        changed = [zparam for zparam in model.zparams if not zparam.id or zparam.no_longer_fits()]
        require_same("parameters", [f"{z.name} {list(z.public.shape)} {z.param.dtype}" for z in changed], self._comm)
        new = {zparam for zparam in changed if not zparam.id}
        for zparam in changed:
            zparam.id = zparam.id or self._coordinator.register(zparam)

        unfrozen, replaced = self._agree_on_unfrozen_and_replaced(new)
        admission.check_ignored_by_ddp(model.module, {zparam.public for zparam in unfrozen}, self._comm)
        model.late_masters.grant(unfrozen | replaced)
        moving = {*changed, *unfrozen, *replaced}
        for bucket in {zparam.bucket for zparam in moving if zparam.bucket}:  # Their old buckets are given up whole.
            moving.update(other for other in bucket.members if other.model is model)
        require_same_gradients(self.services.registry, [zparam for zparam in model.zparams if zparam in moving])
        self.placer.restore([zparam for zparam in model.zparams if zparam in replaced], None)
        model.zparams = [zparam for zparam in model.zparams if zparam not in replaced]
        trainable = {zparam for zparam in moving if zparam in unfrozen or (zparam.trainable and zparam not in new)}
        self.placer.place([zparam for zparam in model.zparams if zparam in moving], trainable, cast)
        self._install_hooks()

    def _agree_on_unfrozen_and_replaced(self, new: set[ZeroParam]) -> tuple[set[ZeroParam], set[ZeroParam]]:
        """`requires_grad` may differ between ranks, as when each runs another adapter, so one rank's word is enough."""
        model = self.params
        to_train = [z.id for z in model.zparams if z.wants_training() and (z in new or not z.trainable)]
        to_train += [zparam.id for zparam in model.late_masters.wanted]
        if {zparam.public for zparam in model.zparams if not zparam.loose}.difference(model.module.parameters()):
            model.live_optimizers()  # One that was dropped must not keep a replaced layer alive.
        members = model.members()
        reports = self._comm.exchange((to_train, [z.id for z in model.zparams if z.public not in members]))
        unfrozen = {key for keys, _ in reports for key in keys}
        replaced = set.intersection(*(set(keys) for _, keys in reports))
        return {z for z in model.zparams if z.id in unfrozen}, {z for z in model.zparams if z.id in replaced}

    def _undo_lone_casts(self) -> None:
        """A cast to the stored dtype does nothing to an unsharded model, so a rank may make it without the rest."""
        cast = [z for z in self.params.zparams if z.bucket and z.bucket.kind.dtype != z.param.dtype == z.stored_dtype]
        everywhere = set.intersection(*map(set, self._comm.exchange([zparam.id for zparam in cast])))
        for zparam in cast:
            if zparam.id not in everywhere:
                param, grad = zparam.param, zparam.param.grad
                zparam.before_load(param.data)
                param.grad = None
                param.data = param.data.to(zparam.home.kind.dtype)
                if isinstance(grad, ShardedTensor):
                    param.grad = ShardedTensor.over(grad.shard, param.dtype)
                elif grad is not None:
                    param.grad = grad.to(param.dtype)
                zparam.hook_autograd()
                self._casts_inputs = True

    # Hooks

    def _install_hooks(self) -> None:
        model, root = self.params, self.params.module
        self._hooks.close()
        dtensors.install(model, self._hooks)
        precision_hooks.install(model, self._comm.groups, self._hooks)
        if model.config.param_dtype is not None:
            saved_dtype.install()
        if model.config.stage == 3:
            save_pretrained.install()
            module_hooks.install(root, model.config, self._unshard, self._hooks)
        parts = _children_with_parameters(root)
        entries = {root, *parts} if type(root).forward is nn.Module.forward else {root}
        # A training step may bypass the root, and `merge_and_unload` takes a model out of its wrappers.
        wrapped = [inner for part in parts for inner in _wrapped_by(part)]
        for module in filter(takes_hooks, dict.fromkeys((root, *parts, *wrapped))):
            if any(True for _ in module.parameters()):
                hook = Hook(self._before_module, module in entries)
                self._hooks.enter_context(module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
        model.buffers = BufferBroadcast(root) if model.config.broadcast_buffers else None

    def _before_module(self, is_entry: bool, module: nn.Module, args: tuple, kwargs: dict | None = None) -> Any:
        if kwargs is None:  # A library has copied this hook to a module of its own, as torch.ao does.
            return None
        config = self.params.config
        if torch.compiler.is_compiling():
            _cast_new_layers()
        elif is_entry or not self.params.scanned:
            self._before_forward()
        is_narrow = config.param_dtype in (torch.bfloat16, torch.float16)
        is_wanted = config.sections.casts_inputs and not config.sections.autocast
        if is_entry and is_narrow and self._casts_inputs and is_wanted:
            return precision_hooks.cast_inputs(config.param_dtype, args, kwargs)  # type: ignore[arg-type]
        return None

    def _before_forward(self) -> None:
        model, services = self.params, self.services
        if model.config.stage == 3:
            services.unshard.leave_interrupted()
        services.fence.start_of_forward()
        if self._auto_offload is not None:
            self._auto_offload.before_forward()
        services.offloading.before_forward()
        for optimizer in model.optimizers:
            optimizer.recover()
        model.tree.look_for_unannounced()
        self._scan_and_cast()
        hook_swapped_again(model.zparams)
        model.scanned = True

    def _scan_and_cast(self) -> None:
        model, dtype = self.params, self.params.config.param_dtype
        if model.scan() and dtype is not None:
            with internal():
                if self._casts_inputs:
                    self.placer.cast_new_params(dtype)
                self._casts_inputs = any(zparam.param.dtype == dtype for zparam in model.zparams)

    def hook_new_layers(self, module: nn.Module) -> None:
        """Until the next relayout. They may run by themselves, as a new head on cached features does."""
        for layer in filter(takes_hooks, module.modules()):
            if any(id(param) not in PARAMS for param in layer.parameters(recurse=False)):
                self._hooks.enter_context(layer.register_forward_pre_hook(Hook(self._before_new_layer)))

    def _before_new_layer(self, *_: Any) -> None:
        if torch.compiler.is_compiling():
            _cast_new_layers()
        elif self.params.tree.has_changed:
            self._scan_and_cast()


@torch.compiler.assume_constant_result
def _cast_new_layers() -> None:
    """A compiled forward runs no hook of ours. But a new layer has it traced again, and then Dynamo calls this."""
    for model in model_params.attached_models():
        model.tree.look_for_unannounced()
        if model.tree.has_changed and model.config.param_dtype is not None:
            sharded_model_of(model)._scan_and_cast()


def _children_with_parameters(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if any(True for _ in child.parameters())]


def _wrapped_by(module: nn.Module) -> Iterator[nn.Module]:
    """The child that has all its parameters, that one's, and so on."""
    while len(children := _children_with_parameters(module)) == 1 and not list(module.parameters(recurse=False)):
        yield (module := children[0])


def _bucket_bytes(module: nn.Module, config: ZeroConfig, device: torch.device | None) -> float:
    """Even a small model gets several buckets, or nothing would overlap.

    Backward holds about six at a time, so a model that is offloaded to save memory gets more and smaller ones.
    """
    trained = [param for param in module.parameters() if param.requires_grad]
    size = sum(even_numel(param) * (config.param_dtype or param.dtype).itemsize for param in trained)
    on_gpu = device.type != "cpu" if device else any(not param.is_cpu for param in module.parameters())
    smallest = _SMALLEST_GPU_BUCKET if on_gpu else _SMALLEST_CPU_BUCKET
    count = 32 if config.offload_optimizer else 8
    return min(config.bucket_mb * 2**20, max(size / count, smallest))


_global_hooks: list[contextlib.ExitStack] = []


def _update_global_hooks() -> None:
    """They tell of new parameters and of unknown optimizers, and are set only while some model is sharded."""
    needed = any(sharded.params.id for sharded in _SHARDED.values())
    if needed and not _global_hooks:
        _global_hooks.append(undo := contextlib.ExitStack())
        torch_modules.hook_registrations(_on_registration, undo)
        step_hooks.install(_convert, undo)
    elif _global_hooks and not needed:
        _global_hooks.pop().close()


def _on_registration(parent: nn.Module, name: str, child: Any) -> None:
    if torch.compiler.is_dynamo_compiling():  # A forward that slices a ModuleList makes a new one, which is no layer.
        return
    for model in model_params.attached_models():
        if model.tree.note_registration(parent, child) and isinstance(child, nn.Module):
            sharded_model_of(model).hook_new_layers(child)


def _convert(optimizer: Optimizer, model: ModelParams) -> ShardedOptimizer:
    return sharded_model_of(model).services.convert(optimizer, model)
