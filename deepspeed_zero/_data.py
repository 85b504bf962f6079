"""DeepSpeed's data loaders."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

__all__ = ["DeepSpeedDataLoader", "RepeatingLoader"]

_WORKERS = 2  # DeepSpeed's default


class DeepSpeedDataLoader(DataLoader):
    """As in DeepSpeed, each epoch has the same order unless the script calls `data_sampler.set_epoch`."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        pin_memory: bool = False,
        local_rank: int = 0,
        tput_timer: Any = None,
        collate_fn: Callable | None = None,
        num_local_io_workers: int | None = None,
        data_sampler: Any = None,
        data_parallel_world_size: int | None = None,
        data_parallel_rank: int | None = None,
        dataloader_drop_last: bool = False,
        shuffle: bool = True,
    ) -> None:
        workers = _WORKERS if num_local_io_workers is None else num_local_io_workers
        if isinstance(dataset, IterableDataset):  # It deals its own rows to the ranks, and workers would repeat them.
            workers = num_local_io_workers or 0
        elif data_sampler is None:
            data_sampler = DistributedSampler(dataset, data_parallel_world_size, data_parallel_rank, shuffle)
        super().__init__(
            dataset,
            batch_size,
            sampler=data_sampler,
            num_workers=workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=dataloader_drop_last,
        )
        self.data_sampler = data_sampler


class RepeatingLoader:
    """Starts again whenever `loader` ends."""

    def __init__(self, loader: Iterable) -> None:
        self.loader = loader
        self.data_iter = iter(loader)

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        try:
            return next(self.data_iter)
        except StopIteration:
            self.data_iter = iter(self.loader)
            return next(self.data_iter)
