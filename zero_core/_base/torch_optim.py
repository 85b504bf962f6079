"""The private parts of torch.optim that the core relies on."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as _optimizer

from .torch_compile import never_compiled

before_any_step = _optimizer.register_optimizer_step_pre_hook
after_any_step = _optimizer.register_optimizer_step_post_hook
runs_eagerly = never_compiled("plain-zero's step communicates. Leave it out of a function that has fullgraph=True.")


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

    @runs_eagerly
    def counted(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._opt_called = True
        return step(*args, **kwargs)

    def function(self: Any, *args: Any, **kwargs: Any) -> Any:  # `torch.compile(optimizer.step)` unwraps this one.
        return counted(self, *args, **kwargs)

    function._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    # GradScaler must unscale and skip by itself: an optimizer that does so inside would see only its own slices.
    values = {"step": function.__get__(optimizer), "_step_supports_amp_scaling": False}
    undo, attributes = contextlib.ExitStack(), vars(optimizer)
    undo.callback(attributes.update, {name: attributes[name] for name in values if name in attributes})
    for name in values:
        undo.callback(attributes.pop, name, None)
    attributes.update(values)
    return undo
