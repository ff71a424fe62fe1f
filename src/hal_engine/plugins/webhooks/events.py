"""Finds the events among the records that a session is about to append, in the shape that receivers get."""

from collections.abc import Iterator, Sequence

import msgspec

from hal_engine.core import records as r
from hal_engine.core.entries import iso, status_of
from hal_engine.core.state import State
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User
from hal_engine.plugins.notes import FEEDBACK, HANDOFF, STAFF
from hal_engine.plugins.webhooks.settings import EventType

MAX_TOOL_INPUT_BYTES = 64_000


def events_in(session_id: str, owner: str, state: State, records: Sequence[r.Record]) -> Iterator[JsonObject]:
    """Yield the body of each event. `state` is the session's state after the records."""
    for record in records:
        if found := _event_of(record, state):
            event_type, details = found
            user = User.from_owner(owner)
            chat = {
                "sessionId": session_id,
                "user": {"id": user.id, "tenant": user.tenant},
                "agent": state.agent,
            }
            yield {"type": event_type, "timestamp": iso(record.at), "data": chat | details}


def _event_of(record: r.Record, state: State) -> tuple[EventType, JsonObject] | None:
    match record:
        case r.Finished(failure=failure) if not state.parent:
            return "turn.ended", {
                "turnId": record.turn_id,
                "messageIds": list(record.message_ids),
                "status": record.status,
                "usage": msgspec.to_builtins(record.usage),
                "error": failure and {"code": failure.code, "message": failure.message},
            }
        case r.Referred():
            return "approval.requested", _approval(record, record.tool_name, record.approvers[0], state)
        case r.Parked(child_spec=None) if status_of(record) == "awaiting_approval" and state.turn:
            for call in state.turn.calls:
                if call.id == record.call_id:
                    return "approval.requested", _approval(record, call.request.name, None, state)
        case r.Noted() if (record.by, record.name) == (STAFF, HANDOFF):
            return "handoff.requested", {"reason": record.data.get("reason")}
        case r.Noted() if (record.by, record.name) == (STAFF, FEEDBACK):
            rating, comment = record.data.get("rating"), record.data.get("comment") or None
            return "feedback.given", {"index": record.index, "rating": rating, "comment": comment}
    return None


def _approval(
    record: r.Referred | r.Parked, tool_name: str, approver: str | None, state: State
) -> JsonObject:
    fits = len(msgspec.json.encode(record.arguments)) <= MAX_TOOL_INPUT_BYTES
    return {
        "parentSessionId": state.parent.session_id if state.parent else None,
        "toolCallId": record.call_id,
        "toolName": tool_name,
        "toolInput": record.arguments if fits else None,
        "approver": approver,
        "reason": record.reason or None,
        "expiresAt": iso(record.until),
    }
