"""The connection to an OpenAI-compatible server: raw bytes through the SDK, and failures translated."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import cast

import aiohttp
import httpx2
import msgspec
import openai

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError, ProviderError
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User
from hal_engine.providers import failures
from hal_engine.providers.keys import key_for

# To aiohttp 0 means no cap, while None means its default of 100.
_LIMITS = httpx2.Limits(max_connections=0, keepalive_expiry=30)
_TIMEOUT = httpx2.Timeout(600, connect=10)
_HUNG_UP = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError, BrokenPipeError)
_STATUS_OF_LABEL = {"invalid_request_error": 400, "rate_limit_exceeded": 429, "rate_limit_error": 429}


class Client:
    def __init__(self, settings: ProviderSettings) -> None:
        self._base_url = settings.base_url or os.environ.get("OPENAI_BASE_URL") or None
        self._key = settings.api_key or os.environ.get("OPENAI_API_KEY", "").strip()
        self._headers = {name.title(): value for name, value in settings.headers.items()}
        if not (self._key or self._base_url):
            raise ConfigError(
                "provider.api_key is missing. Set it or OPENAI_API_KEY, "
                "or set provider.base_url for a server that needs no key."
            )
        self._sdk = self._open()
        self.host = self._sdk.base_url.host

    @asynccontextmanager
    async def post(
        self, path: str, body: JsonObject, user: User | None
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """The response's bytes. Reading them fails with httpx2.RequestError.

        The connection is kept for another call if they were read to their end, and closed if not.
        """
        key = await key_for(self._key, user)
        headers = {"Authorization": f"Bearer {key}" if key else openai.omit, **self._headers}
        if self._sdk.is_closed():
            await self._reopen()
        try:
            response = await self._send(path, msgspec.json.encode(body), cast(dict[str, str], headers))
        except openai.APIStatusError as error:
            wait = failures.retry_after(error.response.headers)
            raise vendor_error(error.body, error.status_code, wait) from None
        except (openai.APIConnectionError, httpx2.RequestError) as error:
            raise failures.connection_lost(error, replying=False) from None
        try:
            async with aclosing(response.aiter_bytes()) as reads:
                yield reads
        finally:
            await response.aclose()

    async def aclose(self) -> None:
        await self._sdk.close()

    async def _send(
        self, path: str, content: bytes, headers: dict[str, str], resends: int = 2
    ) -> httpx2.Response:
        try:
            return await self._sdk.post(
                path, cast_to=httpx2.Response, content=content, options={"headers": headers}, stream=True
            )
        except openai.APIConnectionError as error:
            # A kept connection may be closing just as we use it. llama.cpp closes one after every stream.
            if not (resends and isinstance(failures.first_cause(error), _HUNG_UP)):
                raise
        return await self._send(path, content, headers, resends - 1)

    def _open(self) -> openai.AsyncOpenAI:
        return openai.AsyncOpenAI(
            api_key="set on each request",
            base_url=self._base_url,
            max_retries=0,
            timeout=_TIMEOUT,
            http_client=openai.DefaultAioHttpClient(limits=_LIMITS),
        )

    async def _reopen(self) -> None:
        """For an engine that is started again. Loading the certificates blocks."""
        sdk = await asyncio.to_thread(self._open)
        if self._sdk.is_closed():
            self._sdk = sdk


def vendor_error(error: object, status: int | None = None, retry_after: float | None = None) -> ProviderError:
    """The failure that an error object describes. One in mid-stream has no status but what it names."""
    fields = error if isinstance(error, dict) else {"message": error}
    labels = {name: fields.get(name) for name in ("type", "code", "param")}
    if status is None:
        code, kind = str(labels["code"]), str(labels["type"])
        named = _STATUS_OF_LABEL.get(code) or _STATUS_OF_LABEL.get(kind, 500)
        status = int(code) if len(code) == 3 and code.isdecimal() else named
    return failures.refused(status, labels, str(fields.get("message")), retry_after)
