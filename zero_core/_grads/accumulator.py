"""Takes each gradient from autograd, and hands it to the reducer or holds it back.

The hook sits before the parameter's AccumulateGrad node, so every backward goes through it, and torch itself never
adds to `.grad`. A tensor hook would not do: it also fires under `autograd.grad`.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base import torch_autograd
from .._base.errors import ZeroError, warn_once
from .._base.modes import internal, no_torch_overrides
from .._base.torch_tensors import grad_of, set_grad
from .._params.model_params import ModelParams
from .._params.param import HOOKED, PARAMS, ZeroParam
from .dot_grad import SpareGrads, live_shard, whole_gradient
from .local_shard import GradShard
from .reducer import GradReducer, Staging
from .sharded_tensor import ShardedTensor


class GradAccumulator:
    def __init__(self, reducer: GradReducer, spares: SpareGrads, expect_end: Callable[[], None]) -> None:
        """`expect_end` is `BackwardEnd.expect`: it has `Gradients` finish when the running backward ends."""
        self._reducer = reducer
        self._spares = spares
        self._expect_end = expect_end
        self.reached: dict[ModelParams, None] = {}  # by the backward that has not been finished
        self.arrived: dict[ZeroParam, GradShard] = {}  # those that this rank has had a gradient for in it
        self.held: dict[ZeroParam, GradShard] = {}  # those with an unsent gradient
        self._lock = threading.RLock()  # Autograd has a thread for each device.
        self._references_if_unshared = torch_autograd.references_of_new_gradients()

    def on_gradient(self, zparam: ZeroParam, grads: tuple[Any], factor: float) -> bool:
        """Called by the parameter's hook, to add `factor` times the gradient.

        False leaves the gradient to torch, and the end of backward picks it up.
        """
        with self._lock, no_torch_overrides():
            is_unshared = zparam.trainable and torch_autograd.references(grads) in self._references_if_unshared
            is_ordinary = is_unshared or (zparam.trainable and torch_autograd.is_ordinary(grads[0]))
            if is_ordinary and self._try_take_quickly(zparam, grads[0], factor, is_unshared):
                return True
            return self._take(zparam, grads[0], factor)

    def _try_take_quickly(self, zparam: ZeroParam, grad: Tensor, factor: float, is_unshared: bool) -> bool:
        """The fast path. False if anything is unusual: `_take` handles that."""
        param, model = zparam.param, zparam.model
        if not param.requires_grad or grad.requires_grad or (model.no_sync and model.holds_gradients):
            return False
        self.reached[model] = None
        self._expect_end()
        staging = self._staging_for(zparam, factor)
        expected_grad = staging.expected.get(zparam) if factor == staging.factor else None
        if expected_grad is None or expected_grad.shard.unsent is not None or not staging.stream.is_current():
            return False
        if (present := grad_of(param)) is not expected_grad:
            if present is not None or self._spares.get(zparam) is not expected_grad:
                return False
            set_grad(param, self._spares.pop(zparam))
        # A CUDA graph's gradient is overwritten by the next iteration, which a recomputed forward may begin. So it
        # waits for its bucket only where torch would keep it too, as a new `.grad`, and not add it to one at once.
        if not is_unshared or (present is not None and staging.under_cuda_graphs):
            with internal():
                grad = grad.clone()
        self.arrived[zparam] = shard = expected_grad.shard
        shard.contributed = True
        self._reducer.enqueue(staging, zparam, shard, grad)
        return True

    def _take(self, zparam: ZeroParam, grad: Tensor | None, factor: float) -> bool:
        keeps_graph = grad is not None and grad.requires_grad and torch.is_grad_enabled()
        with self._lock, internal():
            self.reached[zparam.model] = None
            self._expect_end()
            if grad is None:
                return True
            if not zparam.param.requires_grad:
                warn_once(
                    "a parameter was frozen between its forward and backward, so its gradient is dropped, as in plain "
                    "PyTorch. PEFT's set_adapter() freezes the other adapters: unfreeze them before backward."
                )
                return True
            _refuse_unsupported(zparam, grad, keeps_graph)
            if not zparam.trainable or zparam.no_longer_fits():  # It gets a bucket at the end of this backward.
                if isinstance(zparam.param.grad, ShardedTensor):
                    zparam.param.grad = whole_gradient(zparam.param.grad).to(grad)
                return False
            shard = self.claim(zparam)
            with self._reducer.on_stream(shard.device):
                if zparam.model.holds_gradients:
                    self.hold(zparam, shard, grad if factor == 1 else grad.to(shard.dtype) * factor)
                else:
                    self._send(zparam, shard, grad, factor)
            return True

    def catch_stray(self, shard: GradShard, grad: Tensor) -> bool:
        """Takes a gradient that torch is adding to `.grad` itself, from a node that it has made behind our back."""
        node: Any = torch_autograd.running_node()
        if id(getattr(node, "variable", None)) != shard.param_id or HOOKED in node.metadata:
            return False
        zparam = PARAMS.get(shard.param_id)
        if zparam is None or live_shard(zparam) is not shard:
            return False
        zparam.hook_autograd()
        factor = zparam.model.gradient_factor
        return self._take(zparam, grad, 1.0 if factor is None else factor())

    def claim(self, zparam: ZeroParam, contributes: bool = True) -> GradShard:
        """The shard behind `.grad`, made if need be. A plain tensor there is this rank's contribution to the mean."""
        shard = live_shard(zparam)
        if shard is None:
            assigned = zparam.param.grad
            if assigned is not None:
                _refuse_unsupported(zparam, assigned, keeps_graph=False)
                spare = self._spares[zparam].shard
                self.hold(zparam, spare, whole_gradient(assigned))
                spare.note_source(assigned)
            shard = self._spares.claim(zparam)
        elif shard.aliases and (problem := shard.lost_write(zparam.name)):
            raise ZeroError(problem)
        shard.contributed |= contributes
        return shard

    def hold(self, zparam: ZeroParam, shard: GradShard, grad: Tensor) -> None:
        """Adds a whole gradient to those that this rank has not sent yet."""
        if shard.unsent is None:
            shard.unsent = grad.to(shard.device, shard.dtype, copy=True)
        else:
            shard.unsent.add_(grad.to(shard.device))
        self.held[zparam] = self.arrived[zparam] = shard

    def send_held(self, also_in_no_sync: bool) -> None:
        for zparam, shard in list(self.held.items()):
            if live_shard(zparam) is not shard or shard.unsent is None:
                del self.held[zparam]
            elif also_in_no_sync or not zparam.model.holds_gradients:
                del self.held[zparam]
                with self._reducer.on_stream(shard.device):
                    self._send(zparam, shard, None, 1.0)

    def _send(self, zparam: ZeroParam, shard: GradShard, grad: Tensor | None, factor: float) -> None:
        staging = self._staging_for(zparam, factor)
        self.arrived[zparam] = shard
        self._reducer.enqueue_sum(staging, zparam, shard, grad, factor)

    def _staging_for(self, zparam: ZeroParam, factor: float) -> Staging:
        return self._reducer.staged.get(zparam.bucket) or self._reducer.open(zparam, self.arrived, factor)  # type: ignore[arg-type]


def _refuse_unsupported(zparam: ZeroParam, grad: Tensor, keeps_graph: bool) -> None:
    if grad.layout != torch.strided:
        raise ZeroError(
            f"{zparam.name} got a sparse gradient, which plain-zero cannot shard. Build its layer with sparse=False."
        )
    if keeps_graph:
        raise ZeroError(
            f"backward(create_graph=True) reached {zparam.name}, but a gradient that is averaged over ranks has no "
            "graph. Use torch.autograd.grad(loss, inputs, create_graph=True) for the gradients that you differentiate."
        )
