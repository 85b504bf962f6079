"""DeepSpeed's five learning-rate schedules, with its constructors and the attributes that scripts use.

`last_batch_iteration` is -1 until the first `step()`, so a warm-up lags by one: its first two updates use the least
rate. The classes derive from torch's LRScheduler, because Lightning and Accelerate know a scheduler by that.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._base.errors import warn_once

PerGroup = float | Sequence[float]  # one value for all parameter groups, or one for each


def set_rate(group: dict[str, Any], rate: Any) -> None:
    if isinstance(group["lr"], Tensor):  # A compiled or captured step refers to that very tensor.
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


class Schedule(LRScheduler):
    """A subclass has its formula in `get_lr`, and calls `_start` when it has set what that needs."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        # LRScheduler.__init__ is left out, because it would take a step.
        self.optimizer = optimizer if isinstance(optimizer, Optimizer) else getattr(optimizer, "optimizer", optimizer)
        if not isinstance(self.optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__} needs an optimizer, not {type(optimizer).__name__}.")
        self.last_batch_iteration = last_batch_iteration
        self.base_lrs: list = [float(group["lr"]) for group in self.optimizer.param_groups]
        self._step_count = 1  # Accelerate adds to it.

    def _start(self) -> None:
        if self.last_batch_iteration == -1:
            self._set_rates()

    def _for_each_group(self, name: str, value: PerGroup) -> list[float]:
        count = len(self.optimizer.param_groups)
        if not isinstance(value, Sequence):
            return [value] * count
        if len(value) != count:
            raise ValueError(f"{name} has {len(value)} values, but the optimizer has {count} parameter groups.")
        return list(value)

    def _set_rates(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.get_lr()):
            set_rate(group, rate)

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration = last_batch_iteration
        self._set_rates()

    def get_last_lr(self) -> list:
        return list(self.get_lr())

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        """torch's name for the number of steps taken."""
        return self.last_batch_iteration + 1

    @last_epoch.setter
    def last_epoch(self, steps: int) -> None:
        self.last_batch_iteration = steps - 1

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: Mapping[str, Any]) -> None:  # type: ignore[override]
        """As in DeepSpeed, the rate of the next update comes back with the optimizer's state, not with this."""
        if "last_batch_iteration" in sd:
            self.last_batch_iteration = sd["last_batch_iteration"]
        else:  # as plain-zero 0.1.0 saved it
            self.last_epoch = sd["last_epoch"]


class _Warmup(Schedule):
    def __init__(self, optimizer: Optimizer, num_steps: int, kind: str, last_batch_iteration: int) -> None:
        super().__init__(optimizer, last_batch_iteration)
        if kind not in ("log", "linear"):
            warn_once(f'warmup_type is {kind!r:.60}. DeepSpeed knows "log" and "linear", and takes any other as "log".')
        self.warmup_type = "linear" if kind == "linear" else "log"
        self.warmup_num_steps = max(num_steps, 2)
        self.inverse_log_warm_up = 1 / math.log(self.warmup_num_steps)

    def _get_gamma(self) -> float:
        """Where the rate stands, from 0 at its least to 1 at its peak. Scripts override it by this name."""
        if self.last_batch_iteration >= self.warmup_num_steps:
            return self._gamma_after_warmup()
        if self.warmup_type == "linear":
            return self.last_batch_iteration / self.warmup_num_steps
        return self.inverse_log_warm_up * math.log(self.last_batch_iteration + 1)

    def _gamma_after_warmup(self) -> float:
        return 1.0


class WarmupLR(_Warmup):
    """Rises to `warmup_max_lr`, which by default is the optimizer's rate, and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)
        self.min_lrs = self._for_each_group("warmup_min_lr", warmup_min_lr)
        self.max_lrs = self._for_each_group("warmup_max_lr", self.base_lrs if warmup_max_lr is None else warmup_max_lr)
        self.delta_lrs = [high - low for low, high in zip(self.min_lrs, self.max_lrs)]
        self._start()

    def get_lr(self) -> list:
        gamma = 0.0 if self.last_batch_iteration < 0 else self._get_gamma()
        return [low + delta * gamma for low, delta in zip(self.min_lrs, self.delta_lrs)]


class WarmupDecayLR(WarmupLR):
    """Rises, and then falls in a straight line to `warmup_min_lr`."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration)

    def _gamma_after_warmup(self) -> float:
        steps_left = max(self.total_num_steps - self.last_batch_iteration, 0)
        return steps_left / max(self.total_num_steps - self.warmup_num_steps, 1)


