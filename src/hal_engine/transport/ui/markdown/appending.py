"""Adds a delta to HTML without parsing, when it can only lengthen the last line's text.

Most deltas are a few plain words, and this costs a small part of what parsing their block again does. It may
refuse any delta. If it takes one wrongly, the next line corrects that, because the source is kept.
"""

import re
from html import escape

from hal_engine.transport.ui.markdown.writer import RIGHT_TO_LEFT

_CLOSING_TAGS = re.compile(r"</(?:(?:code|pre|p|h\d|li|[uo]l|blockquote|label|t\w+|div)></)*\w+>\n\Z")
_MAX_CLOSING_CHARS = 100
_HAS_BEGUN = re.compile(r"[^\W\d_]")
"""Until a line or a cell has a letter, it has no direction, and may yet become an item or a fence."""
_PAIRED_MARKS = "*_~`$"
_PAIRED_RUN = re.compile(r"\*+|_+|~+|`+|\$+")
_SPECIAL = re.compile(r"[<>&@#]|://|www\.|\\(?![a-z ]|\Z)|\\end|[*_~`$]{3}|\$\$", re.IGNORECASE)
"""Part of a tag, an entity, an address, a heading's end, an escape or a block."""


def append_text(html: str, source: str, delta: str) -> str | None:
    """Return the HTML of `source + delta`, given that of `source`, or None if the parser is needed."""
    line = source[source.rfind("\n") + 1 :]
    if not _HAS_BEGUN.search(line, line.rfind("|") + 1) or line[-1] in " " + _PAIRED_MARKS:
        return None
    if not delta.isprintable() or delta.endswith(" "):
        return None
    closing = _CLOSING_TAGS.search(html, max(0, len(html) - _MAX_CLOSING_CHARS))
    if not closing:
        return None
    shown, tags = html[: closing.start()], closing[0]
    if not shown.endswith(escape(line[-1])):
        return None
    if not tags.startswith("</code></pre>"):
        word = line[line.rfind(" ") + 1 :]
        if _SPECIAL.search(word + delta) or _may_close(shown, delta) or ("|" in delta and "</tr>" in tags):
            return None
        if RIGHT_TO_LEFT.search(source + delta):  # Any word may change the direction of the block.
            return None
    return shown + escape(delta) + tags


def _may_close(shown: str, delta: str) -> bool:
    """Whether the delta may close a span or a link. An opener that waits for its closer is shown as text."""
    if (")" in delta or "]" in delta) and ("[" in shown or "[" in delta):
        return True
    marks = [run[0] for run in _PAIRED_RUN.findall(delta)]
    return any(mark in shown or marks.count(mark) > 1 for mark in marks)
