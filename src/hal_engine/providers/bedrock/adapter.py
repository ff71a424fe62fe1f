"""The provider for Bedrock's ConverseStream API."""

import asyncio
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager

import aiohttp
from yarl import URL

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ProviderError
from hal_engine.core.provider import Chunk, Request
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User
from hal_engine.providers.bedrock.frames import FrameDecoder
from hal_engine.providers.bedrock.model import Model
from hal_engine.providers.bedrock.reply import ConverseReply
from hal_engine.providers.bedrock.request import converse_call
from hal_engine.providers.bedrock.signer import Signer
from hal_engine.providers.wire import failures
from hal_engine.providers.wire.http import HttpClient
from hal_engine.providers.wire.keys import key_for
from hal_engine.providers.wire.stream import read_chunks

_SIGNING_THREADS = 4


class Bedrock:
    def __init__(self, settings: ProviderSettings) -> None:
        self._model = Model(settings)
        self._client = Client(settings)

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        # This may hash megabytes of files.
        parameters, prefix = await asyncio.to_thread(converse_call, request, self._model)
        reader = ConverseReply(self._model.vendor, prefix)
        async with (
            self._client.post(parameters, request.user) as reads,
            aclosing(read_chunks(reads, FrameDecoder(), reader, request.window_seconds)) as chunks,
        ):
            yield chunks

    async def aclose(self) -> None:
        await self._client.aclose()


class Client:
    """The connection to Bedrock. It uses aiohttp, since botocore would hold a thread for each stream."""

    def __init__(self, settings: ProviderSettings) -> None:
        in_environment = "" if settings.credentials else os.environ.get("AWS_BEARER_TOKEN_BEDROCK", "")
        self._key = settings.api_key or in_environment.strip()
        self._signer = Signer(settings, has_key=bool(self._key))
        self._http = HttpClient(_refusal)
        self._threads: ThreadPoolExecutor | None = None

    @asynccontextmanager
    async def post(self, parameters: JsonObject, user: User | None) -> AsyncIterator[AsyncIterator[bytes]]:
        key = await key_for(self._key, user)
        # Calls that wait for new credentials must not use up the threads that the stores and tools share.
        self._threads = self._threads or ThreadPoolExecutor(_SIGNING_THREADS, "hal-bedrock")
        loop = asyncio.get_running_loop()
        signed = await loop.run_in_executor(self._threads, self._signer.sign, parameters)
        url = URL(signed.url, encoded=True)  # The signature covers the path as botocore escaped it.
        headers = signed.headers | ({"Authorization": f"Bearer {key}"} if key else {})
        async with self._http.post(url, headers, signed.body, signed.tls, signed.proxy) as reads:
            yield reads

    async def aclose(self) -> None:
        threads, self._threads = self._threads, None
        if threads:
            threads.shutdown(wait=False)
        await self._http.aclose()


def _refusal(response: aiohttp.ClientResponse, body: bytes) -> ProviderError:
    labels = {"type": response.headers.get("x-amzn-errortype", "").partition(":")[0]}
    return failures.refused(
        response.status,
        labels,
        body.decode(errors="replace"),
        credentials="the AWS credentials or provider.api_key, and their access to the model",
        address="provider.region",
    )
