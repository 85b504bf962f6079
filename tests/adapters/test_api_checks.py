"""A framework that lacks a private API of which we make use is refused by name."""

import importlib
import re
import sys
import tomllib
import types
from pathlib import Path

import accelerate
import lightning
import pytest
import transformers

import accelerate_zero
import lightning_zero
from accelerate_zero import _api_check
from accelerate_zero._trainer_parts import ShardedTrainer
from zero_core._base import imports


def test_accelerate(monkeypatch):
    monkeypatch.delattr(accelerate.Accelerator, "_prepare_tp")
    message = f"accelerate.Accelerator._prepare_tp, which accelerate {accelerate.__version__} does not have. Install"
    with pytest.raises(ImportError, match=re.escape(message)):
        importlib.reload(_api_check)


def test_transformers(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_save_optimizer_and_scheduler")
    with pytest.raises(ImportError, match=r"Trainer._save_optimizer_and_scheduler, .* Install transformers 5.17"):
        type("Trainer", (accelerate_zero.ZeroMixin, transformers.Trainer), {})


def test_lightning(monkeypatch):
    monkeypatch.delattr(lightning.Fabric, "_move_model_to_device")
    with pytest.raises(ImportError, match=r"Fabric._move_model_to_device, .* Install lightning 2.6"):
        lightning_zero._api_check.check("lightning.fabric")


def test_a_library_that_is_changed_as_it_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "some_library", types.ModuleType("some_library"))
    with pytest.raises(ImportError, match="needs `_gone` in some_library, which some_library as installed does not"):
        imports.after_import("some_library", lambda module: module._gone)


def test_every_private_method_that_is_overridden_is_checked():
    def overridden(ours, stock):
        return {name for name in vars(ours) if re.match("_[a-z]", name) and hasattr(stock, name)}

    names = overridden(ShardedTrainer, transformers.Trainer) - {"_has_mixed_mesh_grads"}  # A Trainer may lack that one.
    assert len(names) > 5 and names <= set(_api_check.TRAINER)
    names = overridden(accelerate_zero.Accelerator, accelerate.Accelerator)
    assert {f"Accelerator.{name}" for name in names} <= set(_api_check.ACCELERATE)


def test_the_messages_name_the_declared_floors():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = {
        *project["dependencies"],
        *(each for extra in project["optional-dependencies"].values() for each in extra),
    }
    assert {f"{name}>={version}" for name, version in imports.OLDEST.items()} <= declared
