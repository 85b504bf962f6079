"""Checks values against declared types, with pydantic.

A declared type is an `Annotated` that ends in the words for an error message:

    Annotated[int, Ge(1), "a whole number of at least 1"]

The constraints come from `annotated_types`, so that declaring a type does not import pydantic, which is slow to load.
"""

import dataclasses
import functools
from typing import Any, get_args


def validate(value: Any, declared: Any) -> Any:
    """Returns the value, or raises ValueError. Text never passes for a number, nor do True, infinity and NaN."""
    return _adapter(declared).validate_python(value, strict=True)


def validate_json(text: str, declared: Any) -> None:
    """Raises a ValueError that names the first wrong entry, its value and what is expected there."""
    from pydantic import ValidationError

    try:
        _adapter(declared).validate_json(text, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        place = "/".join(map(str, first["loc"])) or "the top level"
        if first["type"] == "value_error":  # A dataclass's own __post_init__ raised it, and has named the values.
            raise ValueError(f"{place} is not valid ({first['ctx']['error']})") from None
        raise ValueError(f"{place} is not valid ({first['msg']}; found {first['input']!r:.60})") from None


def expected(declared: Any) -> str:
    return get_args(declared)[-1]


@functools.cache
def _adapter(declared: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    if dataclasses.is_dataclass(declared):  # It carries its own configuration, and pydantic refuses a second one.
        return TypeAdapter(declared)
    return TypeAdapter(declared, config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False))
