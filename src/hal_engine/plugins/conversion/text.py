"""Turns bytes into text. It blocks, so call it in a thread."""

import re
import unicodedata

from hal_engine.plugins.conversion.formats import Unreadable
from hal_engine.text_encoding import encoding_of

FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)---[ \t]*(?:\n|\Z)", re.DOTALL)


def decode(data: bytes, declared: str | None = None) -> str:
    """Decode as UTF-8, as `declared`, or else in the encoding that chardet finds. Raises Unreadable.

    Line ends become line feeds, and no-break spaces become ordinary ones.
    """
    encoding = encoding_of(data, declared)
    text = data.decode(encoding, "replace").removeprefix("\N{BOM}") if encoding else None
    if text is None or "\0" in text:
        raise Unreadable("it is not text, or has NUL bytes. Save it as UTF-8")
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " "))
