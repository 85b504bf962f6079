"""DeepSpeed's files when they are damaged, of another kind or from an older release, and what they may unpickle."""

import argparse
import collections
import dataclasses
import datetime
import enum
import os
import shutil
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy
import peft
import pytest
import torch
import transformers
from lightning.fabric.utilities.data import AttributeDict
from safetensors.torch import load_file

import zero_core
from tests.support import deepspeed_resumes as runs
from tests.support.checkpoint_cases import on_rank_0, snapshot
from tests.support.deepspeed_resumes import recorded, unpacked
from tests.support.harness import assert_same
from tests.support.ranks import DEVICE
from zero_core import ZeroError
from zero_core._checkpoint import pickles
from zero_core._checkpoint.from_deepspeed import partitions
from zero_core._checkpoint.locate import open_files
from zero_core._checkpoint.read import Stored
from zero_core._commands._cli import main as command

MODEL, OPTIM = "mp_rank_00_model_states.pt", "zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def sharded(make=torch.optim.AdamW, stage=3, model=None):
    model = (model or runs.Net(seed=1)).to(DEVICE)
    optimizer = make([param for param in model.parameters() if param.requires_grad])
    return zero_core.shard(model, optimizer, stage=stage), optimizer


def rewrite(path, change):
    """DeepSpeed's own objects become plain ones, which the reader takes as well."""
    saved = pickles.load(path, trusted=False)
    zero = saved.get("optimizer_state_dict", {})
    for key in ("loss_scaler", "param_slice_mappings"):
        zero.pop(key, None)
    change(saved)
    torch.save(saved, path)


def flip_a_weight(path):
    with zipfile.ZipFile(path) as archive:
        largest = max((name for name in archive.namelist() if "/data/" in name), key=lambda n: len(archive.read(n)))
        data, position = bytearray(path.read_bytes()), path.read_bytes().index(archive.read(largest))
    data[position] ^= 1
    path.write_bytes(data)


def another_step(saved):
    saved["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]["step"] += 1


RANK_0S_FILES = [
    pytest.param(file, marks=pytest.mark.exhaustive) for file in (OPTIM.format(0), f"zero_pp_rank_0_{MODEL}")
]
DAMAGE = {
    "missing": (Path.unlink, "is missing"),
    "empty": (lambda path: path.write_bytes(b""), "is corrupted"),
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:-300]), "is corrupted"),
    "one bit": (flip_a_weight, "is corrupted"),
    "something else": (lambda path: torch.save({"epoch": 1}, path), "is corrupted, or was not written by DeepSpeed"),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("file", [OPTIM.format(1), f"zero_pp_rank_1_{MODEL}", *RANK_0S_FILES])
def test_a_damaged_file_is_refused_by_name_before_anything_changes(file, tmp_path):
    engine, optimizer = sharded()
    before = snapshot(engine, optimizer)
    for damage, message in DAMAGE.values():
        path = unpacked("stage3", tmp_path) / "global_step3" / file
        on_rank_0(lambda damage=damage, path=path: damage(path))
        with pytest.raises(ZeroError, match=f"Nothing was loaded.*{file} {message}"):
            engine.load(tmp_path / "stage3")
    assert_same(snapshot(engine, optimizer), before, 0)


def shorter(saved):
    flats = saved["optimizer_state_dict"]["fp32_flat_groups"]
    flats[0] = flats[0][:-1]


def in_old_format(tag):
    torch.save({}, tag / OPTIM.format(0), _use_new_zipfile_serialization=False)


