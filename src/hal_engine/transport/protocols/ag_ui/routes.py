"""The routes of AG-UI. They exist even without the ag-ui-protocol package, to say that it is needed."""

import asyncio
from collections.abc import Awaitable, Callable

from fastapi import Response

from hal_engine.core.errors import ConfigError, HalError
from hal_engine.extras import needs
from hal_engine.transport.http.request import Admitted, AuthenticatedRequest
from hal_engine.transport.http.responses import error_response
from hal_engine.transport.protocols.ag_ui import PROTOCOL, run_error
from hal_engine.transport.protocols.router import protocol_router
from hal_engine.transport.protocols.thread import Thread

router = protocol_router(PROTOCOL, lambda error: error_response(error, run_error(error)))


@router.post("")
async def run(request: Admitted) -> Response:
    # The first import builds a few hundred Pydantic models, which would block the loop.
    start_run = await asyncio.to_thread(_load)
    return await start_run(request)


@router.get("/{id:path}/changes")
async def follow(id: str, request: Admitted) -> Response:
    return Thread(request, PROTOCOL, id).follow()


@router.post("/{id:path}/stop")
async def stop(id: str, request: Admitted) -> Response:
    return await Thread(request, PROTOCOL, id).stop()


def _load() -> Callable[[AuthenticatedRequest], Awaitable[Response]]:
    """Import the code that needs the ag-ui-protocol package, or raise HalError if it is missing."""
    try:
        with needs("ag-ui", "AG-UI"):
            from hal_engine.transport.protocols.ag_ui.run import start_run
    except ConfigError as error:
        raise HalError("SERVER_ERROR", str(error)) from None
    return start_run
