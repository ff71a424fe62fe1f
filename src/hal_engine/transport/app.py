"""Builds the FastAPI app from its routes, error handlers and middleware."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from importlib.metadata import version
from typing import Any, cast

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler, request_validation_exception_handler
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection

from hal_engine.core.entries import Wire, iso
from hal_engine.core.errors import ConfigError, HalError
from hal_engine.core.user import User
from hal_engine.plugin import Plugin
from hal_engine.transport.http import chats, permissions, turns
from hal_engine.transport.http.openapi import documented
from hal_engine.transport.http.plugin_routes import BodyRefused, add_plugin_routes
from hal_engine.transport.http.proxy import BehindProxy
from hal_engine.transport.http.responses import ErrorBody, error_response, respond, server_fault
from hal_engine.transport.http.trailing_slash import TrailingSlash
from hal_engine.transport.protocols.ag_ui import routes as ag_ui
from hal_engine.transport.protocols.ai_sdk import routes as ai_sdk
from hal_engine.transport.protocols.openai import routes as openai
from hal_engine.transport.protocols.openai.reply import error_body
from hal_engine.transport.server import limit_log_level
from hal_engine.transport.service import Service
from hal_engine.transport.socket.handshake import connect
from hal_engine.transport.ui.files import file_routes, plugin_views
from hal_engine.transport.ui.routes import page_routes

__all__ = ["FastAPI", "create_app", "current_user"]

_PROTOCOLS = {"ai_sdk": ai_sdk.router, "ag_ui": ag_ui.router, "openai": openai.router}


class Health(Wire, frozen=True):
    """The response of the health and readiness routes."""

    status: str
    timestamp: str


class GuestToken(Wire, frozen=True):
    """The credential of a new anonymous visitor."""

    token: str


def create_app(
    service: Service,
    lifespan: Callable[[object], AbstractAsyncContextManager[None]],
    plugins: Sequence[Plugin],
) -> FastAPI:
    """Build the app with the engine's routes, the plugins' routes and the routes that the settings add."""
    settings, base = service.settings, service.settings.base_path
    limit_log_level("sse_starlette")
    app = FastAPI(
        title="HAL Engine",
        version=version("hal-engine"),
        lifespan=lifespan,
        openapi_url=f"{base}/openapi.json",
        docs_url=None,
        redoc_url=None,
        exception_handlers={
            HalError: _handle_hal_error,
            HTTPException: _handle_http_exception,
            RequestValidationError: _handle_validation_error,
            Exception: _handle_exception,
            **cast(Any, settings.exception_handlers),
        },
    )
    app.state.hal = service
    views = plugin_views(plugins)

    @app.head(f"{base}/health", include_in_schema=False)
    @app.get(f"{base}/health", tags=["health"], **documented({200: Health}))
    async def health() -> Response:
        """Report that the process is alive."""
        return respond(Health("ok", iso(time.time())))

    @app.head(f"{base}/ready", include_in_schema=False)
    @app.get(f"{base}/ready", tags=["health"], **documented({200: Health}))
    async def ready() -> Response:
        """Report that the store accepts writes and that the process is not shutting down."""
        await service.started()
        await service.sessions.check_ready()
        return await health()

    async def admit_guest(request: Request, tenant: str | None = None) -> Response:
        """Make a new guest. Keep the token, since it is the only way back to the guest's chats."""
        await service.started()
        token = await service.gate.admit_guest(request, tenant)
        return respond(GuestToken(token), 201, {"Cache-Control": "no-store"})

    if service.gate.guests:
        app.post(f"{base}/guest", tags=["auth"], **documented({201: GuestToken}))(admit_guest)
    app.router.add_websocket_route(f"{base}/ws{{rest:path}}", partial(connect, service))
    app.include_router(chats.router, prefix=base)
    for name, protocol in _PROTOCOLS.items():
        if name in settings.protocols:
            app.include_router(protocol, prefix=base)
    app.include_router(
        file_routes(views, with_page=bool(settings.ui), with_console=service.has_staff), prefix=base
    )
    if settings.ui:
        app.include_router(page_routes(service, views), prefix=base)
    add_plugin_routes(app, service, plugins)
    for key, prefix in ("additional_routes", base), ("root_routes", ""):
        for router in _routers(getattr(settings, key), key):
            app.include_router(router, prefix=prefix)
    # These come last, because a host may have had routes of its own at their paths before the engine did.
    for router in turns.router, permissions.router:
        app.include_router(router, prefix=base)
    app.add_middleware(TrailingSlash, app.router)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=settings.cors_origin,
        allow_credentials="*" not in settings.cors_origin,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["Retry-After", "X-Should-Retry"],
    )
    app.add_middleware(BehindProxy, settings.trusted_proxies)
    return app


async def current_user(service: Service, connection: HTTPConnection) -> User:
    """Authenticate a connection for one of the host's own routes.

    The host's app has no handler for HalError, so a refusal there is raised as an HTTPException.
    """
    try:
        return (await service.gate.admit(connection)).user
    except HalError as error:
        if hasattr(connection.app.state, "hal"):
            raise
        status = error_response(error).status_code
        raise HTTPException(
            status, error.message, {"WWW-Authenticate": "Bearer"} if status == 401 else None
        ) from None


def _routers(given: object, key: str) -> list[APIRouter]:
    """Read the setting `transport.KEY`, which holds one router or a list of them."""
    if given is None:
        return []
    routers: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(router, APIRouter) for router in routers):
        raise ConfigError(f"transport.{key} must be a fastapi.APIRouter, or a list of them.")
    return routers


async def _handle_hal_error(request: Request, error: HalError) -> Response:
    return error_response(error)


async def _handle_http_exception(request: Request, error: HTTPException) -> Response:
    """Give the router's 404 and 405 the engine's error body.

    An HTTPException that a host's route raises keeps FastAPI's body.
    """
    if isinstance(error, BodyRefused):
        return error_response(error.error)
    if error.status_code == 405:
        cause = HalError("INVALID_MESSAGE", f"This route does not take {request.method}.")
    elif error.status_code == 404 and request.scope.get("endpoint", request.app) is request.app:
        cause = HalError("NOT_FOUND", "There is no such route.")
    else:
        return await http_exception_handler(request, error)
    body = error_body(cause) if openai.is_under_prefix(request) else ErrorBody(cause.message, cause.code)
    return respond(body, error.status_code, error.headers)


async def _handle_validation_error(request: Request, error: RequestValidationError) -> Response:
    """Give a bad parameter of a built-in route the engine's error body. Other routes keep FastAPI's."""
    if not request.scope["endpoint"].__module__.startswith("hal_engine."):
        return await request_validation_exception_handler(request, error)
    problem = error.errors()[0]
    return error_response(HalError("INVALID_MESSAGE", f"{problem['loc'][-1]}: {problem['msg']}"))


async def _handle_exception(request: Request, error: Exception) -> Response:
    response = error_response(server_fault())
    response.headers["Connection"] = "close"  # Uvicorn closes it after an exception.
    return response
