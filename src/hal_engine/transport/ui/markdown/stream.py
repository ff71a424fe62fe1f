"""Renders a text as it grows, at a cost that does not grow with what is already finished."""

import re
from typing import NamedTuple

from hal_engine.transport.ui.markdown.appending import append_text
from hal_engine.transport.ui.markdown.budget import Budget, too_much_work
from hal_engine.transport.ui.markdown.highlight import Runs
from hal_engine.transport.ui.markdown.masking import mask
from hal_engine.transport.ui.markdown.tree import parse
from hal_engine.transport.ui.markdown.writer import Writer, one_line

_BEGUN_LINE = re.compile(r"[^`]*[^\W\d_][^`]*")
"""An incomplete line that is sure to stay what it is, unlike `2`, which may yet become `2. An item`."""


class _Piece(NamedTuple):
    """A stretch of the HTML, before which the source could be cut."""

    html: str
    line: int
    deciding_line: int
    """The last line that the parser needs to be sure that the piece begins here."""
    head: range | None
    """For a piece inside a block, the lines that would have to be kept in front of it."""


class Stream(NamedTuple):
    """The rendering of a text so far, which is `finished + tail`."""

    finished: str = ""
    """The HTML that more text only adds to. It may end inside a list, a table or a block of code."""
    tail: str = ""
    source: str = ""
    """The Markdown of the tail."""
    is_inside_block: bool = False
    """Whether `finished` holds the opening tags of the first block of `source`."""
    runs: Runs | None = None

    def extended_without_parsing(self, delta: str) -> "Stream | None":
        """Return the rendering with more text, or None if that needs `extended`."""
        tail = append_text(self.tail, self.source, delta)
        if tail is None:
            return None
        return Stream(self.finished, tail, self.source + delta, self.is_inside_block, self.runs)

    def extended(self, delta: str, budget: Budget) -> "Stream":
        """Return the rendering with more text. Raises HalError for too much work."""
        source = self.source + delta
        if len(source) > budget.max_chars:
            raise too_much_work()
        masked, open_line = mask(source, budget, is_streaming=True)
        runs = self.runs or {}
        pieces = self._pieces(masked, budget, runs)
        lines = source.split("\n")
        last_sure_line = len(lines) - (1 if _BEGUN_LINE.fullmatch(lines[-1][:200]) else 2)
        if open_line is not None:
            last_sure_line = min(last_sure_line, open_line)
        html = [piece.html for piece in pieces]
        for cut in range(len(pieces) - 1, 0, -1):
            _, line, deciding_line, head = pieces[cut]
            if deciding_line <= last_sure_line:
                kept = [lines[number] for number in head or ()] + lines[line:]
                finished = self.finished + "".join(html[:cut])
                return Stream(finished, "".join(html[cut:]), "\n".join(kept), head is not None)
        return Stream(self.finished, "".join(html), source, self.is_inside_block, runs)

    def _pieces(self, masked: str, budget: Budget, runs: Runs) -> list[_Piece]:
        encoded = masked.encode()
        writer = Writer(encoded, budget, runs)
        counted = line = 0

        def line_at(offset: int) -> int:
            nonlocal counted, line
            line += encoded.count(b"\n", counted, offset)
            counted = max(counted, offset)
            return line

        pieces: list[_Piece] = []
        for node in parse(masked, budget, is_streaming=True):
            block, first_line = writer.top_level_block(node), line_at(node.start)
            opening = "" if self.is_inside_block and not pieces else block.opening
            head = range(first_line, first_line + block.head_lines)
            deciding_line = max(first_line, head.stop - 1)
            first_part = block.parts[0].html if block.parts else ""
            pieces.append(_Piece(one_line(opening + first_part), first_line, deciding_line, None))
            for part in block.parts[1:]:
                part_line = line_at(part.offset) + part.lines_down
                pieces.append(_Piece(one_line(part.html), part_line, part_line, head))
            pieces[-1] = pieces[-1]._replace(html=pieces[-1].html + block.closing + "\n")
        return pieces
