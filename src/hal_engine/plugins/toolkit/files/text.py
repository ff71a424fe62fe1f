"""Lets a model read and edit a file as text: UTF-8, with no BOM and with \\n between lines."""

import codecs
import re
from collections.abc import Callable
from itertools import islice

from hal_engine.plugins.toolkit.files.folder import Refused

_LINE_ENDING = re.compile(r"\r\n?|\n")


def text_of(data: bytes) -> str:
    return _normalise_newlines(_decode(data))


def lines_of(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []


def excerpt(text: str, first: int, last: int | None, limit: int) -> str:
    """Return whole lines from `first` to `last`, up to `limit` characters, and say how to get the rest."""
    total = text.count("\n") + (not text.endswith("\n"))
    if first > total or (last is not None and last < first):
        raise Refused(
            f"The file has lines 1 to {total}. Give a start_line among them, and no earlier end_line."
        )
    rest = text.split("\n", first - 1)[-1]
    if last is not None and last < total:
        rest = rest.removesuffix(rest.split("\n", last - first + 1)[-1])
    if len(rest) <= limit:
        return rest if text else "The file is empty."
    if whole := rest[: rest.rfind("\n", 0, limit) + 1]:
        following = first + whole.count("\n")
        return f"{whole}[Lines {first} to {following - 1} of {total}. Go on with start_line={following}.]"
    return f"{rest[:limit]}\n[Line {first} of {total} is cut at {limit} characters. Search the rest.]"


def edit(
    data: bytes, old: str, new: str, replace_all: bool, check_size: Callable[[int], None]
) -> tuple[bytes, int]:
    """Return the edited bytes and the number of replacements. Bytes outside the matches stay as they were."""
    original, old, new = _decode(data), _normalise_newlines(old), _normalise_newlines(new)
    text = _normalise_newlines(original)
    if (at := text.find(old)) < 0:
        raise Refused(
            "old_text is not in the file. Read the file, and copy the text exactly, with its spaces."
        )
    if not replace_all and text.find(old, at + 1) >= 0:
        raise Refused(
            f"old_text is in the file {max(text.count(old), 2)} times. "
            "Add the lines around it to make it unique, or set replace_all."
        )
    count = text.count(old)
    check_size(len(text) + count * (len(new) - len(old)))  # Check before the result takes any memory.
    first = _LINE_ENDING.search(original)
    endings, dropped = (match[0] for match in _LINE_ENDING.finditer(original)), old.count("\n")
    kept = []
    for piece in text.split(old):
        kept.append(re.sub("\n", lambda _: next(endings), piece))
        next(islice(endings, dropped, dropped), None)
    edited = new.replace("\n", first[0] if first else "\n").join(kept)
    return edited.encode("utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"), count


def _normalise_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str:
    try:
        if b"\0" not in data:
            return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        pass
    raise Refused(
        f"That is not UTF-8 text: its {len(data)} bytes are binary, or in another encoding. "
        "If it is text, it must be converted to UTF-8 first."
    )
