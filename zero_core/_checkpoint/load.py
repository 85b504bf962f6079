"""Opens a checkpoint on all ranks, checks that it fits the models and optimizers, and only then loads it."""

import functools
import os
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._base import torch_modules
from .._base.errors import ZeroError, warn_once
from .._comm.coordinator import Coordinator
from .._params.model_params import locals_in_place
from .._params.param import PARAMS
from . import dtensors, slices, trees
from . import optimizers as saved_optimizers
from .from_deepspeed.files import read_small_file
from .from_deepspeed.optimizers import fitted_schedule
from .late_optimizers import WaitingState, built_otherwise
from .locate import open_together
from .names import parameter_names, plain_name, saved_names, sharded_models_in, some
from .read import reading
from .save import Saver


class Checkpoint:
    """A verified checkpoint. To open it and `check_*` change nothing. Every rank makes the same calls."""

    def __init__(
        self, folder: str | os.PathLike, trusted: bool, weights_alone: bool, coordinator: Coordinator, saver: Saver
    ) -> None:
        """`weights_alone` says that no optimizer is going to be loaded."""
        self._coordinator = coordinator
        self._saver = saver
        comm = coordinator.comm
        self.files = open_together(folder, weights_alone, comm)
        with comm.raising_on_all("Nothing was loaded"):
            self.files.verify(comm.rank, comm.world)
        with comm.raising_on_all("Nothing was loaded"):
            shared = self.files.tree(trusted=trusted)
            own: dict[str, Any] = {"state": None, "buffers": {}}
            if self.files.ranks == comm.world:
                own = self.files.own(comm.rank, trusted)
        self.folder, self.main_file = self.files.folder, self.files.main_file
        self.state = shared["state"]  # the tree that was saved
        self.own: Any = own["state"]  # what this rank saved for itself; None at another world size
        self._notes = shared["models"]
        self._buffers: Any = own["buffers"]
        # What DeepSpeed or its API here saved has the same tree under any framework: see `from_deepspeed/files.py`.
        self.is_deepspeeds = trees.is_deepspeeds(self.state)

    def as_one_engines(self) -> None:
        """Makes sure that `state` has one of "models", its "optimizers" and "extra", whoever saved it."""
        tree = self.state if isinstance(self.state, dict) else {}
        if len(tree.get("models", ())) != 1 or tree["models"][0] is None or "optimizers" not in tree:
            raise self.mismatch("is not of one model and its optimizer. Load it the way it was saved.")
        tree.setdefault("extra", None)

    def as_lightnings(self) -> None:
        """From now on `state` is the dict of Lightning's Trainer, if that is who had DeepSpeed save it."""
        shared = trees.as_lightnings({"state": self.state, "models": self._notes})
        if shared["state"] is not self.state:
            self.state, self._notes = shared["state"], shared["models"]
            self._buffers, self.own = {"state_dict": self._buffers.get("models/0", {})}, None

    def mismatch(self, problem: str) -> ZeroError:
        return ZeroError(f"Nothing was loaded: {self.folder} {problem}")

    def check_model(self, model: nn.Module, state: dict[str, Any], path: str, strict: bool = True) -> None:
        notes = self._notes.get(path, {})
        mine = {plain_name(name): value for name, value in model.state_dict(keep_vars=True).items()}
        mine |= _by_parameter(model, notes)
        saved, base = {plain_name(name): value for name, value in state.items()}, notes.get("base", {})
        lacking = [name for name in mine if name not in saved and name not in base]
        if self.is_deepspeeds:
            lacking = self._lacking_from_deepspeeds(mine, saved, lacking, notes, strict)
        shapes = {name: list(value.shape) for name, value in mine.items() if isinstance(value, Tensor)}
        problems = {
            "it lacks": lacking if strict else [],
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
            problem = (
                f"leaves out frozen or quantised weights, and was trained on another base: {some(changed)} differ."
            )
            if strict or not self.is_deepspeeds:  # DeepSpeed never compares them.
                raise self.mismatch(f"{problem} Load the same base weights, at the same precision, first.")
            warn_once(f"{self.folder} {problem}")

    def _lacking_from_deepspeeds(
        self, mine: dict[str, Any], saved: dict[str, Any], lacking: list[str], notes: dict[str, Any], strict: bool
    ) -> list[str]:
        """DeepSpeed leaves out frozen weights on request, and at stage 3 those that are in no optimizer either."""
        loaded = {id(mine[name]) for name in saved if name in mine}
        lacking, absent = [name for name in lacking if id(mine[name]) not in loaded], set(notes.get("absent", ()))
        if notes.get("may_lack_frozen"):
            absent |= {
                name for name in lacking if isinstance(mine[name], nn.Parameter) and not mine[name].requires_grad
            }
        if strict and (kept := [name for name in lacking if name in absent]):
            warn_once(f"{self.folder} leaves out {some(kept)}, so the model keeps its own values for those.")
        return [name for name in lacking if name not in absent]

    def load_model(self, model: nn.Module, state: dict[str, Any], path: str) -> None:
        mine = model.state_dict(keep_vars=True)
        saved = {plain_name(name): value for name, value in state.items()} | self._buffers.get(path, {})
        fitted = OrderedDict(
            (name, _fitted(value, name, saved[plain_name(name)]))
            for name, value in mine.items()
            if plain_name(name) in saved
        )
        fitted._metadata = getattr(state, "_metadata", getattr(mine, "_metadata", None))  # type: ignore[attr-defined]
        for sharded in sharded_models_in([model]):
            if sharded.late_masters.lacking:  # Their optimizer may come after this, and must find every bit.
                sharded.late_masters.want(mine[name] for name, value in fitted.items() if _is_wide(value))
                sharded.refresh()
        with locals_in_place(model.modules()), reading("Loading the weights", fitted):
            torch_modules.load_state_dict(model, fitted)
        for name, param in _by_parameter(model, self._notes.get(path, {})).items():
            if name in saved:
                saved_optimizers.load_weight(param, saved[name])
        for sharded in sharded_models_in([model]):
            sharded.on_new_optimizer = None  # Optimizer state from an earlier load does not belong to these weights.
            sharded.store.damage = None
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
        misfits = (saved_optimizers.misfit(optimizer, entry, models) for optimizer, entry in zip(optimizers, saved))
        is_in_order = len(optimizers) == len(saved) and not any(misfits)  # Then their rates do not decide.
        matched, rest, had_a_choice = [], list(saved), []
        for optimizer in optimizers:
            candidates = rest[:1] if is_in_order else _candidates(optimizer, rest, models)
            matched.append(candidates[0])
            rest = [entry for entry in rest if entry is not candidates[0]]
            self.check_optimizer(optimizer, candidates[0], models)
            had_a_choice += [(optimizer, entry) for entry in candidates[1:]]
        for optimizer, entry in had_a_choice:
            if any(entry is left for left in rest):
                warn_once(
                    f"{self.folder} holds several optimizers that fit this {type(optimizer).__name__}, which gets the "
                    "state of the oldest. To resume a later one, make all of them, in the same order, before the load. "
                    "An optimizer is saved for as long as the program holds it."
                )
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
        with reading("Loading the optimizer", saved):
            saved_optimizers.load(optimizer, saved, models)
        self._coordinator.meet("loading a checkpoint")

    def schedule_for(self, scheduler: Any, saved: Any) -> Any:
        """`saved` as `scheduler.load_state_dict` needs it."""
        return fitted_schedule(scheduler, saved) if self.is_deepspeeds else saved

    def read_beside(self, path: Path, trusted: bool, required: bool = True) -> Any:
        """A small file that a framework wrote beside DeepSpeed's. None if it is absent and not `required`."""
        with self._coordinator.comm.raising_on_all("Nothing was loaded"):
            return read_small_file(path, trusted) if required or path.exists() else None


def _candidates(optimizer: Optimizer, saved: list[dict[str, Any]], models: Sequence[nn.Module]) -> list[dict[str, Any]]:
    """The saved optimizers that it may be, oldest first. If none fits, the one to name in the error."""
    fitting = [entry for entry in saved if not saved_optimizers.misfit(optimizer, entry, models)]
    in_own_terms = functools.partial(saved_optimizers.in_own_terms, optimizer, models=models)
    if len(fitting) > 1:  # A run in phases has an optimizer for each, and usually another learning rate.
        return [entry for entry in fitting if not built_otherwise(optimizer, in_own_terms(entry))] or fitting
    names = parameter_names(optimizer, models)[0]
    overlapping = [entry for entry in saved if saved_names(entry).intersection(names)]
    return fitting or overlapping[:1] or saved[:1]


def _fitted(current: Any, name: str, saved: Any) -> Any:
    zparam = PARAMS.get(id(current))
    if zparam is None or zparam.split is None:
        return dtensors.laid_out_like(current, name, saved)
    return slices.slice_of(zparam, saved)


def _by_parameter(model: nn.Module, notes: dict[str, Any]) -> dict[str, Tensor]:
    """The parameters that DeepSpeed has saved under their own names, where the state dict has others or none."""
    names = set(map(plain_name, notes.get("by_parameter", ())))
    return {plain_name(name): param for name, param in model.named_parameters() if plain_name(name) in names}


def _is_wide(value: Any) -> bool:
    return isinstance(value, Tensor) and value.itemsize > 2
