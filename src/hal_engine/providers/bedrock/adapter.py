"""The ConverseStream API."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.provider import Chunk, Request
from hal_engine.providers.bedrock.client import Client
from hal_engine.providers.bedrock.frames import FrameDecoder
from hal_engine.providers.bedrock.model import Model
from hal_engine.providers.bedrock.reply import ConverseReply
from hal_engine.providers.bedrock.request import converse_call
from hal_engine.providers.wire.stream import read_chunks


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
