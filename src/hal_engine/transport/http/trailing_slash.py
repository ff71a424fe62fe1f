"""Serves `/chats/` as `/chats`. Many clients do not follow the redirect that FastAPI would send."""

from starlette.routing import Match, Router
from starlette.types import ASGIApp, Receive, Scope, Send


class TrailingSlash:
    """Middleware that drops the last slash of a path, unless a route is declared with it."""

    def __init__(self, app: ASGIApp, router: Router) -> None:
        self._app, self._router = app, router

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].endswith("/") and not self._has_route(scope):
            shorter = scope["path"].removesuffix("/")
            if self._has_route({**scope, "path": shorter}):
                scope["path"] = shorter
        await self._app(scope, receive, send)

    def _has_route(self, scope: Scope) -> bool:
        return any(route.matches(dict(scope))[0] != Match.NONE for route in self._router.routes)
