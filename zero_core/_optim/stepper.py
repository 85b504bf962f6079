"""One step of one optimizer, on all ranks.

StepAgreement          meet the other ranks, and list the work
FusedAdam              update this rank's shards by our kernels,
or MasterParamSwap     or by the optimizer's own code
share_new_weights      gather them
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.errors import DiskError
from .._base.modes import internal, profiled
from .._comm.coordinator import Coordinator
from .._storage import device_memory, disk, machine
from .agreement import Agreed, StepAgreement
from .audit import Audit
from .fused_adam import FusedAdam
from .master_swap import MasterParamSwap
from .new_weights import describe_failure, error_to_raise, share_new_weights
from .state import OptimizerState


class Stepper:
    def __init__(
        self,
        state: OptimizerState,
        agreement: StepAgreement,
        fused: FusedAdam,
        audit: Audit,
        coordinator: Coordinator,
        drop_prefetched: Callable[[], None],
    ) -> None:
        self._state = state
        self.agreement = agreement
        self.fused = fused
        self._audit = audit
        self._coordinator = coordinator
        self._comm = coordinator.comm
        self._has_fused = False  # The first update compiles the kernels, which can fail.
        self._drop_prefetched = drop_prefetched
        self._swap: tuple[MasterParamSwap, Agreed] | None = None

    def update(self, agreed: Agreed, original_step: Callable[[], Any], may_fuse: bool, loss: Any) -> Any:
        """Returns what `optimizer.step()` is to return: the result of `original_step`, or else `loss`."""
        work = agreed.work
        for device in {bucket.kind.device for bucket in work if bucket.kind.offloaded}:
            device_memory.note_peak(device)
        all_fp32 = all(items[0].zparam.master.dtype == torch.float32 for items in work.values())
        with machine.all_threads(any(bucket.kind.offloaded for bucket in work)), profiled("update"):
            if may_fuse and all_fp32 and self.fused.fits():
                self._update_fused(agreed)
                return loss
            try:
                self.swap_in_masters(agreed)
                result = original_step()
            except Exception as error:
                self.swap_out_masters(failure=error)
                raise
            except BaseException:  # such as Ctrl-C, after which nothing should wait for other ranks
                self.cancel_swap()
                raise
            self.swap_out_masters()
            return result

    def _update_fused(self, agreed: Agreed) -> None:
        work = agreed.work
        with internal():
            self._make_adam_state(agreed)
            is_safe = self._has_fused and not any(bucket.kind.offloaded for bucket in work)
            self._has_fused = True
            order = functools.partial(self.fused.order, work)
            # After Ctrl-C the traceback would keep it open, and its last part would run at any later time.
            with contextlib.closing(self.fused.update(work)) as updates:
                error = share_new_weights(agreed, updates, order, self._coordinator, self._audit, is_safe=is_safe)
            self._raise_if(error)

    def _make_adam_state(self, agreed: Agreed) -> None:
        """This is when memory most often runs out. If it does on any rank, all raise, and nothing has changed."""
        if not (lacking := self.fused.lacking_state(agreed.work)):
            return
        made: dict[Tensor, Any] = {}
        failure = None
        try:
            made = {zparam.public: self.fused.new_state(zparam) for zparam in lacking}
            if no_room := disk.take_error():
                raise DiskError(no_room)
        except (RuntimeError, MemoryError, OSError) as error:
            failure = error
        if to_raise := error_to_raise(
            self._comm.exchange(describe_failure(failure)), failure, "No weight has changed."
        ):
            agreed.assignments.give_back()
        self._raise_if(to_raise)
        self._state.optimizer.state.update(made)

    def swap_in_masters(self, agreed: Agreed) -> None:
        self._drop_prefetched()
        swap = MasterParamSwap(self._state, agreed.work, self._comm)
        self._swap = (swap, agreed)
        with internal():
            swap.start()

    def swap_out_masters(self, failure: Exception | None = None) -> None:
        """Takes in the new values and shares them. After a `failure` too, or the other ranks would wait."""
        if self._swap is None or not self._swap[0].is_level_with_peers:
            self.cancel_swap()
            return
        (swap, agreed), self._swap = self._swap, None
        with internal():
            updates = swap.take_in(swap.end())
            self.agreement.hyperparameters.after_step()
            self._raise_if(share_new_weights(agreed, updates, swap.order, self._coordinator, self._audit, failure))

    def cancel_swap(self) -> None:
        """Gives the parameters their own data back, without communication."""
        if self._swap is not None:
            (swap, _), self._swap = self._swap, None
            with internal():
                swap.end()

    def _raise_if(self, error: Exception | None) -> None:
        if error is not None:
            self._state.after_failure()
            raise error
