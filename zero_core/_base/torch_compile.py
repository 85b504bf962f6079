"""The private parts of torch.compile that the core relies on.

While a compiled function runs, Dynamo tries to compile every Python function that starts below it. If the function
holds a backward or a step, those include our hooks, which count references, swap classes and communicate.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
import torch._dynamo.compiled_autograd
from torch import nn

from .errors import ZeroError


def never_compiled(reason: str) -> Callable[[Callable], Callable]:
    """A decorator that makes a graph break. Under `fullgraph=True` the error gives the reason."""
    return lambda function: torch.compiler.disable(function, reason=reason)


def break_graph_if_tracing(reason: str) -> None:
    """For code that Dynamo itself runs as it inspects a tensor. That tensor then becomes no input of the graph."""
    if getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None) is not None:
        torch._dynamo.exc.unimplemented(gb_type="Tensor without values", context="", explanation=reason, hints=[])


def never_start_graphs(package: str, but: str) -> None:
    """Dynamo may still trace through a package's functions. Any other call runs as it is, with all below it.

    Unlike a decorator on each, this costs a call nothing.
    """
    skip = torch._dynamo.types.FrameAction.SKIP
    strategy = torch._dynamo.types.FrameExecStrategy(skip, skip)
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(f"{package}.") and name != but]
    for module in modules:
        for member in vars(module).values():
            for code in _code_in(member, module):
                torch._C._dynamo.eval_frame.set_code_exec_strategy(code, strategy)


def _code_in(thing: Any, module: ModuleType) -> Iterator[CodeType]:
    """That of a function or a class, and of all inside it. What `module` has only imported has none."""
    parts: Iterable = ()
    if isinstance(thing, CodeType) and thing.co_filename == module.__file__:
        yield thing
        parts = thing.co_consts
    elif isinstance(thing, type):
        parts = vars(thing).values() if thing.__module__ == module.__name__ else ()
    elif isinstance(thing, property):
        parts = (thing.fget, thing.fset, thing.fdel)
    elif isinstance(thing, FunctionType | classmethod | staticmethod):
        parts = (getattr(inspect.unwrap(thing), "__code__", None),)  # type: ignore[arg-type]
    for part in parts:
        yield from _code_in(part, module)


def refuse_compiled_autograd() -> None:
    """It writes `.grad` after our hook has, and never reports the end of its backward."""
    state = torch._dynamo.compiled_autograd
    if state.compiled_autograd_enabled or state.in_compiled_autograd_region:  # as it traces, or as its graph runs
        raise ZeroError(
            "Compiled autograd cannot run the backward of a sharded model. Leave "
            "torch._dynamo.config.compiled_autograd off: torch.compile still compiles each graph's own backward."
        )


def compiles_to_cuda_graphs() -> bool:
    """Whether this thread has run anything that was compiled with `mode="reduce-overhead"`, since the last reset.

    In a backward, autograd's thread answers for the one that started it.
    """
    key = "tree_manager_containers"
    return torch._C._is_key_in_tls(key) and any(each.tree_manager for each in torch._C._get_obj_in_tls(key).values())


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules
