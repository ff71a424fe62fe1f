"""Turns records and drafts into the frames that one client still lacks."""

from collections.abc import Callable, Iterator, Sequence
from io import StringIO

from msgspec.structs import replace

from hal_engine.core import frames as f
from hal_engine.core import records as r
from hal_engine.core.entries import TextEntry, entries_of, iso, review_of, status_of
from hal_engine.core.messages import Value


class DraftPiece(Value, frozen=True):
    """The end of a draft, for another process that has the first `offset` characters."""

    index: int
    role: r.Role
    at: float
    offset: int
    text: str


class Draft:
    """An entry that a model is still writing. It is never stored."""

    def __init__(self, claim: int, index: int, role: r.Role, at: float) -> None:
        self.claim, self.index, self.role, self.at = claim, index, role, at
        self.length = 0
        self._text = StringIO(newline="")

    def write(self, text: str) -> None:
        self.length += self._text.write(text)

    def read(self, offset: int = 0) -> str:
        """All from `offset` on, at a cost that does not grow with what came before it."""
        self._text.seek(offset)
        return self._text.read()

    def piece(self, offset: int) -> DraftPiece:
        offset = min(offset, self.length)
        return DraftPiece(self.index, self.role, self.at, offset, self.read(offset))


class _Sent(Value, frozen=True):
    claim: int
    length: int = 0
    committed: bool = False


class View:
    """Remembers how much of each draft a client has. The frames' order is the same at any pace."""

    def __init__(self) -> None:
        self._sent: dict[int, _Sent] = {}

    def of_drafts(self, drafts: Sequence[Draft], *, whole: bool = False) -> Iterator[f.TurnFrame]:
        """With `whole`, as on a rejoin, a draft opens with its text so far instead of empty."""
        for draft in drafts:
            sent = self._sent.get(draft.index)
            if sent is None or sent.claim != draft.claim:
                text = draft.read() if whole else ""
                sent = _Sent(draft.claim, len(text))
                yield f.EntryUpsert(draft.index, TextEntry(draft.role, text, iso(draft.at), True))
            if sent.committed:
                continue
            if draft.length > sent.length:
                yield f.EntryDelta(draft.index, draft.read(sent.length))
            if is_complete := draft is not drafts[-1]:
                yield f.EntryCommit(draft.index)
            self._sent[draft.index] = _Sent(draft.claim, draft.length, is_complete)

    def offer_delta(self, draft: Draft, send: Callable[[f.EntryDelta], bool]) -> bool:
        """Give `send` the new text of a draft that the client has open. It counts as sent only on True."""
        sent, length = self._sent.get(draft.index), draft.length
        if sent is None or sent.claim != draft.claim or sent.length >= length:
            return False
        if not send(f.EntryDelta(draft.index, draft.read(sent.length))):
            return False
        self._sent[draft.index] = _Sent(draft.claim, length)
        return True

    def of_record(self, record: r.Record) -> Iterator[f.TurnFrame]:
        match record:
            case r.Replied():
                yield from self._of_reply(record)
            case r.Started() | r.Joined() | r.Posted() | r.Shown():
                for index, entry in entries_of(record):
                    self._sent.pop(index, None)
                    yield f.EntryUpsert(index, entry) if entry else f.EntrySkip(index)
            case r.Noted(_, index, name, data, shown=True):
                yield f.EntryNote(index, name, data)
            case r.Queued(_, r.Input(is_notice=False, author="") as message):
                yield f.MessageQueued(message.id)
            case r.Retried(_, _, request) | r.Notified(_, _, request):
                yield f.TurnResumed(request.id, request.turn_id)
            case r.Held():
                yield f.ChatHeld(record.author)
            case r.HandedBack():
                yield f.ChatHeld(None)
            case r.Renamed(_, title, by_model=True):
                yield f.ChatTitled(title)
            case r.Referred() | r.Reviewed():
                shown = record.arguments if isinstance(record, r.Referred) else None
                yield f.ToolStatus(
                    record.index,
                    record.call_id,
                    status_of(record),
                    tool_input=shown,
                    review=review_of(record),
                )
            case r.TabClaimed():
                yield f.ToolStatus(record.index, record.call_id, "awaiting_client", tab=record.tab)
            case r.Parked():
                yield waiting_frame(record)
            case r.Decided(verdict="allow" | "allow_and_remember") | r.Answered() | r.ToolStarted():
                yield f.ToolStatus(record.index, record.call_id, "running")
            case r.ToolFinished():
                yield f.ToolStatus(
                    record.index,
                    record.call_id,
                    record.status,
                    files=record.files,
                    data=record.data,
                    outcome=record.outcome,
                )
                yield from map(f.ClientMessage, record.client_messages)
            case r.Finished():
                if record.failure:
                    yield f.Error.of(record.failure)
                for message_id in record.message_ids:
                    yield f.StreamEnd(record.status, record.turn_id, message_id, record.usage)

    def _of_reply(self, reply: r.Replied) -> Iterator[f.TurnFrame]:
        commit: list[f.TurnFrame] = []  # A text's commit comes before the next text, but after the calls.
        for index, entry in entries_of(reply):
            sent = self._sent.pop(index, None)
            if not isinstance(entry, TextEntry):
                yield f.EntryUpsert(index, entry) if entry else f.EntrySkip(index)
                continue
            yield from commit
            if sent is None or sent.claim != reply.claim:
                sent = _Sent(reply.claim)
                yield f.EntryUpsert(index, TextEntry(entry.role, "", entry.timestamp, True))
            if len(entry.content) > sent.length:
                yield f.EntryDelta(index, entry.content[sent.length :])
            if entry.truncated:
                yield f.EntryUpsert(index, replace(entry, is_streaming=True))
            commit = [] if sent.committed else [f.EntryCommit(index)]
        yield from commit


def waiting_frame(parked: r.Parked) -> f.ToolStatus:
    if parked.child_spec:
        return f.ToolStatus(parked.index, parked.call_id, "running", child=parked.child_spec.child)
    frame = f.ToolStatus(parked.index, parked.call_id, status_of(parked), expires_at=iso(parked.until))
    if question := parked.question:
        return replace(frame, question=question.text, options=question.options, multiple=question.multiple)
    return replace(frame, tool_input=parked.arguments, reason=parked.reason or None, tab=parked.tab or None)


def ending_frames(ending: r.Ending) -> list[f.TurnFrame]:
    end = f.StreamEnd(ending.status, ending.turn_id, ending.message_id, ending.usage)
    return [f.Error.of(ending.failure), end] if ending.failure else [end]
