"""Every private torch API and undocumented behaviour that the core relies on. tests/test_torch_api.py checks each."""

import contextlib
import functools
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim import optimizer as _optimizer
from torch.utils import _foreach_utils, _python_dispatch, _pytree

tree_map_only = _pytree.tree_map_only
tree_leaves = _pytree.tree_leaves
make_wrapper = Tensor._make_wrapper_subclass
no_torch_function = torch._C._disabled_torch_function_impl
foreach_add_ = torch._foreach_add_
unguarded = torch._C.DisableTorchFunctionSubclass
unseen = torch._C.DisableTorchFunction  # by modes too
NormLayer = nn.modules.batchnorm._NormBase


def group_exists(group: Any) -> bool:
    return group in torch.distributed.distributed_c10d._world.pg_map


def group_includes(group: Any, ranks: list[int]) -> bool:
    members = torch.distributed.distributed_c10d._world.pg_group_ranks.get(group, ())
    return len(members) >= len(ranks) and all(map(members.__contains__, ranks))


def cpu_backend(group: Any) -> Any:
    """It has the group's collectives, and they do not pass through the dispatcher."""
    return group._get_backend(_CPU)


_CPU = torch.device("cpu")
_COLLECTIVES = """allreduce_ allreduce_coalesced_ broadcast_ reduce_ allgather_ _allgather_base_ allgather_coalesced_
allgather_into_tensor_coalesced_ reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ gather_ scatter_
alltoall_ alltoall_base_ barrier monitored_barrier_""".split()


@functools.cache
def intercept_collectives(before: Callable[[Any, str, bool], None], before_shutdown: Callable[[Any], None]) -> Any:
    """From now on each collective first calls `before` with its group, its name, and whether the caller blocks.

    `destroy_process_group` shuts the groups down one by one, and calls `before_shutdown` for each.
    """
    library, key = torch.library.Library("c10d", "IMPL"), torch._C.DispatchKey.BackendSelect
    below, group_class = torch._C._dispatch_keyset_full_after(key), torch.distributed.ProcessGroup

    def intercept(op: Any) -> None:
        names = [argument.name for argument in op._schema.arguments]
        group_at, name = names.index("process_group"), op.overloadpacket.__name__.strip("_")
        async_at = names.index("async_op") if "async_op" in names else None

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            # The dispatcher leaves out last arguments that have their default, which for async_op is True.
            blocking = async_at is None or (async_at < len(args) and not args[async_at])
            before(group_class.unbox(args[group_at]), name, blocking)
            return op.redispatch(keys & below, *args, **kwargs)

        library.impl(op, kernel, "BackendSelect", with_keyset=True)

    for name in _COLLECTIVES:
        intercept(getattr(torch.ops.c10d, name).default)

    shut_down = group_class.shutdown

    def shutdown(group: Any) -> None:
        before_shutdown(group)
        shut_down(group)

    group_class.shutdown = shutdown  # type: ignore[method-assign, assignment]
    return library  # the cache keeps it, and so the kernels, alive


_groups_made: Counter[str] = Counter()


def group_among(parent: Any, ranks: list[int], **options: Any) -> Any:
    """`new_group`, called by its members alone. Torch would name it by how many groups each has, which may differ."""
    c10d = torch.distributed.distributed_c10d
    family = f"plain_zero_{parent.group_name}_{zlib.crc32(str(ranks).encode())}"
    _groups_made[family] += 1
    stock, name = c10d._process_group_name, f"{family}_{_groups_made[family]}"
    c10d._process_group_name = lambda *_, **__: name  # type: ignore[assignment]
    try:
        return c10d.new_group(ranks, use_local_synchronization=True, **options)
    finally:
        c10d._process_group_name = stock


def launched_together(group: Any) -> contextlib.AbstractContextManager:
    """Collectives of one kind in here become one launch. Its value then has their `wait`."""
    return torch.distributed._coalescing_manager(group, async_ops=True)


_UNPROFILED = contextlib.nullcontext()


