"""A SOCKS5 proxy that puts each of the browser's connections through `web_fetch`'s address checks.

Playwright's own interception misses redirects and some workers, and it would let the browser look a name up a
second time. A proxy sees every connection, and connects only to an address that passed.
"""

import asyncio
from asyncio import StreamReader, StreamWriter
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress

from hal_engine.plugins.toolkit.web.fetch import reachable_addresses
from hal_engine.plugins.toolkit.web.http import WebError
from hal_engine.tasks import BackgroundTasks

MAX_CONNECTIONS = 256
_CONNECT_SECONDS = 10
_CHUNK_BYTES = 65_536

# These are the messages of RFC 1928. Chromium sends every host as a name, even an IP address.
_VERSION = b"\x05"
_NO_AUTHENTICATION = b"\x05\x00"
_CONNECT_TO_NAME = b"\x05\x01\x00\x03"
_CONNECTED = b"\x05\x00\x00\x01" + bytes(6)
_NOT_ALLOWED = b"\x05\x02\x00\x01" + bytes(6)


class CheckingProxy:
    """The only way out for one browser context. With `max_bytes` of 0 it connects to nothing."""

    def __init__(self, allow_private: Sequence[str], max_bytes: int) -> None:
        self._allow_private, self._max_bytes, self._bytes_left = allow_private, max_bytes, max_bytes
        self._connections = BackgroundTasks()
        self.problems: dict[str, str] = {}
        """For each host to which a connection has failed since `begin_call`, the reason."""

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        """Listen on loopback, and give the proxy's URL."""
        server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        async with self._connections.running():
            try:
                yield f"socks5://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            finally:
                server.close()

    def begin_call(self) -> None:
        """Give the page its allowance of bytes anew, and forget earlier problems."""
        self._bytes_left, self.problems = self._max_bytes, {}

    def _accept(self, reader: StreamReader, writer: StreamWriter) -> None:
        if len(self._connections.tasks) >= MAX_CONNECTIONS:
            return writer.close()
        self._connections.start(self._serve(reader, writer)).add_done_callback(lambda _: writer.close())

    async def _serve(self, from_browser: StreamReader, to_browser: StreamWriter) -> None:
        with suppress(OSError, EOFError, ValueError), ExitStack() as opened:
            async with asyncio.timeout(_CONNECT_SECONDS):
                host, port = await _read_target(from_browser, to_browser)
            try:
                from_server, to_server = await self._connect(host, port)
                opened.callback(to_server.close)
                to_browser.write(_CONNECTED)
            except WebError as error:
                self._note(host, str(error))
                return to_browser.write(_NOT_ALLOWED)
            async with asyncio.TaskGroup() as directions:
                directions.create_task(self._copy(host, from_browser, to_server))
                directions.create_task(self._copy(host, from_server, to_browser))

    async def _connect(self, host: str, port: int) -> tuple[StreamReader, StreamWriter]:
        self._check_allowance()
        for address in await reachable_addresses(host, self._allow_private):
            with suppress(OSError):
                async with asyncio.timeout(_CONNECT_SECONDS):
                    return await asyncio.open_connection(str(address), port)
        raise WebError("The server could not be reached.")

    async def _copy(self, host: str, source: StreamReader, target: StreamWriter) -> None:
        """Copy one direction of a connection. Closing the target then ends the other direction too."""
        try:
            while data := await source.read(_CHUNK_BYTES):
                self._bytes_left -= len(data)
                self._check_allowance()
                target.write(data)
                await target.drain()
        except WebError as error:
            self._note(host, str(error))
        except OSError:
            pass
        target.close()

    def _check_allowance(self) -> None:
        if self._bytes_left <= 0:
            raise WebError(f"Refused: a page may transfer {self._max_bytes} bytes for each call.")

    def _note(self, host: str, problem: str) -> None:
        if len(self.problems) < MAX_CONNECTIONS:
            self.problems[host] = problem


async def _read_target(reader: StreamReader, writer: StreamWriter) -> tuple[str, int]:
    """Greet the browser, and return the host and port that it asks for. Raises ValueError for all else."""

    async def counted_bytes() -> bytes:
        return await reader.readexactly((await reader.readexactly(1))[0])

    if await reader.readexactly(1) != _VERSION:
        raise ValueError("The client does not speak SOCKS5.")
    await counted_bytes()  # These are the kinds of authentication that the client offers.
    writer.write(_NO_AUTHENTICATION)
    if await reader.readexactly(len(_CONNECT_TO_NAME)) != _CONNECT_TO_NAME:
        raise ValueError("The client asks for something other than a connection to a name.")
    return (await counted_bytes()).decode("ascii"), int.from_bytes(await reader.readexactly(2))
