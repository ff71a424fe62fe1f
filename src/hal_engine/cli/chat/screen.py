"""Draws a chat. Finished text is printed once, and only the unfinished rest is redrawn."""

from collections.abc import Iterator
from itertools import count, takewhile

from msgspec.structs import replace
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.segment import SegmentLines
from rich.text import Text

from hal_engine.cli.chat.markdown import Blocks
from hal_engine.cli.chat.state import WAITING, Chat, Entry, arguments_of, with_children
from hal_engine.cli.chat.text import literal
from hal_engine.core.entries import Review
from hal_engine.core.text import one_line

PROMPT = "> "
INDENT = 2
_LABEL_CHARS = 100
_STATUSES = {
    "running": ("running", "cyan"),
    "awaiting_approval": ("waits for approval", "yellow"),
    "awaiting_answer": ("waits for an answer", "yellow"),
    "awaiting_staff": ("waits for a member of staff", "yellow"),
    "done": ("done", "green"),
}


def tool_line(entry: Entry) -> Text:
    status, colour = _STATUSES.get(entry.status, (entry.status, "red"))
    arguments = arguments_of(entry.tool_input) if entry.tool_input else ""
    if len(arguments) > _LABEL_CHARS:
        arguments = f"{arguments[:_LABEL_CHARS]}…"
    progress = f": {one_line(entry.progress, _LABEL_CHARS)}" if entry.progress else ""
    parts = (
        Text("●", colour),
        literal(one_line(entry.tool_name, _LABEL_CHARS), "bold"),
        literal(arguments, "dim"),
        literal(status + progress, colour),
        literal(_verdict(entry.review), "dim"),
    )
    return Text(" ").join(filter(None, parts))


def _verdict(review: Review | None) -> str:
    if not (review and review.verdict):
        return ""
    words = {
        "allow": f"allowed by {review.author}",
        "deny": f"declined by {review.author}",
        "expired": "nobody decided in time",
        "withdrawn": "the request stays with the original chat",
    }[review.verdict]
    return f"({words}: {one_line(review.reason, _LABEL_CHARS)})" if review.reason else f"({words})"


class Screen:
    def __init__(self, console: Console, chat: Chat) -> None:
        self._console, self._chat = console, chat
        self._blocks = Blocks()
        self._printed: dict[int, tuple[str, str]] = {}
        """What has been printed of each entry, by index: its role, and its text so far or its call's id."""
        self._printed_statuses: dict[str, str] = {}
        """The status with which each call was last printed, by the call's id."""

    def print_finished(self) -> None:
        chat = self._chat
        for index, entry in self._changed_entries():
            self._print_entry(index, entry)
            if entry.is_open:
                break
            chat.changed_from = index + 1
        while chat.notices:
            self.print(literal(*chat.notices.pop(0)))

    def unfinished(self, status: RenderableType) -> RenderableType:
        """Render the unfinished part.

        It is kept shorter than the screen, because lines that have scrolled off cannot be redrawn.
        """
        height = max(self._console.height - 2, 1)
        parts: list[RenderableType] = []
        for index, entry in self._changed_entries():
            if entry.role == "tool":
                parts.append(self._render_call(entry, height))
            elif (rest := entry.content[len(self._printed.get(index, ("", ""))[1]) :]).strip():
                parts.append(self._render_text(entry, rest, height))
        lines = self._console.render_lines(Group(*parts, status), pad=False)
        return SegmentLines(lines[-height:], new_lines=True)

    def print(self, block: RenderableType) -> None:
        """Print a block with exactly one blank line after it, whatever margins it has of its own."""
        lines = self._console.render_lines(block, pad=False)
        filled = [n for n, line in enumerate(lines) if any(segment.text.strip() for segment in line)]
        if filled:
            self._console.print(SegmentLines([*lines[filled[0] : filled[-1] + 1], []], new_lines=True))

    def _changed_entries(self) -> Iterator[tuple[int, Entry]]:
        entries = self._chat.entries
        return ((i, entries[i]) for i in takewhile(entries.__contains__, count(self._chat.changed_from)))

    def _print_entry(self, index: int, entry: Entry) -> None:
        whole = entry.tool_call_id or entry.content
        role, printed = self._printed.get(index, (entry.role, ""))
        if entry.is_streaming and printed.startswith(whole):
            return  # After a crash the model starts again, and may write the same words.
        if role != entry.role or not whole.startswith(printed):
            self.print(Text("The server has withdrawn the unfinished answer above.", "yellow"))
            self._printed = {i: text for i, text in self._printed.items() if i < index}
            printed = ""
        new = whole[len(printed) :]
        if entry.is_open:
            new = new[: self._blocks.finished(new)]
        # A call that went to staff is printed again with its outcome.
        is_outcome = entry.review and entry.status not in ("running", *WAITING)
        if not new and not (is_outcome and self._printed_statuses.get(whole) != entry.status):
            return
        self._printed[index] = entry.role, printed + new
        if entry.role == "tool":
            self._printed_statuses[whole] = entry.status
            self.print(self._render_call(entry))
        elif entry.author:
            self.print(Group(literal(f"{entry.author}:", "bold magenta"), self._render_text(entry, new)))
        elif entry.message_id not in self._chat.own_statuses:  # Our own messages are already on the screen.
            self.print(self._render_text(entry, new))
        if entry.truncated and not entry.is_open:
            self.print(Text("(cut short)", "dim"))

    def _render_call(self, call: Entry, height: int | None = None) -> RenderableType:
        """Render a tool call with its child's work below it.

        With `height`, only that many last rows are rendered.
        """
        shown = [(depth, e) for depth, e in with_children(call) if e.role == "tool" or e.content.strip()]
        rows = []
        for depth, entry in shown[-height:] if height else shown:
            if entry.is_open and not call.is_open:  # After a stop, a child's last frames come later.
                entry = replace(entry, status="stopping")
            row = (
                tool_line(entry) if entry.role == "tool" else self._render_text(entry, entry.content, height)
            )
            rows.append(Padding(row, (0, 0, 0, INDENT * depth), expand=False))
        return Group(*rows)

    def _render_text(self, entry: Entry, text: str, height: int | None = None) -> RenderableType:
        if entry.role == "user":
            return literal(entry.agent + PROMPT, "bold cyan") + literal(text)
        markdown = self._blocks.render(text) if height is None else self._blocks.preview(text, height)
        markdown.style = "dim italic" if entry.role == "thinking" else "none"
        return markdown
