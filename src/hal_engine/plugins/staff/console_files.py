"""Serves the folder `console` to anyone. It holds no data, which comes from the routes under `/staff`."""

from functools import partial
from pathlib import Path

from fastapi import APIRouter, Request, Response

from hal_engine.transport.ui.files import static_file

_FOLDER = Path(__file__).with_name("console")

router = APIRouter(prefix="/ui/staff", include_in_schema=False)
_get = partial(router.api_route, methods=["GET", "HEAD"])


@_get("/")
async def console(request: Request) -> Response:
    return await static_file(_FOLDER, "index.html", request)


@_get("/{name}")
async def console_file(name: str, request: Request) -> Response:
    return await static_file(_FOLDER, name, request)
