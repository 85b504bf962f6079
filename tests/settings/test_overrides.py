"""Settings that a launcher gives to an unchanged script."""

import dataclasses
import os
import re
import sys
from unittest import mock

import pytest
import torch

import accelerate_zero._launch
import deepspeed_zero._launch
from tests.support.harness import started
from tests.support.probes import forget_leftover_models
from zero_core import ZeroConfig
from zero_core._settings import _overrides


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


@pytest.mark.parametrize(
    ("typed", "name", "value"),
    [
        ("timeout=7.2e3", "timeout", 7200),
        ("Bucket-MB = 0.5", "bucket_mb", 0.5),
        ("device_mesh=-1,8", "device_mesh", (-1, 8)),
        ("device_mesh=(2, 4)", "device_mesh", (2, 4)),
        ("device_mesh=none", "device_mesh", None),
        ('units=["Block", "Head"]', "units", ("Block", "Head")),
        ("units=Block", "units", ("Block",)),
        ("param_dtype=bf16", "param_dtype", torch.bfloat16),
        ("reduce_dtype=torch.float32", "reduce_dtype", torch.float32),
        ("offload_optimizer=True", "offload_optimizer", True),
    ],
)
def test_they_win_over_the_script(typed, name, value):
    _overrides.export_overrides([typed])
    assert getattr(ZeroConfig(timeout=5, bucket_mb=5).replace(stage=3), name) == value


def test_every_setting_that_is_the_same_on_all_ranks_can_be_given():
    objects = {"process_group", "device", "sections", "source"}
    of_frameworks = {"gradient_clipping", "gradient_accumulation_steps"}
    assert {field.name for field in dataclasses.fields(ZeroConfig)} - objects - of_frameworks == set(
        _overrides._READERS
    )


@pytest.mark.parametrize(
    ("typed", "error"),
    [
        ("timout=5", "not 'timout=5'.*timeout"),
        ("timeout", "NAME=VALUE, not 'timeout'. The names are"),
        ("timeout=soon", "timeout must be a number above 0, not 'soon'. It is set by --zero or PLAIN_ZERO_TIMEOUT"),
        ("device_mesh=2x4", "device_mesh must be .*PLAIN_ZERO_DEVICE_MESH"),
    ],
)
def test_both_launchers_refuse_a_mistake_before_they_start_anything(typed, error, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["accelerate-zero", "launch", "--zero", typed, "train.py"])
    for main in (accelerate_zero._launch.main, lambda: deepspeed_zero._launch.main(["--zero", typed, "train.py"])):
        assert main() == 2
        assert re.search(error, capsys.readouterr().err)


@pytest.mark.ranks(2)
def test_shard_follows_them():
    forget_leftover_models()
    with mock.patch.dict(os.environ, PLAIN_ZERO_STAGE="3", PLAIN_ZERO_DEVICE_MESH="2,1", PLAIN_ZERO_UNITS="Block"):
        run, model, _ = started(2)
    engine = run.engines[model]
    assert (engine.config.stage, engine.config.units, engine._services.comm.replicas.world) == (3, ("Block",), 2)
    engine.detach()
