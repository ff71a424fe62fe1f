"""Writes the HTML of parsed Markdown. No tag comes from the source, whose text is all escaped."""

import re
from collections.abc import Sequence
from html import escape
from itertools import groupby
from typing import NamedTuple

from hal_engine.transport.ui.markdown.budget import Budget, too_much_work
from hal_engine.transport.ui.markdown.formulas import typeset
from hal_engine.transport.ui.markdown.highlight import Runs, highlight, highlight_growing
from hal_engine.transport.ui.markdown.masking import SPAN, mask, unmask
from hal_engine.transport.ui.markdown.tree import Node, parse

_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE | re.ASCII)
_EMPHASIS = {"Emphasis": "em", "Strong": "strong", "Strikethrough": "s"}
_INLINE = {*_EMPHASIS, "Text", "Code", "Link", "Image", "FootnoteReference", "TaskListMarker"}
_ALIGNMENTS = {"None": "", "Left": ' class="left"', "Center": ' class="center"', "Right": ' class="right"'}
_FIRST_LETTER = re.compile(r"([^\W\d_])\S*")
RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdcf\ufdf0-\ufdff\ufe70-\ufeff\U0001e800-\U0001efff]")


class Part(NamedTuple):
    """A list's item, a table's row, or some lines of code. Any other block is a single part."""

    html: str
    offset: int
    lines_down: int = 0
    """The part begins this many lines below the line of the byte at `offset` in the source."""


class Block(NamedTuple):
    opening: str
    parts: Sequence[Part]
    closing: str
    head_lines: int = 0
    """How many of its first lines the parser needs to read a later part: a table's header, or a fence."""

    @property
    def html(self) -> str:
        return self.opening + "".join([part.html for part in self.parts]) + self.closing


def render(text: str, budget: Budget) -> str:
    """Return the HTML of a whole text. Raises HalError for too much work."""
    if len(text) > budget.max_chars:
        raise too_much_work()
    masked = mask(text, budget, is_streaming=False).text
    writer = Writer(masked.encode(), budget)
    blocks = [writer.top_level_block(node).html for node in parse(masked, budget, is_streaming=False)]
    return "".join(one_line(block) + "\n" for block in [*blocks, writer.footnotes()] if block)


def one_line(html: str) -> str:
    """Each top-level block is one line of HTML, so that the page can parse only those that have changed."""
    return html.replace("\n", "&#10;")


