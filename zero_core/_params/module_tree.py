"""Tells whether a model has got new modules or parameters, which spares each step a search of the whole model."""

import weakref

from torch import nn

from .._base import torch_modules


class ModuleTree:
    """A model's modules as they were at the last search."""

    def __init__(self) -> None:
        self.has_changed = True
        self.wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # built around the model since it was sharded
        self._ids: set[int] = set()
        self._containers: list[nn.Module] = []
        self._children: list[dict] = []

    def remember(self, root: nn.Module) -> None:
        modules = list(root.modules())
        self.has_changed = False
        self._ids = set(map(id, modules))
        self._containers = [module for module in modules if _is_container(module)]
        self._children = [table.copy() for table in torch_modules.child_tables(self._containers)]

    def note_registration(self, parent: nn.Module, child: object) -> bool:
        """Torch is about to give `parent` a module or a parameter. True if the model grows by that."""
        if id(parent) in self._ids:
            self.has_changed = True
            if isinstance(child, nn.Module):
                self._ids.update(map(id, child.modules()))
            return True
        if isinstance(child, nn.Module) and (id(child) in self._ids or child in self.wrappers):
            self.wrappers.add(parent)
        return False

    def look_for_unannounced(self) -> None:
        """Torch calls no hook for `ModuleList.insert`, nor for `module._modules[name] = other`."""
        if torch_modules.child_tables(self._containers) != self._children:
            self.has_changed = True


def _is_container(module: nn.Module) -> bool:
    (table,) = torch_modules.child_tables([module])
    return isinstance(table, dict) and (isinstance(module, nn.ModuleList | nn.Sequential) or bool(table))