class WarmupCosineLR(_Warmup):
    """Rises to the optimizer's rate, and then falls along a cosine. The two floors are shares of that rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)
        self.total_num_steps = total_num_steps
        self.warmup_min_ratio = warmup_min_ratio
        self.cos_min_ratio = cos_min_ratio
        self.org_lrs = self.base_lrs
        self._start()

    def _gamma_after_warmup(self) -> float:
        steps_done = self.last_batch_iteration + 1 - self.warmup_num_steps
        progress = min(steps_done / max(self.total_num_steps - self.warmup_num_steps, 1), 1)
        return (1 + math.cos(math.pi * progress)) / 2

    def get_lr_ratio(self) -> float:
        if self.last_batch_iteration < 0:
            return 0.0
        floor = self.warmup_min_ratio if self.last_batch_iteration < self.warmup_num_steps else self.cos_min_ratio
        return floor + (1 - floor) * self._get_gamma()

    def get_lr(self) -> list:
        return [peak * self.get_lr_ratio() for peak in self.org_lrs]


class LRRangeTest(Schedule):
    """Adds `step_rate` times the first rate in every `step_size` steps, evenly or as a staircase."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        if lr_range_test_step_size <= 0:
            raise ValueError(f"lr_range_test_step_size must be above 0, not {lr_range_test_step_size}.")
        self.min_lr = self._for_each_group("lr_range_test_min_lr", lr_range_test_min_lr)
        self.step_size = lr_range_test_step_size
        self.step_rate = lr_range_test_step_rate
        self.staircase = lr_range_test_staircase
        self._start()

    def get_lr(self) -> list:
        intervals = self.last_epoch // self.step_size if self.staircase else self.last_epoch / self.step_size
        return [low * (1 + self.step_rate * intervals) for low in self.min_lr]

    def step(self, batch_iteration: int | None = None) -> None:  # type: ignore[override]
        super().step(batch_iteration)


class OneCycle(Schedule):
    """The rate rises and falls once, and then decays. Adam's first beta does the opposite, and its second is 0.99."""

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        self.first_step_size = cycle_first_step_size
        self.second_step_size = cycle_first_step_size if cycle_second_step_size is None else cycle_second_step_size
        if self.first_step_size <= 0 or self.second_step_size < 0:
            raise ValueError(
                f"cycle_first_step_size must be above 0 and cycle_second_step_size at least 0, not "
                f"{self.first_step_size} and {self.second_step_size}."
            )
        self.total_size = self.first_step_size + self.second_step_size
        self.first_stair_count = cycle_first_stair_count
        if cycle_second_stair_count is None:
            cycle_second_stair_count = cycle_first_stair_count
        self.second_stair_count = cycle_second_stair_count
        self.min_lrs = self._for_each_group("cycle_min_lr", cycle_min_lr)
        self.max_lrs = self._for_each_group("cycle_max_lr", cycle_max_lr)
        self.decay_step_size = decay_step_size
        self.decay_lr_rate = decay_lr_rate
        self.decay_mom_rate = decay_mom_rate
        self.cycle_momentum = cycle_momentum and "betas" in self.optimizer.defaults
        self.min_moms = [(beta, 0.99) for beta in self._for_each_group("cycle_min_mom", cycle_min_mom)]
        self.max_moms = [(beta, 0.99) for beta in self._for_each_group("cycle_max_mom", cycle_max_mom)]
        self._start()
        if self.cycle_momentum and last_batch_iteration == -1:
            self._set_betas(self.min_moms)  # DeepSpeed's first update has the least momentum, and its second the most.

    def _height(self) -> float:
        """From 0 at the ends of the cycle to 1 at its peak."""
        position = self.last_epoch % self.total_size
        if position <= self.first_step_size:
            steps, length, stairs = position, self.first_step_size, self.first_stair_count
        else:
            steps, length, stairs = self.total_size - position, self.second_step_size, self.second_stair_count
        return steps * stairs // length / stairs if stairs > 0 else steps / length

    def _decay(self, rate: float) -> float:
        """A factor that grows from 1 after the cycle."""
        return 1 + rate * (self.last_epoch - self.total_size) / self.decay_step_size if self.decay_step_size else 1

    def get_lr(self) -> list:
        if self.last_batch_iteration >= self.total_size:
            return [low / self._decay(self.decay_lr_rate) for low in self.min_lrs]
        return [low + (high - low) * self._height() for low, high in zip(self.min_lrs, self.max_lrs)]

    def get_mom(self) -> list[tuple[float, float]] | None:
        if not self.cycle_momentum:
            return None
        if self.last_batch_iteration >= self.total_size:
            return [(high * self._decay(self.decay_mom_rate), beta2) for high, beta2 in self.max_moms]
        pairs = zip(self.min_moms, self.max_moms)
        return [(high - (high - low) * self._height(), beta2) for (low, beta2), (high, _) in pairs]

    def _set_betas(self, betas: list[tuple[float, float]]) -> None:
        for group, pair in zip(self.optimizer.param_groups, betas):
            group["betas"] = pair

    def step(self, batch_iteration: int | None = None) -> None:  # type: ignore[override]
        super().step(batch_iteration)
        self._set_betas(self.get_mom() or [])


SCHEDULES: dict[str, type[Schedule]] = {
    cls.__name__.lower(): cls for cls in (WarmupLR, WarmupDecayLR, WarmupCosineLR, LRRangeTest, OneCycle)
}
