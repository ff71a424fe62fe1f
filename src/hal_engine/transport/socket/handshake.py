"""Accepts a WebSocket and attaches it to a session, or refuses it before the upgrade."""

from contextlib import AsyncExitStack

from starlette.websockets import WebSocket

from hal_engine.core.errors import HalError
from hal_engine.core.hooks import ConnectionEvent
from hal_engine.orchestrator.credentials import Caller
from hal_engine.orchestrator.sessions import OpenSession
from hal_engine.transport.auth.tokens import SUBPROTOCOL
from hal_engine.transport.http.responses import error_response
from hal_engine.transport.limits.connections import meter_socket
from hal_engine.transport.limits.rates import sender_of
from hal_engine.transport.service import Service
from hal_engine.transport.socket.socket import Socket


async def connect(service: Service, websocket: WebSocket) -> None:
    """Serve one WebSocket, from its handshake until it closes."""
    async with AsyncExitStack() as stack:
        try:
            caller = await service.admit(websocket)
            stack.enter_context(service.gate.connection(caller.user, "socket"))
            rejoined = await _rejoin(service, stack, caller, websocket.query_params.get("sessionId"))
        except HalError as refusal:
            await websocket.send_denial_response(error_response(refusal))
            return
        session = rejoined or stack.enter_context(service.sessions.new(caller))
        is_metered = meter_socket(websocket.scope, service.gate.admission, sender_of(caller.user))
        await websocket.accept(
            SUBPROTOCOL if SUBPROTOCOL in websocket.scope.get("subprotocols", ()) else None
        )
        event = ConnectionEvent(caller.user, session.id)
        service.announce("on_connect", event)
        stack.callback(service.announce, "on_disconnect", event)
        await Socket(service, websocket, caller, session, is_metered).serve(resumed=rejoined is not None)


async def _rejoin(
    service: Service, stack: AsyncExitStack, caller: Caller, session_id: str | None
) -> OpenSession | None:
    """Open the session that the client asks for, or return None if it is unknown or someone else's.

    Other errors are raised, because a store that is down is no reason to start a new session.
    """
    if not session_id:
        return None
    try:
        return await stack.enter_async_context(service.sessions.open(caller, session_id))
    except HalError as error:
        if error.code in ("NOT_FOUND", "FORBIDDEN"):
            return None
        raise
