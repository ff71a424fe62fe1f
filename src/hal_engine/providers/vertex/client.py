"""The connection to Vertex: raw bytes, and failures translated."""

import asyncio
import io
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from urllib.request import getproxies

import aiohttp
import httpx2
import msgspec

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User
from hal_engine.providers import failures
from hal_engine.providers.vertex.address import Address
from hal_engine.providers.vertex.events import Fault

_MAX_ERROR_BYTES = 16 * 1024
_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=10)
_BARE_ERROR = re.compile(rb'^\{\s*"error".*', re.MULTILINE | re.DOTALL)


class Client:
    def __init__(self, settings: ProviderSettings) -> None:
        self._address = Address(settings)
        self._session: aiohttp.ClientSession | None = None
        # Consulting the environment costs aiohttp a trip to a thread on every call.
        self._has_proxy = bool(getproxies())

    @asynccontextmanager
    async def post(self, body: JsonObject, user: User | None) -> AsyncIterator[AsyncIterator[bytes]]:
        """The response's bytes. Reading them fails with httpx2.RequestError.

        The connection is kept for another call if they were read to their end, and closed if not.
        """
        url, headers = await self._address.for_call(user)
        try:
            response = await self._send(url, headers, msgspec.json.encode(body))
        except aiohttp.ClientError as error:
            raise failures.connection_lost(error, replying=False) from None
        async with response, aclosing(_reads(response)) as reads:
            if response.status != 200:
                fault = Fault.of_response(response.status, await _error_body(response))
                raise fault.as_error(failures.retry_after(response.headers))
            yield reads

    async def aclose(self) -> None:
        session, self._session = self._session, None
        self._address.close()
        if session:
            await session.close()

    async def _send(self, url: str, headers: dict[str, str], content: bytes) -> aiohttp.ClientResponse:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=30),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=_TIMEOUT,
            trust_env=self._has_proxy,
        )
        # aiohttp writes a file in pieces, and warns of a large body that is given as bytes.
        return await self._session.post(url, headers=headers, data=io.BytesIO(content), allow_redirects=False)


async def _reads(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes]:
    """Vertex ends a stream that fails with bare JSON, which is given here as one more event."""
    tail = b""
    try:
        async for received in response.content.iter_any():
            tail = (tail + received)[-_MAX_ERROR_BYTES:]
            yield received
    except aiohttp.ClientError as error:
        raise httpx2.ReadError("The connection was lost.") from error
    if bare := _BARE_ERROR.search(tail):
        yield b"\n\ndata: " + bare[0].replace(b"\n", b"") + b"\n\n"


async def _error_body(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(_MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as short:
        return short.partial
    except aiohttp.ClientError:
        return b""
