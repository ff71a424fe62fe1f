"""The client's copy of a chat, which is built from the server's frames. This module does no I/O."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from hal_engine.cli.chat.text import visible
from hal_engine.core import frames as f
from hal_engine.core.entries import Review
from hal_engine.core.records import Child
from hal_engine.core.text import JsonObject

WAITING = ("awaiting_approval", "awaiting_answer")


class Entry(msgspec.Struct, rename="camel"):
    """An entry of any role. The role is empty if the server skipped the entry."""

    role: str = ""
    content: str = ""
    is_streaming: bool = False
    truncated: bool = False
    message_id: str = ""
    author: str = ""
    tool_name: str = ""
    tool_input: JsonObject = {}
    tool_call_id: str = ""
    status: str = ""
    progress: str = ""
    review: Review | None = None
    child: Child | None = None
    entries: "dict[int, Entry]" = {}
    """The child's entries, if this entry is a delegation."""
    agent: str = ""
    """The child's agent, if this entry belongs to a child."""

    @property
    def is_open(self) -> bool:
        """Whether later entries must wait for this one. None waits for a call that went to staff."""
        return self.is_streaming or (self.status in ("running", *WAITING) and not self.review)


class Upsert(msgspec.Struct, tag="entry_upsert"):
    index: int
    entry: Entry


class ChildFrame(msgspec.Struct, tag="child"):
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
    | f.TurnResumed
    | f.ChatHeld
    | f.Error
    | f.StreamEnd
    | f.Pong
    | ChildFrame
)
_TYPES = tuple(frame.__struct_config__.tag for frame in Frame.__args__)


def decode(text: str | bytes) -> Frame | None:
    """Decode a frame, or return None if the chat does not show its type.

    Raises DecodeError if it is malformed.
    """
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
        """The index of the first entry that has changed. The screen moves it forward as it prints."""
        self.notices: list[Notice] = []
        """Messages for the user. Whoever shows one removes it."""
        self.own_statuses: dict[str, str | None] = {}
        """How each message from this client ended, by id. The status is None until it has ended."""
        self.entry_counts: dict[str, int] = {}
        """How many entries the chat had as each message from this client ended, by id."""
        self.held_by: str | None = None
        """The name of the person who answers in place of the model, if one does."""
        self.is_stored = False
        self.responded: set[str] = set()
        """The ids of the calls whose decision or answer is on its way to the server."""
        self._requests: dict[str, f.ToolStatus] = {}
        self._queued: set[str] = set()
        self._is_running = False
        self._ended_before_join: str | None = None

    @property
    def is_busy(self) -> bool:
        return self._is_running or bool(self._queued) or None in self.own_statuses.values()

    @property
    def requests(self) -> list[f.ToolStatus]:
        """The approvals and questions that wait for the user."""
        calls = waiting_calls(self.entries.values()) if self._requests else {}
        return [self._requests[id] for id in calls if id in self._requests and id not in self.responded]

    def apply(self, frame: Frame) -> None:
        """Update the chat from a frame. Raises KeyError if the frame changes an entry that was never sent."""
        match frame:
            case f.Connected():
                self._start_over(frame)
            case Upsert() | f.EntrySkip() | f.EntryDelta() | f.EntryCommit() | f.ToolStatus() | ChildFrame():
                self._change(self.entries, frame)
                self.changed_from, self.is_stored = min(self.changed_from, frame.index), True
                if isinstance(frame, Upsert) and frame.entry.role == "user":
                    self._queued.discard(frame.entry.message_id)
                    self._is_running = True
            case f.MessageQueued(message_id):
                self._queued.add(message_id)
                if message_id in self.own_statuses:
                    self.notices.append(Notice("Your message waits for the running turn."))
            case f.TurnResumed():
                self._is_running = True
            case f.ChatHeld(held_by):
                self._set_holder(held_by)
            case f.Error():
                self.responded.clear()  # The error may be the refusal of one of these responses.
                self.notices.append(_explain(frame))
            case f.StreamEnd():
                self._end(frame)

    def finish_replay(self, connected: f.Connected) -> None:
        """Note that the entries after `connected` were history, so their messages began no turn."""
        self._is_running = connected.busy

    def _start_over(self, connected: f.Connected) -> None:
        last = connected.last_turn
        self._ended_before_join = last.message_id if last else None
        has_missed_its_end = (self._is_running or not self.is_stored) and not connected.busy
        if last and last.error and has_missed_its_end and last.message_id not in self.own_statuses:
            self.notices.append(_explain(last.error))
        self.entries, self.changed_from, self.is_stored = {}, 0, connected.resumed
        self._queued = set(connected.queued)
        self.responded.clear()
        self._set_holder(connected.held_by)

    def _set_holder(self, name: str | None) -> None:
        if name != self.held_by:
            self.notices.append(hold_notice(name))
        self.held_by = name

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
                entries[index].review = frame.review or entries[index].review
                if frame.status == "awaiting_staff":
                    entries[index].tool_input = frame.tool_input or {}
                if frame.status in WAITING:
                    self._requests[frame.tool_call_id] = frame
                    self.responded.discard(frame.tool_call_id)
            case ChildFrame(index):
                self._change(entries[index].entries, _frame(frame.frame), frame.agent)

    def _end(self, end: f.StreamEnd) -> None:
        id = end.message_id or ""
        if end.turn_id and id not in self._queued and self._is_in_last_turn(id):
            self._is_running = False
        self._queued.discard(id)
        if id in self.own_statuses:
            self.own_statuses[id], self.entry_counts[id] = end.status, len(self.entries)
        if end.status == "stopped":
            self.notices.append(Notice("Stopped."))

    def _is_in_last_turn(self, message_id: str) -> bool:
        """Whether an ending is that of the last turn, and not one that is repeated for an earlier message.

        A retry has no entry, so any id that no earlier message has counts.
        """
        asked = [entry.message_id for entry in self.entries.values() if entry.role == "user"]
        return message_id not in (*asked[:-1], self._ended_before_join)


def waiting_calls(entries: Iterable[Entry]) -> dict[str, Entry]:
    """The calls that wait for the user, by id, including those of children that are still running."""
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


def hold_notice(name: str | None) -> Notice:
    text = (
        f"{name} has this chat, and answers in place of the assistant." if name else "The assistant is back."
    )
    return Notice(text, "yellow")


def _explain(error: f.Error) -> Notice:
    wait = f" Try again in {math.ceil(error.retry_after_ms / 1000)} s." if error.retry_after_ms else ""
    return Notice(f"{error.message}{wait}", "red")
