"""Switches for the modes that torch runs in. Like the `torch_*` modules beside it, it uses private APIs."""

import contextlib
from typing import Any

import torch
from torch._functorch import pyfunctorch
from torch.utils import _python_dispatch

no_subclass_overrides = torch._C.DisableTorchFunctionSubclass
no_torch_overrides = torch._C.DisableTorchFunction  # by modes too
_UNPROFILED = contextlib.nullcontext()


def profiled(name: str) -> contextlib.AbstractContextManager:
    """A named range in torch.profiler, which costs next to nothing while none runs."""
    if not torch.autograd.profiler._is_profiler_enabled:
        return _UNPROFILED
    return torch.profiler.record_function(f"plain_zero::{name.lstrip('_')}")


class internal:
    """For the engine's own tensor work, wherever it interrupts the user's.

    No autograd, autocast or inference tensors, no gathering on touch, and unseen by torch.func and by modes such as
    selective checkpointing. Never run the user's code inside it.
    """

    __slots__ = ("autocast", "functions", "grad", "rare")  # entered often, so it does as little as it can

    def __enter__(self) -> None:
        self.functions, self.rare = no_torch_overrides(), None
        self.functions.__enter__()
        inference, transformed = torch.is_inference_mode_enabled(), torch._C._are_functorch_transforms_active()
        if inference or transformed or torch._C._len_torch_dispatch_stack():
            self.rare = contextlib.ExitStack()
            if transformed:
                self.rare.enter_context(pyfunctorch.temporarily_clear_interpreter_stack())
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
