"""Under a framework's mixed precision, DDP keeps fp32 weights, so any part of the model also runs outside autocast.

Here those weights have 16 bits. So a module that has one switches autocast on for itself when it is called without it,
and returns fp32, as it would have. This wraps `forward`, because two hooks a layer would slow every training step.
"""

import contextlib
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._base.torch_tensors import tree_map_only


def install(module: nn.Module, dtype: torch.dtype, device_type: str, undo: contextlib.ExitStack) -> None:
    if "forward" in vars(module) or type(module).forward is nn.Module.forward:
        return
    stock = type(module).forward
    if device_type == "cpu" and isinstance(module, nn.LayerNorm | nn.GroupNorm):
        stock = _with_matching_input(stock)
    # A bound method, so that a deep copy is bound to the copy, and a pickle names the class's own.
    vars(module)["forward"] = ours = MethodType(_with_autocast(stock, dtype, device_type), module)

    def remove() -> None:
        if vars(module).get("forward") is ours:  # Accelerate wraps the outermost module's in its turn
            del module.forward

    undo.callback(remove)


@functools.cache
def _with_matching_input(stock: Callable) -> Callable:
    """CPU autocast leaves norm layers alone. A hook casts their input too, but a deep copy has no live hooks."""

    @functools.wraps(stock)
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        if args and module.weight is not None and module.weight.element_size() == 2:
            args = (args[0].to(module.weight.dtype), *args[1:])
        return stock(module, *args, **kwargs)

    return forward


@functools.cache
def _with_autocast(stock: Callable, dtype: torch.dtype, device_type: str) -> Callable:
    def widened(output: Tensor) -> Tensor:
        return output.float() if output.dtype == dtype else output

    @functools.wraps(stock)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.is_autocast_enabled(device_type):
            return stock(module, *args, **kwargs)
        narrow = [param for param in module.parameters(recurse=False) if param.dtype == dtype]
        if not narrow:  # it has been cast or detached since
            return stock(module, *args, **kwargs)
        with torch.autocast(narrow[0].device.type, dtype):
            output = stock(module, *args, **kwargs)
        return tree_map_only(Tensor, widened, output)

    forward.__name__ = "forward"
    # Dynamo keeps eight graphs for each code object, so every class of layer needs one of its own.
    forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined]
    return forward
