"""Keeps a server connected, for all users or for one."""

import asyncio
import contextvars
import math
import random

import anyio
import httpx2
import mcp_types as types
from mcp import MCPError
from mcp.client.oauth import OAuthError

from hal_engine.diagnostics import logger
from hal_engine.plugins.mcp.catalog import CallTool, list_tools, register_tools
from hal_engine.plugins.mcp.connection import MAX_PAUSE_SECONDS, Connection, connect, first_error
from hal_engine.plugins.mcp.settings import McpServerSettings
from hal_engine.plugins.mcp.transports import HttpRefusal
from hal_engine.tools.registry import ToolRegistry

CONNECT_SECONDS = 120  # A launcher such as npx may first have to download the server.
FIRST_PAUSE_SECONDS = 0.5
REFRESH_PAUSE_SECONDS = 0.25


class Server:
    """One MCP server. It reconnects with backoff, and keeps its list of tools up to date."""

    def __init__(
        self, settings: McpServerSettings, wait_seconds: float, auth: httpx2.Auth | None, call: CallTool
    ) -> None:
        self.tools = ToolRegistry()
        """The tools stay while the server is down, so that a call can reconnect or tell the model why not."""
        self.instructions = ""
        self.is_modern = False
        """Whether the server spoke the protocol of 2026 or later when it was last connected."""
        self.problem = ""
        """Why the last attempt to connect failed."""
        self._settings, self._wait_seconds, self._auth, self._call = settings, wait_seconds, auth, call
        self._listed: list[types.Tool] = []
        self._connection: Connection | None = None

    def start(self) -> asyncio.Task[None]:
        """Start and return the task that opens and closes every connection. It ends after `stop()`."""
        # Task.cancel() would ignore the shield under which the SDK ends its subprocess, so a scope is used.
        self._scope = anyio.CancelScope()
        self._connect_now, self._attempted = asyncio.Event(), asyncio.Event()
        # A turn may start a user's server, whose log records and spans must not carry that turn's ids.
        return asyncio.create_task(self._stay_connected(), context=contextvars.Context())

    def stop(self) -> None:
        self._scope.cancel()

    @property
    def connection(self) -> Connection | None:
        """The connection, unless it is known to be lost."""
        return self._connection if self._connection and not self._connection.lost.is_set() else None

    async def live_connection(self) -> Connection | None:
        """Return a connection that has just answered, after one attempt to reconnect if need be."""
        known = self._connection
        if known and not known.lost.is_set() and await known.is_alive():
            return known
        if self._connection is known or self._connection is None:
            await self.wait_for_attempt()
        return self.connection

    async def wait_for_attempt(self) -> None:
        """Wait until an attempt to connect has succeeded or failed, or `wait_seconds` have passed."""
        self._connect_now.set()
        with anyio.move_on_after(self._wait_seconds) as scope:
            await self._attempted.wait()
        if scope.cancelled_caught:
            logger.warning("MCP server %s is still connecting. Going on without it", self._settings.name)

    async def _stay_connected(self) -> None:
        pause = FIRST_PAUSE_SECONDS
        with self._scope:
            while True:
                began = anyio.current_time()
                self._connect_now.clear()
                try:
                    await self._hold_connection()
                    logger.warning("MCP server %s was lost. Reconnecting", self._settings.name)
                except Exception as error:
                    self.problem = cause_of(error)
                    logger.warning(
                        "MCP server %s is down: %s. Reconnecting", self._settings.name, self.problem
                    )
                if self._connection is None:
                    self._end_attempt()
                self._connection = None
                if anyio.current_time() - began > MAX_PAUSE_SECONDS:
                    pause = FIRST_PAUSE_SECONDS
                with anyio.move_on_after(pause * random.uniform(0.8, 1)):
                    await self._connect_now.wait()
                pause = min(2 * pause, MAX_PAUSE_SECONDS)

    async def _hold_connection(self) -> None:
        with anyio.fail_after(CONNECT_SECONDS) as limit:
            async with connect(self._settings, self._auth) as connection, anyio.create_task_group() as group:
                await self._refresh(connection)
                limit.deadline = math.inf
                self._connection, self.problem = connection, ""
                self.is_modern = connection.is_modern
                self.instructions = (connection.client.instructions or "").strip()
                self._end_attempt()
                group.start_soon(connection.listen)
                group.start_soon(self._follow_changes, connection)
                await connection.lost.wait()
                group.cancel_scope.cancel()

    def _end_attempt(self) -> None:
        self._connect_now.clear()
        self._attempted.set()
        self._attempted = asyncio.Event()

    async def _follow_changes(self, connection: Connection) -> None:
        while await connection.tools_changed.wait():
            connection.tools_changed.clear()
            try:
                with anyio.fail_after(CONNECT_SECONDS):
                    await self._refresh(connection)
            except Exception as error:
                logger.warning(
                    "MCP server %s did not list its tools: %s", self._settings.name, cause_of(error)
                )
            await asyncio.sleep(REFRESH_PAUSE_SECONDS)

    async def _refresh(self, connection: Connection) -> None:
        listed = await list_tools(connection.client, self._settings)
        if listed != self._listed:
            # This runs in a thread, since checking hundreds of schemas would hold up every stream.
            self.tools = await asyncio.to_thread(register_tools, listed, self._settings, self._call)
            self._listed = listed


def cause_of(error: BaseException) -> str:
    """Name an error for the log. Its text is left out, because that may hold a credential."""
    error = first_error(error)
    if isinstance(error, HttpRefusal):
        return error.status_line
    if isinstance(error, httpx2.HTTPStatusError):
        return HttpRefusal(error.response, "").status_line
    if isinstance(error, OAuthError):
        return f"authorization failed, {error.error_code or error.reason}"[:200]
    if isinstance(error, MCPError):
        return type(error.__cause__).__name__ if error.__cause__ else f"{type(error).__name__} {error.code}"
    return type(error).__name__
