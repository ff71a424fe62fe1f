"""Posts to an OpenAI server without the SDK, which would add half again to a short turn's CPU time.

Like the SDK, it reads the environment for the organisation, the project, headers, proxies and certificates.
"""

import asyncio
import json
import os
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import cache
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec
from yarl import URL

from hal_engine.core.errors import ProviderError
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User
from hal_engine.providers.wire import failures
from hal_engine.providers.wire.http import HttpClient
from hal_engine.providers.wire.keys import key_for

_HEADER_VARIABLES = {"Openai-Organization": "OPENAI_ORG_ID", "Openai-Project": "OPENAI_PROJECT_ID"}


class DirectClient:
    def __init__(
        self, base_url: str, key: str | Callable[..., object], headers: Mapping[str, str], *, is_azure: bool
    ) -> None:
        url = URL(base_url)
        self.host = url.host or ""
        self._key, self._is_azure, self._proxy = key, is_azure, _proxy_for(url)
        self._is_secure = url.scheme == "https"
        self._tls: ssl.SSLContext | None = None
        self._default_headers = {"Content-Type": "application/json", **_headers_from_environment()}
        self._own_headers = {name.title(): value for name, value in headers.items()}
        if url.user:
            self._own_headers["Authorization"] = aiohttp.encode_basic_auth(url.user, url.password or "")
        self._parsed = cache(lambda address: URL(address).with_user(None))
        self._http = HttpClient(_refusal, is_tolerant=True)

    @asynccontextmanager
    async def post(
        self, address: str, body: JsonObject, user: User | None
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Post a request and yield the response's bytes. Reading them may raise aiohttp.ClientError."""
        headers = dict(self._default_headers)
        if key := await key_for(self._key, user):
            headers["Authorization"] = f"Bearer {key}"
            if self._is_azure and not key.startswith("eyJ"):  # That is how a token of Entra's starts.
                headers["Api-Key"] = key
        if self._is_secure and not self._tls:
            self._tls = await asyncio.to_thread(_tls_context)
        url, content = self._parsed(address), msgspec.json.encode(body)
        async with self._http.post(
            url, headers | self._own_headers, content, self._tls or True, self._proxy
        ) as reads:
            yield reads

    async def aclose(self) -> None:
        await self._http.aclose()


def _headers_from_environment() -> dict[str, str]:
    headers = {name: os.environ[key] for name, key in _HEADER_VARIABLES.items() if os.environ.get(key)}
    for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines():
        name, colon, value = line.partition(":")
        if colon:
            headers[name.strip().title()] = value.strip()
    return headers


def _proxy_for(url: URL) -> str | None:
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _tls_context() -> ssl.SSLContext:
    """The system's certificates, or those of `SSL_CERT_FILE`. Loading them blocks."""
    import httpx2

    return httpx2.create_ssl_context()


def _refusal(response: aiohttp.ClientResponse, body: bytes) -> ProviderError:
    try:
        error = json.loads(body)
    except (ValueError, RecursionError):
        error = body.decode(errors="replace")
    return failures.vendor_error(error, response.status)
