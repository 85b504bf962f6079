"""Gradient norms and scaling, in one collective for a whole model.

Programs go over the gradients one by one. Such a *sweep* must first wait for ranks that are still running backwards,
but only once: it is over when it comes to a gradient for the second time, or when all ranks have met.
"""

import functools
import weakref
from collections import deque
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

import zero_kernels

from .._base.errors import ZeroError, announce
from .._comm.communicator import Communicator
from .._comm.coordinator import Coordinator
from .._comm.requests import Phase
from .._params import sleeping
from .._params.model_params import ModelParams
from .._params.param import PARAMS, ZeroParam
from .dot_grad import live_shard
from .local_shard import Edit, GradShard, Norms, edited_alike
from .registry import ShardRegistry, history_digest

_FACTORS = 8  # The last few are enough to tell that ranks clip differently.
_ENDLESS = 100  # skipped steps in a row; by then a scale that halves each time has tried all that fp16 can hold


class Sweep:
    def __init__(self) -> None:
        self._seen: set[int] = set()

    @property
    def is_under_way(self) -> bool:
        return bool(self._seen)

    def starts_with(self, shards: Sequence[GradShard]) -> bool:
        return not self._seen or not self._seen.isdisjoint(map(id, shards))

    def visit(self, shards: Sequence[GradShard]) -> None:
        self._seen.update(map(id, shards))

    def end(self) -> None:
        self._seen.clear()


class GradNorms:
    def __init__(self, coordinator: Coordinator, registry: ShardRegistry) -> None:
        self.id = coordinator.register(self)
        self._coordinator = coordinator
        self._comm = coordinator.comm
        self._registry = registry
        self.edit_sweep = Sweep()
        self._norm_sweep = Sweep()
        # A rank may have listed its gradients for a clip before another rank's extra backward brought it more. Its
        # norm then leaves those out, and so its factor is wrong.
        self.gradients_appeared = 0
        self.norm_is_short = False
        # A norm does not wait for a rank that wants to save. If a backward of that rank's follows, it was too early.
        self._norm_overtook_save = False
        self._norm_is_stale = False
        self.postponed: list[tuple[list[GradShard], Tensor]] = []  # shards and their factor, until the next round
        self.gpu_factors: deque[Tensor] = deque(maxlen=_FACTORS)  # that have scaled gradients since the last step

    def ranks_are_level(self) -> None:
        """All ranks are at the same point, so new sweeps begin."""
        self.edit_sweep.end()
        self._norm_sweep.end()
        self.norm_is_short = False

    def others_ran_backward(self) -> None:
        self._norm_is_stale = self._norm_overtook_save

    def forget_norm(self) -> None:
        """After this rank's own backward or step, no factor comes from an earlier norm."""
        self._norm_overtook_save = self._norm_is_stale = False

    @property
    def _factor_is_wrong(self) -> bool:
        return self.norm_is_short or self._norm_is_stale

    def agreed_shards(self, zparams: list[ZeroParam]) -> list[GradShard | None]:
        """Each parameter's gradient, known to be the same one on every rank.

        All ranks call it, straight after a round to which they may have brought their `summary`.
        """
        self.ranks_are_level()
        shards = [live_shard(zparam) for zparam in zparams]
        if not self._coordinator.alike:
            self._registry.require_one_history(shards, lambda index: f"the gradient of {zparams[index].name}")
        return shards

    def summary(self, zparams: list[ZeroParam]) -> tuple:
        """The same on ranks whose gradients have one history, and still will once the postponed factors are in."""
        postponed = [(hash(tuple([shard.key for shard in shards])), _signature(f)) for shards, f in self.postponed]
        return history_digest([live_shard(zparam) for zparam in zparams]), self._factor_is_wrong, *postponed

    def scale_after_wait(self, shards: list[GradShard], factor: Tensor) -> None:
        """Like any edit, it waits for ranks that still read the gradients: in the step's round, if that comes next."""
        if self.postponed and self.edit_sweep.starts_with(shards):
            self._coordinator.catch_up()
        if self.postponed:
            self.postponed.append((shards, factor.clone()))
        elif self.edit_sweep.starts_with(shards):
            self._coordinator.catch_up()
            self.edit_sweep.end()
            self.postponed.append((shards, factor.clone()))
            self._coordinator.postpone(Phase.EDIT_GRAD, "editing a gradient", self._scale_postponed)
        else:
            self.scale(shards, factor)
        self.edit_sweep.visit(shards)

    def _scale_postponed(self) -> None:
        postponed, self.postponed = self.postponed, []
        for shards, factor in postponed:
            self.scale(shards, factor)
            self.edit_sweep.visit(shards)

    def wait_before_edit(self, shards: list[GradShard]) -> None:
        if self.edit_sweep.starts_with(shards):
            self._coordinator.wait_at(Phase.EDIT_GRAD, "editing a gradient")
            self.edit_sweep.end()
        self.edit_sweep.visit(shards)

    def request(self, shards: list[GradShard], order: float) -> bool:
        """Sets each shard's `norms`. False if one is no longer a parameter's gradient. One rank alone may ask."""
        if self._norm_sweep.starts_with(shards) and not _unmeasured(shards, order):
            # The wait may bring another rank's extra backward, which voids the norms that are known now.
            self._coordinator.wait_at(Phase.NORM, "taking the gradient norm")
            self._norm_sweep.end()
            self._note_new_norm()
        while missing := _unmeasured(shards, order):
            zparam = PARAMS.get(missing[0].param_id)
            if zparam is None or live_shard(zparam) is not missing[0]:
                return False
            summary = functools.partial(self.summary, _trainable(zparam.model))
            self._coordinator.request(Phase.NORM, self._measure, zparam.model.id, order, summary=summary)
            self._note_new_norm()
        self._norm_sweep.visit(shards)
        return True

    def _note_new_norm(self) -> None:
        self._norm_overtook_save, self._norm_is_stale = self._coordinator.save_waits, False

    def _measure(self, model_id: int, order: float) -> None:
        """A request."""
        shards = self.agreed_shards(_trainable(self._coordinator.find(model_id)))
        for shard in filter(None, shards):
            if shard.edits:  # Only a gradient without any can be given the other ranks' factor, if ours is wrong.
                shard.close_edits()
        self.measure(_unmeasured(filter(None, shards), order), order)

    def measure(self, shards: Sequence[GradShard], order: float) -> Tensor | None:
        """Sets each shard's `norms`, which are of the whole gradients, and returns them. All ranks call it."""
        if not shards:
            return None
        sleeping.wake(shards)
        tensors, factors = zip(*[shard.for_norm(order) for shard in shards])
        norms = zero_kernels.norms(tensors, factors, order).to(shards[0].device)
        if self._comm.shards.world > 1:
            norms = torch.linalg.vector_norm(self._comm.shards.stack(norms), order, dim=0)
        of_wholes = norms if self._comm.slices is None else _over_slices(norms, shards, order, self._comm.slices)
        measured = Norms(order, norms, of_wholes)
        for index, shard in enumerate(shards):
            shard.norms, shard.norm_index = measured, index
        return of_wholes

    def scale(self, shards: list[GradShard], factor: Tensor) -> None:
        """Multiplies each shard's `factor`, so that the update can apply it in its own pass."""
        if self._factor_is_wrong:  # At the step this rank is given the others', as one that skipped backward is.
            for shard in shards:
                shard.contributed = False
            return
        factor = factor.clone()
        edit: Edit = ("mul_", (factor,), {})
        # One slice under tensor parallelism may rightly have a factor of its own.
        is_per_slice = len(shards) == 1 and bool((zparam := PARAMS.get(shards[0].param_id)) and zparam.split)
        signature = "scale" if is_per_slice else _signature(factor)
        if not (factor.is_cpu or is_per_slice):
            self.gpu_factors.append(factor)  # To read it now would stall the GPU, so the audit compares it later.
        is_fp64 = factor.dtype == torch.float64
        products: dict[tuple, tuple[Tensor, Tensor | None]] = {}
        edited_alike(shards, signature, edit)
        for shard in shards:
            if is_fp64 and shard.dtype == torch.float64:  # The kernels take only fp32 factors.
                values = shard.values()
                values.mul_(factor.to(values.device))
                continue
            key = (id(shard.factor), shard.device)
            if key not in products:  # The old factor is kept too, so that its id stays taken.
                new = factor.to(shard.device, torch.float32)
                products[key] = (new if shard.factor is None else shard.factor * new, shard.factor)
            shard.factor = products[key][0]


