"""Renders the texts that are posted to the Markdown route."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from hal_engine.core.entries import Wire
from hal_engine.transport.ui.markdown.budget import Budget
from hal_engine.transport.ui.markdown.masking import mask
from hal_engine.transport.ui.markdown.tree import parse
from hal_engine.transport.ui.markdown.writer import render


class Source(Wire, frozen=True):
    """Markdown to render. `streaming` means that more text will follow."""

    text: str
    streaming: bool = False


class Rendered(Wire, frozen=True):
    """The HTML of a source, split so that a client never has to send the finished blocks again."""

    finished: str
    """The HTML of the blocks that no further text can change."""
    consumed: int
    """The length of those blocks in the source, in UTF-16 units, as JavaScript counts."""
    tail: str
    """The HTML of the rest."""
    reopen: str
    """What a client sends before the rest. It is empty, because `finished` never ends inside a block."""


class Batch(Wire, frozen=True):
    """The texts that the page wants rendered."""

    sources: Annotated[list[Source], msgspec.Meta(max_length=100)]


def render_all(sources: Sequence[Source]) -> list[Rendered]:
    """Render each source. This can be slow, so call it in a thread. Raises HalError for too much work."""
    budget = Budget.in_thread()
    return [_render(source, budget) for source in sources]


def _render(source: Source, budget: Budget) -> Rendered:
    finished = _before_last_block(source.text, budget) if source.streaming else source.text
    consumed = len(finished.encode("utf-16-le", "surrogatepass")) // 2
    rest = source.text[len(finished) :]
    return Rendered(render(finished, budget), consumed, render(rest, budget), reopen="")


def _before_last_block(text: str, budget: Budget) -> str:
    """Only whole lines are judged, since `2` may yet become `2. An item`."""
    lines = [line + "\n" for line in text.split("\n")[:-1]]
    masked, open_line = mask("".join(lines), budget, is_streaming=True)
    if open_line is not None or not (blocks := parse(masked, budget, is_streaming=True)):
        return ""
    return "".join(lines[: masked.encode().count(b"\n", 0, blocks[-1].start)])
