"""One connection to a server, from its handshake to its loss."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import httpx2
import mcp_types as types
from mcp import Client, ConnectionClosedError, MCPError, RequestTimeoutError
from mcp.client.oauth import OAuthError
from mcp.client.subscriptions import SubscriptionLost
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from hal_engine.core.text import JsonObject
from hal_engine.plugins.mcp.held_calls import HeldCalls
from hal_engine.plugins.mcp.repairs import repairing
from hal_engine.plugins.mcp.results import progress_line
from hal_engine.plugins.mcp.settings import McpServerSettings
from hal_engine.plugins.mcp.transports import HttpRefusal, open_transport

PROBE_SECONDS = 5
RELISTEN_SECONDS = 1
MAX_PAUSE_SECONDS = 30


class Connection:
    """A connection that any task may use. Only the task that entered `opened()` closes it."""

    def __init__(self, settings: McpServerSettings, auth: httpx2.Auth | None, *, discovers: bool) -> None:
        """Without `discovers`, the server is not first asked whether it speaks the protocol of 2026."""
        self.lost, self.tools_changed = asyncio.Event(), asyncio.Event()
        self.held_calls = HeldCalls()
        self._calls, self._elicits, self._is_stdio = 0, settings.elicitation, settings.url is None
        self.client = Client(
            open_transport(settings, auth, self.lost.set),
            message_handler=self._on_message,
            middleware=[repairing(settings)],
            elicitation_callback=self.held_calls.elicit if settings.elicitation else None,
            mode="auto" if discovers else "legacy",
            cache=None,
            # A result that does not fit its own schema still says what the tool did.
            validate_tool_results=False,
        )

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with self.client:
            try:
                yield
            finally:
                self.lost.set()
                await self.held_calls.aclose()

    async def is_alive(self) -> bool:
        """Ask the server whether it is still there, since over HTTP a restart shows only in a request."""
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                if self.is_modern:
                    await self.client.session.send_discover(self.client.protocol_version)
                else:
                    await self.client.session.send_ping()
        except Exception as error:
            is_busy = isinstance(error, TimeoutError | RequestTimeoutError) and self._calls > 0
            has_no_ping = type(error) is MCPError and (self._is_stdio or error.code == types.METHOD_NOT_FOUND)
            is_throttled = isinstance(error, HttpRefusal) and error.status == 429
            if not (is_busy or has_no_ping or is_throttled):
                self.lost.set()
        return not self.lost.is_set()

    async def call(
        self,
        name: str,
        arguments: JsonObject,
        show_progress: Callable[[str], None],
        responses: types.InputResponses | None = None,
        request_state: str | None = None,
    ) -> types.CallToolResult | types.InputRequiredResult:
        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            show_progress(progress_line(progress, total, message))

        self._calls += 1
        try:
            if not self._elicits:
                return await self.client.call_tool(name, arguments, progress_callback=on_progress)
            return await self.client.session.call_tool(
                name,
                arguments,
                progress_callback=on_progress,
                input_responses=responses,
                request_state=request_state,
                allow_input_required=True,
            )
        finally:
            self._calls -= 1

    async def listen(self) -> None:
        """Subscribe to changes of the server's tools. Since the protocol of 2026, a client has to ask."""
        capability = self.client.server_capabilities.tools
        if not (self.is_modern and capability and capability.list_changed):
            return
        pause = RELISTEN_SECONDS
        while True:
            # A proxy may cut an idle stream while the server is well, and busy with calls.
            with suppress(SubscriptionLost, MCPError, OAuthError):
                async with self.client.listen(tools_list_changed=True) as changes:
                    self.tools_changed.set()  # Changes from before the subscription are not replayed.
                    pause = RELISTEN_SECONDS
                    async for _ in changes:
                        self.tools_changed.set()
            await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)
            if not await self.is_alive():
                return

    @property
    def is_modern(self) -> bool:
        return self.client.protocol_version in MODERN_PROTOCOL_VERSIONS

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self.tools_changed.set()


@asynccontextmanager
async def connect(settings: McpServerSettings, auth: httpx2.Auth | None) -> AsyncIterator[Connection]:
    """Open a connection with the newest protocol that the server speaks."""
    async with AsyncExitStack() as stack:
        # The SSE transport is older than the request by which a client discovers a newer protocol.
        connection = Connection(settings, auth, discovers=settings.transport != "sse")
        try:
            await stack.enter_async_context(connection.opened())
        except Exception as error:
            if not (settings.command and isinstance(first_error(error), ConnectionClosedError)):
                raise
            # Some older servers exit if their first request is not `initialize`.
            connection = Connection(settings, auth, discovers=False)
            await stack.enter_async_context(connection.opened())
        yield connection


def first_error(error: BaseException) -> BaseException:
    """Return the first error inside the groups in which the SDK's tasks wrap it."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
