"""Refuses, by name and at import, a Lightning that lacks a private API that this package uses."""

import importlib

from zero_core import adapter

TRAINER = "core.saving._load_state core.saving.pl_load trainer.connectors.signal_connector._HandlersCompose".split()
FABRIC = "Fabric._move_model_to_device utilities.init._EmptyInit".split()


def check(package: str) -> None:
    adapter.require(importlib.import_module(package), FABRIC if package.endswith("fabric") else TRAINER, package)
