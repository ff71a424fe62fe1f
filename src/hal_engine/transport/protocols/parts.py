"""An answer as a list of parts that only grows, for protocols whose clients cannot replace an entry."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, cast, get_args

from hal_engine.core import frames as f
from hal_engine.core import records as r
from hal_engine.core.commands import Receipt
from hal_engine.core.entries import Entry, TextEntry, ToolEntry
from hal_engine.core.errors import HalError
from hal_engine.core.hooks import TurnStatus
from hal_engine.core.messages import Usage
from hal_engine.core.text import JsonObject
from hal_engine.core.view import waiting_frame
from hal_engine.orchestrator.feed import Feed
from hal_engine.orchestrator.watcher import Watcher


@dataclass(slots=True)
class Text:
    index: int
    role: r.Role
    chunks: list[str] = field(default_factory=list)

    @property
    def content(self) -> str:
        return "".join(self.chunks)


@dataclass(slots=True)
class Call:
    index: int
    entry: ToolEntry
    outcome: r.Outcome | None = None


Part = Text | Call


class Opened(NamedTuple):
    part: Part


class Grew(NamedTuple):
    part: Text
    delta: str


class Closed(NamedTuple):
    """A text is complete, or a call has its outcome."""

    part: Part


class Restated(NamedTuple):
    """Text was withdrawn. These parts, of which no text is open, are now the whole answer."""

    parts: Sequence[Part]


class Aside(NamedTuple):
    """A tool's progress, or a frame of its own. It is no part of the answer."""

    name: str
    data: JsonObject


class Wait(NamedTuple):
    id: str
    """What the client quotes in its response. `Ticket` reads it."""
    call: ToolEntry
    frame: f.ToolStatus


class Ended(NamedTuple):
    status: TurnStatus | Literal["waiting"]
    usage: Usage
    failure: r.Failure | None = None
    waits: Sequence[Wait] = ()
    truncated: bool = False


Change = Opened | Grew | Closed | Restated | Aside | Ended


class Ticket(NamedTuple):
    """Names a wait, and how much of the log the client had been shown when it was asked."""

    call_id: str
    status: str
    seen: int

    def __str__(self) -> str:
        return ":".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> "Ticket":
        try:
            call_id, status, seen = text.split(":")
            return cls(call_id, status, int(seen))
        except ValueError:
            raise HalError("INVALID_MESSAGE", "That is not the id of an approval or a question.") from None


async def changes(feed: Feed, receipt: Receipt, seen: int) -> AsyncGenerator[Sequence[Change], None]:
    """The answer to a message, less what the first `seen` records showed. The last change is `Ended`."""
    answer, has_begun, id = _Answer(), False, receipt.message_id
    with Watcher(feed, receipt.position) as watcher:
        while receipt.ending or not watcher.is_waiting:
            frames, record = await watcher.next()
            if isinstance(record, r.Finished) and id in record.message_ids:
                end = Ended(record.status, record.usage, record.failure, truncated=answer.truncated)
                yield [*answer.close(), end]
                return
            has_begun |= isinstance(record, r.Started | r.Joined) and record.input.id == id
            news = [change for frame in frames for change in answer.apply(frame)] if has_begun else []
            if news and not (record and watcher.position <= seen):
                yield news
        turn = feed.log.state.turn
        if not has_begun or turn is None:
            raise HalError("BUSY", "This message is queued behind an earlier answer that waits for you.")
        waits = [
            Wait(str(Ticket(frame.tool_call_id, frame.status, watcher.position)), call.entry, frame)
            for frame in map(waiting_frame, turn.asked)
            if isinstance(call := answer.parts[frame.index], Call)
        ]
        yield [Ended("waiting", turn.usage, waits=waits)]


class _Answer:
    def __init__(self) -> None:
        self.parts: dict[int, Part] = {}
        self.truncated = False
        self._open: Text | None = None

    def apply(self, frame: f.TurnFrame) -> Iterator[Change]:
        match frame:
            case f.EntryUpsert(index, entry):
                yield from self._put(index, entry)
            case f.EntrySkip(index):
                yield from self._put(index, None)
            case f.EntryDelta(index, delta) if self._open and self._open.index == index:
                self._open.chunks.append(delta)
                yield Grew(self._open, delta)
            case f.EntryCommit(index) if self._open and self._open.index == index:
                yield from self.close()
            case f.ToolStatus(index, id, status) if isinstance(call := self.parts.get(index), Call):
                if status in get_args(r.Outcome):
                    call.outcome = cast(r.Outcome, status)
                    yield Closed(call)
                elif frame.progress:
                    yield Aside("progress", {"toolCallId": id, "text": frame.progress})
            case f.ClientMessage(content):
                yield Aside(content["type"], content)

    def close(self) -> Iterator[Change]:
        text, self._open = self._open, None
        if text:
            yield Closed(text)

    def _put(self, index: int, entry: Entry | None) -> Iterator[Change]:
        self.truncated = isinstance(entry, TextEntry) and entry.truncated
        if self.truncated:  # The same text again, with a mark.
            return
        yield from self.close()
        if self.parts.pop(index, None):
            yield Restated([*self.parts.values()])
        if isinstance(entry, ToolEntry):
            self.parts[index] = call = Call(index, entry)
            yield Opened(call)
        elif isinstance(entry, TextEntry) and (entry.content or entry.is_streaming):
            self.parts[index] = self._open = Text(index, entry.role)
            yield Opened(self._open)
            if entry.content:
                yield from self.apply(f.EntryDelta(index, entry.content))
            if not entry.is_streaming:
                yield from self.close()