def _over_slices(norms: Tensor, shards: Sequence[GradShard], order: float, slices: Communicator) -> Tensor:
    """A slice that several ranks of the tensor-parallel group hold counts once."""
    copies = [slices.world / PARAMS[shard.param_id].home.kind.pieces for shard in shards]
    weights = torch.tensor(copies, dtype=norms.dtype, device="cpu").pow(-1 / order).to(norms.device, non_blocking=True)
    return torch.linalg.vector_norm(slices.stack(norms), order, dim=0) * weights


def _signature(factor: Tensor) -> str:
    return f"scale {factor.item()}" if factor.is_cpu else "scale"


def _trainable(model: ModelParams) -> list[ZeroParam]:
    return [zparam for zparam in model.zparams if zparam.trainable]


def _unmeasured(shards: Iterable[GradShard], order: float) -> list[GradShard]:
    return [shard for shard in shards if shard.norms is None or shard.norms.order != order]


class OverflowLog:
    """Tells the user of the steps that a GradScaler skips."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._in_a_row: weakref.WeakKeyDictionary[ZeroParam, int] = weakref.WeakKeyDictionary()
        self.scaled_models: weakref.WeakSet[ModelParams] = weakref.WeakSet()

    def note(self, first: ZeroParam, finite: bool, found_inf: Tensor, inv_scale: Tensor) -> None:
        """The count is kept with the `first` parameter of those that are unscaled together."""
        self.scaled_models.add(first.model)
        count = self._in_a_row.pop(first, 0) + 1
        if finite:
            return
        scale = inv_scale.reciprocal().item()
        if count >= _ENDLESS:
            raise ZeroError(
                f"The gradients were infinite or NaN in {_ENDLESS} steps in a row, all of which were skipped; the "
                f"loss scale is now {scale:g}. Check the loss and the data for NaN, lower the learning rate or a "
                "fixed loss scale, or use bf16."
            )
        self._in_a_row[first] = count
        if not found_inf.item() and self._rank == 0:
            announce(f"the gradients overflowed at loss scale {scale:g}, so this step is skipped ({count} in a row)")
