"""Which local shard is behind each parameter's `.grad`.

`param.grad` is the source of truth. A shard counts only while the parameter still holds it, so every way of zeroing
works without a hook.
"""

from torch import Tensor

from .._base.torch_tensors import grad_of
from .._params.bucket import BucketKind
from .._params.param import ZeroParam
from .local_shard import GradientOps, GradShard
from .registry import ShardRegistry
from .sharded_tensor import ShardedTensor


def live_shard(zparam: ZeroParam) -> GradShard | None:
    """The shard behind the parameter's `.grad`, unless that is None or a tensor of the program's."""
    grad = grad_of(zparam.param)
    if type(grad) is not ShardedTensor or not (zparam.trainable and grad.has_param_geometry):
        return None
    shard = grad.shard  # No two parameters have the same layout object, and each new bucket brings new ones.
    return shard if shard.layout is zparam.layout and type(shard) is GradShard else None


def whole_gradient(grad: Tensor) -> Tensor:
    """A plain tensor whose mean over the ranks is the gradient."""
    if not isinstance(grad, ShardedTensor):
        return grad.detach()
    whole = grad.shard.whole()
    if isinstance(grad.shard, GradShard) and grad.shard.unsent is not None:
        whole += grad.shard.unsent
    return grad.viewing(whole)


def require_same_gradients(registry: ShardRegistry, zparams: list[ZeroParam]) -> None:
    """All ranks call it before they go through `zparams` together with `whole_gradient`.

    A rank that has dropped a gradient would otherwise go on to the next collective while the others ask for its part.
    """
    grads = [grad_of(zparam.param) for zparam in zparams]
    shards = [grad.shard if isinstance(grad, ShardedTensor) else None for grad in grads]
    registry.require_one_history(shards, lambda index: f"the gradient of {zparams[index].name}")


class SpareGrads(dict[ZeroParam, ShardedTensor]):
    """Gradients for parameters whose `.grad` is None.

    A bucket is reduced whole, also where this rank has no gradient. Those parts wait here, and become `.grad` only if
    some rank turns out to have had one. So a parameter that no rank used keeps None.
    """

    def __init__(self, registry: ShardRegistry, gradients: GradientOps) -> None:
        self._registry = registry
        self._gradients = gradients

    def __missing__(self, zparam: ZeroParam) -> ShardedTensor:
        self.make(zparam.home.kind, [zparam])
        return self[zparam]

    def make(self, kind: BucketKind, zparams: list[ZeroParam]) -> None:
        """For parameters of one bucket. Those that have a spare keep it."""
        registry, gradients, sum_dtype, device = self._registry, self._gradients, kind.sum_dtype, kind.device
        for zparam in zparams:
            if zparam not in self:
                param = zparam.param
                shard = GradShard(registry, gradients, zparam.layout, sum_dtype, device, id(param), kind.offloaded)
                # It is None for fp16 weights, since GradScaler refuses fp16 gradients.
                self[zparam] = ShardedTensor.over(shard, sum_dtype if param.grad_dtype is None else param.dtype)

    def claim(self, zparam: ZeroParam) -> GradShard:
        """Makes the spare the parameter's `.grad`."""
        grad, param = self[zparam], zparam.param
        del self[zparam]
        if param.grad_dtype not in (None, grad.dtype):  # The parameter has been cast since the spare was made.
            grad = ShardedTensor.over(grad.shard, param.dtype)
        param.grad = grad
        return grad.shard
