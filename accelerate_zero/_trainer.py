"""The public Trainer classes."""

from typing import Any

import transformers

from ._loading import follow_training_arguments
from ._plugin import ZeroPlugin
from ._trainer_parts import ShardedTrainer, accept_deepspeed_files

accept_deepspeed_files(transformers.TrainingArguments)
follow_training_arguments(transformers.TrainingArguments)


class ZeroMixin(ShardedTrainer):
    """Shards any subclass of the Trainer, as in `class ZeroSFT(ZeroMixin, SFTTrainer): ...`, and adds `zero=`."""

    def __init__(self, *args: Any, zero: ZeroPlugin | None = None, **kwargs: Any) -> None:
        self._zero = zero
        super().__init__(*args, **kwargs)


class Trainer(ZeroMixin, transformers.Trainer):
    """The Trainer of transformers, sharded. Without `zero=`, the settings are from `deepspeed=` or the launcher."""
