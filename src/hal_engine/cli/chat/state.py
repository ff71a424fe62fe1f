"""A chat as the server's frames describe it. No I/O."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from hal_engine.cli.chat.text import visible
from hal_engine.core import frames as f
from hal_engine.core.records import Child
from hal_engine.core.text import JsonObject

WAITING = ("awaiting_approval", "awaiting_answer")


class Entry(msgspec.Struct, rename="camel"):
    """An entry of any role. One that the server skipped has none."""

    role: str = ""
    content: str = ""
    is_streaming: bool = False
    truncated: bool = False
    message_id: str = ""
    tool_name: str = ""
    tool_input: JsonObject = {}
    tool_call_id: str = ""
    status: str = ""
    progress: str = ""
    child: Child | None = None
    entries: "dict[int, Entry]" = {}
    """A delegation's, from its child."""
    agent: str = ""
    """Set on a child's entries."""

    @property
    def is_open(self) -> bool:
        return self.is_streaming or self.status in ("running", *WAITING)


class Upsert(msgspec.Struct, tag="entry_upsert"):
    index: int
    entry: Entry


class Nested(msgspec.Struct, tag="child"):
    index: int
    agent: str
    frame: JsonObject


Frame = (
    f.Connected
    | Upsert
    | f.EntryDelta
    | f.EntryCommit
    | f.EntrySkip
    | f.ToolStatus
    | f.MessageQueued
    | f.RetryStarted
    | f.Error
    | f.StreamEnd
    | f.Pong
    | Nested
)
_TYPES = tuple(frame.__struct_config__.tag for frame in Frame.__args__)


def decode(text: str | bytes) -> Frame | None:
    """None for a type that a chat does not show. Raises DecodeError for what is not a frame."""
    return _frame(msgspec.json.decode(text, type=JsonObject))


def _frame(value: JsonObject) -> Frame | None:
    frame: Frame | None = msgspec.convert(value, Frame) if value.get("type") in _TYPES else None
    return frame


class Notice(NamedTuple):
    text: str
    style: str = "dim"


class Chat:
    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self.changed_from = 0
        """No entry before this index has changed since a reader last moved it."""
        self.notices: list[Notice] = []
        """For a reader to show and remove."""
        self.own: dict[str, str | None] = {}
        """How each message from this client ended. None until it has."""
        self.is_stored = False
        self.responded: set[str] = set()
        """Calls whose decision or answer is on its way."""
        self._requests: dict[str, f.ToolStatus] = {}
        self._queued: set[str] = set()
        self._is_running = False
        self._ended_before_join: str | None = None

    @property
    def is_busy(self) -> bool:
        return self._is_running or bool(self._queued) or None in self.own.values()

    @property
    def requests(self) -> list[f.ToolStatus]:
        """The approvals and questions that wait for the user."""
        calls = waiting_calls(self.entries.values()) if self._requests else {}
        return [self._requests[id] for id in calls if id in self._requests and id not in self.responded]

    def apply(self, frame: Frame) -> None:
        """Raises KeyError for a change to an entry that was never sent."""
        match frame:
            case f.Connected():
                self._start_over(frame)
            case Upsert() | f.EntrySkip() | f.EntryDelta() | f.EntryCommit() | f.ToolStatus() | Nested():
                self._change(self.entries, frame)
                self.changed_from, self.is_stored = min(self.changed_from, frame.index), True
                if isinstance(frame, Upsert) and frame.entry.role == "user":
                    self._queued.discard(frame.entry.message_id)
                    self._is_running = True
            case f.MessageQueued(message_id):
                self._queued.add(message_id)
                if message_id in self.own:
                    self.notices.append(Notice("Your message waits for the running turn."))
            case f.RetryStarted():
                self._is_running = True
            case f.Error():
                self.responded.clear()  # It may be the refusal of one of them.
                self.notices.append(_explain(frame))
            case f.StreamEnd():
                self._end(frame)

    def replayed(self, connected: f.Connected) -> None:
        """The entries that followed `connected` were history, and began no turn."""
        self._is_running = connected.busy

    def _start_over(self, connected: f.Connected) -> None:
        last = connected.last_turn
        self._ended_before_join = last.message_id if last else None
        has_missed_its_end = (self._is_running or not self.is_stored) and not connected.busy
        if last and last.error and has_missed_its_end and last.message_id not in self.own:
            self.notices.append(_explain(last.error))
        self.entries, self.changed_from, self.is_stored = {}, 0, connected.resumed
        self._queued = set(connected.queued)
        self.responded.clear()

    def _change(self, entries: dict[int, Entry], frame: Frame | None, agent: str = "") -> None:
        match frame:
            case Upsert(index, entry):
                entry.content, entry.agent = visible(entry.content), agent
                entries[index] = entry
            case f.EntrySkip(index):
                entries[index] = Entry()
            case f.EntryDelta(index, delta):
                entries[index].content += visible(delta)
            case f.EntryCommit(index):
                entries[index].is_streaming = False
            case f.ToolStatus(index):
                entries[index].status, entries[index].progress = frame.status, frame.progress or ""
                if frame.status in WAITING:
                    self._requests[frame.tool_call_id] = frame
                    self.responded.discard(frame.tool_call_id)
            case Nested(index):
                self._change(entries[index].entries, _frame(frame.frame), frame.agent)

    def _end(self, end: f.StreamEnd) -> None:
        id = end.message_id or ""
        if end.turn_id and id not in self._queued and self._is_in_last_turn(id):
            self._is_running = False
        self._queued.discard(id)
        if id in self.own:
            self.own[id] = end.status
        if end.status == "stopped":
            self.notices.append(Notice("Stopped."))

    def _is_in_last_turn(self, message_id: str) -> bool:
        """Not so for the ending that is repeated when a message is sent again after later ones.

        A rejoin does not name a running retry, so any id that no earlier message has counts.
        """
        asked = [entry.message_id for entry in self.entries.values() if entry.role == "user"]
        return message_id not in (*asked[:-1], self._ended_before_join)


def waiting_calls(entries: Iterable[Entry]) -> dict[str, Entry]:
    """By id, with those of the children that are still at work."""
    calls = {}
    for entry in entries:
        if entry.status in WAITING:
            calls[entry.tool_call_id] = entry
        elif entry.status == "running":
            calls |= waiting_calls(entry.entries.values())
    return calls


def with_children(entry: Entry, depth: int = 0) -> Iterator[tuple[int, Entry]]:
    """The entry and all that is below it, in order, each with its depth."""
    yield depth, entry
    for inner in entry.entries.values():
        yield from with_children(inner, depth + 1)


def arguments_of(tool_input: JsonObject, indent: int | None = None) -> str:
    return json.dumps(tool_input, ensure_ascii=False, indent=indent)


def _explain(error: f.Error) -> Notice:
    wait = f" Try again in {math.ceil(error.retry_after_ms / 1000)} s." if error.retry_after_ms else ""
    return Notice(f"{error.message}{wait}", "red")