def profiled(name: str) -> contextlib.AbstractContextManager:
    """A named range in torch.profiler, which costs next to nothing while none runs."""
    if not torch.autograd.profiler._is_profiler_enabled:
        return _UNPROFILED
    return torch.profiler.record_function(f"plain_zero::{name.lstrip('_')}")


# Autograd

backward_id = torch._C._current_graph_task_id  # -1 outside backward
running_node = torch._C._current_autograd_node
push_saved_hooks = torch._C._autograd._push_saved_tensors_default_hooks
pop_saved_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
saved_hooks_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Runs when the current backward ends without an error. A reentrant segment counts as a backward of its own."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def active_saved_hooks() -> tuple[Callable, Callable] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[attr-defined]


def accumulator(param: Tensor) -> Any:
    """The node that adds into `param.grad`. It stays the same while it is held, also if the parameter is frozen."""
    with unseen(), torch.inference_mode(False), torch.enable_grad():
        wanted = param.requires_grad
        param.requires_grad_(True)
        node = torch.autograd.graph.get_gradient_edge(param).node
        param.requires_grad_(wanted)
    return node


def references(grads: tuple) -> tuple[int, ...]:
    """In a node's pre-hook: those from C++ and Python to its gradient, the memory, and the base if it is a view.

    Empty unless the gradient is an ordinary tensor that has its memory to itself, as far as the storage can tell.
    """
    grad: Any = grads[0]
    if type(grads[0]) is not Tensor or grad.is_inference() or not (storage := storage_id(grad)):
        return ()
    counts = grad._use_count(), sys.getrefcount(grad), torch._C._storage_Use_Count(storage)
    if not _fills_own_memory(grad):  # only now, since asking adds a reference to the storage
        return ()
    return counts if (base := grad._base) is None else (*counts, base._use_count(), sys.getrefcount(base))


