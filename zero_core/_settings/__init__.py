"""Reads DeepSpeed's config files, and builds what they describe. Adapters see this as `adapter.deepspeed_files`.

Pickles name the classes in `_sections`, `_optimizers`, `_muon` and `_schedules`, so those modules keep their names.
"""

from . import _optimizers as optimizers
from . import _schedules as schedules
from ._building import build_optimizer, build_scheduler, scheduler_arguments
from ._deepspeed import read, warn_of_ignored
from ._loss_scaler import LossScaler
from ._overrides import FLAG_HELP, export_overrides
from ._sections import Section
from ._text_files import check_depth, path_or_none, read_json, read_text, suggestion, typed, unique_keys

__all__ = [
    "FLAG_HELP", "LossScaler", "Section", "build_optimizer", "build_scheduler", "check_depth", "export_overrides",
    "optimizers", "path_or_none", "read", "read_json", "read_text", "scheduler_arguments", "schedules", "suggestion",
    "typed", "unique_keys", "warn_of_ignored",
]  # fmt: skip
