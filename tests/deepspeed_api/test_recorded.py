"""Scripts for DeepSpeed's API give what they gave under DeepSpeed."""

import json
from pathlib import Path

import pytest
import torch.distributed as dist

import deepspeed_zero
from tests.support.deepspeed_scripts import SCRIPTS
from tests.support.harness import assert_same

RECORDED = Path(__file__).parents[1] / "fixtures" / "deepspeed_api.json"


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_gives_deepspeeds_result(name):
    function, stages, tolerance = SCRIPTS[name]
    recorded = json.loads(RECORDED.read_text())
    for stage in stages:
        seen = json.loads(json.dumps(function(deepspeed_zero, stage)))
        assert_same(seen, recorded[f"{name}-{stage}"][dist.get_rank()], tolerance, f"stage {stage}")
