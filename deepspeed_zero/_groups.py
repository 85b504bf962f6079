"""`deepspeed.utils.groups`. All ranks are data-parallel ones."""

from typing import Any

import torch.distributed as dist

__all__ = [
    "_get_data_parallel_group", "_get_data_parallel_rank", "_get_data_parallel_world_size",
    "_get_model_parallel_world_size", "_get_sequence_parallel_rank", "_get_sequence_parallel_world_size",
    "get_data_parallel_group", "get_data_parallel_rank", "get_data_parallel_world_size", "get_model_parallel_rank",
    "get_model_parallel_world_size", "get_tensor_model_parallel_rank", "get_tensor_model_parallel_world_size",
]  # fmt: skip


def get_data_parallel_group() -> Any:
    return dist.group.WORLD


def get_model_parallel_rank() -> int:
    return 0


def get_model_parallel_world_size() -> int:
    return 1


_get_data_parallel_group = get_data_parallel_group
_get_data_parallel_rank = get_data_parallel_rank = dist.get_rank
_get_data_parallel_world_size = get_data_parallel_world_size = dist.get_world_size
_get_sequence_parallel_rank = get_tensor_model_parallel_rank = get_model_parallel_rank
_get_model_parallel_world_size = get_tensor_model_parallel_world_size = get_model_parallel_world_size
_get_sequence_parallel_world_size = get_model_parallel_world_size
