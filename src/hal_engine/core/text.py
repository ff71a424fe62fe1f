"""Makes text and JSON from outside safe to store and send."""

import json
import math
from typing import Any, TypeVar, cast

JsonObject = dict[str, Any]
T = TypeVar("T")

MAX_JSON_DEPTH = 64
# Python calls these unprintable, but they are harmless, and Persian words and emoji need them.
_ZERO_WIDTH_JOINERS = "\u200c\u200d"


def fix_surrogates(text: str) -> str:
    """Join surrogate pairs, and replace a lone half with U+FFFD, which UTF-8 cannot hold otherwise."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text


def clean_json(value: T, depth: int = MAX_JSON_DEPTH) -> T:
    """Fix the surrogates in every string of a JSON value.

    Raises ValueError if it nests too deep, or a number is not finite.
    """
    if isinstance(value, str):
        return cast(T, fix_surrogates(value))
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("a number is not finite")
    if not isinstance(value, dict | list | tuple):
        return value
    if depth == 0:
        raise ValueError(f"it nests deeper than {MAX_JSON_DEPTH} levels")
    if isinstance(value, dict):
        return cast(T, {clean_json(key): clean_json(item, depth - 1) for key, item in value.items()})
    return cast(T, [clean_json(item, depth - 1) for item in value])


def parse_json(source: str | bytes, *, strict: bool = True) -> object:
    """Parse and clean untrusted JSON. Raises ValueError with a cause that is safe to show.

    Without `strict`, a string may hold line breaks and tabs that are not escaped.
    """
    try:
        return clean_json(json.loads(source) if strict else json.loads(source, strict=False))
    except RecursionError:
        raise ValueError(f"it nests deeper than {MAX_JSON_DEPTH} levels") from None


def one_line(text: str, limit: int) -> str:
    """The start of a text as a label. It has no line breaks, and no U+0000, which some databases refuse."""
    return " ".join(text.lstrip()[: limit * 4].replace("\0", " ").split())[:limit]


def printable(value: object) -> str:
    """Escape the characters in a user's text that a terminal would treat as commands."""
    text = "" if value is None else str(value)
    return "".join(c if c.isprintable() or c in _ZERO_WIDTH_JOINERS else ascii(c)[1:-1] for c in text)


def cap(text: str, limit: int) -> str:
    """Cut a text to `limit` characters, and add a note that says so."""
    if len(text) <= limit:
        return text
    return f"{text[:limit]}\n[Truncated: these are the first {limit} of {len(text)} characters.]"
