"""The words by which a chat is found, and the snippet that shows where one of them is.

The index holds no copy of the messages. For each term it has the position of the latest record that uses it,
and a snippet is cut from that record in the log.
"""

import re
import struct
from itertools import islice

from hal_engine.core import records as r
from hal_engine.core.entries import TextEntry, UserEntry, entries_of
from hal_engine.core.text import one_line
from hal_engine.plugins.retrieval.terms import terms

MAX_TERMS = 20_000
"""A chat with more different words than this is found by those that it used last."""
IN_TITLE = -1
"""Stands for the position of a term that only the title has."""
POSITION = struct.Struct("<i")

_SNIPPET_CHARS = 160
_LEAD_CHARS = 40
_SCAN_CHARS = 1_000
_WORD = re.compile(r"\S+")


def searchable_text(record: r.Record) -> str:
    """The message, answer or post that a record shows to the user. It leaves out thinking and tool calls."""
    return "\n".join(
        entry.content
        for _, entry in entries_of(record)
        if isinstance(entry, UserEntry | TextEntry) and entry.role != "thinking" and entry.content
    )


class Words:
    """The terms of one chat. They are stored as text, with a space on both sides of each."""

    def __init__(self, stored_terms: str = "", positions: bytes = b"") -> None:
        self._stored = stored_terms, positions
        self.stored_size = len(stored_terms)
        self._added: dict[str, int] = {}

    def add(self, text: str, position: int) -> None:
        if text:
            self._added.update(dict.fromkeys(terms(text), position))
            if len(self._added) > 2 * MAX_TERMS:
                self._added = _latest(self._added)

    def encode(self, title: str, tenant_term: str) -> tuple[str, bytes] | None:
        """The terms and their positions as they are stored, or None if they have not changed."""
        stored_terms, stored_positions = self._stored
        stored = zip(stored_terms.split(), POSITION.iter_unpack(stored_positions), strict=True)
        used = _latest({term: at for term, (at,) in stored if at != IN_TITLE} | self._added)
        positions = dict.fromkeys([tenant_term, *terms(title)], IN_TITLE) | used
        encoded = f" {' '.join(positions)} ", b"".join(map(POSITION.pack, positions.values()))
        return None if encoded == self._stored else encoded


def _latest(positions: dict[str, int]) -> dict[str, int]:
    if len(positions) <= MAX_TERMS:
        return positions
    return dict(islice(sorted(positions.items(), key=lambda each: -each[1]), MAX_TERMS))


def snippet(text: str, term: str) -> str:
    """One line of the text, which starts shortly before the first use of the term."""
    found = _find(text, term)
    start = max(found - _LEAD_CHARS, 0)
    if start and (space := re.search(r"\s", text[start:found])):
        start += space.end()
    end = start + _SNIPPET_CHARS
    return ("…" if start else "") + one_line(text[start:end], _SNIPPET_CHARS) + ("…" if text[end:] else "")


def _find(text: str, term: str) -> int:
    """Roughly where a term is. It may be spelled differently in the text, so each word is made a term too."""
    for start in range(0, len(text), _SCAN_CHARS):
        end = start + _SCAN_CHARS + _SNIPPET_CHARS  # Pieces overlap, so that no word is cut in both.
        if term not in terms(text[start:end]):
            continue
        for word in _WORD.finditer(text, start, end):
            if term in terms(word[0]):
                # A "word" of a script without spaces can be a whole paragraph.
                return word.start() + max(word[0].casefold().find(term), 0)
    return 0
