"""Accelerate's FSDP settings under `accelerate-zero launch`."""

import json
import os

import pytest
import torch
import yaml
from accelerate.commands.launch import launch_command_parser

from accelerate_zero import ZeroPlugin, _launch, _parallelism, _plugin
from tests.support.harness import assert_same
from tests.support.processes import ROOT, launch
from tests.support.ranks import DEVICE

FSDP = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "FSDP", "num_processes": 4}


@pytest.fixture
def launched(tmp_path, monkeypatch):
    """Gives the settings that the ranks would get, and the file that is left for Accelerate's launcher."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(_launch, "default_config_file", tmp_path / "absent.yaml")

    def run(tree, *flags):
        if tree is not None:
            (tmp_path / "a.yaml").write_text(yaml.safe_dump(tree))
            flags = "--config_file", tmp_path / "a.yaml", *flags
        parsed = launch_command_parser().parse_args([*map(str, flags), "train.py"])
        parsed.replace_deepspeed = False
        _launch._adapt(parsed, tmp_path / "stock.yaml")
        assert not parsed.use_fsdp
        monkeypatch.setattr(_plugin, "launch", lambda: json.loads(os.environ[_plugin.LAUNCH_VARIABLE]))
        return ZeroPlugin()._resolved(), yaml.safe_load((tmp_path / "stock.yaml").read_text())

    return run


@pytest.mark.parametrize(
    ("section", "fields"),
    [
        ({}, {"stage": 3, "offload_optimizer": False, "device_mesh": None}),
        ({"fsdp_sharding_strategy": 2}, {"stage": 2}),
        ({"sharding_strategy": "NO_SHARD"}, {"stage": 1}),
        ({"fsdp_version": 1, "fsdp_reshard_after_forward": "SHARD_GRAD_OP"}, {"stage": 2}),
        ({"fsdp_version": 2, "fsdp_reshard_after_forward": False, "fsdp_sharding_strategy": 1}, {"stage": 2}),
        ({"fsdp_version": "2", "fsdp_offload_params": "True"}, {"offload_optimizer": True, "offload_params": True}),
        (
            {"fsdp_sharding_strategy": 2, "fsdp_offload_params": True},
            {"offload_optimizer": True, "offload_params": False},
        ),
        ({"fsdp_sharding_strategy": "HYBRID_SHARD"}, {"stage": 3, "device_mesh": None}),
    ],
)
def test_readings(section, fields, launched):
    config, stock = launched(FSDP | {"fsdp_config": section, "deepspeed_config": {"zero_stage": 1}})
    assert {name: getattr(config, name) for name in fields} == fields
    assert stock["distributed_type"] == "MULTI_GPU" and "fsdp_config" not in stock


def test_replicas(launched):
    config, _ = launched(FSDP | {"num_machines": 2, "fsdp_config": {"fsdp_sharding_strategy": "HYBRID_SHARD_ZERO2"}})
    assert (config.stage, config.device_mesh) == (2, (2, 2))
    sizes = {"parallelism_config_dp_replicate_size": 4, "parallelism_config_tp_size": 1}
    config, stock = launched(FSDP | {"parallelism_config": sizes}, "--num_processes", 8)
    assert config.device_mesh == (4, 2) and "parallelism_config" not in stock


@pytest.mark.parametrize(
    "tree", [FSDP, FSDP | {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 3}}]
)
def test_tensor_and_context_parallelism_reach_the_ranks(tree, launched, monkeypatch):
    sizes = {"dp_replicate_size": 2, "cp_size": 2, "cp_comm_strategy": "alltoall"}
    tree = tree | {"parallelism_config": {f"parallelism_config_{name}": value for name, value in sizes.items()}}
    config, stock = launched(tree, "--num_processes", 48, "--parallelism_config_tp_size", 4)
    assert (config.stage, config.device_mesh) == (3, None) and "parallelism_config" not in stock
    monkeypatch.setattr(_parallelism, "launch", _plugin.launch)
    made = _parallelism.take({}, {})
    assert (made.dp_replicate_size, made.dp_shard_size, made.cp_size, made.tp_size) == (2, 3, 2, 4)
    assert made.cp_handler.cp_comm_strategy == "alltoall"


def test_flags_alone_and_over_the_file(launched):
    config, _ = launched(None, "--use_fsdp", "--num_processes", 2, "--fsdp_sharding_strategy", "SHARD_GRAD_OP")
    assert (config.stage, config.source) == (2, "the launcher's flags")
    tree = FSDP | {"fsdp_config": {"fsdp_sharding_strategy": 2, "fsdp_offload_params": True}}
    config, _ = launched(tree, "--fsdp_offload_params", "false")
    assert (config.stage, config.offload_optimizer) == (2, False)
    assert launched(tree, "--use_deepspeed", "--zero_stage", 1)[0].stage == 1


def test_it_says_what_it_made_of_the_file(launched, capsys):
    section = {"fsdp_use_orig_params": True, "fsdp_ofload_params": True, "fsdp_activation_checkpointing": True}
    with pytest.warns(UserWarning) as caught:
        launched(FSDP | {"fsdp_config": section})
    assert "a.yaml: FSDP's FULL_SHARD runs as stage=3; not needed here, so ignored: use_orig_params" in (
        capsys.readouterr().err
    )
    misspelt, recomputation = (str(each.message) for each in caught)
    assert "'fsdp_ofload_params' (Did you mean 'fsdp_offload_params'?)" in misspelt
    assert "fsdp_activation_checkpointing is not applied" in recomputation


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"parallelism_config": {"parallelism_config_sp_size": 2}}, ".*sequence parallelism. Use cp_size"),
        ({"parallelism_config": {"parallelism_config_tp_size": 3}}, r".*\(tp_size 3\) must multiply to 4 processes"),
        ({"parallelism_config": {"parallelism_config_tp_size": "two"}}, ".*tp_size must be a whole number"),
        ({"parallelism_config": {"parallelism_config_dp_replicate_size": 3}}, "4 processes cannot hold 3 replicas"),
        ({"fsdp_config": {"fsdp_ignored_modules": "vision.*"}}, "fsdp_ignored_modules is not supported"),
        ({"fsdp_config": {"fsdp_sharding_strategy": "FULL"}}, "fsdp_sharding_strategy must be .*FULL_SHARD"),
        ({"fsdp_config": {"fsdp_offload_params": "cpu"}}, "fsdp_offload_params must be true or false"),
        ({"fsdp_config": {"fsdp_version": 3}}, "fsdp_version must be 1 or 2"),
        ({"fsdp_config": [1]}, "fsdp_config must hold indented lines"),
    ],
)
def test_refusals(tree, message, launched):
    with pytest.raises(ValueError, match=f"a.yaml: {message}"):
        launched(FSDP | tree)


def test_mixed_precision_under_deepspeed_config_counts(launched):
    tree = {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 3, "mixed_precision": "bf16"}}
    config, stock = launched(tree)
    assert (config.stage, stock["mixed_precision"]) == (3, "bf16")


@pytest.mark.exhaustive
@pytest.mark.skipif(DEVICE != "cpu", reason="it starts CPU ranks")
def test_an_unchanged_script_trains_as_with_the_same_stage_from_deepspeeds_yaml(tmp_path):
    trees = {
        "fsdp": FSDP | {"fsdp_config": {"fsdp_version": 2, "fsdp_offload_params": True}},
        "deepspeed": {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 3}},
    }
    for name, tree in trees.items():
        (folder := tmp_path / name).mkdir()
        (folder / "a.yaml").write_text(yaml.safe_dump(tree | {"num_processes": 2}))
        output = launch(
            "accelerate-zero", "--config", "a.yaml", ROOT / "tests/scripts/stock_accelerate.py", ".", cwd=folder
        )
        assert "plain-zero: stage 3 on 2 ranks" in output
    assert_same(*(torch.load(tmp_path / name / "result.pt")["resumed"] for name in trees), 1e-6)
