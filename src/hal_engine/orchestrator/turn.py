"""A handle on one turn, for code that embeds the engine."""

from collections.abc import AsyncIterator, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from hal_engine.core import commands
from hal_engine.core import records as r
from hal_engine.core.entries import Entry, TextEntry, ToolEntry, status_of, transcribe
from hal_engine.core.frames import TurnFrame
from hal_engine.core.hooks import TurnStatus
from hal_engine.core.messages import Usage
from hal_engine.core.text import JsonObject
from hal_engine.core.tool import Question
from hal_engine.core.user import User
from hal_engine.orchestrator.live.feed import Feed
from hal_engine.orchestrator.live.watcher import Update, Watcher
from hal_engine.orchestrator.orchestrator import Orchestrator


@dataclass(frozen=True, slots=True)
class ToolCallResult:
    id: str
    name: str
    arguments: JsonObject
    status: r.ToolStatus
    result: str | None = None
    question: Question | None = None
    reason: str = ""
    """Why the call waits for approval, if that is because it may already have run."""


@dataclass(frozen=True, slots=True)
class TurnResult:
    turn_id: str
    status: TurnStatus | Literal["waiting"]
    """`waiting` means that a tool call needs a decision or an answer."""
    entries: Mapping[int, Entry]
    """The turn's entries, by their index in the session."""
    tool_calls: Sequence[ToolCallResult]
    usage: Usage
    error: r.Failure | None = None
    waiting: Sequence[ToolCallResult] = ()
    """The calls that need a person, those of delegated agents included."""

    @property
    def text(self) -> str:
        """What the assistant said to the user, without its thinking."""
        said = (
            e.content for e in self.entries.values() if isinstance(e, TextEntry) and e.role == "assistant"
        )
        return "\n\n".join(filter(None, said))


class Turn:
    """Iterate it for the frames, up to `stream_end`, or await it for the result. It runs either way."""

    def __init__(
        self, orchestrator: Orchestrator, user: User, session_id: str, receipt: commands.Receipt
    ) -> None:
        self.id, self.message_id = receipt.turn_id, receipt.message_id
        self.session_id, self.receipt = session_id, receipt
        self._orchestrator = orchestrator
        self._open = partial(orchestrator.open, user, session_id)

    async def stop(self) -> None:
        async with self._open() as feed:
            await self._orchestrator.submit(feed, partial(commands.stop, message_id=self.message_id))

    async def __aiter__(self) -> AsyncIterator[TurnFrame]:
        async with self._open() as feed:
            with Watcher(feed, self.receipt.position) as watcher:
                async for update in self._updates(feed, watcher, until_waiting=False):
                    for frame in update.frames:
                        yield frame

    def __await__(self) -> Generator[object, None, TurnResult]:
        return self._result().__await__()

    async def _result(self) -> TurnResult:
        async with self._open() as feed:
            with Watcher(feed, self.receipt.position) as watcher:
                updates = self._updates(feed, watcher, until_waiting=True)
                result = _summarise(self.id, [update.record async for update in updates if update.record])
                asked = watcher.asked() if result.status == "waiting" else ()
                return replace(result, waiting=[_waiting(name, parked) for name, parked in asked])

    async def _updates(self, feed: Feed, watcher: Watcher, *, until_waiting: bool) -> AsyncIterator[Update]:
        has_begun = False
        while not (until_waiting and watcher.is_waiting):
            update = await watcher.next()
            record = update.record
            if isinstance(record, r.Finished) and self.message_id in record.message_ids:
                await feed.wait_until_closed(record.turn_id)
                yield update
                return
            has_begun |= r.begins_turn_of(record, self.message_id)
            if has_begun and not isinstance(record, r.Finished):
                yield update


def _waiting(name: str, parked: r.Parked) -> ToolCallResult:
    return ToolCallResult(
        parked.call_id, name, parked.arguments, status_of(parked), None, parked.question, parked.reason
    )


def _call_result(entry: ToolEntry, result: str | None, parked: r.Parked | None) -> ToolCallResult:
    call = ToolCallResult(entry.tool_call_id, entry.tool_name, entry.tool_input, entry.status, result)
    return replace(call, question=parked.question, reason=parked.reason) if parked else call


def _summarise(turn_id: str, records: Sequence[r.Record]) -> TurnResult:
    entries: dict[int, Entry | None] = {}
    for record in records:
        transcribe(entries, record)
    results = {record.call_id: record.content for record in records if isinstance(record, r.ToolFinished)}
    parked = {record.call_id: record for record in records if isinstance(record, r.Parked)}
    calls = [
        _call_result(entry, results.get(entry.tool_call_id), parked.get(entry.tool_call_id))
        for entry in entries.values()
        if isinstance(entry, ToolEntry)
    ]
    shown = {index: entry for index, entry in entries.items() if entry}
    if records and isinstance(end := records[-1], r.Finished):
        return TurnResult(end.turn_id, end.status, shown, calls, end.usage, end.failure)
    usage = sum((record.usage for record in records if isinstance(record, r.Replied)), Usage())
    return TurnResult(turn_id, "waiting", shown, calls, usage)
