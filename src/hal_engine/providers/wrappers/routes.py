"""Chooses a model for each request."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from hal_engine.audience import is_in
from hal_engine.config.provider import RouteSettings
from hal_engine.core.attachments import attached, kind_of
from hal_engine.core.errors import ProviderError
from hal_engine.core.provider import Chunk, Provider, Request
from hal_engine.core.window import request_tokens
from hal_engine.providers.wrappers.closing import close


class Routed:
    """Takes the route that a request names, else the first whose conditions it meets, else the default."""

    def __init__(self, default: Provider, routes: Sequence[tuple[RouteSettings, Provider]]) -> None:
        self._default, self._routes = default, routes

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        async with (await self._choose(request)).stream(request) as chunks:
            yield chunks

    async def _choose(self, request: Request) -> Provider:
        for route, provider in self._routes:
            is_wanted = route.name == request.route if request.route else _suits(route, request)
            if is_wanted and await is_in(route.audience, request.user):
                return provider
        if request.route:
            raise ProviderError("INVALID_MESSAGE", "No route has the name that this turn asked for.")
        return self._default

    async def aclose(self) -> None:
        await close(self._default, *(provider for _, provider in self._routes))


def _suits(route: RouteSettings, request: Request) -> bool:
    if route.min_tokens and request_tokens(request) < route.min_tokens:
        return False
    match route.needs:
        case None:
            # A route with a name and an audience is for those in the audience who ask for it.
            return route.min_tokens is not None or route.name is None
        case "tools":
            return bool(request.tools)
        case "structured_output":
            return request.output_schema is not None
        case kind:
            return any(kind_of(file) == kind for file in attached(request.messages))
