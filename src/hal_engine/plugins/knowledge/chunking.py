"""Cuts a text into passages."""

import re
from collections.abc import Iterator

from markdown_it import MarkdownIt
from semantic_text_splitter import TextSplitter

from hal_engine.core.text import one_line
from hal_engine.plugins.knowledge.files import FRONT_MATTER
from hal_engine.plugins.quoting import Passage

_MAX_HEADING_CHARS = 100
# The splitter's time grows with the square of a paragraph's length, so it gets a stretch at a time.
_STRETCH = re.compile(r".{1,50000}(?:\n|\Z)|.{1,50000}\s|.{1,50000}", re.DOTALL)


def chunk(source: str, text: str, *, by_heading: bool, size: int, overlap: int = 0) -> list[Passage]:
    """Cut a text into passages of up to `size` characters, at the largest breaks. A blank one gives none."""
    splitter = TextSplitter(size, overlap=overlap)
    return [
        Passage(source, piece, heading)
        for heading, body in (_sections(text) if by_heading else [("", text)])
        for stretch in _STRETCH.findall(body)
        for piece in splitter.chunks(stretch)
    ]


def _sections(markdown: str) -> Iterator[tuple[str, str]]:
    """Yield each section's headings, as in "Repairs > Prices", and its text."""
    if front := FRONT_MATTER.match(markdown):  # Its closing line would make it a heading.
        yield "", front[1]
        markdown = markdown[front.end() :]
    tokens, lines = MarkdownIt().disable("inline").parse(markdown), markdown.split("\n")
    headings = [
        (int(token.tag[1]), _heading_text(tokens[index + 1].content), token.map)
        for index, token in enumerate(tokens)
        if token.type == "heading_open" and token.level == 0 and token.map
    ]
    trail: list[tuple[int, str]] = []
    start = body_start = 0
    for level, title, (end, next_body) in [*headings, (0, "", [len(lines), 0])]:
        body = "\n".join(lines[body_start:end])
        if trail and len(trail[-1][1]) >= _MAX_HEADING_CHARS:
            body = "\n".join(lines[start:end])  # A paragraph styled as a heading must not lose its end.
        elif trail and not body.strip() and level <= trail[-1][0]:
            body = trail[-1][1]  # No later section would carry these words.
        yield " > ".join(name for _, name in trail if name), body
        trail = [*(each for each in trail if each[0] < level), (level, title)]
        start, body_start = end, next_body


def _heading_text(heading: str) -> str:
    parts = MarkdownIt().parseInline(heading[: 10 * _MAX_HEADING_CHARS])[0].children or []
    words = (
        " " if part.type.endswith("break") else part.content for part in parts if part.type != "html_inline"
    )
    return one_line("".join(words), _MAX_HEADING_CHARS)
