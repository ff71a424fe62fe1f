"""Signs and sends the requests to one endpoint."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple

import aiohttp
import msgspec
from standardwebhooks import Webhook

from hal_engine.core.text import JsonObject
from hal_engine.plugins.webhooks.settings import WebhookSettings
from hal_engine.providers.wire.failures import retry_after

_MAX_RESPONSE_BYTES = 16 * 1024
_RESPONSE_BODY_SECONDS = 1
_KEEP_ALIVE_SECONDS = 4
"""Many servers close an idle connection after five seconds, and a request that meets that moment fails."""


class Failure(NamedTuple):
    cause: str
    """The cause is stored and logged, so it never quotes the address, the response or a library's message."""
    retry_after: float = 0
    is_final: bool = False


class Endpoint:
    def __init__(self, settings: WebhookSettings) -> None:
        self.settings = settings
        self._signers = [Webhook(secret) for secret in settings.secrets]
        self._session: aiohttp.ClientSession | None = None

    async def send(self, id: str, event: JsonObject) -> Failure | None:
        """Make one request. None means that the endpoint accepted it."""
        body, seconds = msgspec.json.encode(event), self.settings.timeout_seconds
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(keepalive_timeout=_KEEP_ALIVE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )
        try:
            async with asyncio.timeout(seconds):
                response = await self._session.post(
                    self.settings.url, data=body, headers=self._headers(id, body), allow_redirects=False
                )
        except TimeoutError:
            return Failure(f"no response in {seconds:g} seconds")
        except (aiohttp.ClientError, ValueError) as error:
            return Failure(f"the request failed with {type(error).__name__}")
        async with response:
            await _skip_body(response)
        if 200 <= response.status < 300:
            return None
        wait = retry_after(response.headers) or 0
        return Failure(f"status {response.status}", wait, is_final=response.status == HTTPStatus.GONE)

    async def aclose(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    def _headers(self, id: str, body: bytes) -> dict[str, str]:
        now = datetime.now(
            UTC
        )  # Not the engine's clock, because the receiver compares it with the real time.
        return {
            "content-type": "application/json",
            "user-agent": "hal-engine",
            "webhook-id": id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(signer.sign(id, now, body) for signer in self._signers),
        }


async def _skip_body(response: aiohttp.ClientResponse) -> None:
    """Only the status counts. A short body is read all the same, so that the connection can be used again."""
    with suppress(asyncio.IncompleteReadError, aiohttp.ClientError, TimeoutError):
        async with asyncio.timeout(_RESPONSE_BODY_SECONDS):
            await response.content.readexactly(_MAX_RESPONSE_BYTES)