class Writer:
    """Writes the nodes of one source. `runs` is given for a source that is still streaming."""

    def __init__(self, source: bytes, budget: Budget, runs: Runs | None = None) -> None:
        self._source, self._budget, self._runs = source, budget, runs
        self._initials: list[str] = []
        """The first letter of each word so far, outside code, formulas and addresses."""
        self._numbers: dict[str, int] = {}
        """Footnotes are numbered in the order of their first references."""
        self._definitions: dict[str, list[Node]] = {}

    def top_level_block(self, node: Node) -> Block:
        """The page's container runs left to right, so a block that is directly inside it need not say so."""
        block = self._block(node)
        return block._replace(opening=block.opening.replace(' dir="ltr"', ""))

    def _block(self, node: Node) -> Block:
        self._budget.check_time()
        first_word = len(self._initials)
        match node.kind:
            case "List":
                return self._list(node)
            case "Table":
                return self._table(node)
            case "CodeBlock":
                return self._code(node)
            case "Rule":
                return Block("<hr>", (), "")
            case "FootnoteDefinition":
                self._definitions.setdefault(node.value.casefold(), []).extend(node.children)
                return Block("", (), "")
            case "BlockQuote":
                tag, content = "blockquote", self._flow(node.children)
            case "Item":
                tag, content = "li", self._flow(node.children)
            case "Heading":
                tag, content = node.value["level"].lower(), self._inline(node.children)
            case _:
                tag, content = "p", self._inline(node.children)
        return Block(f"<{tag}{self._direction(first_word)}>", [Part(content, node.start)], f"</{tag}>")

    def footnotes(self) -> str:
        """The list of footnotes. Call it last. Those that nothing refers to are kept, after the others."""
        items: list[str] = []
        labels: list[str] = []
        first_word = len(self._initials)
        while self._definitions:
            self._budget.check_time()
            # A footnote may refer to further ones, so the list of labels can grow.
            labels = labels if len(items) < len(labels) else [*self._numbers]
            label = labels[len(items)] if len(items) < len(labels) else next(iter(self._definitions))
            number = self._numbers.setdefault(label, len(self._numbers) + 1)
            first_in_item = len(self._initials)
            content = self._flow(self._definitions.pop(label, []))
            direction = self._direction(first_in_item)
            back = f'<button type="button" data-back-to="{number}">↩\ufe0e</button>'
            items.append(f'<li data-footnote="{number}" tabindex="-1"{direction}>{content}{back}</li>')
        return f'<ol class="footnotes"{self._direction(first_word)}>{"".join(items)}</ol>' if items else ""

    def _direction(self, first_word: int) -> str:
        """The `dir` of a block: that of its first word, unless three quarters of its words have the other.

        `dir="auto"` looks only at the first letter, and many an Arabic sentence begins with an English name.
        """
        initials = "".join(self._initials[first_word:])
        if initials.isascii():
            return ' dir="ltr"' if initials else ""
        share = len(RIGHT_TO_LEFT.findall(initials)) / len(initials)
        is_right_to_left = share > 0.25 if RIGHT_TO_LEFT.match(initials) else share >= 0.75
        return ' dir="rtl"' if is_right_to_left else ' dir="ltr"'

    def _flow(self, nodes: list[Node]) -> str:
        """Write blocks. The text of a tight list's item becomes a paragraph too.

        Otherwise a blank line far down a list would change the items that are already shown.
        """
        html = []
        for is_inline, group in groupby(nodes, lambda node: node.kind in _INLINE):
            run = [*group]
            blocks = [Node("Paragraph", None, 0, 0, run)] if is_inline else run
            html += [self._block(block).html for block in blocks]
        return "".join(html)

    def _list(self, node: Node) -> Block:
        first_word, (first, *others) = len(self._initials), node.children
        items = [Part(self._block(first).html, first.start)]
        direction = self._direction(first_word)
        # An item's place in the source may begin with the line break before it, so its marker is looked for.
        items += [Part(self._block(item).html, self._skip_space(item.start)) for item in others]
        if node.value is None:
            return Block(f"<ul{direction}>", items, "</ul>")
        return Block(f'<ol start="{node.value}"{direction}>', items, "</ol>")

    def _skip_space(self, offset: int) -> int:
        while self._source[offset : offset + 1].isspace():
            offset += 1
        return offset

    def _table(self, node: Node) -> Block:
        def row(cells: list[Node], tag: str) -> str:
            self._budget.check_time()
            html = []
            for cell, alignment in zip(cells, node.value, strict=False):
                first_word = len(self._initials)
                content = self._inline(cell.children)
                html.append(f"<{tag}{_ALIGNMENTS[alignment]}{self._direction(first_word)}>{content}</{tag}>")
            return f"<tr>{''.join(html)}</tr>"

        first_word, (head, *body) = len(self._initials), node.children
        header = row(head.children, "th")
        frame = f'<div class="table" tabindex="0"{self._direction(first_word)}>'
        rows = [Part(row(each.children, "td"), each.start) for each in body]
        return Block(f"{frame}<table><thead>{header}</thead><tbody>", rows, "</tbody></table></div>", 2)

    def _code(self, node: Node) -> Block:
        is_fenced = node.value != "Indented"
        language = next(iter(unmask(node.value["Fenced"]).split()), "")[:30] if is_fenced else ""
        code = unmask("".join(child.value for child in node.children))
        if language == "math":
            return Block("<p>", [Part(typeset(f"$$\n{code}$$"), node.start)], "</p>")
        if self._runs is None or not is_fenced:
            runs = [highlight(code, language, self._budget)]
        else:
            runs = highlight_growing(code, language, self._budget, self._runs)
        parts, lines_down = [], 1
        for run in runs:
            if run.html:
                parts.append(Part(run.html, node.start, lines_down))
            lines_down += run.lines
        opening = f'<pre data-language="{escape(language)}" dir="ltr" tabindex="0"><code>'
        return Block(opening, parts, "</code></pre>", 1)

    def _inline(self, nodes: list[Node], *, in_link: bool = False) -> str:
        html = []
        for node in nodes:
            match node.kind:
                case "Text":
                    html.append(self._text(node.value, in_link))
                case "Code":
                    html.append(f'<code dir="ltr">{escape(unmask(node.value))}</code>')
                case "Link" | "Image":
                    html.append(self._link(node, in_link))
                case "FootnoteReference":
                    number = self._numbers.setdefault(node.value.casefold(), len(self._numbers) + 1)
                    html.append(f'<sup><button type="button" data-to="{number}">[{number}]</button></sup>')
                case "TaskListMarker":
                    box = f'<input type="checkbox" disabled{" checked" if node.value else ""}>'
                    return f'<label class="task">{box}{self._inline(nodes[nodes.index(node) + 1 :])}</label>'
                case kind:
                    tag = _EMPHASIS[kind]
                    html.append(f"<{tag}>{self._inline(node.children, in_link=in_link)}</{tag}>")
        return "".join(html)

    def _text(self, text: str, in_link: bool) -> str:
        html = []
        for position, masked in enumerate(SPAN.split(text)):
            self._budget.check_time()
            piece = unmask(masked)
            if position % 2 == 0:
                self._initials += _FIRST_LETTER.findall(piece)
                html.append(escape(piece).replace("\n", "<br>"))
            elif piece.startswith(("$", "\\")):
                html.append(typeset(piece))
            elif piece.startswith("<"):
                html.append("<br>")
            else:
                html.append(escape(piece) if in_link else _bare_link(piece.replace("\\_", "_")))
        return "".join(html)

    def _link(self, node: Node, in_link: bool) -> str:
        """An image becomes a link too, because loading it would send out whatever is in its address."""
        address = ("mailto:" if node.value["link_type"] == "Email" else "") + unmask(node.value["dest_url"])
        if not _SAFE_LINK.match(address):
            return escape(unmask(self._source[node.start : node.end].decode()))
        label = self._inline(node.children, in_link=True)
        if node.kind == "Image":
            label = f"Image: {label or escape(address)}"
        title = unmask(node.value["title"])
        return label if in_link else _anchor(address, label, f' title="{escape(title)}"' if title else "")


def _bare_link(text: str) -> str:
    scheme = "" if _SAFE_LINK.match(text) else "http://" if text.lower().startswith("www.") else "mailto:"
    return _anchor(scheme + text, escape(text), ' dir="ltr"')


def _anchor(address: str, label: str, attributes: str) -> str:
    return f'<a href="{escape(address)}" target="_blank" rel="noopener noreferrer"{attributes}>{label}</a>'
