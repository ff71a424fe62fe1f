"""Serves plugins' routes, with the same authentication and limits as the engine's own routes."""

from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack

from fastapi import APIRouter, FastAPI, Request
from fastapi.routing import APIRoute, iter_route_contexts
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hal_engine.core.errors import ConfigError, HalError
from hal_engine.plugin import Plugin
from hal_engine.transport.http.request import ADMITTED, GUARDS, READING, AuthenticatedRequest, admitted
from hal_engine.transport.http.responses import read_bytes
from hal_engine.transport.service import Service


class BodyRefused(HTTPException):
    """Carries a HalError through FastAPI's body parser, which lets no other kind of exception pass."""

    def __init__(self, error: HalError) -> None:
        super().__init__(400)
        self.error = error


def add_plugin_routes(app: FastAPI, service: Service, plugins: Sequence[Plugin]) -> None:
    """Add each plugin's `routes` behind authentication, and its `open_routes` without it."""
    endpoints: set[object] = set()
    for plugin in plugins:
        for router in plugin.routes, plugin.open_routes:
            if not isinstance(router, APIRouter | None):
                raise ConfigError(f"The routes of plugin {plugin.name} must be a fastapi.APIRouter.")
        if plugin.routes:
            for context in iter_route_contexts(plugin.routes.routes):
                # Any other kind of route would skip the dependencies that authenticate.
                if not isinstance(context.original_route, APIRoute):
                    raise ConfigError(
                        f"The routes of plugin {plugin.name} hold a mount, a socket or a plain Starlette "
                        "route, whose callers the engine cannot check. Put it in open_routes."
                    )
                endpoints.add(context.original_route.endpoint)
            app.include_router(plugin.routes, prefix=service.settings.base_path, dependencies=GUARDS)
        if plugin.open_routes:
            app.include_router(plugin.open_routes, prefix=service.settings.base_path)
    if endpoints:
        app.add_middleware(_AdmitBeforeBody, service, endpoints)


class _AdmitBeforeBody:
    """Middleware that admits the caller of a plugin's route before the body is read.

    FastAPI reads and parses a route's body before it runs the dependencies, and so before any check. This
    middleware steps in at that first read. It admits the caller, and hands the body to FastAPI once it is
    known to be within the limits.
    """

    def __init__(self, app: ASGIApp, service: Service, endpoints: Collection[object]) -> None:
        self._app, self._service, self._endpoints = app, service, endpoints

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def receive_checked() -> Message:
            if scope.get("endpoint") not in self._endpoints or scope.get(READING):
                return await receive()
            scope[READING] = True
            raw = Request(scope, receive)
            try:
                if ADMITTED not in scope:
                    scope[ADMITTED] = await stack.enter_async_context(admitted(self._service, raw))
                return {"type": "http.request", "body": await self._body(scope[ADMITTED], raw)}
            except HalError as error:
                raise BodyRefused(error) from None

        async with AsyncExitStack() as stack:
            await self._app(scope, receive_checked, send)

    async def _body(self, request: AuthenticatedRequest, raw: Request) -> bytes:
        """Read the body, and check it against the limits on size and on JSON structure."""
        limits = self._service.settings
        body = await read_bytes(raw, request.hold, limits.max_frame_bytes, limits.receive_timeout_seconds)
        if body and "json" in raw.headers.get("content-type", "json").lower():
            await request.hold.parse(body, lambda value: None)
        return bytes(body)
