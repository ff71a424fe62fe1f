"""What staff get when they read a chat: its state, its entries, and why each turn answered as it did."""

from fastapi import Response

from hal_engine.core import records as r
from hal_engine.core.entries import Entry, iso, transcribe
from hal_engine.core.text import JsonObject
from hal_engine.core.trace import person, trace
from hal_engine.orchestrator.sessions import OpenSession
from hal_engine.transport.http.request import AuthenticatedRequest
from hal_engine.transport.http.responses import respond

MAX_PART_BYTES = 8_000_000
"""A part ends with the first turn that takes it past this size."""


async def chat_trace(request: AuthenticatedRequest, chat: OpenSession, position: int) -> Response:
    overview = _overview(chat)
    records, size, is_whole = await _part(chat, position)

    def encode() -> Response:
        entries: dict[int, Entry | None] = {}
        for record in records:
            transcribe(entries, record)
        place = {
            "firstIndex": min(entries, default=0),
            "nextPosition": None if is_whole else position + len(records),
        }
        return respond(overview | place | {"entries": [*entries.values()]} | trace(records))

    return await request.compute(encode, size)


async def _part(chat: OpenSession, position: int) -> tuple[list[r.Record], int, bool]:
    """Whole turns from a position on, their size in bytes, and whether they reach the end of the log."""
    records: list[r.Record] = []
    size = 0
    async for page in chat.record_pages(position):
        for record in page:
            if size >= MAX_PART_BYTES and isinstance(record, r.Started):
                return records, size, False
            records.append(record)
            size += len(r.encode(record))
    return records, size, True


def _overview(chat: OpenSession) -> JsonObject:
    state, hold = chat.state, chat.state.hold
    return {
        "sessionId": chat.id,
        "user": person(chat.owner.owner),
        "title": state.title or state.preview,
        "agent": state.agent,
        "parentId": state.parent.session_id if state.parent else None,
        "createdAt": iso(state.created_at),
        "updatedAt": iso(state.updated_at),
        "entryCount": state.entry_count,
        "hold": hold and {"by": person(hold.by), "author": hold.author, "expiresAt": iso(hold.until)},
        "approvals": [approval_of(chat.id, chat.owner.owner, each) for each in state.referrals],
    }


def approval_of(session_id: str, owner: str, referral: r.Referred) -> JsonObject:
    """A call that waits for an approver, as routes show it."""
    return {
        "sessionId": session_id,
        "toolCallId": referral.call_id,
        "toolName": referral.tool_name,
        "toolInput": referral.arguments,
        "user": person(owner),
        "approver": referral.approvers[0],
        "reason": referral.reason,
        "requestedAt": iso(referral.at),
        "expiresAt": iso(referral.until),
    }
