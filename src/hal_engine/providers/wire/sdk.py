"""Streams raw bytes through the openai or the anthropic SDK, and translates their failures."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from types import ModuleType
from typing import TYPE_CHECKING, cast

import aiohttp
import httpx2
import msgspec

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError, ProviderError
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure
from hal_engine.providers.wire import failures
from hal_engine.providers.wire.http import HUNG_UP, RESENDS
from hal_engine.providers.wire.keys import key_for

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic
    from openai import AsyncOpenAI

# To aiohttp 0 means no cap, while None means its default of 100.
_LIMITS = httpx2.Limits(max_connections=0, keepalive_expiry=30)
_TIMEOUT = httpx2.Timeout(None, connect=10)


class SdkClient:
    def __init__(
        self,
        package: ModuleType,
        create: "Callable[..., AsyncOpenAI | AsyncAnthropic]",
        key: str | Callable[..., object],
        headers: Mapping[str, str],
    ) -> None:
        """`create` makes the SDK's client. With an empty `key`, the SDK authorises calls if it can."""
        self._package, self._create, self._key = package, create, key
        self._headers = {name.title(): value for name, value in headers.items()}
        self.sdk = self._open()
        self.host = self.sdk.base_url.host

    @asynccontextmanager
    async def post(
        self, path: str, body: JsonObject, user: User | None
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Post a request and yield the response's bytes. Reading them may raise aiohttp.ClientError.

        The connection is kept for another call if they were read to their end, and closed if not.
        """
        try:
            response = await self._request(path, body, user)
        except self._package.APIStatusError as error:
            with failures.using_retry_headers(error.response.headers):
                raise failures.vendor_error(error.body, error.status_code) from None
        except (self._package.APIConnectionError, httpx2.RequestError) as error:
            raise failures.connection_lost(error, replying=False) from None
        try:
            with failures.using_retry_headers(response.headers):
                async with aclosing(self._read(response)) as reads:
                    yield reads
        finally:
            await response.aclose()

    async def aclose(self) -> None:
        await self.sdk.close()

    async def _request(self, path: str, body: JsonObject, user: User | None) -> httpx2.Response:
        key = await key_for(self._key, user)
        headers = {"Authorization": f"Bearer {key}" if key else self._package.omit}
        if self.sdk.is_closed():
            await self._reopen()
        return await self._send(path, msgspec.json.encode(body), headers | self._headers)

    async def _send(
        self, path: str, content: bytes, headers: dict[str, str], resends: int = RESENDS
    ) -> httpx2.Response:
        try:
            return await self.sdk.post(
                path, cast_to=httpx2.Response, content=content, options={"headers": headers}, stream=True
            )
        except self._package.APIConnectionError as error:
            if not (resends and isinstance(failures.first_cause(error), HUNG_UP)):
                raise
        return await self._send(path, content, headers, resends - 1)

    async def _read(self, response: httpx2.Response) -> AsyncGenerator[bytes]:
        # The raw stream saves two generators for each token. Only a compressed body needs them.
        body = (
            response.aiter_bytes()
            if "content-encoding" in response.headers
            else aiter(cast(httpx2.AsyncByteStream, response.stream))
        )
        try:
            async with aclosing(cast(AsyncGenerator[bytes], body)) as reads:
                async for received in reads:
                    yield received
        except (self._package.APIConnectionError, httpx2.RequestError) as error:
            raise aiohttp.ClientPayloadError("The connection was lost.") from error

    def _open(self) -> "AsyncOpenAI | AsyncAnthropic":
        transport = self._package.DefaultAioHttpClient(limits=_LIMITS)
        return self._create(max_retries=0, timeout=_TIMEOUT, http_client=transport)

    async def _reopen(self) -> None:
        """Make a new client for an engine that is started again.

        Loading certificates blocks, so a thread does it.
        """
        sdk = await asyncio.to_thread(self._open)
        if self.sdk.is_closed():
            self.sdk = sdk


class UsersSdkClient(SdkClient):
    """Sends through `provider.client`, which authorises calls itself and stays open for its owner."""

    def __init__(self, package: ModuleType, kinds: tuple[type, ...], settings: ProviderSettings) -> None:
        if not isinstance(settings.client, kinds):
            raise ConfigError(
                f"provider.client must be an async client, such as {package.__name__}.{kinds[0].__name__}, "
                f"not a {type(settings.client).__name__}."
            )
        client = cast("AsyncOpenAI | AsyncAnthropic", settings.client)
        super().__init__(package, lambda: client, "", settings.headers)

    async def aclose(self) -> None:
        pass

    def _open(self) -> "AsyncOpenAI | AsyncAnthropic":
        return self._create()

    async def _request(self, path: str, body: JsonObject, user: User | None) -> httpx2.Response:
        # The clients for Azure and Vertex take the address from the body, so it cannot be bytes yet.
        try:
            return await self.sdk.post(
                path,
                cast_to=httpx2.Response,
                body=body,
                options={"headers": self._headers, "max_retries": 0},
                stream=True,
            )
        except (self._package.APIError, httpx2.RequestError):
            raise
        except Exception as error:  # The client runs its owner's code, such as a function that gets a token.
            log_failure("provider.client", error)
            message = "The request could not be made. Check the credentials of provider.client."
            raise ProviderError("UPSTREAM_ERROR", message, detail=type(error).__name__) from None
