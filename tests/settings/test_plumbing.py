"""The declared types of `ZeroConfig` and of the manifest, and the two places where Lightning's own code is wrapped."""

import importlib
import json
import pickle
import shutil
from unittest import mock

import pytest
import torch
from torch import nn

import lightning_zero
from lightning_zero._load_from_checkpoint import _overriding
from tests.support.checkpoint_cases import FIXTURE
from zero_core import ZeroConfig, ZeroError
from zero_core._checkpoint import format as checkpoint_format


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stage", True),
        ("stage", 2.0),
        ("reduce_dtype", torch.int8),
        ("master_weights", 1),
        ("bucket_mb", True),
        ("timeout", float("inf")),
        ("resident_fraction", 1.5),
        ("device_mesh", (0, 2)),
        ("device", 0),
        ("units", "Block"),
        ("gradient_clipping", 0),
        ("gradient_accumulation_steps", "2"),
    ],
)
def test_a_bad_field_is_named_with_its_value(name, value):
    with pytest.raises(ValueError, match=f"{name} must be") as raised:
        ZeroConfig(**{name: value})
    assert type(raised.value) is ValueError and str(raised.value).endswith(f"not {value!r}.")


def test_a_config_keeps_its_values_and_pickles():
    config = ZeroConfig(bucket_mb=3, units=[nn.Linear, "Block"], device_mesh=[-1, 2], param_dtype=torch.bfloat16)
    assert (repr(config.bucket_mb), config.units, config.device_mesh) == ("3", (nn.Linear, "Block"), (-1, 2))
    assert pickle.loads(pickle.dumps(config)) == config


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": ["7"]}, "/shape/0 is not valid .*integer; found '7'"),
        ({"dtype": "float7"}, "the dtype is 'float7', not one of float64"),
        ({"stride": [1] * 9}, "strides .* do not fit the shape"),
        ({"chunks": []}, "chunks must hold each element"),
    ],
)
def test_a_bad_entry_of_the_manifest_is_named(change, message, tmp_path):
    folder = shutil.copytree(next(FIXTURE.rglob(checkpoint_format.MANIFEST)).parent, tmp_path / "saved")
    manifest = checkpoint_format.read_manifest(folder)
    key = next(key for key, entry in manifest["tensors"].items() if entry["chunks"])
    manifest["tensors"][key] |= change
    (folder / checkpoint_format.MANIFEST).write_text(
        json.dumps(manifest | {"crc32": checkpoint_format._checksum(manifest)})
    )
    with pytest.raises(ZeroError, match=message) as raised:
        checkpoint_format.read_manifest(folder)
    assert key in str(raised.value)


@pytest.mark.parametrize(
    ("package", "strategy_class"),
    [
        ("lightning.fabric", lightning_zero.ZeroFabricStrategy),
        ("lightning_fabric", lightning_zero.StandaloneZeroFabricStrategy),
    ],
)
def test_fabric_moves_a_whole_module_only_when_asked_to(package, strategy_class):
    fabric_class = importlib.import_module(package).Fabric
    fabric, model = fabric_class(accelerator="cpu", strategy=strategy_class()), nn.Linear(2, 2)
    with (
        mock.patch.object(model, "to") as moved,
        mock.patch.object(fabric, "_validate_launched"),
        mock.patch.object(fabric.strategy, "_shard"),
    ):
        fabric.setup_module(model)
        assert moved.call_count == 0
        fabric.to_device(model)
        assert moved.call_count == 1
        fabric_class(accelerator="cpu").setup_module(model)  # Other strategies are as they were.
        assert moved.call_count == 2


def test_an_override_leaves_the_class_as_it_was():
    class Inherits(nn.Module):
        pass

    class Defines(nn.Module):
        def load_state_dict(self, state):
            pass

    for cls in (Inherits, Defines):
        before = dict(vars(cls))
        with pytest.raises(KeyError), _overriding(cls, "load_state_dict", print):
            assert cls.load_state_dict is print
            raise KeyError
        assert dict(vars(cls)) == before
