"""How the core speaks to the user."""

import functools
import logging
import os
import warnings

log = logging.getLogger("plain_zero")

CLIP_OF_OUTSIDERS = "If the clip covers parameters outside the sharded model, give their optimizer to shard()."


class ZeroError(RuntimeError):
    """A loop did something that cannot be right when sharded. The message names the cause and the fix."""


class DiskError(ZeroError):
    """A file under `offload_path` could not be made, read or written."""


def announce(message: str) -> None:
    """Log a line for the user. Python drops INFO records unless logging is set up, so this shows them by default."""
    if log.level == logging.NOTSET:
        log.setLevel(os.environ.get("PLAIN_ZERO_LOG", "INFO").upper())
    if not log.hasHandlers() and log.isEnabledFor(logging.INFO) and logging.lastResort:
        logging.lastResort.emit(logging.makeLogRecord({"msg": f"plain-zero: {message}"}))
    else:
        log.info("plain-zero: %s", message)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"plain-zero: {message}", stacklevel=2)
