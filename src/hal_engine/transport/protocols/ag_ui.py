"""The routes of AG-UI. They exist without the ag-ui-protocol package, so that they can ask for it."""

import asyncio
from collections.abc import Awaitable, Callable

import msgspec
from fastapi import APIRouter, Request, Response

from hal_engine.core.errors import ConfigError, HalError
from hal_engine.core.text import JsonObject
from hal_engine.extras import needs
from hal_engine.transport.protocols.thread import Thread, Visit, refusing

PROTOCOL = "ag-ui"


def run_error(error: HalError) -> JsonObject:
    return {"type": "RUN_ERROR", "message": error.message, "code": error.code}


router = APIRouter(prefix=f"/{PROTOCOL}", include_in_schema=False)
_refusing = refusing(lambda error: msgspec.json.encode(run_error(error)), "application/json")


@router.post("")
@_refusing
async def run(request: Request) -> Response:
    visit = await Visit.admit(request)
    start_run = await asyncio.to_thread(_load)  # The first import builds some hundred models.
    return await start_run(visit)


@router.post("/{id:path}/stop")
@_refusing
async def stop(request: Request) -> Response:
    return await Thread(await Visit.admit(request), PROTOCOL, request.path_params["id"]).stop()


def _load() -> Callable[[Visit], Awaitable[Response]]:
    try:
        with needs("ag-ui", "AG-UI"):
            from hal_engine.transport.protocols.ag_ui_run import start_run
    except ConfigError as error:
        raise HalError("SERVER_ERROR", str(error)) from None
    return start_run
