"""`save_checkpoint`, the options of `load_checkpoint`, `save_16bit_model` and `zero_to_fp32`."""

import dataclasses
import os
import runpy
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed_zero.utils import zero_to_fp32
from safetensors.torch import load_file

import deepspeed_zero as deepspeed
import zero_core
from tests.support import deepspeed_resumes as runs
from tests.support.checkpoint_cases import on_rank_0, snapshot
from tests.support.deepspeed_resumes import engine_for, recorded, train, unpacked
from tests.support.harness import assert_same
from tests.support.ranks import DEVICE
from zero_core import ZeroError
from zero_core._commands._cli import main as command


@dataclasses.dataclass
class Progress:
    tokens: int


def state_of(engine):
    counters = [engine.global_steps, engine.global_samples, engine.skipped_steps, engine.get_lr()]
    scale = engine.loss_scaler and engine.loss_scaler.state_dict()
    return [snapshot(engine.zero_engine, engine.basic_optimizer), counters, scale]


def started(name="stage3", steps=2, **options):
    train(engine := engine_for(deepspeed, name, **options), range(steps))
    return engine


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", ["stage2-fp16", "stage3-groups"])
def test_a_run_goes_on_bit_for_bit(name, tmp_path):
    engine, rank = started(name), dist.get_rank()
    assert engine.load_checkpoint(tmp_path / "saved") == (None, None)
    client = runs.client_state() | {"progress": Progress(rank), "weight": engine.module.narrow.weight}
    assert engine.save_checkpoint(tmp_path / "saved", client_state=client) is True
    assert (tmp_path / "saved/latest").read_text() == "global_step2"

    path, loaded = (resumed := engine_for(deepspeed, name, seed=1)).load_checkpoint(tmp_path / "saved")
    assert os.path.dirname(path) == str(tmp_path / "saved/global_step2")
    assert loaded["progress"] == Progress(rank if "stage3" in name else 0) and loaded["args"] == client["args"]
    assert torch.equal(loaded["weight"].cpu(), engine.module.narrow.weight.cpu())
    for each in (engine, resumed):
        train(each, range(2, 4))
    assert_same(state_of(resumed), state_of(engine), 0)


@pytest.mark.ranks(2)
def test_one_rank_saves_alone_among_the_scripts_own_files(tmp_path):
    engine = started()
    if dist.get_rank() == 1:
        (tmp_path / "7").mkdir()
        (tmp_path / "7/notes.txt").write_text("mine")
        engine.save_checkpoint(tmp_path, tag=7, client_state={"by": 1})
    resumed = engine_for(deepspeed, "stage3", seed=1)
    assert resumed.load_checkpoint(tmp_path)[1]["by"] == 1
    assert_same(state_of(resumed), state_of(engine), 0)

    engine.save_checkpoint(tmp_path, tag="other", save_latest=False)
    assert sorted(os.listdir(tmp_path)) == ["7", "latest", "other", "zero_to_fp32.py"]
    assert (tmp_path / "latest").read_text() == "7" and (tmp_path / "7/notes.txt").read_text() == "mine"
    with pytest.raises(ZeroError, match="absent does not exist"):
        resumed.load_checkpoint(tmp_path, tag="absent")


@pytest.mark.ranks(2)
def test_a_save_over_deepspeeds_tag_takes_its_place_for_every_loader(tmp_path):
    engine, folder = engine_for(deepspeed, "stage2"), unpacked("stage2", tmp_path)
    _, client = engine.load_checkpoint(folder)
    train(engine, [3])
    engine.save_checkpoint(folder, "global_step3", client | {"epoch": 5})
    expected = snapshot(engine.zero_engine, engine.basic_optimizer)

    model = runs.Net(seed=1).to(DEVICE)
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad])  # another class
    core = zero_core.shard(model, optimizer, stage=3)
    assert core.load(folder)["epoch"] == 5
    assert_same(snapshot(core, optimizer), expected, 0)
    on_rank_0(lambda: command(["export", str(folder), str(tmp_path / "out")]))
    assert_same(load_file(tmp_path / "out/model.safetensors"), dict(expected[0]), 0)
    assert_same(zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(folder), dict(expected[0]), 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("writer", ["deepspeed", "ours"])
@pytest.mark.parametrize("option", ["load_optimizer_states", "load_lr_scheduler_states", "load_module_only"])
def test_what_the_options_leave_alone(option, writer, tmp_path):
    folder = unpacked("stage2-bf16", tmp_path)
    if writer == "ours":
        (engine := engine_for(deepspeed, "stage2-bf16")).load_checkpoint(folder)
        engine.save_checkpoint(folder := tmp_path / "ours")
    engine = engine_for(deepspeed, "stage2-bf16", seed=1)
    _, client = engine.load_checkpoint(folder, **{option: option == "load_module_only"})
    assert_same(engine.zero_engine.full_state_dict()["gain"], recorded("stage2-bf16")["saved"]["weights"]["gain"], 0)
    found = [bool(engine.basic_optimizer.state), engine.lr_scheduler.last_batch_iteration, engine.global_steps]
    assert found == {"load_optimizer_states": [False, 2, 3], "load_lr_scheduler_states": [True, -1, 3]}.get(
        option, [False, -1, 0]
    )
    assert client.get("lr_scheduler") == ({"last_batch_iteration": 2} if "scheduler" in option else None)
    assert client.get("global_steps") == (3 if option == "load_module_only" else None)


@pytest.mark.ranks(2)
def test_a_custom_load_function_keeps_the_masters(tmp_path):
    def copy_by_hand(src, dst):
        for name, value in dst.state_dict(keep_vars=True).items():
            value.data.copy_(src[name])

    engine = engine_for(deepspeed, "stage3-bf16", seed=1)
    engine.load_checkpoint(unpacked("stage3-bf16", tmp_path), custom_load_fn=copy_by_hand)
    weights = engine.zero_engine.full_state_dict()
    for name, value in recorded("stage3-bf16")["saved"]["weights"].items():
        assert_same(weights[name].to(value.dtype), value, 0, name)


@pytest.mark.ranks(2)
def test_frozen_weights_that_were_left_out_are_compared(tmp_path):
    started().save_checkpoint(tmp_path, exclude_frozen_parameters=True)
    assert "frozen.weight" not in zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path)
    engine_for(deepspeed, "stage3").load_checkpoint(tmp_path)
    with pytest.raises(ZeroError, match=r"another base: frozen\.weight"):
        (other := engine_for(deepspeed, "stage3", seed=1)).load_checkpoint(tmp_path)
    with pytest.warns(UserWarning, match="another base"):
        other.load_checkpoint(tmp_path, load_module_strict=False)
    assert other.global_steps == 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["stage2-bf16", "stage3-bf16"])
