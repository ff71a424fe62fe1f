"""The route with which a chat's owner reads the passages behind an answer's sources."""

from collections.abc import Sequence

from fastapi import APIRouter, Response

from hal_engine.core import records as r
from hal_engine.core.entries import Wire
from hal_engine.core.errors import HalError
from hal_engine.transport.http.chats import OpenChat
from hal_engine.transport.http.openapi import documented
from hal_engine.transport.http.responses import respond

DOCUMENTS = "documents"
"""The name of the plugin, and of its note that keeps the passages which a search found."""
SOURCES = "sources"
"""The note that tells clients where the passages came from."""


class SourcePassage(Wire, frozen=True):
    source: str
    heading: str
    text: str


class SourcePassages(Wire, frozen=True):
    passages: Sequence[SourcePassage]


router = APIRouter(prefix="/chats/{id}/passages", tags=["chats"])


@router.get("/{index}", **documented({200: SourcePassages}))
async def list_passages(index: str, chat: OpenChat) -> Response:
    """List the passages behind the sources of the turn that the user entry at `index` began."""
    notes = {
        record.name: record.data
        async for page in chat.session.record_pages()
        for record in page
        if isinstance(record, r.Noted) and record.by == DOCUMENTS and str(record.index) == index
    }
    if SOURCES not in notes:
        raise HalError("NOT_FOUND", "index must be that of a user entry that has sources.")
    shown = {(each["source"], each["heading"]) for each in notes[SOURCES]["sources"]}
    found = [SourcePassage(**each) for each in notes[DOCUMENTS]["passages"]]
    return respond(SourcePassages([each for each in found if (each.source, each.heading) in shown]))
