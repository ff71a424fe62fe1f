"""Serves the folder `static`. Every address is relative, so it works under any prefix or proxy."""

import re
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path, PurePath

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse
from starlette.staticfiles import StaticFiles

from hal_engine.core.errors import ConfigError, HalError
from hal_engine.plugin import Plugin
from hal_engine.transport.ui.browser_client import joined_source

STATIC = Path(__file__).with_name("static")
# `mimetypes` is not used because it follows the Windows registry, and browsers refuse a module that is sent
# as text/plain.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def plugin_views(plugins: Sequence[Plugin]) -> dict[str, Path]:
    """Find each plugin's view module and its style sheet, by the names they have under `ui/plugins`."""
    files: dict[str, Path] = {}
    for plugin in plugins:
        if plugin.view is None:
            continue
        module, name = Path(plugin.view).absolute(), f"{plugin.name}.js"
        if not re.fullmatch(r"[\w-]+", plugin.name, re.ASCII) or name in files:
            raise ConfigError(
                f"Plugin {plugin.name} has a view, so it needs a name of its own, in letters and digits."
            )
        if not module.is_file():
            raise ConfigError(f"The view of plugin {plugin.name} is not a file: {module}")
        files[name] = module
        if (styles := module.with_suffix(".css")).is_file():
            files[f"{plugin.name}.css"] = styles
    return files


def file_routes(views: Mapping[str, Path], *, with_page: bool, with_console: bool) -> APIRouter:
    """Return the routes of the static files. The browser client is served even without the page."""
    router = APIRouter(prefix="/ui", include_in_schema=False)
    client_source = joined_source().encode()
    client_tag = f'"{zlib.crc32(client_source):08x}"'

    async def file(name: str, request: Request) -> Response:
        return await static_file(STATIC, name, request)

    async def view(name: str, request: Request) -> Response:
        if name not in views:
            raise _no_such_file()
        return await static_file(views[name].parent, views[name].name, request)

    async def client(request: Request) -> Response:
        headers = {**SECURITY_HEADERS, "ETag": client_tag}
        if client_tag in request.headers.get("If-None-Match", ""):
            return Response(status_code=304, headers=headers)
        return Response(client_source, headers=headers, media_type=_MEDIA_TYPES[".js"])

    async def page(request: Request) -> Response:
        return await file("index.html", request)

    async def add_slash(request: Request) -> Response:
        return RedirectResponse(f"{PurePath(request.url.path).name}/")

    serve = partial(router.add_api_route, methods=["GET", "HEAD"])
    serve("/hal-client.js", client)
    if with_page:
        serve("", add_slash)
        if with_console:
            serve("/staff", add_slash)  # The staff plugin serves the rest, but "/{name}" would take this.
        serve("/", page)
        serve("/{name}", file)
        serve("/plugins/{name}", view)
    return router


async def static_file(folder: Path, name: str, request: Request) -> Response:
    """Serve one file with the page's security headers. Raises HalError if there is no such file."""
    try:
        media_type = _MEDIA_TYPES[PurePath(name).suffix]
        response = await StaticFiles(directory=folder, check_dir=False).get_response(name, request.scope)
    except (KeyError, HTTPException):
        raise _no_such_file() from None
    response.headers.update({**SECURITY_HEADERS, "Content-Type": f"{media_type}; charset=utf-8"})
    return response


def _no_such_file() -> HalError:
    return HalError("NOT_FOUND", "There is no such file.")