def test_save_16bit_model(name, tmp_path):
    engine = started(name)
    if name == "stage3-bf16":
        assert engine.save_16bit_model(tmp_path / "out") is False and not (tmp_path / "out").exists()
        engine.config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    expected = {key: value.detach().cpu().clone() for key, value in engine.module.state_dict().items()}
    dist.barrier()
    assert engine.save_16bit_model(tmp_path / "out") is True
    assert engine.save_16bit_model(tmp_path / "out", "lora.bin", exclude_frozen_parameters=True) is True
    train(engine, [2])  # Rank 1 goes on while rank 0 gathers.
    assert_same(dict(saved := torch.load(tmp_path / "out/pytorch_model.bin")), expected, 0)
    assert saved["gain"].dtype == torch.bfloat16 and saved["head.weight"] is saved["embed.weight"]
    assert saved.keys() - torch.load(tmp_path / "out/lora.bin").keys() == {"frozen.weight", "frozen.bias"}


@pytest.mark.parametrize("name", ["stage1", "stage2-groups", "stage3-groups", "stage3-bf16"])
def test_zero_to_fp32_gives_deepspeeds_masters(name, tmp_path):
    folder, expected = unpacked(name, tmp_path), recorded(name)["saved"]["weights"]
    state = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(folder)
    assert_same(state, expected, 0)
    assert state["head.weight"] is state["embed.weight"] and state["again.bias"] is state["block.bias"]

    lazy = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(folder, "global_step3", True, lazy_mode=True)
    assert state.keys() - lazy.keys() == {"frozen.weight", "frozen.bias"}
    assert type(lazy["gain"].contiguous()) is torch.Tensor and type(lazy["gain"]) is not torch.Tensor
    model = zero_to_fp32.load_state_dict_from_zero_checkpoint(runs.Net(seed=1), folder)
    assert_same(model.narrow.weight.detach(), expected["narrow.weight"], 0)


@pytest.mark.ranks(1)
def test_the_script_in_the_folder_converts_and_replaces_its_earlier_output(tmp_path):
    def script(*arguments):
        with mock.patch.object(sys, "argv", ["zero_to_fp32.py", *map(str, arguments)]):
            runpy.run_path(str(tmp_path / "saved/zero_to_fp32.py"), run_name="__main__")

    (engine := started("stage3-bf16")).save_checkpoint(tmp_path / "saved")
    expected, out = (
        {name: value.float() for name, value in engine.zero_engine.full_state_dict().items()},
        tmp_path / "out",
    )
    expected["calls"] = expected["calls"].long()
    script(tmp_path / "saved", out, "--safe_serialization", "--max_shard_size", "0.3KB")
    files = list(out.glob("*.safetensors"))
    assert len(files) > 2 and (out / "model.safetensors.index.json").exists()
    assert_same({name: value for file in files for name, value in load_file(file).items()}, expected, 0)

    (out / "config.json").write_text("{}")
    script(tmp_path / "saved", out)
    assert sorted(os.listdir(out)) == ["config.json", "pytorch_model.bin"]
    assert_same(torch.load(out / "pytorch_model.bin"), expected, 0)
    with pytest.raises(SystemExit, match="absent does not exist"):
        script(tmp_path / "saved", out, "--tag", "absent")
