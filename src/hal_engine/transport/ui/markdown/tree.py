"""Parses masked Markdown into a tree."""

from dataclasses import dataclass
from typing import Any

import pyromark
from pyromark import Options

from hal_engine.transport.ui.markdown.budget import Budget, too_much_work

_MAX_EVENTS = 150_000
_MAX_DEPTH = 60
_STREAMING = Options.ENABLE_TABLES | Options.ENABLE_STRIKETHROUGH | Options.ENABLE_TASKLISTS
_WHOLE = _STREAMING | Options.ENABLE_FOOTNOTES
"""Footnotes wait for the whole text, since a definition changes the blocks that refer to it."""


@dataclass(slots=True)
class Node:
    kind: str
    """The name of pyromark's tag or event. `Text` holds a whole run of text, with its line breaks."""
    value: Any
    """What pyromark gives with that kind, such as the text, or a link's address and title."""
    start: int
    end: int
    """Where the node is in the source, in bytes of UTF-8."""
    children: list["Node"]


def parse(text: str, budget: Budget, *, is_streaming: bool) -> list[Node]:
    """Return the top-level blocks. Raises HalError for too much work."""
    if "|" in text and _most_cells(text) > budget.max_cells:
        raise too_much_work()
    siblings: list[Node] = []
    ancestors: list[list[Node]] = []
    events = pyromark.events_with_range(text, options=_STREAMING if is_streaming else _WHOLE, merge_text=True)
    for count, (event, place) in enumerate(events, 1):
        if count % 256 == 0:
            budget.check_time()
        if count > _MAX_EVENTS or len(ancestors) > _MAX_DEPTH:
            raise too_much_work()
        kind, value = _split(event)
        if kind == "End":
            siblings = ancestors.pop()
        elif kind == "Start":
            siblings.append(node := Node(*_split(value), place["start"], place["end"], []))
            ancestors.append(siblings)
            siblings = node.children
        elif kind not in ("Text", "SoftBreak", "HardBreak", "Html", "InlineHtml"):
            siblings.append(Node(kind, value, place["start"], place["end"], []))
        elif siblings and siblings[-1].kind == "Text":
            siblings[-1].value += "\n" if value is None else value
        else:
            siblings.append(Node("Text", "\n" if value is None else value, place["start"], place["end"], []))
    return siblings


def _split(event: Any) -> tuple[str, Any]:
    """pyromark gives an event or a tag as its name alone, or as a dict of one item."""
    return (event, None) if isinstance(event, str) else event.popitem()


def _most_cells(text: str) -> int:
    """An upper bound on the cells of all tables, which is needed before the parser allocates them."""
    cells = columns = 0
    for line in text.split("\n"):
        if not line.strip(" \t"):
            columns = 0
        elif "-" in line and not line.strip("|-:> \t\v\f"):
            columns = max(columns, line.strip("|> \t").count("|") + 1)
        cells += columns
    return cells