def with_file(name):
    return lambda tag: ((tag / name).parent.mkdir(parents=True, exist_ok=True), (tag / name).touch())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_file("layer_01-model_states.pt"), "pipeline-parallel"),
        (with_file("zero_pp_rank_0_mp_rank_01_model_states.pt"), "tensor-parallel"),
        (with_file("layer_0_expert_0_mp_rank_00_model_states.pt"), "MoE"),
        (with_file("zero/gain/fp32.pt"), "universal"),
        (with_file("offloaded_tensors/rank0/0.tensor.swp"), "NVMe"),
        (with_file(f"bf16_{OPTIM.format(0)}"), "two of DeepSpeed's saves"),
        (in_old_format, "old format"),
        (lambda tag: rewrite(tag / OPTIM.format(1), another_step), f"{OPTIM.format(1)} and"),
        (lambda tag: rewrite(tag / OPTIM.format(1), shorter), f"{OPTIM.format(1)} is corrupted"),
        (lambda tag: tag.rename(tag.with_name("moved")), "latest names 'global_step3'"),
        (lambda tag: (shutil.copytree(tag, tag.with_name("b")), (tag.parent / "latest").unlink()), "b, global_step3"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(change, message, tmp_path, capsys):
    change(unpacked("stage3", tmp_path) / "global_step3")
    assert command(["export", str(tmp_path / "stage3"), str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def one_more_layer():
    model = runs.Net()
    model.more = torch.nn.Linear(2, 2)
    return model


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "case", "message"),
    [
        ("stage2", "sgd", "another kind of optimizer, with betas, eps where SGD has momentum"),
        ("stage3-groups", "one group", "in different parameter groups"),
        ("stage2", "fewer", "also trained gain"),
        ("stage0", "fewer", "group 0 has other parameters"),
        ("stage3", "model", r"it lacks more\.weight"),
    ],
)
def test_another_model_or_optimizer_is_refused_and_the_weights_load_alone(name, case, message, tmp_path):
    makers = {"sgd": torch.optim.SGD, "fewer": lambda params: torch.optim.AdamW(params[1:])}
    engine, optimizer = sharded(
        makers.get(case, torch.optim.AdamW), model=one_more_layer() if case == "model" else None
    )
    before, folder = snapshot(engine, optimizer), unpacked(name, tmp_path)
    with pytest.raises(ZeroError, match=message):
        engine.load(folder)
    assert_same(snapshot(engine, optimizer), before, 0)
    if case != "model":
        engine.load(folder, optimizers=False)
        assert_same(dict(engine.full_state_dict()), recorded(name)["saved"]["weights"], 0)


@pytest.mark.ranks(2)
def test_the_model_file_alone_gives_the_weights_below_stage_3(tmp_path):
    (engine, _), folder = sharded(), unpacked("stage2", tmp_path)
    on_rank_0(lambda: [file.unlink() for file in folder.glob("*/*_optim_states.pt")])
    with pytest.raises(ZeroError, match=f"{OPTIM.format(0)} is missing"):
        engine.load(folder)
    with pytest.warns(UserWarning, match="without their fp32 masters"):
        engine.load(folder, optimizers=False)
    assert_same(dict(engine.full_state_dict()), recorded("stage2")["saved"]["weights"], 0)


@pytest.mark.ranks(1)
def test_the_variants_of_older_releases(tmp_path):
    tag, shapes = unpacked("stage2", tmp_path) / "global_step3", {}

    def old_model_file(saved):
        shapes.update({f"_forward_module.{name}": shape for name, shape in saved.pop("param_shapes")[0].items()})
        saved["module"] = {f"_forward_module.{name}": value for name, value in saved["module"].items()}
        for key in ("shared_params", "frozen_param_shapes", "frozen_param_fragments", "global_samples", "ds_config"):
            del saved[key]

    def old_optimizer_file(saved):
        zero, saved["param_shapes"] = saved["optimizer_state_dict"], shapes
        zero["partition_count"], inner = 2, zero["base_optimizer_state"]
        inner["param_groups"][0]["step"] = inner["state"][0].pop("step")
        del zero["param_alignment_paddings"], zero["group_paddings"]

    rewrite(tag / MODEL, old_model_file)
    for rank in range(2):
        rewrite(tag / OPTIM.format(rank), old_optimizer_file)
    (engine, optimizer), (other, others) = sharded(), sharded()
    engine.load(tag)
    other.load(unpacked("stage2", tmp_path / "new"))
    assert_same(snapshot(engine, optimizer), snapshot(other, others), 0)


@pytest.mark.ranks(1)
def test_masters_reach_parameters_that_the_state_dict_renames(tmp_path):
    tag, model = unpacked("stage3", tmp_path) / "global_step3", runs.Net(seed=1)

    def rename(state):
        state["other"] = state.pop("gain")

    model.register_state_dict_post_hook(lambda module, state, *_: rename(state))
    rewrite(tag / f"zero_pp_rank_0_{MODEL}", lambda saved: rename(saved["module"]))
    sharded(model=model)[0].load(tag)
    assert_same(model.gain.detach().cpu(), recorded("stage3")["saved"]["weights"]["gain"], 0)


@pytest.mark.ranks(3)
def test_a_rank_reads_only_its_share_at_stage_3(tmp_path):
    (engine, _), folder = sharded(), unpacked("stage3", tmp_path)
    with mock.patch.object(Stored, "whole", autospec=True, side_effect=Stored.whole) as whole:
        engine.load(folder)
    assert all(call.args[0].numel() == 1 for call in whole.call_args_list)
    assert_same(dict(engine.full_state_dict()), recorded("stage3")["saved"]["weights"], 0)


@pytest.mark.parametrize("world", [1, 2, 3, 7, 40])
def test_partitions_at_any_world_size(world):
    tensors = {name: torch.randn(shape) for name, shape in {"a": (3, 5), "b": (), "c": (2,), "d": (1, 13)}.items()}
    shapes = {name: tensor.shape for name, tensor in tensors.items()}

    def split(flat, multiple):
        return torch.nn.functional.pad(flat.flatten(), (0, -flat.numel() % multiple)).chunk(world)

    group = split(torch.cat([tensor.flatten() for tensor in tensors.values()]), 2 * world)
    each = [torch.cat(parts) for parts in zip(*(split(tensor, world) for tensor in tensors.values()))]
    for found in (partitions.of_split_group(shapes, [], group), partitions.of_split_parameters(shapes, each)):
        assert_same({name: stored.whole() for name, stored in found.items()}, tensors, 0)
        assert torch.equal(found["a"].read(slice(4, 11)), tensors["a"].flatten()[4:11])


def test_export_and_inspect(tmp_path, capsys):
    assert command(["inspect", str(folder := unpacked("stage3-bf16", tmp_path))]) == 0
    printed = capsys.readouterr().out
    assert (
        "written by DeepSpeed 0.20.3, saved by 2 ranks" in printed and "state for 6 of 6 tensors, at step 3" in printed
    )
    assert command(["export", str(folder), str(tmp_path / "out")]) == 0
    assert_same(load_file(tmp_path / "out/model.safetensors"), recorded("stage3-bf16")["saved"]["weights"], 0)


@pytest.mark.exhaustive
def test_the_trainers_checkpoints_export_for_from_pretrained(tmp_path):
    for name in ("trainer3", "trainer3-lora"):
        assert command(["export", str(unpacked(name, tmp_path) / "checkpoint-3"), str(tmp_path / f"{name}-out")]) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trainer3-out")
    # At stage 1 the same run has its weights in a file of the Trainer's too.
    for name, value in load_file(unpacked("trainer1", tmp_path) / "checkpoint-3/model.safetensors").items():
        assert_same(model.get_parameter(name).detach(), value)
    peft.PeftModel.from_pretrained(model, tmp_path / "trainer3-lora-out")
    paths = (tmp_path / "trainer3-lora-out", tmp_path / "trainer3-lora/checkpoint-3")
    assert_same(*(load_file(path / "adapter_model.safetensors") for path in paths), 0)


# What is unpickled


class Phase(enum.Enum):
    WARM = "warm"


class Position(NamedTuple):
    file: Path
    line: int


@dataclasses.dataclass(frozen=True)
class Settings:
    phase: Phase
    more: argparse.Namespace

    class Split(enum.Enum):
        TRAIN = 0


class Slotted:
    __slots__ = ("value",)


class Touches:
    def __init__(self, path):
        self.path = path

    def __setstate__(self, state):
        Path(state["path"]).touch()


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def test_plain_data_comes_back_as_it_was(tmp_path):
    shared, slotted, cycle = argparse.Namespace(when=datetime.datetime(2024, 5, 6)), Slotted(), []
    slotted.value = Position(Path("a/b"), 3)
    cycle.append(cycle)
    comparable = {
        "settings": Settings(Phase.WARM, shared),
        Phase.WARM: {frozenset({1}), range(3), (Phase.WARM,)},
        "hparams": AttributeDict(shared=shared, rate=numpy.float32(0.5)),
        "recent": collections.deque([1, Phase.WARM], maxlen=2),
        "history": collections.defaultdict(list, loss=[b"", b"\xff"]),
        "unused": collections.defaultdict(int),
        "nested": Settings.Split.TRAIN,
    }
    torch.save((comparable, slotted, cycle, numpy.random.get_state()), tmp_path / "state.pt")
    with warnings.catch_warnings(action="error"):
        loaded, slots, loop, random = pickles.load(tmp_path / "state.pt", trusted=False)
    assert loaded == comparable and list(map(type, loaded.values())) == list(map(type, comparable.values()))
    assert loaded["hparams"].shared is loaded["settings"].more and loaded["recent"].maxlen == 2
    assert loaded["unused"]["new"] == 0 and slots.value.file == Path("a/b") and loop[0] is loop
    assert (random[1] == numpy.random.get_state()[1]).all()


@pytest.mark.parametrize("kind", ["__setstate__", "function", "method"])
def test_no_code_runs_from_a_file_unless_it_is_trusted(kind, tmp_path):
    tag, marker = unpacked("stage2", tmp_path) / "global_step3", tmp_path / "marker"
    thing = {
        "__setstate__": Touches(marker),
        "function": Calls(open, str(marker), "w"),
        "method": Calls(Path.touch, marker),
    }
    rewrite(tag / MODEL, lambda saved: saved.update(thing=thing[kind]))
    with pytest.warns(UserWarning, match="left out because loading it could run code"):
        client = open_files(tag).tree()["state"]["extra"]
    with pytest.raises(ZeroError, match=r"was not loaded.*add_safe_globals"):
        client["thing"].path  # noqa: B018
    assert client["epoch"] == 4 and not marker.exists()
    open_files(tag).tree(trusted=True)
    assert marker.exists()


def test_what_torch_blocks_is_refused_by_name(tmp_path):
    tag = unpacked("stage2", tmp_path) / "global_step3"
    rewrite(tag / MODEL, lambda saved: saved.update(thing=Calls(os.mkdir, str(tmp_path / "marker"))))
    with pytest.raises(ZeroError, match=rf"{MODEL} holds objects of .*posix\.mkdir"):
        open_files(tag).tree()
    assert not (tmp_path / "marker").exists()


@pytest.mark.exhaustive
def test_a_program_that_has_none_of_the_classes_still_exports(tmp_path):
    tag = unpacked("stage2", tmp_path) / "global_step3"
    rewrite(tag / MODEL, lambda saved: saved.update(hparams=AttributeDict(a={Phase.WARM: Position(tag, 1)})))
    program = "import sys; from zero_core._commands._cli import main; main(); assert 'lightning' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, "export", tag, tmp_path / "out"], check=True)
    assert_same(load_file(tmp_path / "out/model.safetensors"), recorded("stage2")["saved"]["weights"], 0)
