"""Presents an answer as a list of parts that only grows, for clients that cannot replace an entry."""

from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple, cast, get_args

from msgspec.structs import replace

from hal_engine.core import frames as f
from hal_engine.core import records as r
from hal_engine.core.commands import Receipt
from hal_engine.core.entries import Entry, Review, TextEntry, ToolEntry
from hal_engine.core.errors import HalError
from hal_engine.core.hooks import TurnStatus
from hal_engine.core.messages import Usage
from hal_engine.core.text import JsonObject
from hal_engine.core.view import waiting_frame
from hal_engine.orchestrator.sessions import OpenSession
from hal_engine.transport.protocols.browser_calls import BrowserCalls, may_run_in_browser


@dataclass(slots=True)
class Text:
    """A part that holds text or thinking. `index` is the index of its entry."""

    index: int
    role: r.Role
    chunks: list[str] = field(default_factory=list)

    @property
    def content(self) -> str:
        return "".join(self.chunks)


@dataclass(slots=True)
class Call:
    """A part that holds a tool call. Its outcome is None until the call has ended."""

    index: int
    entry: ToolEntry
    outcome: r.Outcome | None = None
    is_deferred: bool = False
    """The call may be for the browser, so it is not announced before it is handed over or has a result.

    Some clients run any call that they are shown, even if it has yet to be checked or approved.
    """

    @property
    def status(self) -> r.ToolStatus:
        return self.outcome or self.entry.status

    @property
    def has_result(self) -> bool:
        """Whether the call has ended, or went to an approver, for whom its own turn does not wait."""
        return bool(self.outcome or self.entry.review)


Part = Text | Call


class Opened(NamedTuple):
    """A new part has begun."""

    part: Part


class Extended(NamedTuple):
    """The open text has grown by `delta`."""

    part: Text
    delta: str


class Closed(NamedTuple):
    """A text is complete, or a call has a result. That of a call with an approver can change again."""

    part: Part


class Replaced(NamedTuple):
    """Text was withdrawn, and these parts are now the whole answer. None of their texts is still open."""

    parts: Sequence[Part]


class Begun(NamedTuple):
    """The answer begins with the record at this position of the log."""

    position: int


class CallUpdate(NamedTuple):
    """A call of an earlier answer, which went to an approver, has this status now."""

    call_id: str
    status: r.ToolStatus
    review: Review | None = None
    data: object = None


class SideEvent(NamedTuple):
    """A tool's progress, or a message that a tool sends to the client. It is not part of the answer."""

    name: str
    data: JsonObject


class Delegated(NamedTuple):
    """Says where a child agent's call comes from.

    `agent` made the call. `parent_call` is the answer's own call that the agent works for, however many
    levels of delegation lie between them.
    """

    agent: str
    parent_call: ToolEntry


class Wait(NamedTuple):
    """A tool call that waits for a person's approval or answer, or for the browser's result."""

    id: str
    """The id that the client quotes in its response. It is a `WaitId` as text."""
    call: ToolEntry
    frame: f.ToolStatus
    delegated: Delegated | None = None
    """This is set for a child agent's call, which is not a part of the answer."""
    is_deferred: bool = False
    """The call has not been announced."""

    @property
    def is_for_browser(self) -> bool:
        """Whether the client is to run the call. It then gets the wait's `id` as the id of the call."""
        return self.frame.status == "awaiting_client"


class Ended(NamedTuple):
    """The stream is over, because the turn has ended or waits.

    The waits are either all for the browser or all for a person, who is asked once the browser is done.
    """

    status: TurnStatus | Literal["waiting"]
    usage: Usage
    failure: r.Failure | None = None
    waits: Sequence[Wait] = ()
    truncated: bool = False
    held_by: str | None = None
    """The name of the person who answers in place of the model, if one does."""


Change = Begun | Opened | Extended | Closed | Replaced | CallUpdate | SideEvent | Ended


class WaitId(NamedTuple):
    """Identifies a wait, and records how much of the log the client had been shown when it was asked."""

    call_id: str
    status: str
    seen: int
    parent_call_id: str = ""
    """For a child agent's call, this is the id of the call in this chat that delegated to it."""

    def __str__(self) -> str:
        return ":".join(map(str, self)).removesuffix(":")

    @classmethod
    def of_browser_call(cls, tool_call_id: str) -> "WaitId | None":
        """Parse the id that a client has for a call, if the call was given to the client to run."""
        return cls.parse(tool_call_id) if ":awaiting_client:" in tool_call_id else None

    @classmethod
    def parse(cls, text: str) -> "WaitId":
        try:
            call_id, status, seen, *parent_call_id = text.split(":", 3)
            return cls(call_id, status, int(seen), *parent_call_id)
        except ValueError:
            raise HalError("INVALID_MESSAGE", "That is not the id of an approval or a question.") from None


