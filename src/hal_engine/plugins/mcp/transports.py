"""Opens the streams to a server: the pipes of a subprocess, streamable HTTP or SSE."""

import asyncio
import json
import os
import shutil
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
import httpx2
from anyio.abc import ObjectReceiveStream
from mcp.client.oauth import OAuthError
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from hal_engine.core.errors import ConfigError
from hal_engine.core.text import one_line
from hal_engine.plugins.mcp.settings import McpServerSettings

MAX_EVENT_BYTES = 16 * 1024 * 1024
MAX_REFUSAL_CHARS = 1_000


class HttpRefusal(OAuthError):
    """A server answered a request with an HTTP error, whose status the SDK would not report.

    It is an `OAuthError`, since that is the public error which fails one request and keeps the connection.
    """

    def __init__(self, response: httpx2.Response, said: str) -> None:
        self.status = response.status_code
        self.status_line = f"HTTP {self.status} {httpx2.codes.get_reason_phrase(self.status)}".strip()
        wait = response.headers.get("retry-after", "")
        parts = self.status_line, said, wait and f"Retry-After: {wait}"
        super().__init__(one_line(". ".join(filter(None, parts)), MAX_REFUSAL_CHARS))


def check_command(server: McpServerSettings) -> None:
    """Raise ConfigError if the server's command could never start. This reads the disk, so it blocks."""
    if server.command is None:
        return
    directory = (server.cwd or Path()).absolute()
    if not directory.is_dir():
        raise ConfigError(f"MCP server {server.name}: its cwd, {directory}, is not a directory.")
    is_bare = Path(server.command).name == server.command
    search = server.env.get("PATH", os.environ.get("PATH", os.defpath)).split(os.pathsep)
    path = os.pathsep.join(str(directory / each) for each in search)
    if not shutil.which(server.command if is_bare else directory / server.command, path=path):
        raise ConfigError(
            f"MCP server {server.name}: the command {server.command.split(' ')[0]} was not found, "
            "or cannot be run. Install it or give its path, and put its arguments in args."
        )


@asynccontextmanager
async def open_transport(
    server: McpServerSettings, auth: httpx2.Auth | None, on_end: Callable[[], None]
) -> AsyncIterator[tuple[Any, Any]]:
    """Open the streams, and call `on_end` once nothing more can be read, which the SDK does not report."""
    async with AsyncExitStack() as stack:
        if server.url is None:
            assert server.command is not None
            parameters = StdioServerParameters(
                command=server.command, args=server.args, env=server.env, cwd=server.cwd
            )
            # The subprocess needs a file descriptor, which a replaced sys.stderr may lack.
            transport = stdio_client(parameters, sys.__stderr__ or sys.stderr)
        else:
            http = await asyncio.to_thread(_HttpClient, server, auth)  # It reads certificates from disk.
            if server.transport == "sse":
                transport = sse_client(
                    server.url,
                    httpx_client_factory=lambda headers=None, timeout=None, auth=None: http,
                    max_sse_event_size=MAX_EVENT_BYTES,
                )
            else:
                transport = streamable_http_client(
                    server.url,
                    http_client=await stack.enter_async_context(http),
                    max_sse_event_size=MAX_EVENT_BYTES,
                    keep_open_on_network_error=True,
                )
        read, write = await stack.enter_async_context(transport)
        yield _EndReportingStream(read.receive, read.aclose, on_end), write


class _HttpClient(httpx2.AsyncClient):
    """Raises HttpRefusal for the errors that the model or the operator must hear of."""

    def __init__(self, server: McpServerSettings, auth: httpx2.Auth | None) -> None:
        super().__init__(
            headers=server.headers,
            auth=auth,
            # A stream may be silent for hours, and each call has a timeout of its own.
            timeout=httpx2.Timeout(30, read=None),
            limits=httpx2.Limits(max_connections=1_000, max_keepalive_connections=20),
        )
        self._is_sse = server.transport == "sse"

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        response = await super().send(request, **options)
        if request.method != "POST" or not response.is_error:
            return response
        method, status = json.loads(request.content).get("method"), response.status_code
        # After an error to this request, the SDK tries the handshake of older servers.
        if status in (401, 403) and method != "server/discover":
            await response.aclose()
            raise HttpRefusal(response, "")  # The body may quote the credential.
        # Over SSE, the SDK would stop sending after any error, and leave every call waiting.
        if status == 429 or method == "tools/call" or self._is_sse:
            said, is_json_rpc = await _read_error(response)
            if status == 429 or self._is_sse or not is_json_rpc:
                raise HttpRefusal(response, said)
        return response


async def _read_error(response: httpx2.Response) -> tuple[str, bool]:
    """Return what an error's body says, unless it is a web page, and whether it is a JSON-RPC error."""
    if not any(kind in response.headers.get("content-type", "") for kind in ("json", "text/plain")):
        await response.aclose()
        return "", False
    await response.aread()
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if (body := response.json())["jsonrpc"]:
            return str(body["error"]["message"]), True
    return response.text[:MAX_REFUSAL_CHARS], False


class _EndReportingStream(ObjectReceiveStream[SessionMessage | Exception]):
    """A stream that calls `on_end` when it has ended."""

    def __init__(
        self,
        receive: Callable[[], Awaitable[SessionMessage | Exception]],
        close: Callable[[], Awaitable[None]],
        on_end: Callable[[], None],
    ) -> None:
        self._receive, self._close, self._on_end = receive, close, on_end

    async def receive(self) -> SessionMessage | Exception:
        try:
            return await self._receive()
        except (anyio.EndOfStream, anyio.ClosedResourceError):
            self._on_end()
            raise

    async def aclose(self) -> None:
        await self._close()
