"""The conversation as a client sees it: a list of entries."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Literal

from msgspec.structs import replace

from hal_engine.core import records as r
from hal_engine.core.messages import Attachment, Text, Thinking, ToolCall, Value
from hal_engine.core.text import JsonObject


class Wire(Value, frozen=True, rename="camel"):
    """A value that is sent or received as JSON with camelCase keys."""


class UserEntry(Wire, frozen=True):
    role: Literal["user"]
    content: str
    timestamp: str
    message_id: str
    attachments: tuple[Attachment, ...] = ()
    schedule: str = ""
    notes: dict[str, JsonObject] = {}


class TextEntry(Wire, frozen=True):
    role: r.Role
    content: str
    timestamp: str
    is_streaming: bool
    truncated: bool = False
    author: str = ""
    """Who wrote it, if the model did not."""


class Review(Wire, frozen=True):
    """Where a call that needs an approver stands. It has `expires_at` while it waits, and then a verdict."""

    expires_at: str | None = None
    verdict: r.ReviewVerdict | None = None
    author: str = ""
    reason: str = ""


class ToolEntry(Wire, frozen=True):
    role: Literal["tool"]
    tool_name: str
    tool_input: JsonObject
    timestamp: str
    tool_call_id: str
    status: r.ToolStatus
    files: tuple[Attachment, ...] = ()
    child: r.Child | None = None
    review: Review | None = None
    data: Any = None
    outcome: r.ShownOutcome | None = None


Entry = UserEntry | TextEntry | ToolEntry


@lru_cache(256)  # Every watcher of a record asks for the same times.
def iso(seconds: float) -> str:
    """A time as JavaScript writes it."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def call_id(turn_id: str, index: int) -> str:
    """Our own id for a call. A vendor's ids may repeat, and a decision must name exactly one call."""
    return f"{turn_id}-{index}"


def role_of(part: Text | Thinking) -> r.Role:
    return "assistant" if isinstance(part, Text) else "thinking"


def layout(reply: r.Replied) -> tuple[list[r.Line], list[tuple[int, ToolCall]]]:
    """Gives a reply's parts their indices: first each text that is not blank, then each call."""
    texts = [part for part in reply.parts if not isinstance(part, ToolCall) and part.text.strip()]
    calls = [part for part in reply.parts if isinstance(part, ToolCall)]
    lines = [
        r.Line(i, reply.started_at, role_of(part), part.text) for i, part in enumerate(texts, reply.index)
    ]
    return lines, list(enumerate(calls, reply.index + len(lines)))


def entries_of(record: r.Record) -> Iterator[tuple[int, Entry | None]]:
    """The entries that a record adds or replaces. None stands for one that clients never get."""
    match record:
        case r.Started(at, index, message) | r.Joined(at, index, message):
            yield (
                index,
                UserEntry(
                    "user", message.content, iso(at), message.id, message.attachments, message.schedule
                ),
            )
        case r.Posted(at, index, post):
            yield index, TextEntry("assistant", post.content, iso(at), False, author=post.author)
        case r.Shown(_, lines):
            for line in lines:
                yield line.index, TextEntry(line.role, line.content, iso(line.at), False)
        case r.Replied():
            texts, calls = layout(record)
            timestamp = iso(record.started_at)
            for line in texts:
                cut = record.reason in ("length", "cut") and line is texts[-1]
                yield (
                    line.index,
                    None if record.hidden else TextEntry(line.role, line.content, timestamp, False, cut),
                )
            for index, call in calls:
                id = call_id(record.turn_id, index)
                yield index, ToolEntry("tool", call.name, call.arguments, timestamp, id, "running")


_STATUS_AFTER: dict[r.ReviewVerdict, r.ToolStatus] = {
    "allow": "running",
    "deny": "denied",
    "expired": "denied",
    "withdrawn": "interrupted",
}


def status_of(record: r.CallChange) -> r.ToolStatus:
    match record:
        case r.Parked(for_client=True) | r.TabClaimed():
            return "awaiting_client"
        case r.Parked(child_spec=None):
            return "awaiting_answer" if record.question else "awaiting_approval"
        case r.Referred():
            return "awaiting_staff"
        case r.Reviewed():
            return _STATUS_AFTER[record.verdict]
        case r.ToolFinished():
            return record.status
    return "running"


def review_of(record: r.Referred | r.Reviewed) -> Review:
    if isinstance(record, r.Referred):
        return Review(expires_at=iso(record.until))
    return Review(verdict=record.verdict, author=record.author, reason=record.reason)


def transcribe(entries: dict[int, Entry | None], record: r.Record) -> None:
    """Bring a session's entries, by index, up to date with one more record."""
    if isinstance(record, r.Noted):
        if record.shown and isinstance(asked := entries.get(record.index), UserEntry):
            entries[record.index] = replace(asked, notes={**asked.notes, record.name: record.data})
    elif not isinstance(record, r.CallChange):
        entries.update(entries_of(record))
    elif isinstance(entry := entries.get(record.index), ToolEntry):
        if isinstance(record, r.ToolFinished):
            entry = replace(entry, files=record.files, data=record.data, outcome=record.outcome)
        elif isinstance(record, r.Parked) and record.child_spec:
            entry = replace(entry, child=record.child_spec.child)
        elif isinstance(record, r.Referred):
            entry = replace(entry, tool_input=record.arguments, review=review_of(record))
        elif isinstance(record, r.Reviewed):
            entry = replace(entry, review=review_of(record))
        entries[record.index] = replace(entry, status=status_of(record))
