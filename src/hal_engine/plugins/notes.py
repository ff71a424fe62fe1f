"""Reads a built-in plugin's own notes, and names those that more than one plugin knows."""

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


STAFF = "staff"
"""The name of the plugin that writes the two notes below. Webhooks announce them."""
HANDOFF = "handoff"
"""The model has asked for a human. Its data is `{reason}`."""
FEEDBACK = "feedback"
"""The owner has rated the entry at the note's index. Its data is `{rating, comment}`."""
