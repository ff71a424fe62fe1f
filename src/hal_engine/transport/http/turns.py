"""The HTTP routes under `/turns`, for a client that has a turn's id and need not know its chat."""

from collections.abc import AsyncGenerator
from typing import Literal

from fastapi import APIRouter, Response

from hal_engine.core import frames as f
from hal_engine.core.entries import Wire
from hal_engine.core.hooks import TurnStatus
from hal_engine.core.messages import Usage
from hal_engine.core.state import State
from hal_engine.transport.http.event_stream import EventStream, encode_events, error_event
from hal_engine.transport.http.openapi import documented
from hal_engine.transport.http.request import GUARDS, Admitted
from hal_engine.transport.http.responses import respond

OpenStatus = Literal["queued", "running", "waiting"]


class KnownTurn(Wire, frozen=True):
    """Where a turn stands. One that has ended has its text and usage, and perhaps an error."""

    turn_id: str
    session_id: str
    message_id: str
    status: TurnStatus | OpenStatus
    text: str | None = None
    usage: Usage | None = None
    error: f.Error | None = None


router = APIRouter(prefix="/turns", tags=["turns"], dependencies=GUARDS)


@router.get("/{id}", **documented({200: KnownTurn}))
async def get_turn(id: str, request: Admitted) -> Response:
    turn = await request.service.sessions.turn(request.user, id)
    ids = turn.id, turn.session_id, turn.message_id
    if turn.receipt.ending is None:
        state = await request.service.sessions.state_of(request.user, turn.session_id)
        if status := _open_status(state, turn.message_id):
            return respond(KnownTurn(*ids, status))
    result = await turn
    error = f.Error.of(result.error) if result.error else None
    return respond(KnownTurn(*ids, result.status, result.text, result.usage, error))


@router.get("/{id}/events", **documented({200: None}))
async def watch_turn(id: str, request: Admitted) -> Response:
    """Stream the turn's frames as server-sent events, from its start to its `stream_end`."""
    turn = await request.service.sessions.turn(request.user, id)

    async def events() -> AsyncGenerator[bytes, None]:
        async for frame in turn:
            yield encode_events([frame], None)

    return EventStream(request, events(), error_event)


@router.post("/{id}/stop", **documented({202: None}))
async def stop_turn(id: str, request: Admitted) -> Response:
    """Stop this turn and no other. One that is still queued never starts."""
    await (await request.service.sessions.turn(request.user, id)).stop()
    return respond({}, 202)


def _open_status(state: State, message_id: str) -> OpenStatus | None:
    if state.turn and any(message.id == message_id for message in state.turn.inputs):
        return "waiting" if state.turn.asked else "running"
    return "queued" if any(message.id == message_id for message in state.queue) else None
