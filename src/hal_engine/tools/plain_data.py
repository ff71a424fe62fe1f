"""Turns whatever a tool returned into the data that JSON can hold, and loses nothing that can be read."""

import dataclasses
import re
from collections import deque
from collections.abc import Iterable, Mapping, MappingView
from enum import Enum
from itertools import islice
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from hal_engine.core.text import MAX_JSON_DEPTH

MAX_VALUES = 500_000
"""More values than this are far more text than a result may have, and an iterator may be endless."""

_EXPORTS = ("tolist", "to_dicts", "to_pylist", "to_dict", "as_dict", "_asdict")
"""The methods by which arrays, tables and rows of common libraries give their whole content."""

_LEAVES_OUT = re.compile(r"\A<[^<>]*>\Z|\A\w+ object \(| at 0x\w+>|, '?\.\.\.")
"""Finds that an object's text leaves its content out, as in `<Order 17>` or `[1, 2, ...]`."""


class Unreadable(Exception):
    """A value holds nothing that can be read. The text says what it is, and quotes none of it."""


def plain_data(value: object) -> object:
    """Raises Unreadable if nothing can be read. A part that cannot be read becomes a note that says so."""
    return _Converter().convert(value, ())


class _Converter:
    def __init__(self) -> None:
        self._values_left = MAX_VALUES

    def convert(self, value: Any, inside: tuple[int, ...]) -> object:
        """`inside` has the ids of the values that contain this one."""
        self._values_left -= 1
        if value is None or type(value) in (str, int, float, bool):
            return value
        if id(value) in inside or len(inside) >= MAX_JSON_DEPTH or self._values_left < 0:
            raise Unreadable(f"{type(value).__name__} that contains itself or is too large")
        try:
            content = _content(value)
            inside = (*inside, id(value))
            if isinstance(content, Mapping):
                return {self._key(key): self._part(part, inside) for key, part in content.items()}
            if isinstance(content, Iterable) and not isinstance(content, str):
                return [self._part(part, inside) for part in islice(content, max(self._values_left, 0))]
        except Unreadable:
            raise
        except Exception as error:
            raise Unreadable(f"{type(value).__name__} that is not text or JSON") from error
        return self.convert(content, inside)

    def _part(self, value: object, inside: tuple[int, ...]) -> object:
        try:
            return self.convert(value, inside)
        except Unreadable as error:
            return f"[Left out: {error}]"

    def _key(self, key: object) -> object:
        converted = self._part(key, ())
        return ",".join(map(str, converted)) if isinstance(converted, list | dict) else converted


def _content(value: Any) -> object:
    """What a value holds, one level down."""
    if isinstance(value, Mapping | MappingView | list | tuple | set | frozenset | deque):
        return value
    if dataclasses.is_dataclass(value) and not hasattr(value, "__pydantic_serializer__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, bytes | bytearray):
        return value.decode()
    if hasattr(value, "__next__"):
        return value
    if hasattr(value, "__pydantic_serializer__") or isinstance(value, Enum):
        return to_jsonable_python(value, fallback=plain_data)
    try:
        return to_jsonable_python(value)  # Dates, decimals, ids, paths and the like.
    except PydanticSerializationError:
        return _foreign_content(value)


def _foreign_content(value: Any) -> object:
    """The content of a value whose type neither JSON nor pydantic knows."""
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_csv"):
        return value.to_csv()  # Its text leaves rows out, and `to_dict` those that share an index.
    for name in _EXPORTS:
        if callable(export := getattr(value, name, None)):
            return export()
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):  # A row of a database.
        return dict(value)
    if hasattr(value, "status_code") and hasattr(value, "text"):  # Its attributes hold the request's keys.
        return {"status_code": value.status_code, "text": value.text}
    if not _LEAVES_OUT.search(text := str(value)):
        return text
    if isinstance(value, Iterable):
        return iter(value)
    slots = [name for each in type(value).__mro__ for name in getattr(each, "__slots__", ())]
    names = [name for name in (*getattr(value, "__dict__", ()), *slots) if not name.startswith("_")]
    if callable(value) or not names:
        raise Unreadable(f"{type(value).__name__} that has no public attributes")
    return {name: getattr(value, name) for name in names if hasattr(value, name)}
