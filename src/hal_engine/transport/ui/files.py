"""Serves the folder `static`. Every address is relative, so it works under any prefix or proxy."""

from functools import partial
from pathlib import Path, PurePath

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse
from starlette.staticfiles import StaticFiles

from hal_engine.core.errors import HalError

_CLIENT = "hal-client.js"
# Not `mimetypes`, which follows the Windows registry: browsers refuse a module that is sent as text/plain.
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def file_routes(*, with_page: bool) -> APIRouter:
    """The browser client is served with or without the page."""
    router = APIRouter(prefix="/ui", include_in_schema=False)
    folder = StaticFiles(directory=Path(__file__).with_name("static"), check_dir=False)

    async def file(name: str, request: Request) -> Response:
        try:
            media_type = _MEDIA_TYPES[PurePath(name).suffix]
            response = await folder.get_response(name, request.scope)
        except (KeyError, HTTPException):
            raise HalError("NOT_FOUND", "There is no such file.") from None
        response.headers.update({**_HEADERS, "Content-Type": f"{media_type}; charset=utf-8"})
        return response

    async def client(request: Request) -> Response:
        return await file(_CLIENT, request)

    async def page(request: Request) -> Response:
        return await file("index.html", request)

    async def add_slash() -> Response:
        return RedirectResponse("ui/")

    serve = partial(router.add_api_route, methods=["GET", "HEAD"])
    serve(f"/{_CLIENT}", client)
    if with_page:
        serve("", add_slash)
        serve("/", page)
        serve("/{name}", file)
    return router
