"""The private parts of autograd that the core relies on."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .modes import internal, no_torch_overrides
from .torch_tensors import fills_own_memory, holders, marks_ignored, storage_id

backward_id = torch._C._current_graph_task_id  # -1 outside backward
running_node = torch._C._current_autograd_node
push_saved_hooks = torch._C._autograd._push_saved_tensors_default_hooks
pop_saved_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
saved_hooks_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]


def in_backward() -> bool:
    return backward_id() != -1


def at_end_of_backward(callback: Callable[[], Any]) -> None:
    """Runs when the current backward ends without an error. A reentrant segment counts as a backward of its own."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def active_saved_hooks() -> tuple[Callable, Callable] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[attr-defined]


def accumulator(param: Tensor) -> Any:
    """The node that adds into `param.grad`. It stays the same while it is held, also if the parameter is frozen."""
    with no_torch_overrides(), torch.inference_mode(False), torch.enable_grad(), marks_ignored():
        wanted = param.requires_grad
        param.requires_grad_(True)
        node = torch.autograd.graph.get_gradient_edge(param).node
        param.requires_grad_(wanted)
    return node


def is_ordinary(grad: Tensor | None) -> bool:
    """False for subclasses, and for sparse, batched and inference tensors."""
    return type(grad) is Tensor and not grad.is_inference() and storage_id(grad) != 0


def references(grads: tuple) -> tuple[int, ...]:
    """In a node's pre-hook: those from C++ and Python to its gradient, the memory, and the base if it is a view.

    Empty unless the gradient is an ordinary tensor that has its memory to itself, as far as the storage can tell.
    """
    grad: Any = grads[0]
    if type(grads[0]) is not Tensor or grad.is_inference() or not storage_id(grad):
        return ()
    is_replayed = not fills_own_memory(grad)
    if is_replayed and not torch._C._is_cached_tensor(grad):  # type: ignore[attr-defined]
        return ()
    # A CUDA graph gives the same tensors at each replay, and the list that it keeps them in does not count. They must
    # get the same answer as at the recording, or torch finds more of them alive, and records the later graphs again.
    counts = grad._use_count(), sys.getrefcount(grad) - is_replayed, holders(grad)
    return counts if (base := grad._base) is None else (*counts, base._use_count(), sys.getrefcount(base))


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
