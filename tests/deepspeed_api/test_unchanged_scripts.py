"""Scripts under the frameworks' own launchers. Here `install()` runs before the frameworks are imported."""

import sys

import pytest
import torch

from tests.adapters.test_launchers import DEEPSPEED_YAML, check_stock_script
from tests.deepspeed_api.test_trl import HAS_DEEPSPEED
from tests.support.harness import assert_same
from tests.support.processes import finish, launch, start, starts_ranks
from tests.support.ranks import free_port

pytestmark = [starts_ranks, pytest.mark.exhaustive]
ONE_RANK = sys.executable, "-m", "deepspeed_zero"
OWN_PLUGIN = """
import accelerate, deepspeed, torch
accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(gradient_accumulation_steps=5))
model = accelerator.prepare(torch.nn.Linear(2, 2))
print("found:", deepspeed.__name__, accelerator.engine(model).config.stage, accelerator.gradient_accumulation_steps)
"""


def test_lightning_starts_its_own_ranks(tmp_path):
    for strategy in ("ddp", "deepspeed_stage_3"):
        output = finish(start(*ONE_RANK, "tests/scripts/lightning_with_deepspeed.py", strategy, tmp_path))
        assert ("plain-zero: stage 3 on 2 ranks" in output) == (strategy != "ddp")
    for rank in range(2):
        assert_same(torch.load(tmp_path / f"deepspeed_stage_3.{rank}"), torch.load(tmp_path / f"ddp.{rank}"))


def test_accelerates_stock_launcher_with_a_deepspeed_yaml(tmp_path):
    text = DEEPSPEED_YAML.format(stage=3).replace(": no\n", ': "no"\n')  # The stock reader needs the quotes.
    (tmp_path / "a.yaml").write_text(text + "  gradient_accumulation_steps: 2\n")
    flags = "--config_file", tmp_path / "a.yaml", "--main_process_port", free_port()
    script = "tests/scripts/stock_accelerate.py", tmp_path
    output = finish(start(*ONE_RANK, "-m", "accelerate.commands.launch", *flags, *script))
    check_stock_script(output, tmp_path, stage=3, steps=4)


def test_a_scripts_own_plugin_under_accelerate_zero(tmp_path):
    (tmp_path / "train.py").write_text(OWN_PLUGIN)
    (tmp_path / "deepspeed").mkdir()  # Many projects keep their config files in such a folder.
    flags = ["--zero_stage", 3, "--num_processes", 1] + ["--replace_deepspeed"] * HAS_DEEPSPEED
    assert "found: deepspeed_zero 3 5" in launch("accelerate-zero", *flags, tmp_path / "train.py")


def test_accelerate_zero_leaves_a_real_deepspeed_alone(tmp_path):
    (tmp_path / "deepspeed").mkdir()
    (tmp_path / "deepspeed/__init__.py").write_text("")
    (tmp_path / "train.py").write_text("import deepspeed; print('found:', deepspeed.__file__)")
    output = launch("accelerate-zero", "--num_processes", 1, tmp_path / "train.py")
    assert f"found: {tmp_path}/deepspeed/__init__.py" in output
