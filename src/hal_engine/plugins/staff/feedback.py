"""The routes with which a chat's owner rates answers. A rating is a note in the chat's log."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Response

from hal_engine.core import records as r
from hal_engine.core.entries import Entry, TextEntry, Wire
from hal_engine.core.errors import HalError
from hal_engine.orchestrator.sessions import OpenSession
from hal_engine.plugins.notes import FEEDBACK, STAFF
from hal_engine.transport.http.chats import OpenChat
from hal_engine.transport.http.openapi import documented
from hal_engine.transport.http.responses import respond

MAX_COMMENT_CHARS = 5_000


class Feedback(Wire, frozen=True):
    """The owner's rating of the answer at `index`. It replaces any earlier one, and null takes that back."""

    index: int
    rating: Literal["up", "down"] | None
    comment: Annotated[str, msgspec.Meta(max_length=MAX_COMMENT_CHARS)] | None = None


class Ratings(Wire, frozen=True):
    feedback: Sequence[Feedback]


router = APIRouter(prefix="/chats/{id}/feedback", tags=["chats"])


@router.post("", **documented({201: Feedback}, Feedback))
async def give_feedback(chat: OpenChat) -> Response:
    given = await chat.body(Feedback)
    entry = await _entry(chat.session, given.index)
    if not (isinstance(entry, TextEntry) and entry.role == "assistant"):
        raise HalError("INVALID_MESSAGE", "index must be that of one of the chat's answers.")
    comment = chat.service.sessions.runtime.redacted(given.comment or "").strip()
    data = {"rating": given.rating, "comment": comment}
    await chat.session.submit(lambda state, now: [r.Noted(now, given.index, FEEDBACK, data, by=STAFF)])
    return respond(Feedback(given.index, given.rating, comment or None), 201)


@router.get("", **documented({200: Ratings}))
async def list_feedback(chat: OpenChat) -> Response:
    latest = {
        record.index: Feedback(record.index, record.data["rating"], record.data["comment"] or None)
        async for page in chat.session.record_pages()
        for record in page
        if isinstance(record, r.Noted) and (record.by, record.name) == (STAFF, FEEDBACK)
    }
    return respond(Ratings([each for each in latest.values() if each.rating]))


async def _entry(session: OpenSession, index: int) -> Entry | None:
    if 0 <= index < session.state.entry_count:
        async for page in session.entry_pages():
            if index in page:
                return page[index]
    return None
