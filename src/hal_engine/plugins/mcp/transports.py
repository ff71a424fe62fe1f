"""Opens the streams to a server: the pipes of a subprocess, streamable HTTP or SSE."""

import asyncio
import os
import shutil
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import anyio
import httpx2
from anyio.abc import ObjectReceiveStream
from mcp.client._transport import ReadStream, TransportStreams
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from hal_engine.core.errors import ConfigError
from hal_engine.diagnostics import logger
from hal_engine.plugins.mcp.settings import McpServerSettings

MAX_EVENT_BYTES = 16 * 1024 * 1024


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
    server: McpServerSettings, on_end: Callable[[], None]
) -> AsyncIterator[TransportStreams]:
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
            http = await asyncio.to_thread(_http_client, server)  # It reads certificates from disk.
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
        yield _EndReportingStream(read, on_end), write


def _http_client(server: McpServerSettings) -> httpx2.AsyncClient:
    # A stream may be silent for hours, and each call has a timeout of its own.
    timeout = httpx2.Timeout(30, read=None)
    limits = httpx2.Limits(max_connections=1_000, max_keepalive_connections=20)

    async def report_refusal(response: httpx2.Response) -> None:
        if response.status_code in (401, 403):  # The SDK's error leaves the status out.
            logger.warning("MCP server %s answered %d. Check its headers", server.name, response.status_code)

    hooks = {"response": [report_refusal]}
    return httpx2.AsyncClient(headers=server.headers, timeout=timeout, limits=limits, event_hooks=hooks)


class _EndReportingStream(ObjectReceiveStream[SessionMessage | Exception]):
    """A stream that calls `on_end` when it has ended."""

    def __init__(self, stream: ReadStream[SessionMessage | Exception], on_end: Callable[[], None]) -> None:
        self._stream, self._on_end = stream, on_end

    async def receive(self) -> SessionMessage | Exception:
        try:
            return await self._stream.receive()
        except (anyio.EndOfStream, anyio.ClosedResourceError):
            self._on_end()
            raise

    async def aclose(self) -> None:
        await self._stream.aclose()