def _fills_own_memory(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()  # not resizable if it is NumPy's, from DLPack, or a CUDA graph's output
    return storage.resizable() and storage.nbytes() == tensor.nbytes


def references_of_new_gradients() -> list[tuple[int, ...]]:
    """What `references` gives when nothing else can reach a gradient. It depends on torch's and Python's versions."""
    found: list[tuple[int, ...]] = []
    with internal(), torch.enable_grad():
        param = torch.ones(2, 2, device="cpu", requires_grad=True)
        node = accumulator(param)
        node.register_prehook(lambda grads: found.append(references(grads)))
        for used in (param, param.t()):
            used.neg().backward(torch.ones_like(param))
    return found


def version(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has none
        return 0


class internal:
    """For the engine's own tensor work, wherever it interrupts the user's.

    No autograd, autocast or inference tensors, no gathering on touch, and unseen by modes such as selective
    checkpointing. Never run the user's code inside it.
    """

    __slots__ = ("autocast", "functions", "grad", "rare")  # entered often, so it does as little as it can

    def __enter__(self) -> None:
        self.functions, self.rare = unseen(), None
        self.functions.__enter__()
        if (inference := torch.is_inference_mode_enabled()) or torch._C._len_torch_dispatch_stack():
            self.rare = contextlib.ExitStack()
            if inference:
                self.rare.enter_context(torch.inference_mode(False))
            self.rare.enter_context(_python_dispatch._disable_current_modes())
        self.autocast = torch._C._DisableAutocast() if torch._C._is_any_autocast_enabled() else None
        if self.autocast is not None:
            self.autocast.__enter__()
        self.grad = torch.is_grad_enabled()
        if self.grad:
            torch._C._set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        if self.grad:
            torch._C._set_grad_enabled(True)
        if self.autocast is not None:
            self.autocast.__exit__(None, None, None)
        if self.rare is not None:
            self.rare.close()
        self.functions.__exit__(None, None, None)


# Tensors


def own_storage(flat: Tensor, offset: int, numel: int) -> torch.UntypedStorage:
    """Part of `flat`'s memory as a storage of its own.

    Savers then see separate tensors, not one shared block, and a weak reference to it tells whether an alias is left.
    """
    size = flat.element_size()
    return flat.untyped_storage()[offset * size : (offset + numel) * size]


def concatenated(tensors: list[Tensor]) -> Tensor:
    """Tensors of any shapes, end to end. A single one is not copied if its memory is just its own."""
    with torch._C._AutoDispatchBelowADInplaceOrView():  # its views then cost half as much
        flat = torch._C._nn.flatten_dense_tensors(tensors)
    if len(tensors) > 1:
        return flat
    return flat.resolve_conj().resolve_neg() if _fills_own_memory(flat) else flat.clone()


def raw_stream(device_index: int) -> int:
    """The current stream's `cuda_stream`, far quicker than by `torch.cuda.current_stream()`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def holders(tensor: Tensor) -> int:
    """How many tensors are over its storage. Memory that other processes can see counts as one more."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1 + (tensor.is_cpu and storage.is_shared())


storage_address = torch._C._storage_address  # type: ignore[attr-defined]


def storage_id(tensor: Tensor) -> int:
    try:
        return storage_address(tensor)
    except RuntimeError:  # it has none
        return 0


def is_wrapper(tensor: Tensor) -> bool:
    """A subclass that holds no memory of its own (DTensor, torchao)."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def renew(param: nn.Parameter, data: Tensor) -> None:
    """Same object, new tensor inside: the only way off the meta device, and back from an explicit `grad_dtype`."""
    fresh = Tensor._make_subclass(type(param), data, param.requires_grad)
    fresh.__dict__.update(param.__dict__)
    torch.utils.swap_tensors(param, fresh)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Without a new version, so that a graph that has saved `tensor` can still run its backward."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(values)


# A dispatch key above autograd that torch reserves for torchdistx and has no kernels for. `.data = ` carries it over.
_MARK_NAME = "DeferredInit"
_MARK: Any = torch._C._parse_dispatch_key(_MARK_NAME)
_READS_NO_VALUES = "_has_compatible_shallow_copy_type is_set_to new_empty new_zeros new_ones new_full".split()


class _Marker(Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_: Any) -> Any:  # type: ignore[override]
        return NotImplemented


def marked(tensor: Tensor) -> Tensor:
    """An alias whose operators, and those of its own aliases, go to the function given to `intercept_marked`."""
    keys, alias = torch._C.DispatchKeySet(_MARK), tensor.new_empty(0)
    with torch._C._ExcludeDispatchKeyGuard(keys):
        alias.data = make_wrapper(_Marker, (0,), dtype=tensor.dtype, device=tensor.device, _extra_dispatch_keys=keys)
        return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def is_marked(tensor: Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(_MARK)


def intercept_marked(on_use: Callable[[Any, tuple, dict], Any]) -> Any:
    """Outside `internal`, that is. It lasts for as long as the result is held."""

    def fallback(op: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch._C._is_torch_function_all_disabled():
            return on_use(op, args, kwargs)
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_MARK)):
            return op(*args, **kwargs)

    every_op, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every_op.fallback(fallback, _MARK_NAME)
    for name in _READS_NO_VALUES:
        aten.impl(name, torch.library.fallthrough_kernel, _MARK_NAME)
    return every_op, aten


def has_hooks(param: Tensor) -> bool:
    return bool(param._backward_hooks or param._post_accumulate_grad_hooks)


def allow_foreach(cls: type) -> None:
    """Stock clipping then hands over all gradients in one call."""
    _foreach_utils._foreach_supported_types.append(cls)  # type: ignore[arg-type]


@functools.cache
def written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    """Position and name of each argument that an operator writes to."""
    collective = op.namespace == "c10d"  # their schemas do not say
    arguments = enumerate(op._schema.arguments)
    return tuple((i, a.name) for i, a in arguments if collective or (a.alias_info and a.alias_info.is_write))


def wait_for(results: Any) -> None:
    """Waits for the work among a c10d operator's results."""
    for result in tree_leaves(results):
        if isinstance(result, torch.ScriptObject) and (work := torch.distributed.Work.unbox(result)) is not None:
            work.wait()


def load_outline(path: Any) -> Any:
    """A file that we have just written with `torch.save`, without its tensors' data."""
    with torch._subclasses.FakeTensorMode():
        return torch.load(path, weights_only=False)


def offset_in_file(tensor: Tensor) -> int:
    """Where the data of a tensor from `load_outline` belongs."""
    return tensor.untyped_storage()._checkpoint_offset  # type: ignore[return-value]


# Modules


def in_module_forward() -> bool:
    """Whether this thread is inside the call of any module. Hooks could tell too, but would slow every forward."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    return frame is not None


_MODULE_CALL = nn.Module._call_impl.__code__


def own_tensors(module: nn.Module) -> Iterable[Tensor]:
    return [t for t in (*module._parameters.values(), *module._buffers.values()) if t is not None]


def map_buffers(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Replaces each buffer; tied ones stay tied."""
    converted = {buffer: convert(buffer) for buffer in model.buffers()}
    for module in model.modules():
        for name, buffer in list(module._buffers.items()):
            if buffer is not None and converted.get(buffer, buffer) is not buffer:
                module._buffers[name] = converted[buffer]


def never_compiled(function: Callable) -> Callable:
    """A graph break. Under `fullgraph=True` the error gives the reason."""
    reason = (
        "plain-zero gathers stage-3 weights here. For fullgraph=True, wrap each block in torch.compile before shard()."
    )
    return torch.compiler.disable(function, reason=reason)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


# Optimizers


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Wrappers often skip Optimizer.__init__, which sets them up."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def patched_step(optimizer: Optimizer) -> Callable | None:
    """What the user has put in the place of the class's `step`. An LR scheduler's wrapper alone does not count."""
    step = vars(optimizer).get("step")
    inner = getattr(step, "__wrapped__" if hasattr(step, "_wrapped_by_lr_sched") else "__func__", None)
    return None if inner is type(optimizer).step else step


def bare_step(optimizer: Optimizer) -> Callable:
    """The update of the optimizer's class, without its step hooks."""
    step: Any = type(optimizer).step
    return functools.partial(step.__wrapped__ if getattr(step, "hooked", False) else step, optimizer)


def with_step_hooks(optimizer: Optimizer, step: Callable) -> Callable:
    if not has_step_hooks(optimizer):
        return step
    return functools.partial(Optimizer.profile_hook_step(lambda _, *args, **kwargs: step(*args, **kwargs)), optimizer)


def hook_closest_to_step(optimizer: Optimizer, before: Callable, after: Callable) -> contextlib.ExitStack:
    """Step hooks that run inside all others. A global hook may add them for the call that is under way."""
    undo = contextlib.ExitStack()
    undo.enter_context(optimizer.register_step_pre_hook(before))
    handle = undo.enter_context(optimizer.register_step_post_hook(after))
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
    return undo


def steps_in_backward(param: Tensor) -> bool:
    """`_apply_optimizer_in_backward` hooks the parameter's node, which a new dtype or device replaces."""
    return "_in_backward_optimizers" in vars(param)


def replace_step(optimizer: Optimizer, step: Callable) -> contextlib.ExitStack:
    """Makes `step(...)` the optimizer's step, also for schedulers made before or after. Returns the undo."""

    def function(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._opt_called = True
        return step(*args, **kwargs)

    function._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    # GradScaler must unscale and skip by itself: an optimizer that does so inside would see only its own slices.
    values = {"step": function.__get__(optimizer), "_step_supports_amp_scaling": False}
    undo, attributes = contextlib.ExitStack(), vars(optimizer)
    undo.callback(attributes.update, {name: attributes[name] for name in values if name in attributes})
    for name in values:
        undo.callback(attributes.pop, name, None)
    attributes.update(values)
    return undo


before_any_step = _optimizer.register_optimizer_step_pre_hook
after_any_step = _optimizer.register_optimizer_step_post_hook
