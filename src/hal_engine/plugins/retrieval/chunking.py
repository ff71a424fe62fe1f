"""Cuts a text into passages."""

import re
from collections.abc import Iterator
from itertools import zip_longest

from markdown_it import MarkdownIt
from semantic_text_splitter import TextSplitter

from hal_engine.core.text import one_line
from hal_engine.plugins.conversion.text import FRONT_MATTER
from hal_engine.plugins.quoting import Passage

_MAX_HEADING_CHARS = 100
# The splitter's time grows with the square of a paragraph's length, so it gets a stretch at a time.
_STRETCH = re.compile(r".{1,50000}(?:\n|\Z)|.{1,50000}\s|.{1,50000}", re.DOTALL)
_TABLE = re.compile(
    r"^(?=.*\|).+\n(?=.*\|)(?=.*-)[ \t|:-]++(?:\n(?=.*\|).+)++$",  # A header, a rule, and rows.
    re.MULTILINE,
)
_CELL = re.compile(r'( "[^"\n]*+" |(?:\\.|[^|])*+)\|')


def chunk(source: str, text: str, *, by_heading: bool, size: int, overlap: int = 0) -> list[Passage]:
    """Cut a text into passages of up to `size` characters, at the largest breaks. A blank one gives none."""
    return [
        Passage(source, piece, heading)
        for heading, body in (_sections(text) if by_heading else [("", text)])
        for piece in _pieces(body, size, overlap)
    ]


def _pieces(text: str, size: int, overlap: int) -> Iterator[str]:
    splitter, start = TextSplitter(size, overlap=overlap), 0
    for table in _TABLE.finditer(text):
        if len(table[0]) > size - overlap:
            yield from _prose_pieces(text[start : table.start()], splitter)
            yield from _table_pieces(table[0], size)
            start = table.end()
    yield from _prose_pieces(text[start:], splitter)


def _prose_pieces(text: str, splitter: TextSplitter) -> Iterator[str]:
    return (piece for stretch in _STRETCH.findall(text) for piece in splitter.chunks(stretch))


def _table_pieces(table: str, size: int) -> Iterator[str]:
    """Cut a table between its rows, and repeat its header, without which a row says little."""
    header, _, *rows = (line.strip() for line in table.strip().split("\n"))
    if not header.strip("| ") and len(rows) > 1:  # A table from Word or HTML may not mark its header.
        header = rows.pop(0)
    names = _cells(header)
    piece = top = f"{header}\n|{'-|' * len(names)}"
    for row in rows:
        if piece != top and len(piece) + len(row) >= size:
            yield piece
            piece = top
        if len(top) + len(row) < size:
            piece += f"\n{row}"
        else:
            yield from _wide_row_pieces(names, _cells(row), size)
    if piece != top:
        yield piece


def _wide_row_pieces(names: list[str], cells: list[str], size: int) -> Iterator[str]:
    """Put each value after its column's name. Every piece starts with the first, which tells the row."""
    fields = [f"{name}: {cell}" for name, cell in zip_longest(names, cells, fillvalue="") if cell]
    label = fields.pop(0) + "\n" if len(fields) > 1 and len(fields[0]) < size // 4 else ""
    return (label + piece for piece in _prose_pieces("\n".join(fields), TextSplitter(size - len(label))))


def _cells(row: str) -> list[str]:
    return [cell.strip() for cell in _CELL.findall(row.removeprefix("|").removesuffix("|") + "|")]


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
