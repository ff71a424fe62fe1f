"""The HTTP client and the error that fetching and searching share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from aiohttp.abc import AbstractResolver


class WebError(Exception):
    """A fetch or a search failed. The message is for the model, and never quotes a server or a library."""


@asynccontextmanager
async def client(resolver: AbstractResolver | None = None) -> AsyncIterator[aiohttp.ClientSession]:
    """Open a client for one request. It has no cookies, and no proxy or credentials from the environment."""
    try:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=resolver, use_dns_cache=False),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "hal-engine"},
            timeout=aiohttp.ClientTimeout(),
            trust_env=False,
        ) as session:
            yield session
    except aiohttp.ClientSSLError:
        raise WebError(
            "No secure connection could be made: the server's certificate or TLS is bad."
        ) from None
    except aiohttp.ClientConnectorError:
        raise WebError("The server could not be reached.") from None
    except aiohttp.ClientError:
        raise WebError("The server's reply was broken or incomplete.") from None


async def read_up_to(response: aiohttp.ClientResponse, limit: int) -> tuple[bytes, bool]:
    """Return at most `limit` bytes of the body, counted after decompression, and whether there were more."""
    body = bytearray()
    async for chunk in response.content.iter_chunked(65_536):
        body += chunk
        if len(body) > limit:
            return bytes(body[:limit]), True
        await asyncio.sleep(0)  # Decompression can yield chunk after chunk without ever waiting.
    return bytes(body), False
