"""Reads a built-in plugin's own notes."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec

from hal_engine.core.text import JsonObject

T = TypeVar("T")


def read_note(notes: Mapping[str, JsonObject], name: str, shape: type[T]) -> T | None:
    """Return the note as a `shape`, or None if there is no such note or it has another shape.

    Until a plugin has written a note, it is shown whatever another plugin wrote under the same name.
    """
    try:
        return msgspec.convert(notes.get(name), shape)
    except msgspec.ValidationError:
        return None
