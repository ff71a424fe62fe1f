"""Makes the log of a new session from the start of another."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from hal_engine.core import records as r
from hal_engine.core.entries import entries_of, layout
from hal_engine.core.messages import Attachment, Part, ToolCall
from hal_engine.core.state import State, apply
from hal_engine.core.steps import checkpoint, end_turn, needs_checkpoint


def fork(records: Iterable[r.Record], index: int, now: float, max_messages: int) -> list[r.Record]:
    """A whole log of the entries before `index`. Claims, queues, approvals and children are left behind."""
    kept: list[r.Record] = [r.Created(now, r.FORMAT)]
    state, is_past = apply(State(), kept[0]), False
    for original in records:
        is_past = is_past or any(at >= index for at, _ in entries_of(original))
        if record := _before(original, index, state, is_past):
            kept.append(record)
            state = apply(state, record)
            if needs_checkpoint(state):
                kept.append(checkpoint(state, max_messages, now))
                state = apply(state, kept[-1])
    # The release changes nothing but the time of the last activity.
    return [*kept, *end_turn(state, now, "stopped"), r.Released(now)]


def files_of(records: Iterable[r.Record]) -> Iterator[Attachment]:
    for record in records:
        if isinstance(record, r.Started | r.Joined):
            yield from record.input.attachments
        elif isinstance(record, r.ToolFinished):
            yield from record.files


def _before(record: r.Record, index: int, state: State, is_past: bool) -> r.Record | None:
    match record:
        case r.Started() | r.Joined() | r.ToolStarted() if record.index < index:
            return record
        case r.ToolFinished() if record.index < index:
            return replace(record, child=None)
        case r.Noted() if record.index < index and not is_past:
            return record
        case r.Replied() if record.index < index:
            return replace(record, parts=_first_parts(record, index))
        case r.Shown() if lines := tuple(line for line in record.lines if line.index < index):
            return replace(record, lines=lines)
        case r.Screened() if state.turn and any(m.id == record.message_id for m in state.turn.inputs):
            return record
        case r.Finished() if state.turn and state.turn.id == record.turn_id:
            return replace(record, message_ids=tuple(message.id for message in state.turn.inputs))
    return None


def _first_parts(reply: r.Replied, index: int) -> tuple[Part, ...]:
    texts, calls = layout(reply)
    room = index - reply.index
    if room >= len(texts) + len(calls):
        return reply.parts
    visible = [part for part in reply.parts if not isinstance(part, ToolCall) and part.text.strip()]
    return (*visible, *(call for _, call in calls))[:room]
