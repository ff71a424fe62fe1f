"""Renders Markdown that is still streaming in, and finds the blocks of it that are finished."""

from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import Markdown, TableElement
from rich.table import Table

from hal_engine.cli.chat.text import visible

_PREVIEW_CHARS = 6_000
_HEADER_LINES = {"fence": 1, "table_open": 2}


class _FoldingTable(TableElement):
    """A table that wraps a word which is wider than its column. Rich's own table cuts it off."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Markdown(Markdown):
    elements = Markdown.elements | {"table_open": _FoldingTable}


class Blocks:
    def __init__(self) -> None:
        # Rich would drop raw HTML and move images, and a reference may come after its link is printed.
        self._parser = MarkdownIt("js-default").disable(["reference", "image"])
        self._outliner = MarkdownIt("js-default").disable(["reference", "inline"])

    def finished(self, source: str) -> int:
        """The length of the leading blocks that no further text can change."""
        lines = source.split("\n")[:-1]  # Half a line may yet turn out to belong to the block before it.
        starts = [token.map[0] for token in self._outline("\n".join(lines)) if token.map]
        return sum(len(line) + 1 for line in lines[: starts[-1]]) if len(starts) > 1 else 0

    def render(self, source: str) -> Markdown:
        markdown = _Markdown("", code_theme="ansi_dark", hyperlinks=False)
        markdown.parsed = self._parser.parse(source)
        _escape_controls(markdown.parsed)
        return markdown

    def preview(self, source: str, height: int) -> Markdown:
        """Render about one screen of the end, so that a long block is not rendered whole for each token."""
        end = "\n".join(source[-_PREVIEW_CHARS:].split("\n")[-height:])
        *before, _ = source[: len(source) - len(end)].split("\n", 2)
        first = self._outline("\n".join(before))
        head = before[: _HEADER_LINES.get(first[0].type, 0)] if first else []
        return self.render("\n".join([*head, end]))

    def _outline(self, source: str) -> list[Token]:
        return [token for token in self._outliner.parse(source) if token.level == 0]


def _escape_controls(tokens: Sequence[Token]) -> None:
    """Escape the control characters that parsing made, as from `&#12;` or the `%1B` in a link."""
    for token in tokens:
        token.content = visible(token.content)
        _escape_controls(token.children or ())
