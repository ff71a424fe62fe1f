"""The connection to Bedrock. botocore's own would hold a thread for each stream, so aiohttp carries it."""

import asyncio
import io
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import aiohttp
from yarl import URL

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ProviderError
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User
from hal_engine.providers import failures
from hal_engine.providers.bedrock.signer import Signer
from hal_engine.providers.keys import key_for

_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=10)
_SIGNING_THREADS = 4
_ERROR_BYTES = 16 * 1024


class Client:
    def __init__(self, settings: ProviderSettings) -> None:
        self._key = settings.api_key or os.environ.get("AWS_BEARER_TOKEN_BEDROCK", "").strip()
        self._signer = Signer(settings, has_key=bool(self._key))
        self._open: tuple[aiohttp.ClientSession, ThreadPoolExecutor] | None = None

    @asynccontextmanager
    async def post(self, parameters: JsonObject, user: User | None) -> AsyncIterator[AsyncIterator[bytes]]:
        """The response's bytes. Reading them fails with aiohttp.ClientError.

        The connection is kept for another call if they were read to their end, and closed if not.
        """
        key = await key_for(self._key, user)
        http, threads = self._open = self._open or _open()
        signed = await asyncio.get_running_loop().run_in_executor(threads, self._signer.sign, parameters)
        try:
            response = await http.post(
                URL(signed.url, encoded=True),  # The signature covers the path as botocore escaped it.
                data=io.BytesIO(signed.body) if len(signed.body) > 2**20 else signed.body,
                headers=signed.headers | ({"Authorization": f"Bearer {key}"} if key else {}),
                ssl=signed.tls,
                proxy=signed.proxy,
                allow_redirects=False,
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            raise failures.connection_lost(error, replying=False) from None
        async with response:
            if response.status != 200:
                raise await _refusal(response)
            yield response.content.iter_any()

    async def aclose(self) -> None:
        if self._open:
            (http, threads), self._open = self._open, None
            threads.shutdown(wait=False)
            await http.close()


def _open() -> tuple[aiohttp.ClientSession, ThreadPoolExecutor]:
    http = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=_TIMEOUT, cookie_jar=aiohttp.DummyCookieJar()
    )
    # Calls that wait for new credentials must not use up the threads that the stores and tools share.
    return http, ThreadPoolExecutor(_SIGNING_THREADS, "hal-bedrock")


async def _refusal(response: aiohttp.ClientResponse) -> ProviderError:
    try:
        words = (await response.content.read(_ERROR_BYTES)).decode(errors="replace")
    except aiohttp.ClientError:
        words = ""
    labels = {"type": response.headers.get("x-amzn-errortype", "").partition(":")[0]}
    error = failures.refused(response.status, labels, words, failures.retry_after(response.headers))
    if response.status == 403:
        message = (
            "AWS refused the call. Check the credentials or provider.api_key, and their access to the model."
        )
        return ProviderError(error.code, message, detail=error.detail)
    return error
