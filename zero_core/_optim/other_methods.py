"""Lets an optimizer's other methods, such as a schedule-free one's `eval()`, work on masters as its `step()` does.

They cannot have a `MasterParamSwap`: that needs all ranks, while one rank alone may call these, and trainers call some
in every step although they then do nothing. So each 16-bit parameter that such a method touches is replaced, for that
call, by its whole master, and what the method changes there is written back like a `load_state_dict`.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from .._base import torch_modules, torch_optim
from .._base.modes import internal
from .._base.torch_tensors import tree_map_only
from .._params.exact import exact_values
from .._params.param import PARAMS, ZeroParam
from .._stage3.gather_on_access import METADATA
from .master_swap import MasterParamSwap

_DETACHING = (Tensor.data.__get__, Tensor.data.__set__, Tensor.detach)  # type: ignore[attr-defined]
_running: list["_OnMasters"] = []


def install(optimizer: Optimizer, undo: contextlib.ExitStack) -> None:
    for name, member in inspect.getmembers(type(optimizer), inspect.isfunction):
        added = not hasattr(Optimizer, name) and not member.__module__.startswith("torch.")
        if added and not name.startswith("__") and name not in vars(optimizer):
            vars(optimizer)[name] = _on_masters(getattr(optimizer, name))
            undo.callback(vars(optimizer).pop, name, None)


def write_back() -> None:
    """Goes before a step, which such a method may make."""
    for mode in _running:
        mode.write_back()


def _on_masters(method: Callable) -> Callable:
    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        if MasterParamSwap.open or _running:
            return method(*args, **kwargs)
        _running.append(mode := _OnMasters())
        try:
            with mode:
                return method(*args, **kwargs)
        finally:
            _running.pop().write_back()

    return torch_optim.runs_eagerly(run)


class _OnMasters(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._before: dict[ZeroParam, Tensor] = {}
        self._masters: dict[ZeroParam, Tensor] = {}
        self._is_writing_back = False  # A step that the method makes does so while this mode is on.

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        builds_graph = torch.is_grad_enabled() and func not in _DETACHING
        differentiates = func in (torch.autograd.grad, torch.autograd.backward)
        if func in METADATA or builds_graph or differentiates or MasterParamSwap.open or self._is_writing_back:
            return func(*args, **kwargs)
        if torch_modules.in_module_forward():  # the method runs the model, which must see what it has written so far
            self.write_back()
        else:
            args, kwargs = tree_map_only(nn.Parameter, self._master_of, (args, kwargs))
        return func(*args, **kwargs)

    def _master_of(self, param: Tensor) -> Tensor:
        zparam = PARAMS.get(id(param))
        if zparam is None or zparam.bucket is None or zparam.master.dtype == param.dtype or not zparam.trainable:
            return param
        if zparam not in self._masters:
            with internal():
                if zparam not in self._before:
                    self._before.update(exact_values(zparam.bucket.members))
                self._masters[zparam] = self._before[zparam].clone()
        return self._masters[zparam]

    def write_back(self) -> None:
        masters, before, self._masters, self._before = self._masters, self._before, {}, {}
        self._is_writing_back = True
        try:
            for zparam, master in masters.items():
                if not master.equal(before[zparam]):
                    with internal():
                        zparam.before_load(master)
                    zparam.param.data.copy_(master)
        finally:
            self._is_writing_back = False
