"""Reads a chat's log as the messages that other protocols' clients keep, and finds those that one lacks."""

from collections import deque
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from hal_engine.core import records as r
from hal_engine.core.entries import (
    Entry,
    TextEntry,
    ToolEntry,
    UserEntry,
    entries_of,
    iso,
    review_of,
    status_of,
    transcribe,
)
from hal_engine.core.hooks import TurnStatus
from hal_engine.core.messages import Attachment, Usage
from hal_engine.core.state import State
from hal_engine.core.view import waiting_frame
from hal_engine.orchestrator.sessions import OpenSession
from hal_engine.transport.protocols import parts as p
from hal_engine.transport.protocols.browser_calls import may_run_in_browser

MAX_MISSED = 100
"""How many missed messages come with an answer. A client that has missed more gets the latest."""


@dataclass(slots=True)
class Prompt:
    """A message from the user, or from a schedule in their place."""

    id: str
    index: int
    entry: UserEntry


@dataclass(slots=True)
class Post:
    """A message that a member of staff, or the host's own code, wrote to the user."""

    id: str
    index: int
    entry: TextEntry


@dataclass(slots=True)
class Answer:
    """What the assistant did after one user's message, retry or notice, whose id is `message_id`."""

    turn_id: str
    message_id: str
    cause: Literal["prompt", "retry", "notice"]
    timestamp: str
    parts: list[p.Part] = field(default_factory=list)
    status: TurnStatus | Literal["running", "waiting"] = "running"
    usage: Usage | None = None
    failure: r.Failure | None = None
    waits: Sequence[p.Wait] = ()

    @property
    def id(self) -> str:
        return answer_id(self.turn_id, self.message_id)


Item = Prompt | Post | Answer


class Missed(NamedTuple):
    """What happened in a chat between the last message that a client has and its new one."""

    items: Sequence[Item]
    updates: Sequence[p.CallUpdate]


class ClientView(NamedTuple):
    """What a request says about the messages that its client shows before the new one."""

    ids: Collection[str]
    is_whole: bool | None = None
    """Whether the client sends all that it shows, and shows the whole chat. None if it has not said."""


def answer_id(turn_id: str, message_id: str) -> str:
    return f"{turn_id}-{message_id}"


def turn_of(id: str) -> str:
    """Return the turn that an answer, a tool call or another part belongs to, with which its id begins."""
    return id.partition("-")[0]


async def load(session: OpenSession, max_bytes: int) -> list[Item]:
    """Return the chat's latest messages that fit in about `max_bytes` of JSON.

    An answer that is under way has no parts, since its stream gives them. Attachments have their bytes while
    there is room, the newest first.
    """
    state = session.state
    kept: deque[tuple[Item, int]] = deque()
    room = max_bytes
    async for item in _Reader(session).items(0, state.length):
        kept.append((item, len(msgspec.json.encode(item))))
        room -= kept[-1][1]
        while room < 0 and len(kept) > 1:
            room += kept.popleft()[1]
    items = [item for item, _ in kept]
    if items and isinstance(last := items[-1], Answer) and last.status == "running":
        _mark_unfinished(last, session)
    for prompt in (item for item in reversed(items) if isinstance(item, Prompt) and item.entry.attachments):
        files: list[Attachment] = []
        for file in prompt.entry.attachments:
            room -= file.size * 4 // 3  # That is its size in base64.
            files.append(replace(file, data=(await session.file(file.id)).data) if room >= 0 else file)
        prompt.entry = replace(prompt.entry, attachments=tuple(files))
    return items


def _mark_unfinished(answer: Answer, session: OpenSession) -> None:
    """Give the last answer its waits if only the user can move it on. Otherwise leave it to its stream."""
    calls = {
        part.index: part.entry
        for part in answer.parts
        if isinstance(part, p.Call) and not may_run_in_browser(session, part.entry.tool_name)
    }
    state, turn = session.state, session.state.turn
    if not (turn and state.is_waiting and not turn.children and all(c.index in calls for c in turn.asked)):
        answer.parts = []
        return
    answer.status, answer.usage = "waiting", turn.usage
    answer.waits = [
        p.Wait(str(p.WaitId(frame.tool_call_id, frame.status, state.length)), calls[frame.index], frame)
        for frame in map(waiting_frame, turn.asked)
    ]


async def first_removed(session: OpenSession, view: ClientView) -> int | None:
    """Return the index of the first of the user's own messages that the client has cut off its list."""
    if view.is_whole is False or not (view.ids or view.is_whole):
        return None
    return (await _compare(session, view, session.state.length))[0]


async def missed(session: OpenSession, view: ClientView, position: int) -> Missed:
    """Return what the client lacks of all that came before this position of the log."""
    return (await _compare(session, view, position))[1]


