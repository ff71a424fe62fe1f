"""Parses a client's JSON. Its structure is limited as well as its size, since values cost more than bytes."""

import json
from collections.abc import Callable
from itertools import chain
from sys import getsizeof
from typing import NamedTuple

from hal_engine.core.errors import HalError
from hal_engine.core.text import MAX_JSON_DEPTH, clean_json

MAX_VALUES = 100_000
MAX_LONE_SURROGATES = 10_000

_QUICK_BYTES, _QUICK_VALUES = 8 * 1024, 200

# Counting is far cheaper than parsing, but it also counts what is inside strings, so these are generous.
_MAX_COUNTS = {
    "commas": ((",",), 250_000),
    "brackets": (("[", "{"), 250_000),
    "surrogates": (("\\ud", "\\uD"), 500_000),
}


class Parsed(NamedTuple):
    """A parsed JSON value with its size."""

    value: object
    size: int
    """The bytes of memory that the value takes."""


def is_quick_to_parse(source: str | bytes | bytearray) -> bool:
    """Whether the JSON is small enough to parse on the event loop, even if all a user's sockets send one."""
    if len(source) > _QUICK_BYTES:
        return False
    if isinstance(source, str):
        return sum(map(source.count, ",[{")) <= _QUICK_VALUES
    return sum(map(source.count, b",[{")) <= _QUICK_VALUES


def parse(source: str | bytes | bytearray, pause: Callable[[], object] = lambda: None) -> Parsed:
    """Parse JSON within the limits, or raise HalError.

    Each step keeps the GIL from start to end, so a caller in a thread can `pause` between the steps.
    """
    try:
        text = source if isinstance(source, str) else source.decode(json.detect_encoding(source))
        for name, (marks, limit) in _MAX_COUNTS.items():
            pause()
            if len(text) > limit and sum(map(text.count, marks)) > limit:
                raise _too_much(limit, name)
        pause()
        # msgspec is not used here, because it refuses the lone surrogates that JavaScript writes.
        value = json.loads(text)
        del text
        pause()
        size = _checked_size(value)
        pause()
        return Parsed(clean_json(value), size)
    except RecursionError:
        cause = f"it nests deeper than {MAX_JSON_DEPTH} levels"
    except ValueError as error:
        cause = str(error)
    raise HalError("INVALID_FORMAT", f"This is not JSON that can be read: {cause}")


def _checked_size(value: object) -> int:
    """Return the memory that a value takes. Raises HalError for too many values or lone surrogates."""
    level, values, size, lone_surrogates = [value], 1, 0, 0
    while level:
        size += sum(map(getsizeof, level))
        for item in level:
            if type(item) is str and not item.isascii():
                lone_surrogates += len(item.encode(errors="replace")) - len(item.encode(errors="ignore"))
        if lone_surrogates > MAX_LONE_SURROGATES:
            raise _too_much(MAX_LONE_SURROGATES, "halves of surrogate pairs")
        containers = [item for item in level if isinstance(item, list | dict)]
        values += sum(map(len, containers))
        if values > MAX_VALUES:
            raise _too_much(MAX_VALUES, "values")
        objects = (item.values() for item in containers if isinstance(item, dict))
        level = [*chain.from_iterable(chain(containers, objects))]
    return size


def _too_much(limit: int, what: str) -> HalError:
    return HalError("TOO_LARGE", f"This JSON has more than {limit} {what}.")
