"""Sends requests to a vendor, and streams their responses."""

import asyncio
import io
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Self

import aiohttp
from yarl import URL

from hal_engine.core.errors import ProviderError
from hal_engine.providers.wire import failures

MAX_ERROR_BYTES = 16 * 1024

_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=10)
_LARGE_BODY_BYTES = 2**20
RESENDS = 2
HUNG_UP = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError, BrokenPipeError)
"""A kept connection may be closing just as we use it. llama.cpp closes one after every stream."""


class Body:
    """The bytes of a response, as they arrive."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if received := await self._response.content.readany():
            return received
        raise StopAsyncIteration

    @property
    def has_ended(self) -> bool:
        return self._response.content.at_eof()

    def pause(self, seconds: float) -> None:
        """Leave what arrives with the operating system for a while, so that it does not wake the process."""
        if (connection := self._response.connection) and (transport := connection.transport):
            transport.pause_reading()
            asyncio.get_running_loop().call_later(seconds, _resume_reading, transport)


def _resume_reading(transport: asyncio.Transport) -> None:
    if not transport.is_closing():
        transport.resume_reading()


class HttpClient:
    """Posts requests and streams their responses.

    `refusal` makes the error for a response whose status is not 200, given the start of its body. A client
    that `is_tolerant` follows redirects, and sends a request again if the server hangs up before it answers.
    """

    def __init__(
        self,
        refusal: Callable[[aiohttp.ClientResponse, bytes], ProviderError],
        *,
        trust_env: bool = False,
        is_tolerant: bool = False,
    ) -> None:
        self._refusal, self._trust_env, self._is_tolerant = refusal, trust_env, is_tolerant
        self._session: aiohttp.ClientSession | None = None

    @asynccontextmanager
    async def post(
        self,
        url: URL | str,
        headers: Mapping[str, str],
        body: bytes,
        tls: ssl.SSLContext | bool = True,
        proxy: str | None = None,
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Post a request and yield the response's bytes. Reading them may raise aiohttp.ClientError.

        The connection is kept for another call if they were read to their end, and closed if not.
        """
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=30),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=_TIMEOUT,
            trust_env=self._trust_env,
        )
        for resends_left in range(RESENDS if self._is_tolerant else 0, -1, -1):
            # aiohttp writes a file in pieces, and warns of a large body that is given as bytes.
            data = io.BytesIO(body) if len(body) > _LARGE_BODY_BYTES else body
            try:
                response = await self._session.post(
                    url, headers=headers, data=data, ssl=tls, proxy=proxy, allow_redirects=self._is_tolerant
                )
                break
            except (aiohttp.ClientError, TimeoutError) as error:
                if not (resends_left and isinstance(error, HUNG_UP)):
                    raise failures.connection_lost(error, replying=False) from None
        with failures.using_retry_headers(response.headers):
            async with response:
                if response.status != 200:
                    raise self._refusal(response, await _error_body(response))
                yield Body(response)

    async def aclose(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()


async def _error_body(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as short:
        return short.partial
    except aiohttp.ClientError:
        return b""
