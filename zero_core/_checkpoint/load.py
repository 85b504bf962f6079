"""Opens a checkpoint on all ranks, checks that it fits the models and optimizers, and only then loads it."""

import os
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._base import torch_modules
from .._base.errors import ZeroError
from .._comm.coordinator import Coordinator
from . import dtensors, format
from . import optimizers as saved_optimizers
from .late_optimizers import WaitingState
from .names import parameter_names, plain_name, saved_names, sharded_models_in, some
from .read import Files
from .save import Saver


class Checkpoint:
    """A verified checkpoint. To open it and `check_*` change nothing. Every rank makes the same calls."""

    def __init__(self, folder: str | os.PathLike, trusted: bool, coordinator: Coordinator, saver: Saver) -> None:
        self.folder = format.as_path(folder)
        self._coordinator = coordinator
        self._saver = saver
        comm = coordinator.comm
        with comm.raising_on_all("Nothing was loaded"):
            self.files = Files(self.folder)
            self.files.verify(comm.rank, comm.world)
        with comm.raising_on_all("Nothing was loaded"):
            shared = self.files.tree(trusted=trusted)
            own: dict[str, Any] = {"state": None, "buffers": {}}
            if self.files.manifest["ranks"] == comm.world:
                own = self.files.objects(f"rank{comm.rank}", trusted)
        self.state = shared["state"]  # the tree that was saved
        self.own: Any = own["state"]  # what this rank saved for itself; None at another world size
        self._notes = shared["models"]
        self._buffers: Any = own["buffers"]

    def mismatch(self, problem: str) -> ZeroError:
        return ZeroError(f"Nothing was loaded: {self.folder} {problem}")

    def check_model(self, model: nn.Module, state: dict[str, Any], path: str, strict: bool = True) -> None:
        mine = {plain_name(name): value for name, value in model.state_dict(keep_vars=True).items()}
        saved, base = (
            {plain_name(name): value for name, value in state.items()},
            self._notes.get(path, {}).get("base", {}),
        )
        shapes = {name: list(value.shape) for name, value in mine.items() if isinstance(value, Tensor)}
        problems = {
            "it lacks": [name for name in mine if name not in saved and name not in base and strict],
            "the model lacks": [name for name in (*saved, *base) if name not in mine and strict],
            "the shapes differ for": [
                f"{name} (saved {list(value.shape)}, now {shapes[name]})"
                for name, value in saved.items()
                if name in shapes
                and name not in base
                and isinstance(value, Tensor)
                and list(value.shape) != shapes[name]
            ],
        }
        if found := [f"{problem} {some(names)}" for problem, names in problems.items() if names]:
            raise self.mismatch(f"is from another model: {'; '.join(found)}. Build the model as it was when saved.")
        current = self._saver.fingerprints({name: mine[name] for name in base if name in mine})
        if changed := [name for name in current if current[name] != base[name]]:
            raise self.mismatch(
                f"leaves out frozen or quantised weights, and was trained on another base: {some(changed)} differ. "
                "Load the same base weights, at the same precision, first."
            )

    def load_model(self, model: nn.Module, state: dict[str, Any], path: str) -> None:
        mine = model.state_dict(keep_vars=True)
        saved = {plain_name(name): value for name, value in state.items()} | self._buffers.get(path, {})
        fitted = OrderedDict(
            (name, dtensors.laid_out_like(value, name, saved[plain_name(name)]))
            for name, value in mine.items()
            if plain_name(name) in saved
        )
        fitted._metadata = getattr(state, "_metadata", getattr(mine, "_metadata", None))  # type: ignore[attr-defined]
        torch_modules.load_state_dict(model, fitted)
        for sharded in sharded_models_in([model]):
            sharded.on_new_optimizer = None  # Optimizer state from an earlier load does not belong to these weights.
        self._coordinator.meet("loading a checkpoint")

    def match_optimizers(
        self, optimizers: Sequence[Optimizer], saved: Sequence[dict[str, Any]], models: Sequence[nn.Module]
    ) -> list[dict[str, Any]]:
        """`saved` in the order of `optimizers`, which it must fit, followed by the entries that none of them takes."""
        if len(optimizers) > len(saved):
            raise self.mismatch(
                f"holds {len(saved)} optimizers, not {len(optimizers)}. Add the new ones after the load, or load the "
                "weights alone (optimizers=False)."
            )
        matched, rest = [], list(saved)
        for optimizer in optimizers:
            names = parameter_names(optimizer, models)[0]
            fitting = [i for i, entry in enumerate(rest) if not saved_optimizers.misfit(optimizer, entry, models)]
            overlapping = [i for i, entry in enumerate(rest) if saved_names(entry).intersection(names)]
            matched.append(rest.pop((fitting or overlapping or [0])[0]))
            self.check_optimizer(optimizer, matched[-1], models)
        return matched + rest

    def load_optimizers(
        self, optimizers: Sequence[Optimizer], matched: list[dict[str, Any]], models: Sequence[nn.Module]
    ) -> None:
        """Loads what `match_optimizers` returned, after the models. The rest waits for optimizers that come later."""
        for optimizer, saved in zip(optimizers, matched):
            self.load_optimizer(optimizer, saved, models)
        if rest := matched[len(optimizers) :]:
            with self._coordinator.comm.raising_on_all("The optimizers' state was not loaded"):
                self.files.hold(rest)
            waiting = WaitingState(self.files, rest, models, optimizers)
            for sharded in sharded_models_in(models):
                sharded.on_new_optimizer = waiting

    def check_optimizer(self, optimizer: Optimizer, saved: dict[str, Any], models: Sequence[nn.Module]) -> None:
        if problem := saved_optimizers.misfit(optimizer, saved, models):
            raise self.mismatch(f"{problem}. Build the optimizer as it was when saved, or load the weights alone.")

    def load_optimizer(self, optimizer: Optimizer, saved: dict[str, Any], models: Sequence[nn.Module]) -> None:
        saved_optimizers.load(optimizer, saved, models)
        self._coordinator.meet("loading a checkpoint")
