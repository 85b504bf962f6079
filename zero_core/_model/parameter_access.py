"""One parameter's master and optimizer state, for adapters whose API hands them out. It need not be sharded."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.errors import ZeroError
from .._base.modes import internal
from .._optim.state import OptimizerState
from .._params.exact import exact_values
from .._params.param import PARAMS
from ..config import ZeroConfig
from .services import Services, services_for
from .sharded_model import sharded_model_of

_BATCH_BYTES = 2**26  # of weights that `broadcast_weights` copies at a time


def master_of(param: Tensor) -> Tensor:
    """A copy of the whole parameter at master precision. One rank alone may ask."""
    if (zparam := PARAMS.get(id(param))) is None:
        return param.detach().clone()
    with internal():
        ((_, value),) = exact_values([zparam])
        return value.clone()


def set_master(param: Tensor, value: Tensor) -> None:
    """A write that keeps all the bits of `value`, as `load_state_dict` does."""
    if (zparam := PARAMS.get(id(param))) is not None:
        with internal():
            zparam.before_load(value)
    with torch.no_grad():
        param.copy_(value)


def optimizer_state_of(param: Tensor) -> dict[str, Any]:
    """Its tensors have the parameter's shape, and may be gathered only when they are read. One rank alone may ask."""
    state = _state_with(param)
    return {} if state is None else state.of(param)


def set_optimizer_state(param: Tensor, name: str, value: Tensor) -> None:
    """Every rank calls it."""
    state = _state_with(param)
    if state is not None and param in state.optimizer.state:  # A tensor-wise optimizer has it on one rank only.
        state.optimizer.state[param][name].copy_(value.detach())


def _state_with(param: Tensor) -> OptimizerState | None:
    """That of the newest optimizer that has the parameter."""
    zparam = PARAMS.get(id(param))
    states = [] if zparam is None else [optimizer.state for optimizer in zparam.model.optimizers]
    if len(states) > 1:
        states = [state for state in states if any(other is param for other in state.params())]
    return states[-1] if states else None


@contextlib.contextmanager
def keeping_gathered(params: Sequence[Tensor]) -> Iterator[None]:
    """Like `Engine.gathered`, for the units of these parameters. One rank alone may enter it."""
    zparams = filter(None, (PARAMS.get(id(param)) for param in params))
    units = dict.fromkeys(zparam.bucket.kind.unit for zparam in zparams if zparam.bucket and zparam.bucket.kind.unit)
    with contextlib.ExitStack() as stack:
        # A single unit stays gathered anyway once it is used. To release it at the end of the block would have a loop
        # over the parameters gather it again for each.
        if len(units) > 1:
            for manager in dict.fromkeys(unit.manager for unit in units):
                stack.enter_context(manager.keeping([unit for unit in units if unit.manager is manager]))
        yield


def of_every_rank(param: Tensor, tensor: Tensor) -> Tensor:
    """Each rank's `tensor`, along a new first dimension. Every rank of the parameter's process group calls it."""
    services = _services_of(param)
    services.coordinator.meet("exchanging the parts of a tensor")
    with internal():
        return services.comm.stack(tensor.to(param.device))


def broadcast_weights(params: Sequence[Tensor], source: int, label: str) -> None:
    """Gives every rank the values that rank `source` has. Every rank calls it; `label` is for the error if not."""
    services = _services_of(params[0])
    comm = services.comm
    if not 0 <= source < comm.world:
        raise ValueError(f"There is no rank {source} to take the values from: the ranks are 0 to {comm.world - 1}.")
    if comm.world == 1:
        return
    for batch in _batches([param for param in params if not param.is_meta]):
        # To read a stage-3 weight is a request, so all reads come before the meeting and all writes after the sending.
        values = [param.detach().clone(memory_format=torch.contiguous_format) for param in batch]
        outline = [(tuple(value.shape), str(value.dtype)) for value in values]
        if any(theirs != outline for theirs in services.coordinator.meet(label, outline)):
            raise ZeroError(
                f"The ranks are to take rank {source}'s weights, but theirs differ in number, shape or dtype. Name the "
                "same parameters on every rank, and resize or cast them on every rank."
            )
        with internal():
            for value in values:
                comm.broadcast_(value, source)
        if comm.rank != source:
            for param, value in zip(batch, values):
                param.data.copy_(value)


def _batches(params: list[Tensor]) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    size = 0
    for param in params:
        if batch and size + param.nbytes > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(param)
        size += param.nbytes
    if batch:
        yield batch


def _services_of(param: Tensor) -> Services:
    zparam = PARAMS.get(id(param))
    if zparam is not None and zparam.model.id:
        return sharded_model_of(zparam.model).services
    return services_for(ZeroConfig(), param.device)
