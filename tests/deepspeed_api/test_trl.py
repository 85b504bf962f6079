"""An unchanged TRL script gives DDP's weights at stage 3, by each way in, with DeepSpeed absent or installed."""

import importlib.util
import json
import os
import sys

import pytest
import torch

from tests.adapters.test_launchers import DEEPSPEED_YAML, tiny  # noqa: F401
from tests.support.harness import assert_same
from tests.support.processes import finish, launch, start, starts_ranks
from tests.support.ranks import free_port

pytestmark = [starts_ranks, pytest.mark.exhaustive]
SCRIPT = "tests/scripts/trl_with_deepspeed.py"
HAS_DEEPSPEED = importlib.util.find_spec("deepspeed") is not None


def reports(folder):
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.fixture(scope="module")
def under_ddp(tiny, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("ddp")
    torchrun = "env", "ACCELERATE_USE_CPU=true", "torchrun", "--standalone", "--nproc-per-node", 2
    finish(start(*torchrun, SCRIPT, tiny, folder))
    for report in reports(folder)[0].values():
        for trained in filter(None, (report["model"], report["reference"])):
            assert max((trained[name] - value).abs().max() for name, value in report["start"].items()) > 5e-3
    return reports(folder)


def put_a_deepspeed_on_the_path(folder, monkeypatch):
    """The real one if it is installed. Otherwise just what Accelerate imports from it in any script."""
    if not HAS_DEEPSPEED:
        (folder / "deepspeed").mkdir(parents=True)
        (folder / "deepspeed/__init__.py").write_text("class DeepSpeedEngine: pass")
        (folder / "deepspeed-0.20.3.dist-info").mkdir()
        (folder / "deepspeed-0.20.3.dist-info/METADATA").write_text("Name: deepspeed\nVersion: 0.20.3")
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.mark.parametrize(
    ("way", "installed", "stage_seen"),
    [
        ("deepspeed-zero", False, 3),
        ("deepspeed-zero", True, 3),
        ("accelerate-zero", False, 3),
        ("accelerate-zero", True, None),
        ("accelerate-zero --replace_deepspeed", True, 3),
    ],
)
def test_qlora_grpo_and_dpo_equal_ddp(way, installed, stage_seen, under_ddp, tiny, tmp_path, monkeypatch):  # noqa: F811
    if installed:
        put_a_deepspeed_on_the_path(tmp_path / "site", monkeypatch)
    elif HAS_DEEPSPEED:
        pytest.skip("DeepSpeed is installed")
    script = SCRIPT, tiny, tmp_path
    if way == "deepspeed-zero":
        config = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": "auto"}, "train_batch_size": "auto"}
        (tmp_path / "ds.json").write_text(json.dumps(config))
        launcher = sys.executable, "-m", "deepspeed_zero._launch", "--num_gpus", 2, "--master_port", free_port()
        output = finish(start(*launcher, *script, "--deepspeed", tmp_path / "ds.json"))
    else:
        (tmp_path / "a.yaml").write_text(DEEPSPEED_YAML.format(stage=3))
        output = launch(*way.split(), "--config", tmp_path / "a.yaml", *script)
    assert "stage 3 on 2 ranks" in output
    expected = [{name: report | {"stage": stage_seen} for name, report in of_rank.items()} for of_rank in under_ddp]
    assert_same(reports(tmp_path), expected)
