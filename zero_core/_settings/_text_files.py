"""Reads settings files as people save them."""

import codecs
import difflib
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

_MAX_BYTES, _MAX_DEPTH = 2**18, 16
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"{_STRING}|(//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z))", re.DOTALL)
_LAST_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*+[}}\]])")


def read_text(path: str | os.PathLike) -> str:
    with Path(path).expanduser().open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(
            f"{path} is over {_MAX_BYTES // 1024} KiB, too large for a settings file. Is it the right one?"
        )
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")  # other encodings show only in comments
    if "\0" in text:
        raise ValueError(f"{path} is not a text file, or is UTF-16 without a byte-order mark. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ").rstrip("\x1a")


def read_json(path: str | os.PathLike) -> Any:
    """Allows comments and trailing commas. They become spaces, so that an error's position stays right."""

    def blank(match: re.Match) -> str:
        return re.sub(r"[^\n]", " ", match[0]) if match[1] else match[0]

    def unique(pairs: list[tuple[str, Any]]) -> dict:
        return unique_keys(pairs, path)

    def whole(digits: str) -> int | float:  # int() raises past 4,300 digits
        return int(digits) if len(digits) < 400 else float(digits)

    text = _LAST_COMMA.sub(blank, _COMMENT.sub(blank, read_text(path)))
    try:
        return json.loads(text, object_pairs_hook=unique, parse_int=whole)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}. "
            'Keys and text go in straight double quotes ("), and true, false and null are in lower case.'
        ) from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply for a settings file.") from None


def unique_keys(pairs: Iterable[tuple[Any, Any]], source: Any) -> dict[str, Any]:
    """Letter case and spaces around a key do not count."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if (name := str(key).strip().lower()) in found and found[name] != value:
            raise ValueError(f"{source} sets {name!r} twice. Keep one.")
        found[name] = value
    return found


def _children(node: Any) -> Iterable:
    return node.values() if isinstance(node, Mapping) else node if isinstance(node, list | tuple) else ()


def check_depth(tree: Any, source: Any, children: Callable[[Any], Iterable] = _children) -> None:
    """Also bounds the width: YAML's aliases let a small file stand for a vast tree."""
    level = [tree]
    for _ in range(_MAX_DEPTH):
        level = list(itertools.islice((child for node in level for child in children(node)), _MAX_BYTES + 1))
        if len(level) > _MAX_BYTES:
            break
        if not level:
            return
    raise ValueError(f"{source} is nested too deeply for a settings file.")


def typed(value: Any) -> Any:
    """What a quoted value means: "True" is True, "2e8" is 200000000, "none" is None. Other text is in lower case."""
    if isinstance(value, list | tuple):
        return [typed(item) for item in value]
    if isinstance(value, str):
        text = value.strip().lower()
        words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
        if text in ("", "none", "null") or text in words:
            return words.get(text)
        try:
            value = float(text)
        except ValueError:
            return text
    if isinstance(value, int) and abs(value) > sys.float_info.max:  # as for "1e999"; float() of it would raise
        return math.inf if value > 0 else -math.inf
    return int(value) if isinstance(value, float) and math.isfinite(value) and value.is_integer() else value


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
