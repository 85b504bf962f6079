"""Reads DeepSpeed's config files, and builds what they describe. Adapters see this as `adapter.deepspeed_files`.

Pickled settings name the classes in `_sections`, so that module keeps its name.
"""

from ._deepspeed import read
from ._loss_scaler import LossScaler
from ._sections import WarmupSchedule, build_optimizer
from ._text_files import check_depth, read_json, read_text, suggestion, typed, unique_keys

__all__ = [
    "LossScaler", "WarmupSchedule", "build_optimizer", "check_depth", "read", "read_json", "read_text", "suggestion",
    "typed", "unique_keys",
]  # fmt: skip
