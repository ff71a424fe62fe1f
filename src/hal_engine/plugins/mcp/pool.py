"""The connections to one server: one that all users share, and those that each serve one user."""

import asyncio
import re
from collections.abc import Sequence

import httpx2
from mcp.client.oauth import BearerAuth, ClientCredentialsAuth

from hal_engine.audience import is_in
from hal_engine.callbacks import notify
from hal_engine.core.text import JsonObject, cap
from hal_engine.core.tool import ToolContext, ToolResult
from hal_engine.core.user import User
from hal_engine.diagnostics import logger
from hal_engine.plugins.mcp.calls import call_tool
from hal_engine.plugins.mcp.catalog import prefix
from hal_engine.plugins.mcp.server import Server
from hal_engine.plugins.mcp.settings import McpServerSettings
from hal_engine.tools.registry import ToolRegistry

IDLE_SECONDS = 600
TOKEN_SECONDS = 10
MAX_INSTRUCTION_CHARS = 10_000

_OUR_TAG = re.compile(r"<(?=[\s/]{0,20}mcp_instructions)", re.IGNORECASE)


class _UserServer:
    """One user's connection, and the token that it sends."""

    server: Server
    idle_timer: asyncio.TimerHandle | None = None

    def __init__(self, token: str | None) -> None:
        self.token = token
        self.call_count = 0
        """How many calls are using the server, or waiting for it to connect."""

    async def current_token(self) -> str | None:
        return self.token

    @property
    def is_busy(self) -> bool:
        connection = self.server.connection
        return self.call_count > 0 or bool(connection and connection.held_calls)


class ServerPool:
    """A user has their own connection if the server takes their token, or asks in the middle of calls."""

    def __init__(self, settings: McpServerSettings, wait_seconds: float) -> None:
        self._settings, self._wait_seconds = settings, wait_seconds
        # Whoever wrote an http:// address has chosen to send credentials to it, as with `headers`.
        self._is_plain_http = (settings.url or "").lower().startswith("http:")
        self._oauth = self._client_credentials()
        self._shared = None if settings.token else Server(settings, wait_seconds, self._oauth, self._call)
        self._by_owner: dict[str, _UserServer] = {}
        """The one that was used longest ago comes first."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_running = False

    @property
    def shared_tools(self) -> ToolRegistry:
        return self._shared.tools if self._shared else ToolRegistry()

    def start(self) -> None:
        self._is_running = True
        if self._shared:
            self._start(self._shared)

    async def wait_for_attempt(self) -> None:
        if self._shared:
            await self._shared.wait_for_attempt()

    def stop(self) -> None:
        self._is_running = False
        if self._shared:
            self._shared.stop()
        for owner in [*self._by_owner]:
            self._close(owner)

    async def wait_closed(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def tools_of(self, user: User) -> ToolRegistry:
        """Return the tools that the server lists for this user's token."""
        is_for_user = self._settings.token and await is_in(self._settings.audience, user)
        own = await self._own_server(user) if is_for_user else None
        return own.server.tools if own else ToolRegistry()

    async def auth_for(self, user: User) -> httpx2.Auth | None:
        """Return what would sign a connection of this user in, beside the server's `headers`."""
        settings = self._settings
        token = await notify(f"The token of MCP server {settings.name}", settings.token, user, TOKEN_SECONDS)
        if not (token and isinstance(token, str)):
            return self._oauth
        return BearerAuth(_UserServer(token).current_token, allow_insecure_http=self._is_plain_http)

    def instructions_for(self, user: User, offered: Sequence[str]) -> str:
        """Return the server's section of the prompt. It is empty unless some of its tools are offered."""
        own, start = self._by_owner.get(user.owner), prefix(self._settings)
        server = self._shared or (own and own.server)
        is_wanted = self._settings.instructions and any(name.startswith(start) for name in offered)
        if not (is_wanted and server and server.instructions):
            return ""
        quoted = _OUR_TAG.sub("&lt;", cap(server.instructions, MAX_INSTRUCTION_CHARS))
        return (
            f"The server of the tools whose names start with {start} says this about using them. "
            f"It names them without that prefix.\n<mcp_instructions>\n{quoted}\n</mcp_instructions>"
        )

    def abandon(self, call_id: str) -> None:
        """Cancel a call that is held open, since it has ended without the user's answer."""
        for own in self._by_owner.values():
            if connection := own.server.connection:
                connection.held_calls.abandon(call_id)

    async def _call(self, name: str, arguments: JsonObject, context: ToolContext) -> ToolResult:
        settings = self._settings
        if self._shared and (self._shared.is_modern or not settings.elicitation):
            return await call_tool(self._shared, settings, name, arguments, context)
        if (own := await self._own_server(context.user)) is None:
            text = f"The user has no connection to the server {settings.name}, so the call was not made."
            return ToolResult(text, is_error=True)
        own.call_count += 1
        try:
            return await call_tool(
                own.server, settings, name, arguments, context, may_hold=settings.elicitation
            )
        finally:
            own.call_count -= 1

    async def _own_server(self, user: User) -> _UserServer | None:
        """Return the user's server, or None if they have no token or there is no room for them."""
        settings = self._settings
        token = await notify(f"The token of MCP server {settings.name}", settings.token, user, TOKEN_SECONDS)
        if not isinstance(token, str | None):
            logger.error("The token function of MCP server %s must return text or None", settings.name)
            return None
        if (settings.token and not token) or not self._is_running:
            return None
        own = self._by_owner.pop(user.owner, None)
        has_new_token = own is None or own.token != token
        if (own := own or self._open(token)) is None:
            return None
        self._by_owner[user.owner], own.token = own, token
        self._close_when_idle(user.owner)
        if own.server.connection is None and (has_new_token or own.call_count):
            own.call_count += 1
            try:
                await own.server.wait_for_attempt()
            finally:
                own.call_count -= 1
        return own

    def _open(self, token: str | None) -> _UserServer | None:
        if len(self._by_owner) >= self._settings.max_users:
            idle = next((owner for owner, own in self._by_owner.items() if not own.is_busy), None)
            if idle is None:
                logger.warning("MCP server %s is busy for all of its max_users", self._settings.name)
                return None
            self._close(idle)
        own = _UserServer(token)
        bearer = BearerAuth(own.current_token, allow_insecure_http=self._is_plain_http)
        own.server = Server(self._settings, self._wait_seconds, bearer if token else self._oauth, self._call)
        self._start(own.server)
        return own

    def _start(self, server: Server) -> None:
        task = server.start()
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _close_when_idle(self, owner: str) -> None:
        own = self._by_owner[owner]
        if own.idle_timer:
            own.idle_timer.cancel()
        own.idle_timer = asyncio.get_running_loop().call_later(
            IDLE_SECONDS, lambda: self._close_when_idle(owner) if own.is_busy else self._close(owner)
        )

    def _close(self, owner: str) -> None:
        own = self._by_owner.pop(owner)
        if own.idle_timer:
            own.idle_timer.cancel()
        own.server.stop()

    def _client_credentials(self) -> httpx2.Auth | None:
        url, oauth = self._settings.url, self._settings.oauth
        if url is None or oauth is None:
            return None
        return ClientCredentialsAuth(url, **oauth.model_dump(), allow_insecure_http=self._is_plain_http)
