"""Hands saved state to optimizers that join a model after the load.

Such an optimizer may be the saved one, made again to resume, or a new one for fine-tuning. It counts as the saved one
if its class, its parameters and its constructor's arguments are the same. Any other starts afresh, with a warning.
"""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._base.errors import announce
from .._optim.sharded_optimizer import CONVERTED
from . import optimizers
from .from_deepspeed.files import DeepSpeedFiles
from .names import parameter_names, saved_names
from .read import Files

_IMPLEMENTATION = {"foreach", "fused", "capturable", "differentiable"}  # These do not change what an update computes.
_FIX = "To resume, add the optimizer before the load. To start afresh, load with optimizers=False."


def hyperparameters(values: dict[str, Any]) -> dict[str, Any]:
    """The plain numbers and switches among a group's values or an optimizer's defaults."""
    found = {}
    for key, value in values.items():
        value = tuple(value) if type(value) is list else value
        parts = value if type(value) is tuple else (value,)
        if key not in _IMPLEMENTATION and key != "params" and all(type(part) in (bool, int, float) for part in parts):
            found[key] = value
    return found


class WaitingState:
    """The saved optimizers that no live one has taken. It is the `on_new_optimizer` of the models that were loaded."""

    def __init__(
        self, files: Files | DeepSpeedFiles, saved: list[dict], models: Sequence[nn.Module], loaded: Sequence[Optimizer]
    ) -> None:
        self._files = files
        self.saved = saved
        self._models = [weakref.ref(model) for model in models]  # One model must not keep the others alive.
        self._seen = weakref.WeakSet(loaded)  # An optimizer joins once for each of its models.

    def __call__(self, optimizer: Optimizer) -> None:
        """All ranks call it."""
        if not self.saved or optimizer in self._seen:
            return
        self._seen.add(optimizer)
        models = [model() or nn.Module() for model in self._models]
        comm = CONVERTED[id(optimizer)].comm  # A later shard() may have chosen another mesh.
        names, loose = parameter_names(optimizer, models)
        problems = [
            optimizers.misfit(optimizer, saved, models)
            or built_otherwise(optimizer, optimizers.in_own_terms(optimizer, saved, models))
            for saved in self.saved
        ]
        reports = comm.exchange((problems, _has_stepped(optimizer)))
        problems, has_stepped = reports[0][0], any(stepped for _, stepped in reports)
        kind = type(optimizer).__name__

        if has_stepped or all(problems):
            overlapping = [index for index, saved in enumerate(self.saved) if saved_names(saved).intersection(names)]
            problem = problems[overlapping[0] if overlapping else 0]
            outcome = "keeps the state that it has" if has_stepped else f"starts afresh: the checkpoint {problem}"
            _warn(f"{kind} was added after {self._files.folder} was loaded, and {outcome}. {_FIX}")
            # These weights now train without the saved state, which would be out of date for any later optimizer.
            self.saved = [saved for index, saved in enumerate(self.saved) if index not in overlapping]
        else:
            saved = optimizers.in_own_terms(optimizer, self.saved.pop(problems.index(None)), models)
            if any(param.grad is not None for param in loose.values()):
                _warn(f"{kind} has parameters outside the model, which were loaded only after their backward. {_FIX}")
            groups = [_merged(optimizer, own, old) for own, old in zip(optimizer.param_groups, saved["param_groups"])]
            optimizers.load(optimizer, saved | {"param_groups": groups}, models)
            if comm.rank == 0:
                rates = [group.get("lr") for group in groups]
                announce(f"{kind} resumes from {self._files.folder}, with lr {rates}; optimizers=False would not")
        if not self.saved:
            self._files.release()

    def warn_of_save(self) -> None:
        if self.saved:
            kind = self.saved[0]["class"] or "the optimizer"
            _warn(
                f"this save leaves out the state of {kind} from {self._files.folder}, which no "
                "optimizer has taken yet. Add the optimizer before you save, or load with optimizers=False."
            )


def _warn(message: str) -> None:
    warnings.warn(f"plain-zero: {message}", stacklevel=2)


def _has_stepped(optimizer: Optimizer) -> bool:
    """Adagrad has state from the start, at step 0."""
    return any(isinstance(state, dict) and state and state.get("step", 1) != 0 for state in optimizer.state.values())


def built_otherwise(optimizer: Optimizer, saved: dict[str, Any]) -> str | None:
    """How the saved one's constructor differed, to end a sentence about the checkpoint. None if it did not."""
    if "built_with" in saved:
        candidates = [saved["built_with"]]
    else:  # Earlier releases did not record the constructor's arguments, so the groups have to tell.
        groups = saved["param_groups"]
        candidates = [hyperparameters(group | {"lr": group.get("initial_lr", group.get("lr"))}) for group in groups]
    for key, value in hyperparameters(optimizer.defaults).items():
        if all(candidate.get(key, value) != value for candidate in candidates):
            return f"holds an optimizer that was built with {key}={candidates[0][key]}, not {value}"
    for own, old in zip(map(hyperparameters, optimizer.param_groups), map(hyperparameters, saved["param_groups"])):
        if "initial_lr" in own and own["initial_lr"] != old.get("initial_lr", own["initial_lr"]):
            return f"holds an optimizer whose schedule began at lr={old['initial_lr']}, not {own['initial_lr']}"
    return None


def _merged(optimizer: Optimizer, own: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """The saved group, except for what the loop has set: it may have set this step's learning rate already."""
    merged = own | saved
    if "initial_lr" in own:  # A new scheduler has set its first values, and loading its state does not undo that.
        return merged
    defaults, old = hyperparameters(optimizer.defaults), hyperparameters(saved)
    for key, value in hyperparameters(own).items():
        if value != defaults.get(key, value) and value != old.get(key, value):
            kind = type(optimizer).__name__
            _warn(f"{kind} was added after the load, and keeps its {key}={value} over the saved {old[key]}. {_FIX}")
            merged[key] = own[key]
    return merged
