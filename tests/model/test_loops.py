"""Every program in tests/support/loops gives the unsharded result."""

import inspect

import pytest

from tests.support.harness import compare
from tests.support.loops import LOOPS, NAMES
from tests.support.ranks import DEVICE


@pytest.mark.ranks(3 if DEVICE == "cpu" else 2, 1)  # two ranks have their turn below, and in test_offload.py
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", NAMES)
def test_loop(name, stage):
    compare(LOOPS[name], stage)


@pytest.mark.ranks(2, 3, 1)
@pytest.mark.parametrize("name", [name for name in NAMES if "no_sync" in inspect.getsource(LOOPS[name])])
def test_loop_at_stage_1(name):
    """Outside no_sync, stage 1 runs the very code of stage 2."""
    compare(LOOPS[name], 1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(slice(0, None, 5))
def test_loop_with_large_buckets_and_resident_tensors(name):
    compare(LOOPS[name], 3, bucket_mb=64, resident_fraction=0.2, hold_in_no_sync=True)
