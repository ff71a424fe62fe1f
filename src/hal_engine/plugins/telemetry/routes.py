"""The route that Prometheus scrapes, and the count of open connections."""

import hmac
from collections.abc import Awaitable
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hal_engine.core.errors import HalError
from hal_engine.transport.auth.tokens import bearer_token


class Meter(Protocol):
    def text(self) -> bytes: ...

    def connection(self, kind: str) -> AbstractContextManager[object]: ...


def serve_metrics(app: FastAPI, base_path: str, meter: Meter, token: str | None) -> None:
    async def scrape(request: Request) -> Response:
        if token and not hmac.compare_digest((bearer_token(request) or "").encode(), token.encode()):
            raise HalError("UNAUTHORIZED", "The metrics token is needed.")
        # A scraper that kept its connection would only ever hear from one worker.
        return Response(meter.text(), 200, {"Connection": "close"}, "text/plain; version=0.0.4")

    app.router.routes.insert(0, Route(f"{base_path}/metrics", scrape))  # Before any catch-all of the host's.
    app.add_middleware(_Counted, meter)


class _Counted:
    """Counts accepted sockets and event streams, whichever protocol they speak."""

    def __init__(self, app: ASGIApp, meter: Meter) -> None:
        self._app, self._meter = app, meter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def watch(message: Message) -> Awaitable[None]:
            if message["type"] == "websocket.accept":
                stack.enter_context(self._meter.connection("socket"))
            elif message["type"] == "http.response.start" and _is_event_stream(message):
                stack.enter_context(self._meter.connection("stream"))
            return send(message)

        with ExitStack() as stack:
            await self._app(scope, receive, watch)


def _is_event_stream(start: Message) -> bool:
    return bool(dict(start.get("headers", ())).get(b"content-type", b"").startswith(b"text/event-stream"))
