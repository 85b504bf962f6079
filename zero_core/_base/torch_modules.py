"""The private parts of nn.Module that the core relies on."""

import contextlib
import operator
import sys
import traceback
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

NormLayer = nn.modules.batchnorm._NormBase
_HOOK_KEY = -1  # torch counts up from 0
_MODULE_CALL = nn.Module._call_impl.__code__
_FUNCTIONAL_CALL = torch.func.functional_call.__code__


def in_module_forward() -> bool:
    """Whether this thread is inside the call of any module. Hooks could tell too, but would slow every forward."""
    return _is_running(_MODULE_CALL)


def running_modules() -> list[nn.Module]:
    """Those whose calls this thread is inside, the innermost first."""
    frames = traceback.walk_stack(sys._getframe())
    return [frame.f_locals["self"] for frame, _ in frames if frame.f_code is _MODULE_CALL]


def has_forward_hook(module: nn.Module, handle_id: int) -> bool:
    return handle_id in module._forward_hooks


def id_of_original(module: nn.Module) -> int:
    """The same for a module and its shallow copies."""
    return id(module._buffers)


def hook_registrations(hook: Callable[[nn.Module, str, Any], None], undo: contextlib.ExitStack) -> None:
    """Calls it before any module gets a parameter or a child.

    Torch's own functions would give it a new key each time, and a forward that slices a ModuleList is compiled again
    whenever those keys change.
    """
    source = nn.modules.module
    tables: list[dict] = [source._global_parameter_registration_hooks, source._global_module_registration_hooks]
    for table in tables:
        table[_HOOK_KEY] = hook
        undo.callback(table.pop, _HOOK_KEY, None)


def in_functional_call() -> bool:
    """Whether this thread is inside `torch.func.functional_call`, which lends a module other tensors."""
    return _is_running(_FUNCTIONAL_CALL)


def _is_running(code: CodeType) -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


def child_tables(modules: Iterable[nn.Module]) -> list[Any]:
    """The dict of each one's children, by name. A scripted module has an object of another class there."""
    return list(map(operator.attrgetter("_modules"), modules))


def ignored_by_ddp(model: nn.Module) -> set[str]:
    """The names of the parameters and buffers that DDP would leave to each rank."""
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def own_tensors(module: nn.Module) -> Iterable[Tensor]:
    return [t for t in (*module._parameters.values(), *module._buffers.values()) if t is not None]


def keep_parameters_in(module: nn.Module, kind: type, instead_of: type) -> bool:
    """Changes the class of the dict that holds a module's parameters. False if that was not `instead_of`."""
    if type(module._parameters) is not instead_of:
        return False
    vars(module)["_parameters"] = kind(module._parameters)
    return True


def map_buffers(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Replaces each buffer; tied ones stay tied."""
    converted = {buffer: convert(buffer) for buffer in model.buffers()}
    for module in model.modules():
        for name, buffer in list(module._buffers.items()):
            if buffer is not None and converted.get(buffer, buffer) is not buffer:
                module._buffers[name] = converted[buffer]


def load_state_dict(model: nn.Module, state: Any) -> None:
    """`model.load_state_dict(state, strict=False)`. Torch's own is quadratic: each child searches all keys."""
    if type(model).load_state_dict is not nn.Module.load_state_dict or "load_state_dict" in vars(model):
        model.load_state_dict(state, strict=False)
        return
    metadata, errors = getattr(state, "_metadata", None) or {}, list[str]()
    keys = nn.modules.module._IncompatibleKeys([], [])

    def load(module: nn.Module, entries: dict[str, Any], prefix: str) -> None:
        own_metadata = metadata.get(prefix[:-1], {})
        module._load_from_state_dict(entries, prefix, own_metadata, True, *keys, errors)  # type: ignore[call-arg]
        by_child: dict[str, dict] = {}
        for key, value in entries.items():
            if key.startswith(prefix):
                by_child.setdefault(key.removeprefix(prefix).partition(".")[0], {})[key] = value
        for name, child in module._modules.items():
            if child is not None:
                load(child, by_child.get(name, {}), f"{prefix}{name}.")
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, keys)

    load(model, dict(state), "")
    if errors:
        raise RuntimeError(f"Error(s) in loading state_dict for {type(model).__name__}: {' '.join(errors)}")


def parameter_table(module: Any) -> dict[str, Any]:
    """To write to it calls no hook."""
    return module._parameters