async def changes(
    session: OpenSession, receipt: Receipt, seen: int, open_calls: Collection[str], browser: BrowserCalls
) -> AsyncGenerator[Sequence[Change], None]:
    """Yield the answer to a message in batches of changes, of which the last is `Ended`.

    Changes that the first `seen` records of the log made are left out. `open_calls` has the ids of the calls
    that the client shows as open. A child agent's call is closed only if it is among them.

    While another tab runs a browser tool, the stream stays open.
    """
    answer, children = _Answer(partial(may_run_in_browser, session), open_calls), _Children(open_calls)
    id = receipt.message_id
    has_begun = False
    with session.watcher(receipt.position) as watcher:
        while True:
            if watcher.is_waiting and not receipt.ending:
                if not has_begun or browser.claimed() or not browser.waiting():
                    break
                await browser.claim()
            frames, record = await watcher.next()
            if isinstance(record, r.Finished) and id in record.message_ids:
                held_by = session.state.hold.author if session.state.hold else None
                end = Ended(record.status, record.usage, record.failure, (), answer.truncated, held_by)
                yield [*answer.close(), *children.close(is_over=True), end]
                return
            if not has_begun and isinstance(record, r.Notified) and record.input.call:
                answer.expect(record.input.call)
            if r.begins_turn_of(record, id):
                has_begun = True
                yield [Begun(watcher.position - 1)]
            if not has_begun:
                answer.pass_over(frames)
                continue
            batch = [change for frame in frames for change in answer.apply(frame)]
            if record and watcher.position <= seen:
                batch = []
            if any(isinstance(change, Replaced) for change in batch):
                children.open_calls.clear()
            for frame in frames:
                if isinstance(frame, f.ChildFrame):
                    call = answer.parts.get(frame.index)
                    if isinstance(call, Call):
                        children.apply(frame, call.entry)
            if batch := [*children.close(), *batch]:
                yield batch
        turn = session.state.turn
        if not has_begun or turn is None:
            raise HalError("BUSY", "This message is queued behind an earlier answer that waits for you.")
        claimed = browser.claimed()
        taken_back = [*answer.take_back(claimed)]
        waiting = claimed or [parked for _, parked in watcher.asked()]
        waits = [*_waits(waiting, watcher.position, answer, children)]
        yield [*taken_back, Ended("waiting", turn.usage, waits=waits)]


def _waits(
    waiting: Sequence[r.Parked], seen: int, answer: "_Answer", children: "_Children"
) -> Iterator[Wait]:
    """Describe calls that wait, which may be those of child agents."""
    for parked in waiting:
        frame = waiting_frame(parked)
        call, delegated = children.calls.get(parked.call_id) or (answer.parts[frame.index], None)
        assert isinstance(call, Call)
        parent_call_id = delegated.parent_call.tool_call_id if delegated else ""
        yield Wait(
            str(WaitId(parked.call_id, frame.status, seen, parent_call_id)),
            call.entry,
            frame,
            delegated,
            call.is_deferred,
        )


def outcome_of(status: r.ToolStatus) -> r.Outcome | None:
    """Return the status if it is final, or else None."""
    return cast(r.Outcome, status) if status in get_args(r.Outcome) else None


class _Children:
    """Tracks the tool calls of delegated agents, at any depth."""

    def __init__(self, open_calls: Collection[str]) -> None:
        self.calls: dict[str, tuple[Call, Delegated]] = {}
        self.open_calls = set(open_calls)

    def apply(self, wrapped: f.ChildFrame, parent_call: ToolEntry) -> None:
        match wrapped.frame:
            case f.ChildFrame() as deeper:
                self.apply(deeper, parent_call)
            case f.EntryUpsert(index, ToolEntry() as entry):
                call = Call(index, entry, outcome_of(entry.status))
                self.calls[entry.tool_call_id] = call, Delegated(wrapped.agent, parent_call)
            case f.ToolStatus(_, id, status, data=data):
                call, _ = self.calls[id]
                call.entry, call.outcome = replace(call.entry, status=status, data=data), outcome_of(status)

    def close(self, *, is_over: bool = False) -> Iterator[Change]:
        """Close the children's calls that have ended and that the client still shows as open.

        With `is_over` it closes the unfinished ones too, since a stopped turn may end before its children.
        """
        for id in sorted(self.open_calls & self.calls.keys()):
            call, _ = self.calls[id]
            if call.outcome or is_over:
                self.open_calls.remove(id)
                call.outcome = call.outcome or ("interrupted" if call.entry.status == "running" else "denied")
                yield Closed(call)


