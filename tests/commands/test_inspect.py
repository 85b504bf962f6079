"""`plain-zero inspect`, and the progress that commands, saves and loads show."""

import functools
import io
import re
import subprocess
import sys
from unittest import mock

import lightning
import pytest
import torch.distributed as dist
from deepspeed_zero.utils import zero_to_fp32

import deepspeed_zero
import lightning_zero  # noqa: F401
import zero_core
from accelerate_zero import ZeroPlugin
from tests.support import accelerate_runs, deepspeed_resumes, lightning_runs
from tests.support.checkpoint_cases import FIXTURE, trained
from tests.support.harness import Tower
from zero_core._base import progress
from zero_core._commands._cli import main
from zero_core._commands._inspect import report


def test_a_checkpoint_of_the_last_release(capsys, tmp_path):
    assert main(["inspect", str(FIXTURE)]) == 0
    text = capsys.readouterr().out
    assert "format version 1, saved by 2 ranks\nfrom engine.save" in text
    assert "model models/0: 72 float32, 1 int64 values" in text
    assert "optimizer optimizers/0: AdamW, state for 3 of 4 tensors, at step 2" in text
    assert main(["inspect", str(tmp_path)]) == 1
    assert "has no checkpoint.json" in capsys.readouterr().err


@pytest.mark.ranks(1)
def test_each_kind_of_checkpoint_is_labelled(tmp_path):
    def printed(name):
        return "\n".join(report(str(tmp_path / name), contents=True, trusted=False))

    lightning_runs.fitted("zero2", max_epochs=1)[0].save_checkpoint(tmp_path / "lightning")
    assert "saved by 1 rank\nfrom Lightning's Trainer" in printed("lightning")

    fabric = lightning.Fabric(strategy="zero2", **lightning_runs.cluster("lightning.fabric"))
    fabric.launch()
    fabric.save(tmp_path / "fabric", {"net": fabric.setup(Tower())})
    assert "from fabric.save" in printed("fabric") and "model net: " in printed("fabric")

    deepspeed_resumes.engine_for(deepspeed_zero, "stage3").save_checkpoint(tmp_path / "deepspeed")
    assert "from save_checkpoint of DeepSpeed's API" in printed("deepspeed")

    accelerate_runs.prepared(accelerator := accelerate_runs.accelerator_for(ZeroPlugin(2)))
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: weights.pop())
    accelerator.save_state(tmp_path / "accelerate")
    assert "from Accelerate's save_state" in printed("accelerate") and "own save hook" in printed("accelerate")

    for name, frozen in (("full", ()), ("partly", ("model.norm.weight",))):
        model = accelerate_runs.llama(1)
        for parameter in frozen:
            model.get_parameter(parameter).requires_grad_(False)
        accelerate_runs.trainer_for(ZeroPlugin(2), model, tmp_path / name, max_steps=1, save_steps=1).train()
        text = printed(f"{name}/checkpoint-1")
        assert "from the Trainer of transformers" in text and "  a transformers model" in text
        assert ("leaves out" in text) == ("leaves out 1 frozen" in text) == bool(frozen)
    accelerate_runs.reset()


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.ranks(2)
def test_a_terminal_shows_the_progress_of_rank_0_and_a_log_file_shows_none(tmp_path):
    engine, _ = trained(3)

    def shown(stream):
        """The last percentage of each bar."""
        at_once = mock.patch.multiple(
            progress, _DELAY=0, _Bar=functools.partial(progress._Bar, mininterval=0, miniters=1)
        )
        with at_once, mock.patch.object(sys, "stderr", stream):
            engine.save(tmp_path / "last")
            engine.load(tmp_path / "last")
            engine.full_state_dict()
            out = tmp_path / f"{dist.get_rank()}-{stream.isatty()}"
            zero_core.export(tmp_path / "last", out / "exported")
            zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(tmp_path / "last", out / "converted")
        assert all("%" in line for line in stream.getvalue().split("\r") if line.strip())  # None overshoots.
        return dict(re.findall(r"\r([\w ]+): +(\d+)%", stream.getvalue()))

    assert shown(io.StringIO()) == {}
    bars = shown(Terminal())
    if dist.get_rank():
        assert bars == {}
        return
    complete = "Saving, Checking the files, Loading the weights, Loading the optimizer, Gathering the weights"
    assert bars.items() >= dict.fromkeys([*complete.split(", "), "Exporting", "Converting"], "100").items(), bars


def test_a_script_can_still_choose_the_start_method_after_a_bar():
    script = "from zero_core._base import progress\nwith progress.bar('', 1): pass\nimport multiprocessing as m\n"
    printed = subprocess.check_output([sys.executable, "-c", script + "print(m.get_start_method(True))"], text=True)
    assert printed.strip() == "None"
