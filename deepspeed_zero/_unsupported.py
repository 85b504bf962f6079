"""Stand-ins for the parts of DeepSpeed that plain-zero lacks. Scripts import many names that they never use."""

import functools
import re
from typing import Any, NoReturn

_INSTEAD = {  # by a pattern in the dotted name, in lower case
    "pipe|layerspec": "Build the model as an ordinary nn.Module: stage 3 shards it over the ranks.",
    "moe": "Use an ordinary mixture of experts, such as those of transformers. Ranks may run different experts.",
    "inference|inject|transformer|hybrid": "Run the model itself: generate() works at every stage.",
    "sequence|tensor_parallel|tp_model": "Use torch's tensor or context parallelism, with zero_core.shard.",
    "profil": "Use torch.profiler, or torch.utils.flop_counter.",
    "estimate_zero": "Run `plain-zero plan`.",
    "compression|quantiz": "Quantise the model with bitsandbytes before initialize().",
}
_OTHERWISE = "docs/deepspeed.md lists what it has. Remove the call, or run this script under DeepSpeed."


class _Unsupported(type):
    """A stand-in is a class, so that scripts can derive from it, annotate with it and give it to `isinstance`."""

    _deepspeed_name: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        from zero_core import ZeroError  # only now, since the launcher has no need of torch yet

        name = cls._deepspeed_name
        instead = next((text for pattern, text in _INSTEAD.items() if re.search(pattern, name.lower())), _OTHERWISE)
        raise ZeroError(f"plain-zero stands in for DeepSpeed here, and has no deepspeed.{name}. {instead}")

    def __eq__(cls, other: object) -> bool:
        if isinstance(other, str | int | float):  # It stands for a constant, and to say False would be a guess.
            cls()
        return cls is other

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    __hash__ = type.__hash__

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return unsupported(f"{cls._deepspeed_name}.{name}")


@functools.cache
def unsupported(name: str) -> type:
    """`name` is dotted, and leaves out the leading "deepspeed"."""
    return _Unsupported(name.rpartition(".")[2], (), {"_deepspeed_name": name})
