"""The arithmetic of flat buckets, without ranks."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from zero_core._storage import layout
from zero_core._storage.layout import ALIGNMENT, BucketLayout

SHAPES = st.lists(st.lists(st.integers(0, 7), max_size=4), min_size=1, max_size=5)


def numbered(shapes, channels_last):
    """No two elements are equal, and none is zero."""
    tensors, start = [], 1
    for shape in shapes:
        tensor = torch.arange(start, start + torch.Size(shape).numel(), dtype=torch.float64).view(shape)
        start += tensor.numel()
        is_image = channels_last and tensor.dim() == 4
        tensors.append(tensor.contiguous(memory_format=torch.channels_last) if is_image else tensor)
    return tensors


@settings(derandomize=True, deadline=None, database=None)
@given(SHAPES, st.integers(1, 5), st.booleans())
def test_each_element_has_one_owner_and_comes_back_in_its_place(shapes, world, channels_last):
    tensors = numbered(shapes, channels_last)
    ranks = [BucketLayout(tensors, rank, world) for rank in range(world)]
    flat = ranks[0].join(tensors, torch.float64, torch.device("cpu"))
    assert len(flat) == ranks[0].numel and flat.count_nonzero() == sum(tensor.numel() for tensor in tensors)
    assert torch.equal(torch.cat([flat[bucket.own] for bucket in ranks]), flat)
    for index, tensor in enumerate(tensors):
        param = ranks[0].params[index]
        parts = [bucket.split_shard(flat[bucket.own])[index] for bucket in ranks]
        assert torch.equal(param.view_in(flat), tensor)
        assert torch.equal(param.shaped(torch.cat(parts)), tensor)
        for rank, (bucket, part) in enumerate(zip(ranks, parts)):
            own = bucket.params[index]
            assert torch.equal(own.local_part(tensor), part)
            assert own.owned == param.owned_by(rank) and own.in_shard.start % ALIGNMENT == 0
            assert not tensor.numel() or (rank in param.owners) == bool(len(part))


def test_a_parameter_that_spans_two_ranks():
    first, second = BucketLayout([torch.empty(5), torch.empty(4, 10)], rank=1, world=3).params
    assert (first.span, second.span, second.shard_numel) == (slice(0, 5), slice(16, 56), 32)
    assert (second.owned, second.in_shard, second.owners) == (slice(16, 40), slice(0, 24), range(2))
    assert layout.length(first.owned) == 0


def test_a_missing_tensor_is_joined_as_zeros():
    tensors = [torch.ones(3), torch.full((2,), 2.0)]
    bucket = BucketLayout(tensors, 0, 1)
    flat = bucket.join([None, tensors[1]], torch.bfloat16, torch.device("cpu"))
    assert flat.dtype == torch.bfloat16 and flat.tolist() == [0] * 16 + [2, 2] + [0] * 14
    assert bucket.join([None, None], torch.float32, torch.device("cpu")).tolist() == [0] * 32


@pytest.mark.parametrize(("limit", "runs"), [(5, ["ab", "c", "de"]), (1, list("abcde")), (99, ["abcde"])])
def test_runs_keep_their_order_and_their_limit(limit, runs):
    assert ["".join(run) for run in layout.split_by_size(zip("abcde", (2, 3, 9, 1, 4)), limit)] == runs
