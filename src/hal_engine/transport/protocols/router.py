"""Builds the router of another protocol, whose clients expect errors in a format of their own."""

from collections.abc import Callable, Coroutine

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute

from hal_engine.core.errors import HalError
from hal_engine.diagnostics import log_failure
from hal_engine.transport.http.responses import server_fault


def protocol_router(name: str, refusal: Callable[[HalError], Response]) -> APIRouter:
    """Return a router for `/name`. `refusal` answers whatever its routes or their dependencies raise."""

    class Route(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[object, object, Response]]:
            handler = super().get_route_handler()

            async def handle(request: Request) -> Response:
                try:
                    return await handler(request)
                except HalError as error:
                    return refusal(error)
                except Exception as error:
                    log_failure(f"A request to /{name}", error)
                    return refusal(server_fault())

            return handle

    return APIRouter(prefix=f"/{name}", route_class=Route, include_in_schema=False)