class _Answer:
    """Builds the parts of an answer from the turn's frames, and reports each change."""

    def __init__(self, is_deferred: Callable[[str], bool], open_calls: Collection[str]) -> None:
        self.parts: dict[int, Part] = {}
        self.truncated = False
        self._is_deferred = is_deferred
        self._client_ids = {id.partition(":")[0]: id for id in open_calls}
        """The id under which the client shows each open call, by the call's own id."""
        self._open: Text | None = None
        self._earlier: dict[int, Call] = {}
        """The calls of earlier answers that may come to wait during this one, by index."""

    def expect(self, approved: r.ApprovedCall) -> None:
        """Note the call of an earlier answer that this turn makes, now that an approver has allowed it."""
        entry = ToolEntry("tool", approved.tool_name, approved.arguments, "", approved.call_id, "running")
        self._earlier[approved.index] = Call(approved.index, entry)

    def pass_over(self, frames: Sequence[f.TurnFrame]) -> None:
        """Note the calls before this answer, since its message may answer one that then asks again."""
        for frame in frames:
            if isinstance(frame, f.EntryUpsert) and isinstance(frame.entry, ToolEntry):
                self._earlier[frame.index] = Call(frame.index, frame.entry)

    def apply(self, frame: f.TurnFrame) -> Iterator[Change]:
        match frame:
            case f.EntryUpsert(index, entry):
                yield from self._put(index, entry)
            case f.EntrySkip(index):
                yield from self._put(index, None)
            case f.EntryDelta(index, delta) if self._open and self._open.index == index:
                self._open.chunks.append(delta)
                yield Extended(self._open, delta)
            case f.EntryCommit(index) if self._open and self._open.index == index:
                yield from self.close()
            case f.ToolStatus(progress=str(text)):
                yield SideEvent("progress", {"toolCallId": frame.tool_call_id, "text": text})
            case f.ToolStatus():
                yield from self._change_status(frame)
            case f.ClientMessage(content):
                yield SideEvent(content["type"], content)

    def close(self) -> Iterator[Change]:
        """Close the open text, if there is one."""
        text, self._open = self._open, None
        if text:
            yield Closed(text)

    def take_back(self, claimed: Sequence[r.Parked]) -> Iterator[Change]:
        """Remove the calls that the client is about to be given, if it shows them, as after an approval."""
        calls = (self.parts[parked.index] for parked in claimed)
        shown = [call for call in calls if isinstance(call, Call) and self._is_announced(call)]
        for call in shown:
            call.is_deferred = True
            self._client_ids.pop(call.entry.tool_call_id, None)
            yield Closed(Call(call.index, replace(call.entry, status="awaiting_client")))
        if shown:
            yield self._replaced()

    def _is_announced(self, call: Call) -> bool:
        return not call.is_deferred or call.entry.tool_call_id in self._client_ids

    def _as_client_has(self, call: Call) -> Call:
        id = self._client_ids.get(call.entry.tool_call_id)
        return Call(call.index, replace(call.entry, tool_call_id=id), call.outcome) if id else call

    def _replaced(self) -> Replaced:
        return Replaced(
            [
                part if isinstance(part, Text) else self._as_client_has(part)
                for part in self.parts.values()
                if isinstance(part, Text) or self._is_announced(part)
            ]
        )

    def _change_status(self, frame: f.ToolStatus) -> Iterator[Change]:
        call, outcome = self.parts.get(frame.index), outcome_of(frame.status)
        earlier = self._earlier.get(frame.index)
        if isinstance(call, Call):
            if frame.review:
                arguments = call.entry.tool_input if frame.tool_input is None else frame.tool_input
                call.entry = replace(
                    call.entry, status=frame.status, tool_input=arguments, review=frame.review
                )
            if outcome or frame.review:
                call.entry, call.outcome = replace(call.entry, data=frame.data), outcome
                if not self._is_announced(call):
                    yield Opened(call)
                call.is_deferred = False
                yield Closed(self._as_client_has(call))
        elif outcome or frame.review:
            yield CallUpdate(frame.tool_call_id, frame.status, frame.review, frame.data)
        elif earlier and frame.status == "awaiting_client":
            earlier.is_deferred = True
            self.parts[frame.index] = earlier
        elif earlier and (frame.child or frame.question is not None):
            # The earlier call waits now, and a client can respond only to a part of the last answer.
            self.parts[frame.index] = earlier
            yield Opened(earlier)

    def _put(self, index: int, entry: Entry | None) -> Iterator[Change]:
        """Put an entry at `index`, in place of any part that is there. None leaves the place empty."""
        self.truncated = isinstance(entry, TextEntry) and entry.truncated
        if self.truncated:  # A truncated entry only repeats the same text with a mark.
            return
        yield from self.close()
        if self.parts.pop(index, None):
            yield self._replaced()
        if isinstance(entry, ToolEntry):
            self.parts[index] = call = Call(index, entry, is_deferred=self._is_deferred(entry.tool_name))
            if not call.is_deferred:
                yield Opened(call)
        elif isinstance(entry, TextEntry) and (entry.content or entry.is_streaming):
            self.parts[index] = self._open = Text(index, entry.role)
            yield Opened(self._open)
            if entry.content:
                yield from self.apply(f.EntryDelta(index, entry.content))
            if not entry.is_streaming:
                yield from self.close()
