"""Makes the log of a new session from the start of another."""

import uuid
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from hal_engine.core import records as r
from hal_engine.core.entries import entries_of, layout
from hal_engine.core.messages import Attachment, Part, ToolCall
from hal_engine.core.state import State, apply
from hal_engine.core.steps import checkpoint, end_turn, needs_checkpoint

_FAMILY_CHARS = 18


def family_of(session_id: str) -> str:
    """The first half of a session's id, which its forks share. So a list needs no log to group them."""
    return session_id[:_FAMILY_CHARS]


def id_of_fork(session_id: str) -> str:
    return family_of(session_id) + str(uuid.uuid4())[_FAMILY_CHARS:]


class Fork:
    """Reads a log a page at a time, and makes the records of a new log with the entries before `index`.

    Claims, holds, queued messages, approvals and children are not copied.
    """

    def __init__(self, index: int, now: float, max_messages: int) -> None:
        self._state = State()
        self._index, self._now, self._max_messages = index, now, max_messages
        self._is_past_index = False
        self._allowed: dict[str, r.Reviewed] = {}
        """Verdicts that are copied only together with the turn that makes their call."""

    def copy(self, originals: Iterable[r.Record]) -> list[r.Record]:
        """Return the new log's records for the next page of the original."""
        kept: list[r.Record] = []

        def keep(record: r.Record) -> None:
            kept.append(record)
            self._state = apply(self._state, record)

        if not self._state.length:
            keep(r.Created(self._now, r.FORMAT))
        for original in originals:
            self._is_past_index |= any(at >= self._index for at, _ in entries_of(original))
            if isinstance(original, r.Reviewed) and original.verdict == "allow":
                self._allowed[original.call_id] = original
            elif record := _copy_of(original, self._index, self._state, self._is_past_index):
                if isinstance(record, r.Notified) and record.input.call:
                    keep(self._allowed.pop(record.input.call.call_id))
                keep(record)
                if needs_checkpoint(self._state):
                    keep(checkpoint(self._state, self._max_messages, self._now))
        return kept

    def finish(self, performed: tuple[str, ...]) -> list[r.Record]:
        """Return the new log's last records.

        `performed` has the fingerprints of the side effects that were not copied.
        """
        first, state, now = self.copy(()), self._state, self._now
        # An approver decides once, in the original, or one request could run twice.
        withdrawn = [r.Reviewed(now, each.call_id, each.index, "withdrawn") for each in state.referrals]
        return [*first, *end_turn(state, now, "stopped"), *withdrawn, r.Forked(now, performed)]


def files_of(records: Iterable[r.Record]) -> Iterator[Attachment]:
    for record in records:
        if isinstance(record, r.Started | r.Joined):
            yield from record.input.attachments
        elif isinstance(record, r.ToolFinished):
            yield from record.files


def _copy_of(record: r.Record, index: int, state: State, is_past: bool) -> r.Record | None:
    """The record as the fork keeps it, or None if the fork leaves it out."""
    match record:
        case r.Started() | r.Joined() | r.Posted() if record.index < index:
            return record
        case r.ToolStarted() | r.Referred() if _is_open(state, record.call_id):
            return record
        case r.ToolFinished() if _is_open(state, record.call_id):
            return replace(record, child=None)
        case r.Reviewed() | r.Notified() if not is_past:
            return record
        case r.Retried() if state.failed and state.entry_count < index and not is_past:
            return record
        case r.Noted() if record.index < index and not is_past:
            return record
        case r.Replied() if record.index < index:
            return replace(record, parts=_first_parts(record, index))
        case r.Shown() if lines := tuple(line for line in record.lines if line.index < index):
            return replace(record, lines=lines)
        case r.Screened() if state.turn and any(m.id == record.message_id for m in state.turn.unscreened):
            return record
        case r.Finished() if state.turn and state.turn.id == record.turn_id:
            return replace(record, message_ids=tuple(message.id for message in state.turn.inputs))
    return None


def _is_open(state: State, call_id: str) -> bool:
    """Whether the new log has this call, and waits for its result."""
    return state.turn is not None and any(call.id == call_id for call in state.turn.calls)


def _first_parts(reply: r.Replied, index: int) -> tuple[Part, ...]:
    """The parts of a reply whose entries come before `index`."""
    texts, calls = layout(reply)
    room = index - reply.index
    if room >= len(texts) + len(calls):
        return reply.parts
    visible = [part for part in reply.parts if not isinstance(part, ToolCall) and part.text.strip()]
    return (*visible, *(call for _, call in calls))[:room]
