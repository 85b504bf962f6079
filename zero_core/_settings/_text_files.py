"""Reads settings files as people save them."""

import codecs
import difflib
import itertools
import json
import math
import numbers
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import charset_normalizer
import hjson

_MAX_BYTES = 2**18
_MAX_DEPTH = 16
# The encodings to try, the likeliest first. Left to choose among all, the detector may take an accent for half of a
# two-byte character. cp1256 has a character for every byte, so it lets through a comment in any other code page.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "cp1256"]
_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("", "none", "null"), None),
}
# Words with single spaces between them. A word that a colon follows is the next key, and // or /* starts a comment.
_WORD = r"(?:(?!//|/\*)[\w.+\-/~$])++"
_UNQUOTED = re.compile(rf"{_WORD}(?: {_WORD}(?! *:))*+")
_JSON_VALUE = re.compile(r"(?:true|false|null|NaN|-?Infinity|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?)(?![\w.+\-])")


def read_text(path: str | os.PathLike) -> str:
    with Path(path).expanduser().open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(
            f"{path} is over {_MAX_BYTES // 1024} KiB, too large for a settings file. Is it the right one?"
        )
    # Settings are mostly punctuation, which the detector counts as noise. So it gets no threshold for giving up, and
    # our order decides among the encodings that fit: its own ranking can put cp1252 above valid UTF-8.
    matches = charset_normalizer.from_bytes(
        data.removeprefix(codecs.BOM_UTF8), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    text = str(min(matches, key=lambda match: _ENCODINGS.index(match.encoding)))
    if "\0" in text:
        raise ValueError(f"{path} is not a text file, or is UTF-16 without a byte-order mark. Save it as UTF-8.")
    # Text copied from a web page is indented with no-break spaces. Those of UTF-8 gain an "Â" when read as cp1252.
    text = re.sub("Â?\N{NO-BREAK SPACE}", " ", text)
    return re.sub("\r\n?", "\n", text).rstrip("\x1a")  # Some Windows tools end a file with Ctrl-Z.


class _Decoder(hjson.HjsonDecoder):
    """Hjson without the two liberties that would misread a JSON file in silence.

    Hjson takes an unquoted word as text up to the end of the line, so `"overlap_comm": False, "stage": 3` would lose
    its stage. Here such text ends at a comma or a bracket. Hjson also takes an empty file for an empty object.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._read_as_json = json.JSONDecoder(parse_int=_parse_int).raw_decode
        self.parse_tfnns = self._parse_unquoted
        self.parse_mlstring = self._read_as_json
        self.parse_object = _allowing_a_lone_comma(hjson.decoder.JSONObject)
        self.parse_array = _allowing_a_lone_comma(hjson.decoder.JSONArray)
        self.scan_once, _ = hjson.decoder.make_scanner(self)

    def _parse_unquoted(self, _: Any, text: str, start: int) -> tuple[Any, int]:
        """true, false, null and numbers, and words such as Python's True."""
        words = _UNQUOTED.match(text, start)
        if words is None or _JSON_VALUE.match(text, start):
            return self._read_as_json(text, start)
        meaning = typed(words[0])
        return words[0] if isinstance(meaning, str) else meaning, words.end()

    def raw_decode(self, text: str, idx: int = 0) -> tuple[Any, int]:
        _, start = hjson.decoder.getNext(text, idx)
        return self.scan_once(text, start)


def _allowing_a_lone_comma(parse: Callable) -> Callable:
    """A trailing comma may be all that is left in a pair of brackets, once the entries are commented out."""

    def parse_brackets(place: tuple[str, int], *rest: Any) -> Any:
        text, start = place
        first, position = hjson.decoder.getNext(text, start)
        if first == "," and hjson.decoder.getNext(text, position + 1)[0] in ("}", "]"):
            start = position + 1
        return parse((text, start), *rest)

    return parse_brackets


def _parse_int(digits: str) -> int | float:
    """int() raises on thousands of digits. As a float the number is infinite, and is refused with its key's name."""
    return int(digits) if len(digits) < 400 else float(digits)


def read_json(path: str | os.PathLike) -> Any:
    """Allows comments and trailing commas. Keys come back in lower case."""
    text = read_text(path)
    closed = text + "\n/**/"  # This ends a comment that was left open, on which hjson raises IndexError.
    try:
        return hjson.loads(closed, cls=_Decoder, object_pairs_hook=lambda pairs: unique_keys(pairs, "the file"))
    except (hjson.HjsonDecodeError, json.JSONDecodeError) as error:
        problem = error.msg.removesuffix(" at").removesuffix(" %r")  # hjson leaves some messages unfinished.
        place = f"line {error.lineno}, column {error.colno}" if error.pos < len(text) else "the end of the file"
        raise ValueError(
            f'{path} is not valid JSON: {problem} at {place}. Keys and text go in straight double quotes (").'
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply for a settings file.") from None


def unique_keys(pairs: Iterable[tuple[Any, Any]], source: Any) -> dict[str, Any]:
    """Refuses a key with two different values. Letter case and spaces around a key do not count."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        name = str(key).strip().lower()
        if name in found and found[name] != value:
            raise ValueError(f"{source} sets {name!r} twice. Keep one.")
        found[name] = value
    return found


def _children(node: Any) -> Iterable:
    if isinstance(node, list | tuple):
        return node
    if isinstance(node, Mapping):
        return node.values()
    return ()


def check_depth(tree: Any, source: Any, children: Callable[[Any], Iterable] = _children) -> None:
    """Also bounds the width, because YAML's aliases let a small file stand for a vast tree."""
    level = [tree]
    for _ in range(_MAX_DEPTH):
        below = itertools.chain.from_iterable(map(children, level))
        level = list(itertools.islice(below, _MAX_BYTES + 1))
        if len(level) > _MAX_BYTES:
            break
        if not level:
            return
    raise ValueError(f"{source} is nested too deeply for a settings file.")


def typed(value: Any) -> Any:
    """What a quoted value means: "True" is True, "2e8" is 200000000, "none" is None. Other text is in lower case."""
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [typed(item) for item in value]
    if isinstance(value, numbers.Real) and not isinstance(value, bool):  # A script's dict may hold numpy's numbers.
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, str):
        text = value.strip().lower()
        if text in _WORDS:
            return _WORDS[text]
        try:
            value = float(text)
        except ValueError:
            return text
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        # Arithmetic with floats would raise on this number, so it counts as infinite, as "1e999" does.
        return math.inf if value > 0 else -math.inf
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def path_or_none(value: Any) -> Any:
    """Like `typed`, for a value whose case counts."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str):
        return value
    return None if typed(value) in (None, "", "auto") else value.strip()


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
