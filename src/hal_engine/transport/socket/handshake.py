"""Accepts a WebSocket and attaches it to a session, or refuses it before the upgrade."""

from contextlib import AsyncExitStack

from starlette.websockets import WebSocket

from hal_engine.core.errors import HalError
from hal_engine.core.frames import ResumeFailure
from hal_engine.core.hooks import ConnectionEvent
from hal_engine.orchestrator.credentials import Caller
from hal_engine.orchestrator.sessions import OpenSession
from hal_engine.transport.auth.tokens import SUBPROTOCOL
from hal_engine.transport.http.responses import error_response
from hal_engine.transport.limits.connections import own_protocol
from hal_engine.transport.limits.rates import sender_of
from hal_engine.transport.service import Service
from hal_engine.transport.socket.options import SocketOptions
from hal_engine.transport.socket.socket import Socket


async def connect(service: Service, websocket: WebSocket) -> None:
    """Serve one WebSocket, from its handshake until it closes."""
    options = SocketOptions.of(websocket.query_params, service.settings)
    async with AsyncExitStack() as stack:
        try:
            caller = await service.admit(websocket)
            stack.enter_context(service.gate.connection(caller.user, "socket"))
            rejoined, failure = await _rejoin(service, stack, caller, options)
        except HalError as refusal:
            await websocket.send_denial_response(error_response(refusal))
            return
        session = rejoined or stack.enter_context(service.sessions.new(caller))
        if protocol := own_protocol(websocket.scope):
            protocol.charge_to(service.gate.admission, sender_of(caller.user))
        await websocket.accept(
            SUBPROTOCOL if SUBPROTOCOL in websocket.scope.get("subprotocols", ()) else None
        )
        event = ConnectionEvent(caller.user, session.id, resumed=rejoined is not None)
        service.announce("on_connect", event)
        stack.callback(service.announce, "on_disconnect", event)
        socket = Socket(service, websocket, caller, session, options)
        await socket.serve(resumed=event.resumed, failure=failure)


async def _rejoin(
    service: Service, stack: AsyncExitStack, caller: Caller, options: SocketOptions
) -> tuple[OpenSession | None, ResumeFailure | None]:
    """Open the session that the client asks for, or say why it gets a new one.

    Someone else's session counts as unknown. A store that is down is no reason for a new one, and raises.
    """
    session_id = options.session_id
    if session_id is None and options.resumes_latest:
        session_id = next((head.id for head in await service.sessions.find(caller.user, None, 1)), None)
    if session_id is None:
        return None, None
    try:
        return await stack.enter_async_context(service.sessions.open(caller, session_id)), None
    except HalError as error:
        if error.code not in ("NOT_FOUND", "FORBIDDEN"):
            raise
    return None, "expired" if await service.sessions.was_owned(caller.user, session_id) else "unknown"