async def _compare(session: OpenSession, view: ClientView, end: int) -> tuple[int | None, Missed]:
    """Compare the client's list with the chat, from the last of the user's messages that both have.

    A list that has nothing of the chat may have been cut to save bytes. Its client is taken to have the
    user's own messages with their answers, and to lack only what came after the last of those.
    """
    reader, turns = _Reader(session), {turn_of(id) for id in view.ids}
    lacking: deque[Item] = deque(maxlen=MAX_MISSED)
    removed: int | None = None
    has_match, has_matched_prompt, own_message_id = bool(view.is_whole), False, ""
    async for item in reader.items(_start_for(session.state, view, end), end):
        is_own = isinstance(item, Prompt) and not item.entry.schedule
        if item.id in view.ids or (
            isinstance(item, Answer)
            and (item.message_id in view.ids if item.cause == "prompt" else item.turn_id in turns)
        ):
            has_match, removed = True, None
            if isinstance(item, Prompt) or not has_matched_prompt:
                lacking.clear()
            has_matched_prompt |= isinstance(item, Prompt)
        elif has_match:
            lacking.append(item)
            if removed is None and isinstance(item, Prompt) and is_own:
                removed = item.index
        elif is_own:
            own_message_id = item.id
            lacking.clear()
        elif not (isinstance(item, Answer) and (item.message_id == own_message_id or item.cause == "retry")):
            lacking.append(item)
    return removed, Missed([*lacking], [*reader.updates.values()])


def _start_for(state: State, view: ClientView, end: int) -> int:
    """Return a position from which to compare, so that a new message need not read the whole log."""
    for ending in reversed(state.endings):
        if ending.position >= end or ending.retried or ending.message_id == ending.turn_id:
            continue  # Only the turn of a message with a client's own id will do.
        if not view.ids and not view.is_whole:
            return ending.position
        if ending.message_id in view.ids or answer_id(ending.turn_id, ending.message_id) in view.ids:
            return ending.position
    return 0


class _Reader:
    """Folds a stretch of a log into messages. It holds only those since the latest turn's start."""

    def __init__(self, session: OpenSession) -> None:
        self.updates: dict[str, p.CallUpdate] = {}
        """Where each call stands that an approver decided on, or that ran after that, in the stretch."""
        self._session = session
        self._items: list[Item] = []
        self._entries: dict[int, Entry | None] = {}
        self._answer: Answer | None = None
        self._answer_at: dict[int, Answer] = {}
        """The answer that each entry belongs to, by the entry's index."""

    async def items(self, start: int, end: int) -> AsyncIterator[Item]:
        async for page in self._session.record_pages(start):
            for record in page[: end - start]:
                if isinstance(record, r.Started):  # From here on, only amendments change the earlier entries.
                    await self._amend(end)
                    for item in self._take():
                        yield item
                self._apply(record)
            start += len(page)
            if start >= end:
                break
        for item in self._take():
            yield item

    def _apply(self, record: r.Record) -> None:
        transcribe(self._entries, record)
        match record:
            case r.Started(_, index, message) | r.Joined(_, index, message):
                entry = self._entries.pop(index)
                assert isinstance(entry, UserEntry)
                self._items.append(Prompt(message.id, index, entry))
                turn_id = message.turn_id
                if isinstance(record, r.Joined) and self._answer:
                    turn_id, self._answer.status = self._answer.turn_id, "done"
                self._begin(Answer(turn_id, message.id, "prompt", iso(record.at)))
            case r.Retried(at, _, request):
                self._begin(Answer(request.turn_id, request.id, "retry", iso(at)))
            case r.Notified(at, _, notice):
                self._begin(Answer(notice.turn_id, notice.id, "notice", iso(at)))
                if notice.call:
                    self.updates.setdefault(notice.call.call_id, p.CallUpdate(notice.call.call_id, "running"))
            case r.Posted(_, index, post):
                entry = self._entries.pop(index)
                assert isinstance(entry, TextEntry)
                self._items.append(Post(f"post-{index}-{post.id}", index, entry))
            case r.Replied() | r.Shown() if self._answer:
                for index, _ in entries_of(record):
                    self._answer_at.setdefault(index, self._answer)
            case r.Reviewed(_, call_id):
                self.updates[call_id] = p.CallUpdate(call_id, status_of(record), review_of(record))
            case r.ToolFinished(_, call_id) if call_id in self.updates:
                self.updates[call_id] = self.updates[call_id]._replace(status=record.status, data=record.data)
            case r.Finished() if (answer := self._answer) and answer.turn_id == record.turn_id:
                answer.status, answer.usage, answer.failure = record.status, record.usage, record.failure

    def _begin(self, answer: Answer) -> None:
        self._answer = answer
        self._items.append(answer)

    async def _amend(self, end: int) -> None:
        """Apply the records of later turns that change the entries at hand."""
        amendments = self._session.state.amendments
        for index in self._entries.keys() & amendments.keys():
            for position in amendments[index]:
                if position < end:
                    transcribe(self._entries, (await anext(self._session.record_pages(position)))[0])

    def _take(self) -> Iterator[Item]:
        """Yield the messages at hand, and forget them. An answer with nothing to show is left out."""
        for index, answer in self._answer_at.items():
            match self._entries.get(index):
                case ToolEntry() as entry:
                    answer.parts.append(p.Call(index, entry, p.outcome_of(entry.status)))
                case TextEntry(role, content) if content:
                    answer.parts.append(p.Text(index, role, [content]))
        for item in self._items:
            if not isinstance(item, Answer) or item.parts or item.status in ("running", "failed"):
                yield item
        self._items, self._entries, self._answer_at, self._answer = [], {}, {}, None
